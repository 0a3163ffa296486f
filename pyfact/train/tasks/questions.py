"""Question answering with BLIP."""

import re
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from ..data.examples import Splits
from ..data.records import ANY_MEDIA, Record, tidy
from ..data.tables import Columns
from ..notes import printable
from ..results.printer import Cell, Printer
from ..results.scores import Evaluation, against_chance
from ..settings import Settings
from .blip import BlipTask, ClipFeed, Row
from .feed import Batch
from .runner import Runner
from .task import Inquiry, PredictionForm
from .trained import Trained

USUAL_ANSWER_TOKENS = 16
# The tokenizer puts spaces around each mark, so a number may have them too.
_WORD = re.compile(
    r"(?P<sign>[-\u2212] ?)?"
    r"(?P<whole>\d{1,3}(?: ?, ?\d{3})+(?!\d)|\d+|^(?=\. ?\d))"  # 1,000 or 12, or nothing before .5
    r"(?: ?\. ?(?P<part>\d+))?"
    r"|[^\W\d_]+"
)

Answer = tuple[str, list[float]]  # the text, and the frame weights behind it


def _plain(word: re.Match[str]) -> str:
    if word["whole"] is None:
        return word[0]
    whole, part = re.sub(r"\D", "", word["whole"]) or "0", (word["part"] or "").rstrip("0")
    return "-" * bool(word["sign"]) + whole + f".{part}" * bool(part)


def normalized_answer(answer: str) -> str:
    """Answers are compared without case, punctuation or articles, and numbers by their value."""
    words = list(map(_plain, _WORD.finditer(answer.casefold())))
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words or answer.split())


def _row(record: Record) -> Row:
    return Row(record.media(), tidy(record.text("question")), tidy(record.text("answer")), record.place)


class _QuestionFeed(ClipFeed):
    def collate(self, examples: Sequence[Row], fetched: Sequence[object], training: bool) -> Batch:
        answers = self.tokenize([row.answer or "" for row in examples])
        return super().collate(examples, fetched, training) | {"labels": answers["input_ids"]}


class Questions(BlipTask):
    kind = "questions"
    columns = (Columns(kind, deciding="question", beside=ANY_MEDIA, example=_row),)
    prediction = PredictionForm(
        columns=("file", "question", "answer"), needed=("paths", "question"), optional=("plot",)
    )
    model_class = "BlipForQuestionAnswering"
    feed_class = _QuestionFeed

    def __init__(self, settings: Settings, data: Splits[Row], start: Trained | None = None) -> None:
        super().__init__(settings, data, start)
        earlier = start.record.get("answer_tokens", 0) if start else 0
        taught = (len(self.feed.tokenizer.tokenize(answer or "")) + 1 for answer in {row.answer for row in data.train})
        self.answer_tokens = max(USUAL_ANSWER_TOKENS, earlier, *taught)  # no answer that it has learnt is cut short

    def record(self) -> dict[str, object]:
        return super().record() | {"answer_tokens": self.answer_tokens}

    def loss(self, batch: Batch) -> Tensor:
        """Summed over each answer's tokens, so that it does not depend on how a batch is split."""
        tokens = (batch["labels"][:, 1:] != self.feed.tokenizer.pad_token_id).sum()
        return self.video(**batch).loss * tokens / len(batch["labels"])

    def answer(self, batch: Batch) -> list[Answer]:
        inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
        ids, weights = self.video.generate(**inputs, max_new_tokens=self.answer_tokens, return_weights=True)
        texts = self.feed.tokenizer.batch_decode(ids[:, 1:], skip_special_tokens=True)
        return list(zip(texts, weights.tolist(), strict=True))

    def readings(self, clip: Tensor, tokens: Batch) -> list[tuple[Cell, list[float]]]:
        return list(self.answer({"pixel_values": clip.expand(len(tokens["input_ids"]), *clip.shape[1:]), **tokens}))

    def predict(self, request: Inquiry, printer: Printer) -> None:
        self.read(request, request.question, printer)

    def evaluate(self, runner: Runner[Row], examples: Sequence[Row]) -> Evaluation:
        return self.score(runner.map(self.answer, examples), examples)

    def score(self, answers: Sequence[Answer], examples: Sequence[Row]) -> Evaluation:
        """Chance is to give the commonest answer every time."""
        # The tokenizer drops accents and case, so the expected answer takes the same route.
        as_read = self.feed.tokenizer.backend_tokenizer.normalizer.normalize_str
        wanted = [normalized_answer(as_read(row.answer or "")) for row in examples]
        wrong: list[dict[str, object]] = [
            {"file": printable(row.media), "question": row.text, "answer": row.answer, "predicted": given}
            for row, (given, _), right in zip(examples, answers, wanted, strict=True)
            if not right or normalized_answer(given) != right
        ]
        total = len(examples)
        accuracy, chance = (total - len(wrong)) / total, max(Counter(wanted).values()) / total
        return Evaluation(
            {"accuracy": accuracy}, against_chance(accuracy, chance, chance * (1 - chance) / total), wrong
        )
