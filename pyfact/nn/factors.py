"""The modules that own trainable tensors. A shared tensor is registered once; layers refer to its owner."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from ..compat.modules import forward_hooks, parameter_table
from ..numerics import HALVES, sum_dtype


def tensor_of(module: nn.Module, name: str) -> Tensor:
    """`getattr`, without the failed look-up that `nn.Module` makes before it finds a parameter."""
    found = parameter_table(module).get(name)
    return getattr(module, name) if found is None else found


def keeping_fp32(convert: Callable[[Tensor], Tensor], kept: Iterable[Tensor]) -> Callable[[Tensor], Tensor]:
    """A module's cast or move, changed so that it never narrows these tensors or their gradients below fp32."""
    identities = {id(own) for tensor in kept for own in (tensor, tensor.grad if tensor.is_leaf else None)}

    def converted(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        is_narrowed = id(tensor) in identities and result.dtype in HALVES
        return tensor.to(result.device, torch.float32) if is_narrowed else result

    return converted


class Factors(nn.Module):
    """Named tensors, each given as (shape, start). They stay unwritten until `reset_parameters` or a load.

    A start of "zeros" or "ones" fills; a number is the bound of a uniform draw.
    """

    def __init__(self, like: Tensor, **tensors: tuple[Sequence[int], float | str]) -> None:
        super().__init__()
        self.starts = {name: start for name, (_, start) in tensors.items()}
        for name, (shape, _) in tensors.items():
            # An update is too small for half precision to accumulate, so factors are at least fp32.
            empty = torch.empty(tuple(shape), device=like.device, dtype=sum_dtype(like.dtype))
            self.register_parameter(name, nn.Parameter(empty))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Factors":
        return super()._apply(keeping_fp32(fn, self.parameters()), recurse)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors()[name] if "forward" in self.__dict__ else tensor_of(self, name)

    def tensors(self) -> dict[str, Tensor]:
        if "forward" in self.__dict__:  # accelerate brings offloaded tensors in only for a call
            return {name: tensor[0] for name, tensor in self.for_each_sample(torch.empty(1)).items()}
        return {name: tensor_of(self, name) for name in self.starts}

    @property
    def is_tapped(self) -> bool:
        """Opacus finds each sample's gradient from the calls of the module that owns a parameter."""
        return bool(forward_hooks(self)) and torch.is_grad_enabled()

    def forward(self, samples: Tensor) -> Tensor:
        """All the tensors in one row, once for each sample."""
        return torch.cat([tensor_of(self, name).flatten() for name in self.starts]).expand(len(samples), -1)

    def for_each_sample(self, x: Tensor) -> dict[str, Tensor]:
        """The tensors by way of a call, each with x's first axis in front."""
        if not self.starts:
            return {}
        shapes = [tensor_of(self, name).shape for name in self.starts]
        pieces = self(x.new_empty(len(x), 0)).split([math.prod(shape) for shape in shapes], 1)
        return {name: p.unflatten(1, shape) for name, p, shape in zip(self.starts, pieces, shapes, strict=True)}

    def reset_parameters(self) -> None:
        for name, start in self.starts.items():
            if isinstance(start, str):
                nn.init.constant_(self[name], {"zeros": 0, "ones": 1}[start])
            else:
                nn.init.uniform_(self[name], -start, start)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(self[name].shape)}" for name in self.starts)


def initialize(module: nn.Module) -> None:
    for owner in module.modules():
        if isinstance(owner, Factors):
            owner.reset_parameters()
