"""Tables as people and spreadsheets write them."""

import json

import pytest

from pyfact.train.data import text_files
from pyfact.train.data.spreadsheets import guarded, unguarded
from tests.train.conftest import divided, save
from tests.train.conftest import read as read_table

CLEAN = 'image,question,answer\na.png,"Café, or tea?",2\na.png,Is it null?,NA\n'
AS_JSON = [
    {"image": "a.png", "question": "Café, or tea?", "answer": 2.0},
    {"Image": "a.png", "question": "Is it null?", "answer": "NA"},
]


@pytest.fixture
def read(tmp_path):
    def run(text, name="t.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
        return read_table(tmp_path / name)

    for name in "abc":
        save(tmp_path / f"{name}.png")
    return run


def contents(data):
    return [(example.media.name, *example[1:-1]) for example in data.all]


@pytest.mark.parametrize(
    "name, text, encoding",
    [
        ("rows.csv", CLEAN, "utf-8"),
        ("rows.CSV", CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        ("rows.csv", CLEAN, "cp1252"),
        ("rows.csv", "Questions 2024,,\n,,\n" + CLEAN + ",,\n\n", "utf-8"),
        ("rows.csv", "sep=;\n Image ;QUESTION;Answer;\na.png;Café, or tea?;2;\na.png; Is it null? ;NA;\n", "utf-8"),
        ("rows.txt", "answer\timage\tquestion\n2\ta.png\tCafé, or tea?\nNA\ta.png\tIs it null?", "utf-16"),
        (
            "rows.csv",
            CLEAN.replace("a.png,Is it null?,NA", "\ufeffanswer,image,question\nNA,a.png,Is it null?"),
            "utf-8",
        ),
        ("rows.csv", CLEAN.replace("a.png,Is", "\ufeffa.png,Is"), "utf-16"),
        ("rows.csv", CLEAN.replace(', or tea?"', ',\nor tea?" '), "utf-8"),
        ("rows.jsonl", "\r\n\r\n\ufeff".join(json.dumps(row, ensure_ascii=False) for row in AS_JSON), "utf-8-sig"),
    ],
)
def test_tables_as_spreadsheets_save_them(name, text, encoding, read):
    assert contents(read(text, name, encoding)) == [("a.png", "Café, or tea?", "2"), ("a.png", "Is it null?", "NA")]


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("image,question,caption\na.png,,red\n", "utf-8"),
        ("image,question,answer,caption,split\na.png,,,red,\n", "utf-8"),
        ("video,frames,caption\na.png,120,red\n", "utf-8"),
        ("video,frames,caption\na.png,1.2E+03,red\n", "utf-8"),
        ("video,frames,caption\na.png,#N/A,red\0\n", "utf-8"),
        ("file,frames,caption\na.png,120,red\n", "utf-8"),
        ("image,filename,label,label,caption\na.png,b.png,x,y,red\n", "utf-8"),
        ("image,caption,notes\na.png,red,赤い、四角\n", "shift_jis"),
    ],
)
def test_columns_that_are_not_used_do_no_harm(text, encoding, read):
    data = read(text, encoding=encoding)
    assert (data.kind, contents(data)) == ("retrieval", [("a.png", "red", None)])


def test_an_inch_mark_beside_a_cell_of_several_lines(read, capsys):
    data = read('image,caption,notes\na.png,a 12" disc,"one\ntwo"\nb.png,"x\ny",\nc.png,7",\n')
    assert [row.text for row in data.train] == ['a 12" disc', "x y", '7"'] and not capsys.readouterr().err


def test_a_cell_of_several_lines_before_the_files_column(read):
    data = read('caption,image\n"one\ntwo",a.png\n"x,\ny,\nz",b.png\n')
    assert contents(data) == [("a.png", "one two", None), ("b.png", "x, y, z", None)]


def test_a_number_under_frames_may_name_their_folder(read, tmp_path):
    save(tmp_path / "0012" / "1.png")
    assert contents(read("frames,filename,caption\n0012,a.png,red\n")) == [("0012", "red", None)]


def test_the_column_that_decides_the_task_is_named(read, capsys):
    assert read("image,label,caption\na.png,x,red\n").kind == "retrieval"
    assert "the caption column decides the task, so these are not used: label" in capsys.readouterr().err


@pytest.mark.parametrize("column", ["image", "file", "path", "filename", "File name"])
def test_a_table_of_labels(column, read):
    data = read(f"{column},Label,split\na.png, big  cat ,Train\nb.png,007,valid\nc.png,NA,test\n")
    assert (data.kind, contents(data)) == ("classification", [("a.png", "big cat"), ("b.png", "007"), ("c.png", "NA")])
    assert len(data.train) == len(data.val) == len(data.test) == 1


@pytest.mark.parametrize(
    "name, text",
    [
        ("t.csv", "image,labels\na.png,dog;cat\nb.png,\nc.png,cat\n"),
        ("t.csv", 'image;labels\na.png;"cat; dog;"\nb.png\nc.png;cat|cat\n'),
        (
            "t.jsonl",
            '{"file": "a.png", "labels": ["dog", "cat"]}\n{"file": "b.png", "labels": []}\n'
            '{"file": "c.png", "labels": "cat"}',
        ),
    ],
)
def test_a_table_of_several_labels(name, text, read):
    data = read(text, name)
    assert (data.kind, contents(data)) == (
        "multi-label",
        [("a.png", ("cat", "dog")), ("b.png", ()), ("c.png", ("cat",))],
    )


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("r.csv", CLEAN + "a.png,one, two,x\n", "line 4: more cells"),
        ("r.csv", CLEAN + "a.png\n", "line 4: the question is missing"),
        ("r.csv", CLEAN + "a.png,why?,\n", "line 4: the answer is missing"),
        ("r.csv", CLEAN + 'a.png,why?,"open\nlost.png,who?,me\n', "line 4: a quote is never closed"),
        ("r.csv", 'image,caption\na.png,"red\nlost.png,x\ngone.png,"blue\n', "line 2: a quote is never closed"),
        ("r.csv", 'image,caption\na.png,"red\nb.png,x\nc.png,12"\n', "line 2: a quote is never closed"),
        ("r.csv", 'caption,image\n"red,a.png\n12",a.png\n', "line 2: a quote is never closed"),
        ("r.csv", "video,frames,caption\na.png,b.png,x\n", "line 2: .*exactly one of video, frames"),
        ("r.csv", "file,text\na.png,x\n", "no header"),
        ("r.csv", "file,cat,dog\na.png,1,0\nb.png,1,\n", "line 3 has '' under 'dog'"),
        ("r.csv", "image,caption,split\na.png,x,dev\n", "line 2: split must be"),
        ("r.csv", "image,label,split\na.png,x,test\nb.png,y,\n", "line 3: the split is missing"),
        ("r.csv", "image,caption\na.png,x\n", "1 examples to train on and 0 to"),
        ("r.csv", "image,label\na.png,x\nb.png,\n", "line 3: the label is missing"),
        ("r.csv", "image,label,label\na.png,x,y\n", "'label' twice"),
        ("r.csv", "image,label,labels\na.png,x,y\n", "both label and labels"),
        ("r.csv", "image,labels\na.png,\"['x', 'y']\"\n", "line 2: .* without brackets"),
        ("r.csv", "image;labels\na.png;x;y\n", "line 2: more cells"),
        ("r.csv", "image,label\na.png,rosé\n".encode() + "b.png,été\n".encode("cp1252"), "line 2: .*UTF-8"),
        ("r.csv", "image,label\na.png,voilà\n".encode() + "b.png,été\n".encode("cp1252"), "line 2: .*UTF-8"),
        ("r.csv", "image,label\na.png,пёс\n".encode() + "b.png,été\n".encode("cp1252"), "line 3: .*UTF-8"),
        ("r.jsonl", '{"image": "a.png", "caption": "x"}\n{"image"\n', "line 2: not valid JSON"),
        ("r.jsonl", '{"image": "a.png", "caption": ["x"]}', "line 1: caption must be text"),
        ("r.jsonl", '{"image": "a.png", "label": NaN}', "line 1: label must be text"),
        ("r.jsonl", '{"image": "a.png", "label": "\\ud83d"}', "line 1: .*half a character"),
        ("r.jsonl", '{"image": "a.png", "labels": "x"}\n{"image": "b.png"}', "line 2: the labels are missing"),
        ("r.jsonl", "", "has no rows"),
    ],
)
def test_a_bad_row_is_named(name, text, message, read):
    with pytest.raises(ValueError, match=message):
        divided(read(text, name))


def test_windows_text_that_happens_to_be_valid_utf_8_is_read_and_the_encoding_is_named(read, capsys):
    data = read("image,caption\na.png,weiß…\nb.png,“IRMÃ”\n", encoding="cp1252")
    assert [row.text for row in data.train] == ["weiß…", "“IRMÃ”"]
    assert capsys.readouterr().err.count("as Windows-1252") == 1


def test_stray_quotes_stay_text(read):
    data = read('image,caption\n"a.png","Stop" in red\nb.png,"a" or "b"\n')
    assert contents(data) == [("a.png", '"Stop" in red', None), ("b.png", '"a" or "b"', None)]
    with pytest.raises(ValueError, match="line 2: stray quotes make the cells .* ambiguous"):
        read('image,caption\na.png,"Stop, now" in red\n')


@pytest.mark.parametrize(
    "name, text",
    [
        ("_classes.csv", "filename, Red cat, Label\na.png, 1, 0\nb.png, 0, 1\n"),
        ("t.csv", "Export\n\n;Red cat;Image;Lamp ;\n0;1,0;a.png;0,0;\n1;0;b.png;1,00E+00;\n"),
        ("t.jsonl", '{"file": "a.png", "Red cat": true, "L": false}\n{"file": "b.png", "Red cat": 0, "L": 1}'),
    ],
)
def test_a_column_for_each_class(name, text, read):
    data = read(text, name)
    assert (data.kind, contents(data)[0]) == ("classification", ("a.png", "Red cat"))
    assert data.train[1].label.startswith("L")


def test_a_row_that_marks_several_classes_or_none_makes_them_labels(read):
    data = read("image,cat,dog;big,split\na.png,1,1,train\nb.png,0,0,test\n")
    assert (data.kind, contents(data)) == ("multi-label", [("a.png", ("cat", "dog;big")), ("b.png", ())])
    assert len(data.test) == 1


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_an_endless_line_is_refused_in_a_short_message(name, read):
    with pytest.raises(ValueError, match="line 2: longer than 32 MiB, the limit for a line$"):
        read(b"image,label\n" + b"x" * (text_files.MAX_LINE_BYTES + 1), name)


def test_cells_stay_text():
    risky = ["=1+1", "+1", "-3", "@SUM(A1)", " =x", "\tx", "007", "1-2", "3/4", "1e5", "1.10", "1234567890123456"]
    plain = ["cat", "0", "12", "7.png", "a=b", "'tis", ""]
    assert [guarded(text) for text in risky + plain] == [f"'{text}" for text in risky] + plain
    assert [unguarded(guarded(text)) for text in risky + plain] == risky + plain
