"""What modules and configs say about a model's tensors: sizes and ties. It must follow when we swap a tensor."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ...compat.modules import Convolution, parameter_table
from ...compat.transformers import input_table, is_transformers_model, output_table
from ..discovery.source import names_in_forward
from .tensors import own_modules

_SIZES = ((nn.Linear, "out_features"), (nn.Embedding, "num_embeddings"), (Convolution, "out_channels"))


def _weight_of(table: nn.Module | None) -> Tensor | None:
    return None if table is None else parameter_table(table).get("weight")


def vocabulary_of(model: nn.Module) -> int | None:
    """The number of rows of the first token embedding."""
    for _, module in own_modules(model):
        if isinstance(embedding := input_table(module), nn.Embedding):
            return len(embedding.weight)
    return None


def _sizes(model: nn.Module) -> dict[nn.Module, int]:
    weights = {module: parameter_table(module).get("weight") for _, module in own_modules(model)}
    return {module: len(weight) for module, weight in weights.items() if weight is not None and weight.dim() > 1}


def _embeddings(model: nn.Module) -> dict[nn.Module, tuple[int, bool]]:
    """For each of transformers' models: the length of its input table, and whether its output table is that."""
    found = {}
    for _, module in own_modules(model):
        if is_transformers_model(module) and (inputs := _weight_of(input_table(module))) is not None:
            found[module] = len(inputs), _weight_of(output_table(module)) is inputs
    return found


def _note_tie(model: nn.Module, is_tied: bool) -> None:
    if "tie_word_embeddings" in names_in_forward(model):
        return  # T5's relatives scale their output by this flag
    for config in (model.config, model.config.get_text_config()):  # type: ignore[operator, union-attr]
        if hasattr(config, "tie_word_embeddings"):
            config.tie_word_embeddings = is_tied
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)  # type: ignore[operator]


def _note_vocabulary(model: nn.Module, before: int, now: int) -> None:
    for record in (model, model.config.get_text_config()):  # type: ignore[operator, union-attr]
        if getattr(record, "vocab_size", None) == before:
            record.vocab_size = now


@contextmanager
def records_following(model: nn.Module) -> Iterator[None]:
    sizes = _sizes(model)
    embeddings = _embeddings(model)
    yield
    for module, size in _sizes(model).items():
        for kind, attribute in _SIZES if sizes.get(module, size) != size else ():
            if isinstance(module, kind):
                setattr(module, attribute, size)
    for module, (length, is_tied) in _embeddings(model).items():
        length_before, was_tied = embeddings.get(module, (length, is_tied))
        if length != length_before:
            _note_vocabulary(module, length_before, length)
        if is_tied != was_tied:
            _note_tie(module, is_tied)
