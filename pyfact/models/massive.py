"""Finds the linears through which a language model writes and erases its massive activations.

Such a model gives its first token a few entries that are hundreds of times any other, whatever that token is. A rounded
weight multiplies its error by them. In SmolLM2-135M, three such linears can take a gradient's cosine from 0.99 to 0.87.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from ..compat.transformers import input_table, is_transformers_model
from .state.holder import find_holders

TOKENS = 8
LEAST_RATIO = 4.0  # of the longest row of a linear's input to the median one


def _token_embedding(model: nn.Module) -> nn.Embedding | None:
    if not is_transformers_model(model) or model.main_input_name != "input_ids":
        return None
    embedding = input_table(model)
    return embedding if isinstance(embedding, nn.Embedding) else None


def _text_towers(root: nn.Module, linears: set[nn.Module]) -> list[tuple[nn.Module, nn.Embedding]]:
    """The innermost models that read tokens, and so need no other input."""
    readers = {module: found for module in root.modules() if (found := _token_embedding(module)) is not None}
    return [
        (model, embedding)
        for model, embedding in readers.items()
        if not linears.isdisjoint(model.modules()) and sum(inner in readers for inner in model.modules()) == 1
    ]


@contextlib.contextmanager
def _as_backbone(root: nn.Module) -> Iterator[None]:
    """In evaluation, and without adapters, so that the answer is the same before `apply` and after it."""
    with contextlib.ExitStack() as undo, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for module in root.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for _, holder in find_holders(root).values():
            undo.callback(holder.switch.set, holder.switch.on)
            holder.switch.on = False
        yield


def massive_linears(
    root: nn.Module, linears: Iterable[nn.Module], on_read: Callable[[Tensor], None]
) -> list[nn.Module]:
    """The most massive first. Each text tower runs once, and `on_read` gets each weight once it has been used."""
    ratios = dict.fromkeys(linears, 0.0)

    def note(linear: nn.Module, args: tuple[Tensor, ...], _: object) -> None:
        on_read(linear.get_parameter("weight"))
        if args and args[0].numel():
            lengths = args[0].float().norm(dim=-1)
            ratios[linear] = max(ratios[linear], float(lengths.max() / lengths.median()))

    for tower, embedding in _text_towers(root, set(ratios)):
        places = torch.arange(1, TOKENS + 1, device=embedding.weight.device)
        ids = places * embedding.num_embeddings // (TOKENS + 2)  # special tokens lie at either end
        with contextlib.ExitStack() as hooks, _as_backbone(root):
            for linear in ratios:
                hooks.enter_context(linear.register_forward_hook(note))
            try:
                tower(input_ids=ids[None])
            except Exception as error:  # a model's code may raise anything for an input that it lacks
                warnings.warn(
                    f"{type(tower).__name__} does not run on tokens alone ({error}), so any of its linears that "
                    "carry massive activations go into int8 too",
                    stacklevel=4,
                )
    return sorted((linear for linear, ratio in ratios.items() if ratio > LEAST_RATIO), key=lambda at: -ratios[at])
