"""Class folders, VTAB lists, and how data is divided."""

import json

import pytest

from pyfact.train.commands.reading import read_for_training
from pyfact.train.data.sources import digits
from pyfact.train.media.folders import images_in
from pyfact.train.tasks.classes import classes_of, note_slips
from tests.train.conftest import divided, read, save, scene, write_table


def sizes(data):
    return len(data.train), len(data.val), len(data.test)


def test_digits_are_split_by_class():
    data = digits()
    assert (sizes(data), classes_of(data)) == ((1438, 0, 359), list("0123456789"))
    assert not {id(example.media) for example in data.train} & {id(example.media) for example in data.test}


@pytest.mark.parametrize(
    "splits, expected",
    [
        ([""], (6, 0, 0)),
        (["train"], (6, 0, 0)),
        (["train", "test"], (6, 0, 6)),
        (["Train", "val"], (6, 6, 0)),
        (["training", "valid", "testing"], (6, 6, 6)),
    ],
)
def test_class_folders_as_people_keep_them(splits, expected, tmp_path):
    for split in splits:
        for label in ("cre\u0300me bru\u0302le\u0301e", "train"):
            for name in ("a b.JPG", "é.PNG", "more/c.webp"):
                save(tmp_path / split / label / name, scene(len(label)))
            for stray in ("Thumbs.db", "._a.jpg", "notes.txt"):
                (tmp_path / split / label / stray).write_text("x")
        save(tmp_path / split / ".ipynb_checkpoints" / "a.png")
        (tmp_path / split / "README.md").write_text("x")
    data = read(tmp_path)
    assert (classes_of(data), sizes(data)) == (["crème brûlée", "train"], expected)


def test_what_is_passed_over_is_named(tmp_path, capsys):
    for name in ("train/a/1.png", "train/b/1.png", "train/loose.png", "extra/a/1.png"):
        save(tmp_path / name)
    (tmp_path / "train/a/drawing.svg").write_text("<svg/>")
    (tmp_path / "train/nothing").mkdir()
    assert sizes(read(tmp_path)) == (2, 0, 0)
    notes = capsys.readouterr().err
    assert all(name in notes for name in ("loose.png", "extra", "drawing.svg", "nothing"))


def test_a_link_to_a_folder_above_repeats_nothing(tmp_path):
    file = save(tmp_path / "a" / "1.png")
    (tmp_path / "a" / "back").symlink_to(tmp_path)
    assert images_in(tmp_path) == [file]


@pytest.mark.parametrize(
    "encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_vtab_lists(encoding, newline, tmp_path):
    files = [save(tmp_path / "images" / name) for name in ("café 1.png", "b.png")]
    for name in ("train800val200", "test"):
        (tmp_path / f"{name}.txt").write_text("images/café 1.png 10\n\nimages\\b.png\t02 \n", encoding, newline=newline)
    data = read(tmp_path)
    assert [example[:2] for example in data.all] == [(files[0], "10"), (files[1], "2")] * 2
    assert classes_of(data) == ["2", "10"]


def test_a_bad_list_line_is_named(tmp_path):
    for name in ("train800", "val200"):
        (tmp_path / f"{name}.txt").write_text("a.png 0\na.png\n")
    with pytest.raises(ValueError, match="line 2: expected a path and"):
        read(tmp_path)


def test_evaluation_data_gives_its_held_out_part_and_leaves_validation_alone(colours, tmp_path, capsys):
    rows = [(f"{index}.png", "red", split) for index, split in enumerate(["train"] * 4 + ["val"] * 2 + ["test"])]
    table = str(write_table(tmp_path / "t.csv", "image,label,split", rows))
    assert sizes(read_for_training(table, str(colours))) == (4, 2, 33)
    assert sizes(read_for_training(str(colours), table)) == (33, 0, 1)
    assert "only its test split is scored, 1 of 7 examples" in capsys.readouterr().err
    with pytest.raises(ValueError, match="classes that the training images lack: blue, green"):
        classes_of(read_for_training(table, str(colours)), known=["pink"])
    captions = write_table(tmp_path / "c.csv", "image,caption", [("a.png", "x")])
    with pytest.raises(ValueError, match="is data for retrieval, and this task is classification"):
        read_for_training(table, str(captions))


def test_a_repeated_file_is_never_on_both_sides(tmp_path):
    rows = [(f"{index}.png", index % 2) for index in range(10)] * 3
    data = divided(read(write_table(tmp_path / "t.csv", "image,label", rows)))
    assert len(data.all) == 30
    assert not {example.media for example in data.train} & {example.media for example in data.test}


@pytest.mark.parametrize(
    "column, labels, expected",
    [
        ("label", ["cat", "Cat"], "look alike: 'Cat', 'cat'"),
        ("label", ["2", "2.0"], "look alike: '2', '2.0'"),
        ("labels", ["cat", '"cat, dog"'], "one label: 'cat, dog'"),
        ("label", ["cat", "cat;dog"], "only a column named labels holds several: 'cat;dog'"),
        ("label", ["cat", "dog"], None),
    ],
)
def test_slips_in_labels_are_noted(column, labels, expected, tmp_path, capsys):
    rows = [(f"{index}.png", labels[index % 2]) for index in range(20)]
    data = read(write_table(tmp_path / "t.csv", f"image,{column}", rows))
    note_slips(data, classes_of(data))
    notes = capsys.readouterr().err
    assert expected in notes if expected else not notes


def test_labels_that_are_joined_by_a_comma_are_refused(tmp_path):
    data = read(write_table(tmp_path / "t.csv", "image,labels", [("a", "cat"), ("b", "dog"), ("c", '"cat, dog"')]))
    with pytest.raises(ValueError, match="'cat, dog' would be one label.*separate labels by ;"):
        note_slips(data, classes_of(data))


def one_hot(folder, labels):
    rows = [(name, *(f" {int(label == c)}" for c in ("cat", "dog"))) for name, label in labels.items()]
    write_table(folder / "_classes.csv", "filename, cat, dog", rows)


def metadata(folder, labels):
    lines = [json.dumps({"file_name": name, "label": label}) for name, label in labels.items()]
    (folder / "metadata.jsonl").write_text("\n".join(lines))


@pytest.mark.parametrize("write", [one_hot, metadata])
@pytest.mark.parametrize("names", [("1.png", "2.png"), ("images/1.png", "images/2.png"), ("0/1.png", "1/2.png")])
@pytest.mark.parametrize("splits, expected", [(["train", "valid"], (2, 2, 0)), ([""], (2, 0, 0))])
def test_a_table_beside_the_pictures_has_their_classes(write, names, splits, expected, tmp_path, capsys):
    for split in splits:
        for name in (*names, "unlisted.png"):
            save(tmp_path / split / name)
        write(tmp_path / split, dict(zip(names, ("dog", "cat"), strict=True)))
    (tmp_path / "README.dataset.txt").write_text("exported")
    data = read(tmp_path)
    assert (data.kind, sizes(data)) == ("classification", expected)
    assert [example[:2] for example in data.all] == [
        (tmp_path / split / name, label) for split in splits for name, label in zip(names, ("dog", "cat"), strict=True)
    ]
    assert "no table lists: unlisted.png\n" in capsys.readouterr().err


@pytest.mark.parametrize("third", ["test", "more"])
def test_splits_are_never_taken_for_classes(third, tmp_path):
    for split in ("train", "valid", third):
        save(tmp_path / split / "1.png")
    with pytest.raises(ValueError, match="no images in class folders, in any of .*train, valid"):
        read(tmp_path)
    write_table(tmp_path / "train" / "boxes.csv", "filename,class,xmin", [("1.png", "cat", 3)])
    with pytest.raises(ValueError, match="boxes.csv, line 2 has 'cat' under 'class', not 0 or 1, and no header"):
        read(tmp_path)


def test_class_folders_stay_so_beside_a_table_without_labels(tmp_path, capsys):
    for name in ("train/1.png", "tram/1.png"):
        save(tmp_path / name)
    write_table(tmp_path / "metadata.csv", "file_name,licence", [("train/1.png", "CC0")])
    assert classes_of(read(tmp_path)) == ["train", "tram"]
    assert "its sub-folders are taken for the classes" in capsys.readouterr().err
