"""Class folders, VTAB lists, and how data is divided."""

import pytest

from pyfact.train.data.sources import digits, read_for_training, read_source
from pyfact.train.media.folders import images_in
from pyfact.train.tasks.classes import classes_of, note_slips
from tests.train.conftest import save, write_table


def sizes(data):
    return len(data.train), len(data.val), len(data.test)


def test_digits_are_split_by_class():
    data = digits()
    assert (sizes(data), classes_of(data)) == ((1438, 0, 359), list("0123456789"))
    assert not {id(example.media) for example in data.train} & {id(example.media) for example in data.test}


@pytest.mark.parametrize(
    "splits, expected",
    [
        ([""], (4, 0, 2)),
        (["train"], (4, 0, 2)),
        (["train", "test"], (6, 0, 6)),
        (["Train", "val"], (6, 6, 0)),
        (["training", "valid", "testing"], (6, 6, 6)),
    ],
)
def test_class_folders_as_people_keep_them(splits, expected, tmp_path):
    for split in splits:
        for label in ("cre\u0300me bru\u0302le\u0301e", "train"):
            for name in ("a b.JPG", "é.PNG", "more/c.webp"):
                save(tmp_path / split / label / name)
            for stray in ("Thumbs.db", "._a.jpg", "notes.txt"):
                (tmp_path / split / label / stray).write_text("x")
        save(tmp_path / split / ".ipynb_checkpoints" / "a.png")
        (tmp_path / split / "README.md").write_text("x")
    data = read_source(str(tmp_path)).divided()
    assert (classes_of(data), sizes(data)) == (["crème brûlée", "train"], expected)


def test_what_is_passed_over_is_named(tmp_path, capsys):
    for name in ("train/a/1.png", "train/b/1.png", "train/loose.png", "extra/a/1.png"):
        save(tmp_path / name)
    (tmp_path / "train/a/drawing.svg").write_text("<svg/>")
    (tmp_path / "train/nothing").mkdir()
    assert sizes(read_source(str(tmp_path))) == (2, 0, 0)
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
    data = read_source(str(tmp_path))
    assert [example[:2] for example in data.all] == [(files[0], "10"), (files[1], "2")] * 2
    assert classes_of(data) == ["2", "10"]


def test_a_bad_list_line_is_named(tmp_path):
    for name in ("train800", "val200"):
        (tmp_path / f"{name}.txt").write_text("a.png 0\na.png\n")
    with pytest.raises(ValueError, match="line 2: expected a path and"):
        read_source(str(tmp_path))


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
    data = read_source(str(write_table(tmp_path / "t.csv", "image,label", rows))).divided()
    assert sizes(data) == (24, 0, 6)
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
    data = read_source(str(write_table(tmp_path / "t.csv", f"image,{column}", rows))).divided()
    note_slips(data, classes_of(data))
    notes = capsys.readouterr().err
    assert expected in notes if expected else not notes
