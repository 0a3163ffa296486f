"""What a language model learns from: a row of messages, of a prompt and its reply, or of plain text."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from ..notes import excerpt
from .examples import LANGUAGE
from .parsing import Cells, key
from .records import ANY_MEDIA, Record
from .tables import LABEL_COLUMNS, Columns

SYSTEM = "system"
USER = "user"
ASSISTANT = "assistant"
PLAIN = "plain"  # the role of text that nobody says

_CHATS = ("messages", "conversations")
_REPLIES = {"prompt": ("completion", "response"), "question": ("answer",), "instruction": ("output", "response")}
_ROLES = {SYSTEM: SYSTEM, "developer": SYSTEM, USER: USER, "human": USER, ASSISTANT: ASSISTANT, "gpt": ASSISTANT}
_UNTAUGHT = ("tool_calls", "function_call", "reasoning_content", "thinking")


class Turn(NamedTuple):
    role: str
    text: str
    is_learnt: bool = False


class Chat(NamedTuple):
    """Plain text is a chat of one turn."""

    turns: tuple[Turn, ...]
    piece: int | None = None  # of the sequences that its tokens make; None stands for all
    place: str = ""

    @property
    def is_plain(self) -> bool:
        return any(turn.role == PLAIN for turn in self.turns)

    @property
    def content(self) -> str:
        return "\0".join(f"{turn.role}\0{turn.text}" for turn in self.turns)

    @property
    def prompt(self) -> str:
        return ""

    @property
    def stratum(self) -> None:
        return None


def _text_in(record: Record, content: object, name: str) -> str:
    """A message's content is text, or a list of parts."""
    if not isinstance(content, list):
        return record.as_prose(f"the content of {name}", content)
    if not all(isinstance(part, Cells) and isinstance(part.get("text"), str) for part in content):
        raise ValueError(f"{record.place}: {name} has a part that is not text")
    return record.as_prose(name, "".join(part["text"] for part in content))


def _turn(record: Record, message: object, name: str) -> Turn:
    if not isinstance(message, Cells):
        raise ValueError(f"{record.place}: {name} must be an object with a role and content")
    role = message.get("role", message.get("from"))
    if not isinstance(role, str) or key(role) not in _ROLES:
        raise ValueError(f"{record.place}: {name} has the role {excerpt(str(role))}, not system, user or assistant")
    if untaught := [field for field in _UNTAUGHT if message.get(field)]:
        raise ValueError(f"{record.place}: {name} has {untaught[0]}, and only content is trained on; move it there")
    text = _text_in(record, message.get("content", message.get("value")), name)
    role = _ROLES[key(role)]
    return Turn(role, text, is_learnt=role == ASSISTANT and bool(text) and message.get("weight") != 0)


def _messages(record: Record, column: str) -> list[Turn]:
    messages = record.cells[column]
    if isinstance(messages, str):  # as in a cell of a CSV file
        try:
            messages = json.loads(messages, object_pairs_hook=Cells)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{record.place}: {column} must be a list in JSON, not {excerpt(messages)}") from error
    if not isinstance(messages, list):
        raise ValueError(f"{record.place}: {column} must be a list, not {excerpt(str(messages))}")
    return [_turn(record, message, f"message {number}") for number, message in enumerate(messages, 1)]


def _said(record: Record, column: str, role: str) -> list[Turn]:
    """A prompt or its reply, each of which may be a list of messages."""
    if isinstance(record.cells.get(column), list):
        return _messages(record, column)
    text = record.prose(column)
    if column == "instruction" and record.fills("input"):
        text = f"{text}\n\n{record.prose('input')}"
    return [Turn(role, text, is_learnt=role != USER)]


def _system(record: Record) -> list[Turn]:
    return [Turn(SYSTEM, record.prose(SYSTEM))] if record.fills(SYSTEM) else []


def _form(record: Record) -> tuple[str, ...]:
    """The columns in which a row says what it does. A file may mix the forms."""
    pairs = [(asked, reply) for asked, replies in _REPLIES.items() for reply in replies]
    forms = [*((name,) for name in _CHATS), *pairs, ("text",)]
    whole = [form for form in forms if all(name in record.cells for name in form)]
    filled = [form for form in (*whole, *forms) if any(map(record.fills, form))]
    if not (filled or whole):
        raise ValueError(f"{record.place}: a row needs messages, prompt and completion, question and answer, or text")
    return (filled or whole)[0]


def _used(record: Record) -> tuple[str, ...]:
    form = _form(record)
    return form if form == ("text",) else (*form, SYSTEM, *["input"] * ("instruction" in form))


def _turns(record: Record) -> list[Turn]:
    """None is learnt if the row has an empty cell where its reply would be."""
    *asked, answered = _form(record)
    if answered not in record.cells:
        raise ValueError(f"{record.place}: the {answered} is missing")
    if not record.fills(answered):
        return []
    if answered == "text":
        if any(name in record.cells for name in LABEL_COLUMNS):
            raise ValueError(f"{record.place}: no row has a label; to train a language model, take that column out")
        return _said(record, answered, PLAIN)
    if not asked:
        return _system(record) + _messages(record, answered)
    prompt = [turn._replace(is_learnt=False) for turn in _said(record, asked[0], USER)]
    return _system(record) + prompt + _said(record, answered, ASSISTANT)


def _to_learn(record: Record) -> Chat:
    return Chat(tuple(_turns(record)), place=record.place)


def _without_reply(turns: Sequence[Turn]) -> tuple[Turn, ...]:
    return _without_reply(turns[:-1]) if turns and turns[-1].role == ASSISTANT else tuple(turns)


def to_answer(record: Record) -> Chat:
    """What a row asks. A reply that it has already is left out."""
    column = next(filter(record.fills, ASKING), "text")
    turns = _messages(record, column) if column in _CHATS else _said(record, column, USER)
    if not (asked := _without_reply(turns)):
        raise ValueError(f"{record.place}: there is no message to reply to")
    return Chat((*_system(record), *asked), place=record.place)


ASKING = (*_CHATS, *_REPLIES, "text")
CHAT_COLUMNS = tuple(
    Columns(LANGUAGE, name, beside=_REPLIES.get(name, ()), example=_to_learn, without=ANY_MEDIA, used=_used)
    for name in ASKING
)
