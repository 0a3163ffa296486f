"""What the tasks on text share."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Self, TypeVar

from transformers import PreTrainedTokenizerBase

from ..data.examples import Item, Listed, Splits
from ..data.records import Record, tidy_prose
from ..data.tables import rows_to_predict
from ..notes import note, some
from ..pretrained.text_models import load_tokenizer
from ..results.printer import Printer
from ..text.tokens import Encoded
from ..threads import tracked
from .feed import Feed
from .task import Task
from .trained import Trained

TOKENS_PER_PASS = 2048
_NOTHING_TO_LEARN = "have nothing to learn from, and are left out"

Asked = TypeVar("Asked")


class TokenFeed(Feed[Item]):
    """Each example is tokenised once."""

    def __init__(self, max_length: int, tokens_per_pass: int | None) -> None:
        self.max_length = max_length
        self.tokens_per_pass = tokens_per_pass or TOKENS_PER_PASS
        self._kept: dict[Hashable, Encoded] = {}

    def __getstate__(self) -> dict[str, object]:
        """A loader's worker is handed the tokens batch by batch."""
        return vars(self) | {"_kept": {}}

    def encode(self, example: Item) -> Encoded:
        raise NotImplementedError

    def said(self, example: Item) -> Hashable:
        """All that decides its tokens."""
        raise NotImplementedError

    def encoded(self, example: Item) -> Encoded:
        said = self.said(example)
        if said not in self._kept:
            self._kept[said] = self.encode(example)
        return self._kept[said]

    def note_remarks(self, examples: Sequence[Item]) -> None:
        places: dict[str, list[str]] = {}
        for example in tracked(examples, len(examples), "tokenising"):
            pieces, remarks = self.encoded(example)
            for remark in remarks + [_NOTHING_TO_LEARN] * (not pieces):
                places.setdefault(remark, []).append(example.place)
        for remark, found in places.items():
            note(f"{len(found):,} of {len(examples):,} rows {remark}: {some(found, 3, '; ')}")

    def readable(self, data: Splits[Item], room: int, skip_bad: bool) -> tuple[Splits[Item], list[str]]:
        self.note_remarks(data.all)
        kept = data.keeping(lambda example: bool(self.encoded(example).pieces))
        if (data.train and not kept.train) or (data.held_out and not kept.held_out):
            rows = "to train on" if data.train and not kept.train else "to score"
            raise ValueError(f"no row {rows} has a reply within its first {self.max_length:,} tokens, in {data.source}")
        empty = [example for example in data.all if not self.encoded(example).pieces]
        return kept, [f"{example.place}: nothing to learn from" for example in empty]

    def reuse(self, other: Self) -> None:
        self._kept = other._kept


def typed(text: str, place: str) -> str:
    """Text from the command line, as a table would give it."""
    if not text.strip():
        raise ValueError(f"{place} is empty")
    if text.encode(errors="replace").decode() != text:
        raise ValueError(f"{place} is not in UTF-8")
    return tidy_prose(text)


def rows_in(
    tables: Sequence[Path], columns: Sequence[str], read: Callable[[Record], Asked], printer: Printer
) -> Iterator[Asked]:
    """What `read` makes of each row. A table or a row that cannot be read is a failure, and the others go on."""
    for table in tables:
        with printer.going_on():
            for record in rows_to_predict(table, columns):
                with printer.going_on():
                    yield read(record)


Said = TypeVar("Said", bound=Listed)


class TextTask(Task[Said]):
    inherited = ("max_length",)
    steps_between_saves = 20

    feed: TokenFeed[Said]
    tokenizer: PreTrainedTokenizerBase

    def load_tokenizer(self, start: Trained | None, **options: object) -> None:
        self._own_tokenizer = start.tokenizer if start else None
        self.tokenizer = load_tokenizer(self._own_tokenizer or str(self.settings.model), **options)

    def describe_input(self) -> str:
        return f"of up to {self.feed.max_length:,} tokens"

    def record(self) -> dict[str, object]:
        return {"tokenizer": self._own_tokenizer}

    def save_processors(self, folder: Path) -> None:
        if self.tokenizer.chat_template:  # of several, the one that was used
            self.tokenizer.chat_template = self.tokenizer.get_chat_template()
        self.tokenizer.save_pretrained(folder)
