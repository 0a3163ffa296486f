"""Question answering with BLIP."""

import re
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from ..data.examples import Row
from ..notes import printable
from ..results.scores import Evaluation, against_chance
from ..run.graphs import Batch
from .blip import LanguageTask
from .task import Runner

MAX_ANSWER_TOKENS = 16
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


class Questions(LanguageTask):
    model_class = "BlipForQuestionAnswering"

    def collate(self, examples: Sequence[Row]) -> Batch:
        return super().collate(examples) | {
            "labels": self.tokenize([row.answer or "" for row in examples])["input_ids"]
        }

    def loss(self, batch: Batch) -> Tensor:
        """Summed over each answer's tokens, so that it does not depend on how a batch is split."""
        tokens = (batch["labels"][:, 1:] != self.tokenizer.pad_token_id).sum()
        return self.video(**batch).loss * tokens / len(batch["labels"])

    def answer(self, batch: Batch) -> list[Answer]:
        inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
        ids, weights = self.video.generate(**inputs, max_new_tokens=MAX_ANSWER_TOKENS, return_weights=True)
        return list(
            zip(self.tokenizer.batch_decode(ids[:, 1:], skip_special_tokens=True), weights.tolist(), strict=True)
        )

    def evaluate(self, runner: Runner[Row], examples: Sequence[Row]) -> Evaluation:
        return self.score(runner.map(self.answer, examples), examples)

    def score(self, answers: Sequence[Answer], examples: Sequence[Row]) -> Evaluation:
        """Chance is to give the commonest answer every time."""
        # The tokenizer drops accents and case, so the expected answer takes the same route.
        as_read = self.tokenizer.backend_tokenizer.normalizer.normalize_str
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
