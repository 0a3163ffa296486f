"""Confirms a doubtful layout of rows, once, by experiment.

The model runs again on the same input, and wherever an adapter acts, the rows that the layout gives to all samples
but one become NaN. If that sample's result stays free of NaN, it depends on no row that was given to another.
"""

from collections.abc import Callable, Mapping

from torch import nn

from .batch import Batch, current
from .outputs import results_by_sample
from .rows import Rows

# A second run must not add to these, and can do without them.
CACHES = ("past_key_values", "cache_params", "streamer")
_ABOUT_THE_CACHE = ("attention_mask", "decoder_attention_mask", "position_ids", "cache_position")

Run = Callable[[Batch, Mapping[str, object]], object]


class _FirstToken(Exception):
    """Ends `generate`, with the model's output."""


def _stop_if_asked(module: nn.Module, args: object, output: object) -> None:
    if (batch := current.get()) and batch.stops_at_first_token:
        raise _FirstToken(output)


def prepare(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "prepare_inputs_for_generation"):
            module.register_forward_hook(_stop_if_asked)


def _without_cache(kwargs: Mapping[str, object]) -> dict[str, object]:
    has_past = any(kwargs.get(name) is not None for name in CACHES[:2])
    return {name: value for name, value in kwargs.items() if name not in CACHES + _ABOUT_THE_CACHE * has_past}


def _clean_samples(run: Run, batch: Batch, kwargs: Mapping[str, object]) -> list[int]:
    batch.stops_at_first_token = batch.rows.generates
    try:
        output = run(batch, kwargs)
    except _FirstToken as stopped:
        output = stopped.args[0]
    results = results_by_sample(output, kwargs, len(batch.entries))
    if not results:
        next(iter(batch.rows.doubts))[0].refuse("the output has no row for each sample, by which to check its rows")
    return [index for index in range(len(batch.entries)) if not any(r[index].isnan().any() for r in results)]


def confirm(run: Run, first: Batch, kwargs: Mapping[str, object]) -> bool:
    """Whether the run of `first` had its layouts right. If not, the right ones are now known, or this raises."""
    kwargs, guessed = _without_cache(kwargs), first.rows

    def again(flipped: bool, spared: int | None) -> Batch:
        rows = Rows(guessed.samples, guessed.inputs, guessed.generates, flipped)
        return Batch(first.entries, first.nobody, rows, spared)

    for flipped in (False, True):
        baseline = again(flipped, None)
        clean = _clean_samples(run, baseline, kwargs)
        if not clean:  # every result is NaN already, so none can be told from another
            return True
        # A wrong layout may spare what a classifier reads of the first sample, or of the last, but not of both.
        if all(index in _clean_samples(run, again(flipped, index), kwargs) for index in {clean[0], clean[-1]}):
            # A doubt that came only with a later token is about a layer whose first axis has just been the batch.
            for (place, is_packed), tokens_first in (
                dict.fromkeys(guessed.doubts, False) | baseline.rows.doubts
            ).items():
                place.confirmed[is_packed] = tokens_first
            return all(place.confirmed[is_packed] == guess for (place, is_packed), guess in guessed.doubts.items())
    return next(iter(guessed.doubts))[0].refuse("the rows there, or in a later layer, are not in the samples' order")
