"""Finds the activation checkpoints around the running code, so that a first run can leave notes for its recomputation.

torch has no interface for this. A reentrant checkpoint is an `autograd.Function`, and its `ctx` is there in both runs.
A non-reentrant one is a record that its saved-tensor hooks refer to. Notes lie on those objects, so they reach
whichever thread recomputes, and are freed with the graph.
"""

import inspect
import weakref
from collections.abc import Iterator

import torch
from torch.autograd.function import Function, FunctionCtx
from torch.utils.checkpoint import _CheckpointFrame

Notes = dict[object, object]


def _notes_of(checkpoint: object) -> Notes:
    return vars(checkpoint).setdefault("_pyfact_notes", {})


def _held_by_saved_tensor_hooks() -> list[object]:
    """What the hooks close over, innermost first. torch shows only the top of their stack."""
    stack = []
    while hooks := torch._C._autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        torch._C._autograd._push_saved_tensors_default_hooks(*hooks)
    packs = [inspect.unwrap(pack) for pack, _ in stack]
    ours = [pack for pack in packs if getattr(pack, "__module__", None) == _CheckpointFrame.__module__]
    return [cell.cell_contents for pack in ours for cell in pack.__closure__ or ()]


def _contexts_in_forward() -> Iterator[FunctionCtx]:
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():  # a Function's forward turns it off
        return
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        # Reading a frame's locals keeps them alive, so those of modules are left alone.
        if code.co_name == "forward" and code.co_argcount and (first := code.co_varnames[0]) != "self":
            context = frame.f_locals.get(first)
            if isinstance(context, FunctionCtx):
                yield context
        frame = frame.f_back


def in_first_run() -> list[Notes]:
    """The notes of each checkpoint that is running its function for the first time."""
    records = [held for held in _held_by_saved_tensor_hooks() if isinstance(held, _CheckpointFrame)]
    return [_notes_of(checkpoint) for checkpoint in (*records, *_contexts_in_forward())]


def being_recomputed() -> Notes | None:
    """The notes of the innermost checkpoint that is running its function again."""
    for held in _held_by_saved_tensor_hooks():
        if isinstance(held, weakref.ref) and isinstance(record := held(), _CheckpointFrame):
            return _notes_of(record)
    node = torch._C._current_autograd_node()
    function = getattr(node, "_forward_cls", None)
    had_context = function is not None and function.setup_context is Function.setup_context
    return _notes_of(node) if had_context else None
