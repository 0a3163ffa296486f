"""Runs a mixed batch in one piece, and confirms the order of its rows, once, by experiment.

The model runs again on the same input, and wherever an adapter acts, the rows that the layout gives to all samples
but one become NaN. If that sample's result stays free of NaN, it depends on no row that was given to another.
"""

from collections.abc import Mapping

from torch import nn

from . import outputs
from .batch import Batch, current
from .request import Request
from .rows import Holding, Place, Uncertain

# The sets of doubts that an experiment has decided against.
Refuted = set[frozenset[tuple[Place, Holding]]]


class _FirstToken(Exception):
    """Ends `generate` before it draws or streams anything, with the model's output."""


def _stop_if_in_doubt(module: nn.Module, args: object, output: object) -> None:
    batch = current.get()
    if batch is None or not batch.rows.inputs.generates:
        return
    if batch.rows.doubts or batch.stops_at_first_token:
        raise _FirstToken(output)
    batch.rows.is_past_first_token = True


def prepare(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "prepare_inputs_for_generation"):
            module.register_forward_hook(_stop_if_in_doubt)


def _run(request: Request, batch: Batch, kwargs: Mapping[str, object]) -> object:
    try:
        return request.run(batch, request.inputs.args, kwargs)
    except _FirstToken as stopped:
        return stopped.args[0]
    except RuntimeError as error:
        if batch.rows.broadcasting is None:
            raise
        raise Uncertain(batch.rows.broadcasting.path, "its tensor cannot have a row for each sample") from error


def _clean_samples(request: Request, output: object) -> list[int]:
    samples = len(request.entries)
    results = outputs.results_by_sample(output, request.inputs, samples)
    return [index for index in range(samples) if results and not any(r[index].isnan().any() for r in results)]


def _trial(request: Request, flipped: bool, spared: int | None) -> tuple[Batch, list[int]]:
    batch = request.batch(flipped, spared)
    batch.stops_at_first_token = True
    return batch, _clean_samples(request, _run(request, batch, request.trial_keywords()))


def _confirm(request: Request, first: Batch, output: object, refuted: Refuted) -> bool:
    """Whether the run of `first` had its layouts right. If not, the right ones are now known, or this raises."""
    doubts = frozenset(first.rows.doubts)
    place = next(iter(first.rows.doubts))[0]
    for flipped in () if doubts in refuted else (False, True):
        baseline, clean = _trial(request, True, None) if flipped else (first, _clean_samples(request, output))
        if not clean:
            place.give_up("the output has no row free of NaN, by which to check the order of its rows")
        # A wrong layout may spare what a classifier reads of the first sample, or of the last, but not of both.
        if all(index in _trial(request, flipped, index)[1] for index in {clean[0], clean[-1]}):
            baseline.rows.confirm()
            return not flipped
    refuted.add(doubts)
    place.give_up("the rows there, or in a later layer, are not in the samples' order")


def run_gathered(request: Request, refuted: Refuted) -> object:
    """Raises `Uncertain` if it cannot vouch for every row."""
    while True:  # each round confirms a doubt for good, or is the last
        batch = request.batch()
        output = _run(request, batch, request.live_keywords())
        outputs.check_pairs(output, batch)
        if not batch.rows.doubts or (_confirm(request, batch, output, refuted) and not request.inputs.generates):
            outputs.pad_classes(output, batch)
            return output
        request.backup.restore()
