"""A block's description, kept between steps: what one `BlockRun` did is repeated while all that it read holds."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ...compat.attention import attention_settings
from ...executor.recipe import Recipe, Recorder
from .snapshot import TableCopies
from .sublayer import Attending, BlockCall, ModelAttention

MOST_KINDS = 64  # of call, such as shapes. Further ones are described each time, and push none out.


def _kind_of_tensor(tensor: Tensor | None) -> Hashable:
    return None if tensor is None else (type(tensor), tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad)


def _kind_of_attending(attending: Attending | ModelAttention | None) -> Hashable:
    if not isinstance(attending, Attending):
        return attending is None
    return tuple(
        [_kind_of_tensor(field) if isinstance(field, Tensor) else callable(field) or field for field in attending]
    )


def _given(attending: Attending | ModelAttention | None) -> tuple[object, ...]:
    """What is a new object on each call."""
    if not isinstance(attending, Attending):
        return (attending,)
    return attending.mask, attending.ranges, attending.cos, attending.sin, attending.store


class KeptRuns:
    """They hold for one snapshot of the block's modules."""

    def __init__(self, snapshot: TableCopies) -> None:
        self.snapshot = snapshot
        self.seen: set[Hashable] = set()
        self.recipes: dict[Hashable, Recipe | None] = {}  # None for a run that cannot be repeated

    def run(self, describe: Callable[[], Tensor], call: BlockCall, settings: Hashable) -> Tensor:
        """`describe()`, which reads only the call, the snapshot and these settings.

        It is recorded when it comes a second time, so a shape that never returns costs nothing more.
        """
        given = call.hidden, call.states, *_given(call.attending), *_given(call.cross_attending)
        identities = list(map(id, given))
        kind = (
            settings,
            torch.is_grad_enabled(),
            attention_settings(),
            _kind_of_tensor(call.hidden),
            _kind_of_tensor(call.states),
            _kind_of_attending(call.attending),
            _kind_of_attending(call.cross_attending),
            call.rates,
            *map(identities.index, identities),  # which of them are one object
        )
        if (recipe := self.recipes.get(kind)) is not None:
            return recipe(given)
        if kind in self.recipes or len(self.recipes) == MOST_KINDS:
            return describe()
        if kind not in self.seen:
            if len(self.seen) > 16 * MOST_KINDS:
                self.seen.clear()
            self.seen.add(kind)
            return describe()
        result, self.recipes[kind] = Recorder(given, self.snapshot.tensors, call.hidden.device).run(describe)
        return result
