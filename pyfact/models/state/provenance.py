"""Which of a model's tensors its checkpoint cannot give back."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from ...compat import transformers as hf
from ..discovery.family import Block, is_library_model
from .records import vocabulary_of
from .tensors import distinct_tensors, is_within, own_modules, parameters_by_path, rows_cast_from

Rows = Tensor | None  # the indices of some rows, or None for the whole tensor


def _pretrained_models(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost ones that transformers has loaded under a name."""
    found: dict[str, nn.Module] = {}
    for path, module in own_modules(model):
        is_loaded = hf.is_transformers_model(module) and getattr(module, "name_or_path", None)
        if is_loaded and not any(is_within(path, outer) for outer in found):
            found[path] = module
    return found


def _left_at_random(pretrained: nn.Module) -> list[str]:
    """What `from_pretrained` did not find. A copy of the model has lost the marks, and then nothing is known."""
    plain = {path: p for path, p in parameters_by_path(pretrained).items() if type(p) is nn.Parameter and not p.is_meta}
    unmarked = [path for path, parameter in plain.items() if not hf.was_loaded(parameter)]
    return unmarked if len(unmarked) < len(plain) else []


def _around_libraries(model: nn.Module, blocks: Sequence[Block]) -> list[str]:
    """What a user's wrapper adds to a library's model. A model that is all the user's has a checkpoint of its own."""
    if not any(is_library_model(ancestor) for block in blocks for ancestor in block.ancestors):
        return []
    known = [block.path for block in blocks] + [path for path, module in own_modules(model) if is_library_model(module)]
    borrowed = {id(p) for path, p in parameters_by_path(model).items() if any(is_within(path, own) for own in known)}
    return [
        path
        for path, tensor in distinct_tensors(model).items()
        if id(tensor) not in borrowed and not any(is_within(path, own) for own in known)
    ]


def _differing_rows(tensor: Tensor, stored: Tensor) -> Tensor:
    """A row that `stored` does not reach counts."""
    if not tensor.dim():
        return (~rows_cast_from(tensor, stored)).nonzero()[:, 0]
    common = min(len(tensor), len(stored))
    same = torch.zeros(len(tensor), dtype=torch.bool)
    for first in range(0, common, 4096):  # a table may take gigabytes
        rows = slice(first, min(first + 4096, common))
        same[rows] = rows_cast_from(tensor[rows], stored[rows])
    return (~same).nonzero()[:, 0]


class Checkpoint:
    """The files that one model was loaded from. They are opened when first needed, and mapped, not read."""

    def __init__(self, pretrained: nn.Module) -> None:
        self.pretrained = pretrained
        self.files = hf.weight_files(pretrained)

    def read(self) -> dict[str, Tensor]:
        with suppress(FileNotFoundError):
            return {key: tensor for file in self.files for key, tensor in hf.read_weights(Path(file)).items()}
        return {}


def _same_name(key: str, path: str) -> bool:
    """A task model puts its backbone's name in front."""
    return path in (key, key.partition(".")[2]) or key == path.partition(".")[2]


def _counterpart(stored: dict[str, Tensor], path: str, tensor: Tensor) -> Tensor | None:
    """By name, or, since transformers renames as it loads, by its first row."""
    named = [own for key, own in stored.items() if _same_name(key, path) and own.dim() == tensor.dim()]
    if named:
        return named[0]
    alike = [own for own in stored.values() if own.shape == tensor.shape]
    alike += [own for own in stored.values() if own.dim() == 2 == tensor.dim() and own.shape[1] == tensor.shape[1]]
    start = slice(1) if tensor.dim() > 1 else ...
    return next((own for own in alike if rows_cast_from(tensor[start], own[start]).all()), None)


def _added_tokens(checkpoint: Checkpoint | None, path: str, tensor: Tensor) -> dict[str, Rows]:
    """Without the checkpoint's files, its config still tells whether the vocabulary was resized."""
    if checkpoint is None or not any(map(hf.was_loaded, parameters_by_path(checkpoint.pretrained).values())):
        return {}
    size = vocabulary_of(checkpoint.pretrained)
    if (
        size is None
        or size not in tensor.shape
        or (loaded := hf.vocabulary_as_published(checkpoint.pretrained)) == size
    ):
        return {}
    is_table = loaded is not None and tensor.dim() == 2 and len(tensor) == size
    return {path: torch.arange(min(loaded or 0, size), size) if is_table else None}


class Provenance:
    """Made while the model is as it was loaded."""

    def __init__(self, model: nn.Module, blocks: Sequence[Block]) -> None:
        self.checkpoints = {path: Checkpoint(module) for path, module in _pretrained_models(model).items()}
        self.parameters = set(parameters_by_path(model))
        self.unloaded = set(_around_libraries(model, blocks))
        for place, checkpoint in self.checkpoints.items():
            self.unloaded |= {f"{place}.{path}".lstrip(".") for path in _left_at_random(checkpoint.pretrained)}

    def lacking(self, tensors: dict[str, Tensor], changed: set[str]) -> dict[str, Rows]:
        """Of these tensors, what a fresh load would not give. `changed` are known to differ from what was loaded."""
        read = functools.cache(Checkpoint.read)
        found: dict[str, Rows] = {}
        for path, tensor in tensors.items():
            place = next((place for place in self.checkpoints if is_within(path, place)), None)
            checkpoint = None if place is None else self.checkpoints[place]
            is_suspect = path in changed or path in self.unloaded
            if checkpoint is None or not read(checkpoint):
                found |= {path: None} if is_suspect else _added_tokens(checkpoint, path, tensor)
                continue
            stored = _counterpart(read(checkpoint), path.removeprefix(f"{place}."), tensor)
            if stored is None:
                # A buffer that no checkpoint holds is one that the model computes.
                found |= {path: None} if is_suspect or path in self.parameters else {}
            elif stored.shape[1:] != tensor.shape[1:]:
                found[path] = None
            elif len(rows := _differing_rows(tensor, stored)) or stored.shape != tensor.shape:
                found[path] = rows if tensor.dim() == 2 and 2 * len(rows) < len(tensor) else None
        return found
