"""What a score is taken on: examples that the adapter has not trained on, in this run or an earlier one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..notes import note
from .digests import DIGEST_BYTES, Digests, TrainedOn
from .examples import Item, Listed, Splits, grouped

HELD_OUT = 0.2
_HELD_BELOW = int(HELD_OUT * 256**DIGEST_BYTES).to_bytes(DIGEST_BYTES)
_REASONS = {  # for which a split loses examples
    "train": "training example(s) that are held out",
    "val": "validation example(s) that are trained or tested on",
    "test": "example(s) to score that are trained on",
}


class Overlap(NamedTuple):
    """Of the examples to be scored with those that were trained on."""

    left_out: int
    scored: int  # in spite of it
    is_known: bool

    def as_json(self) -> dict[str, object]:
        return {"trained_left_out": self.left_out, "trained_scored": self.scored if self.is_known else None}

    def warnings(self) -> list[str]:
        if self.scored:
            return [f"{self.scored:,} of the scored examples were trained on, which flatters the score"]
        if not self.is_known:
            return ["not all that the adapter was trained on is recorded, and any of it that is scored flatters it"]
        return []


def _strata(examples: Sequence[Listed]) -> set[object]:
    return {example.stratum for example in examples}


@dataclass
class Holdout:
    digests: Digests
    before: TrainedOn  # by the adapter that is scored, or that the run starts from

    def trained_on(self, data: Splits) -> TrainedOn:
        return self.before.including(map(self.digests.of_example, data.train))

    def _without(self, examples: Sequence[Item], digests: frozenset[bytes]) -> list[Item]:
        return [example for example in examples if self.digests.of_example(example) not in digests]

    def _digests(self, examples: Sequence[Listed]) -> frozenset[bytes]:
        return frozenset(map(self.digests.of_example, examples))

    def _drawn(self, examples: Sequence[Listed], trained: frozenset[bytes]) -> set[bytes]:
        """The contents to hold out. Each draws its own lot, so it keeps its side as the data grows."""
        content_of = self.digests.of_content
        barred = {content_of(example) for example in examples if self.digests.of_example(example) in trained}
        strata = [set(map(content_of, members)) for members in grouped(examples, lambda example: example.stratum)]
        held = {content for contents in strata for content in contents - barred if content < _HELD_BELOW}
        # The lots may put all of a small stratum on one side.
        for contents in strata:
            if held.isdisjoint(contents) and contents - barred:
                held.add(min(contents - barred))
        for contents in strata:
            if contents <= held:
                held.remove(max(contents))
        return held

    def divided(self, data: Splits[Item]) -> Splits[Item]:
        """With about a fifth as test data, unless something is held out already."""
        if not data.held_out:
            held = self._drawn(data.train, self.before.digests) or self._drawn(data.train, frozenset())
            train = [example for example in data.train if self.digests.of_content(example) not in held]
            test = [example for example in data.train if self.digests.of_content(example) in held]
            data = replace(data, train=train, test=test)
        if not (data.train and data.held_out):
            raise ValueError(
                f"{data.source} leaves {len(data.train)} examples to train on and {len(data.held_out)} to evaluate "
                "on; both are needed, and copies stay on one side"
            )
        return data

    def _sparing_held_out(self, data: Splits[Item]) -> Splits[Item]:
        """Where training would take in all that is held out, it gives way, if it can."""
        if self._without(data.held_out, self.trained_on(data).digests):
            return data
        train = self._without(data.train, self._digests(data.held_out) - self.before.digests)
        return replace(data, train=train) if _strata(train) == _strata(data.train) else data

    def apart(self, given: Splits[Item]) -> tuple[Splits[Item], Overlap]:
        """With no example in two splits. If none would be left to score, all are, and the overlap says so."""
        data = self._sparing_held_out(given)
        trained_on = self.trained_on(data)
        fresh = self._without(data.held_out, trained_on.digests)
        scored = fresh or data.held_out
        overlap = Overlap(
            left_out=len(data.held_out) - len(scored),
            scored=len(scored) - len(fresh),
            is_known=trained_on.is_complete,
        )
        if data.test:
            data = replace(data, val=self._without(data.val, trained_on.digests | self._digests(scored)), test=scored)
        else:
            data = replace(data, val=scored)
        for split, reason in _REASONS.items():
            if count := len(getattr(given, split)) - len(getattr(data, split)):
                note(f"left out {count:,} {reason}, themselves or as copies")
        return data, overlap

    def whole(self, data: Splits) -> Overlap:
        """The overlap when nothing is left out."""
        fresh = self._without(data.held_out, self.before.digests)
        return Overlap(left_out=0, scored=len(data.held_out) - len(fresh), is_known=self.before.is_complete)
