"""Files of chats, prompts and texts, as people save them."""

import json

import pytest

from pyfact.train.data.chats import Turn
from pyfact.train.data.examples import LANGUAGE, TEXT_CLASSES, TEXT_LABELS
from tests.train.conftest import read as read_source

ASKED = "Café, or tea?"
REPLY = "  Tea:\nit is 4 o'clock."
EXCHANGE = (Turn("user", ASKED), Turn("assistant", REPLY, is_learnt=True))
MESSAGES = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": REPLY}]


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


@pytest.fixture
def read(tmp_path):
    def run(text, name="t.jsonl", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_source(tmp_path / name)

    return run


@pytest.mark.parametrize(
    "name, text, encoding",
    [
        ("t.jsonl", lines({"messages": MESSAGES}), "utf-8"),
        ("t.json", json.dumps([{"Messages": MESSAGES}], indent=2, ensure_ascii=False), "utf-16"),
        ("t.jsonl", json.dumps({"messages": MESSAGES}, indent=2).replace("\n", "\r\n") + ",\r\n", "utf-8-sig"),
        (
            "t.jsonl",
            lines({"conversations": [{"from": "human", "value": ASKED}, {"from": "GPT", "value": REPLY}]}),
            "ascii",
        ),
        ("t.jsonl", lines({"messages": [m | {"content": [{"text": m["content"]}]} for m in MESSAGES]}), "ascii"),
        ("t.jsonl", lines({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]}), "ascii"),
        (
            "t.jsonl",
            lines({"prompt": ASKED.replace("é", "e\u0301"), "completion": REPLY.replace("\n", "\r\n")}),
            "ascii",
        ),
        ("t.jsonl", lines({"instruction": ASKED, "input": "", "output": REPLY + "\n"}), "ascii"),
        ("t.csv", f"My chats;\r\n\r\nQuestion;Answer\r\n{ASKED} ;{quoted(REPLY)}\r\n;\r\n", "cp1252"),
        ("t.csv", f"messages\n{quoted(json.dumps(MESSAGES))}\n", "utf-8"),
    ],
)
def test_each_form_gives_the_same_chat(name, text, encoding, read):
    data = read(text, name, encoding)
    assert (data.kind, [chat.turns for chat in data.all]) == (LANGUAGE, [EXCHANGE])


def test_forms_may_be_mixed_and_only_replies_are_learnt(read, capsys):
    unweighted = [MESSAGES[0], MESSAGES[1] | {"weight": 0}, *MESSAGES]
    rows = [
        {"messages": unweighted},
        {"prompt": [*MESSAGES, MESSAGES[0]], "completion": REPLY},
        {"system": "Be brief.", "instruction": "Add.", "input": "1, 2", "output": 3},
        {"text": "Plain."},
    ]
    chats = read(lines(*rows)).all
    assert chats[0].turns == chats[1].turns == (EXCHANGE[0], Turn("assistant", REPLY), *EXCHANGE)
    assert chats[2].turns == (Turn("system", "Be brief."), Turn("user", "Add.\n\n1, 2"), Turn("assistant", "3", True))
    assert chats[3].is_plain and not capsys.readouterr().err


@pytest.mark.parametrize(
    "name, text",
    [
        ("t.csv", 'text\nPictures, text, and sound\n"A ""quote""; more"\n'),
        ("t.txt", 'Pictures, text, and sound\r\n\r\nA "quote"; more'),
        ("t.tsv", 'id\ttext\n1\tPictures, text, and sound\n2\tA "quote"; more\n'),
    ],
)
def test_plain_text(name, text, read):
    assert [chat.turns[0].text for chat in read(text, name).all] == ["Pictures, text, and sound", 'A "quote"; more']


def test_columns_that_a_language_model_does_not_read_are_named(read, capsys):
    assert read("text,sentiment,split\nfine,good,train\n", "t.csv").kind == LANGUAGE
    assert "these are not used: sentiment. The task is language modelling" in capsys.readouterr().err


def test_texts_with_labels(read):
    data = read('Text,Label\n"one, two\nthree, four",007\n\'=1+1,b\n', "t.csv")
    assert (data.kind, [row[:2] for row in data.all]) == (
        TEXT_CLASSES,
        [("one, two\nthree, four", "007"), ("=1+1", "b")],
    )
    data = read(lines({"text": "'=' is a sign", "labels": ["b", "a"]}))
    assert (data.kind, data.all[0][:2]) == (TEXT_LABELS, ("'=' is a sign", ("a", "b")))


def test_a_folder_with_a_table_for_each_split(tmp_path):
    for name in ("train", "validation", "test"):
        (tmp_path / f"{name}.jsonl").write_text(lines({"text": name}))
    (tmp_path / "dataset_info.json").write_text("{}")
    data = read_source(tmp_path)
    assert [part[0].turns[0].text for part in (data.train, data.val, data.test)] == ["train", "validation", "test"]


@pytest.mark.parametrize(
    "row, message",
    [
        ('{"messages": [{"role": "user", "content": "cut', "not valid JSON"),
        (json.dumps(MESSAGES), "each row must be one JSON object"),
        ({"messages": "hello"}, "messages must be a list"),
        ({"messages": ["hello"]}, "message 1 must be an object"),
        ({"messages": [MESSAGES[0], {"role": "asistant", "content": "x"}]}, "message 2 has the role 'asistant'"),
        ({"messages": [{"role": "user"}]}, "the content of message 1 must be text"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "message 1 has a part that is not text"),
        ({"messages": [MESSAGES[0], MESSAGES[1] | {"tool_calls": [{}]}]}, "message 2 has tool_calls"),
        ({"prompt": "x"}, "the completion is missing"),
        ({"answer": "x"}, "the question is missing"),
        ({"text": "\ud83d"}, ".*half a character"),
        ({"mesages": MESSAGES}, "a row needs messages"),
    ],
)
def test_a_malformed_row_is_named_by_its_line(row, message, read):
    good = lines({"messages": MESSAGES})
    with pytest.raises(ValueError, match=f"line 3: {message}"):
        read(f"{good}\n\n{row if isinstance(row, str) else json.dumps(row)}\n{good}\n")


@pytest.mark.parametrize(
    "text, message",
    [
        ('text,label\nfine,good\n"so good,good\nawful,bad\nall of 12",good\n', "line 3: a quote is never closed"),
        ("text,label\nfine,good\n,bad\n", "line 3: the text is missing"),
        ("file_name,text\na.png,a cat\n", "must have no file's column"),
        ("text,label\nfine,\n", "line 2: no row has a label"),
        ("question,answer\n,4\n", "fills answer, and a table needs .*question beside answer"),
        (" \n", "has no rows"),
        ("prompt,complition\na,b\n", "no header that names .*prompt beside completion"),
    ],
)
def test_a_doubtful_table_is_refused(text, message, read):
    with pytest.raises(ValueError, match=message):
        read(text, "t.csv")
