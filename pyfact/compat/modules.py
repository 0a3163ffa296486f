"""The tables inside an `nn.Module`. Its public iterators are slower, skip duplicates, and cannot swap an entry."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as _module

Hooks = dict[int, Callable[..., Any]]

Convolution = nn.modules.conv._ConvNd
CHILDREN = "_modules"
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
CONVERT = "_apply"  # the method through which every cast and move goes
CALL = "_call_impl"  # the method that runs the hooks and `forward`
COMPILED_CALL = "_compiled_call_impl"  # what `module.compile()` puts in its place
COMPILED_MODULE = "_orig_mod"  # the child of what `torch.compile` returns


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def forward_hooks(module: nn.Module) -> Hooks:
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> Hooks:
    return module._forward_pre_hooks


def backward_hooks(owner: nn.Module | Tensor) -> Hooks | None:
    return owner._backward_hooks


def backward_pre_hooks(module: nn.Module) -> Hooks:
    return module._backward_pre_hooks


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Its parameters are then whole only while it runs."""
    return getattr(module, "_is_fsdp_managed_module", False)


def has_one_projection(attention: nn.MultiheadAttention) -> bool:
    """Whether q, k and v are one parameter."""
    return attention._qkv_same_embed_dim


def call_as_written(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    return nn.Module._call_impl(module, *args, **kwargs)


def convert_as_written(module: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool) -> nn.Module:
    return type(module)._apply(module, function, recurse)
