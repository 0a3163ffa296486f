"""The slow way, which is always right: the model runs once for each adapter of the batch."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from . import caches
from .batch import Batch, Entry
from .inputs import ABOUT_TOKENS, PLACEHOLDERS, TOKENS, Inputs
from .joining import Joiner, Portion
from .request import Request
from .rows import MixError, Rows, Uncertain

_BY_SAMPLE = (*TOKENS, *ABOUT_TOKENS, *PLACEHOLDERS, "input_values", "pixel_mask")


def _can_be_cut(inputs: Inputs, samples: int) -> bool:
    """Whether each argument is known to be a setting, or to have a row for each sample."""

    def has_rows(value: object) -> bool:
        return isinstance(value, Tensor) and value.shape[:1] == (samples,)

    def is_understood(name: str, value: object) -> bool:
        if name == "position_ids" and isinstance(value, Tensor) and value.dim() != 2:
            return False
        is_setting = isinstance(value, str | int | float | None) or name in ("generation_config", "streamer")
        return is_setting or (name in _BY_SAMPLE and has_rows(value))

    numbers_its_beams = inputs.copies > 1 and inputs.setting("return_dict_in_generate")
    if inputs.has_media_in_text or inputs.has_pairs or numbers_its_beams or len(inputs.args) > 1:
        return False
    arguments = inputs.kwargs.items()
    return samples in inputs.sizes and all(map(has_rows, inputs.args)) and all(is_understood(*a) for a in arguments)


class _Prompt:
    """A streamer that notes the prompt, which comes first."""

    tokens: Tensor | None = None

    def put(self, tokens: Tensor) -> None:
        if self.tokens is None:
            self.tokens = tokens

    def end(self) -> None:
        pass


def _run_one(request: Request, entry: Entry, kwargs: Mapping[str, object], rows: Sequence[int] | None) -> object:
    def cut(value: object) -> object:
        return value[list(rows)] if rows is not None and isinstance(value, Tensor) else value

    batch = Batch([entry], request.nobody, Rows(1, request.inputs))
    return request.run(batch, [*map(cut, request.inputs.args)], {name: cut(value) for name, value in kwargs.items()})


def _stream(streamer: Any, prompt: Tensor, output: Any) -> None:
    sequences = output if isinstance(output, Tensor) else output["sequences"]
    streamer.put(prompt)
    for tokens in sequences[:, prompt.shape[1] :].cpu().unbind(1):
        streamer.put(tokens)
    streamer.end()


def run_apart(request: Request, why: Uncertain) -> object:
    """Each adapter gets its rows of the inputs if those are known, or else all, and gives its rows of the output."""
    if request.relay is not None and request.relay.has_begun:
        raise MixError(f"tokens have been streamed, and the call would have to start again, because {why}")
    request.backup.restore()
    inputs = request.inputs
    total = len(request.entries)
    is_cut = _can_be_cut(inputs, total)
    wants_tuple = inputs.kwargs.get("return_dict") is False  # outputs are told apart by their names
    portions = []
    runs: list[dict[str, Any]] = []
    results = []
    for entry in dict.fromkeys(request.entries):
        samples = [index for index, own in enumerate(request.entries) if own is entry]
        kwargs = request.trial_keywords()
        if wants_tuple:
            kwargs["return_dict"] = True
        if request.streamer is not None:
            kwargs["streamer"] = _Prompt()
        if is_cut:
            # Whisper ignores the mask of a batch of one, and would transcribe its padding.
            taken = samples * 2 if inputs.generates and len(samples) == 1 else samples
            portions.append(Portion(samples=samples, rows=range(len(samples)), size=len(taken)))
        else:
            taken = None
            portions.append(Portion(samples=samples, rows=samples, size=total))
        results.append(_run_one(request, entry, kwargs, taken))
        runs.append(kwargs)

    joiner = Joiner(portions, inputs, why)
    for name, given in request.backup.given.items():
        filled = [kwargs[name] for kwargs in runs]
        # After runs of unequal lengths the cache stays a prefix of every row, from which `generate` can go on.
        if (joined := joiner.cache(filled, is_required=not inputs.generates)) is not None:
            caches.overwrite(given, joined)
        joiner.known[id(filled[0])] = given
    output: Any = joiner.output(results)
    if request.streamer is not None:
        _stream(request.streamer, joiner.output([kwargs["streamer"].tokens for kwargs in runs]), output)
    return output.to_tuple() if wants_tuple and hasattr(output, "to_tuple") else output
