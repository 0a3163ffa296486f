"""What runs, block by block, on given inputs."""

import copy
import itertools
import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from .. import backends, checks, routes
from ..compat.modules import parameter_table
from ..compat.trees import tree_leaves
from ..weights import called
from ..weights.int8 import Int8Weight
from .blocks.outcomes import Outcome, listener
from .discovery.family import Block, find_blocks
from .discovery.layouts import OwnAttention
from .loss.pending import SUBJECT as LOSS
from .state.holder import Holder, require_holder, unwrap

REST = "the rest"  # the part that stands for all of an unfused block but its adapted layers


@dataclass(frozen=True)
class PartReport:
    name: str  # a module's path from its block, or a word such as "attention"
    backend: str  # whose code ran it; "torch" for the model's own or torch's
    reason: str | None = None  # why no kernel of ours ran it
    codec: str | None = None  # how its weight is stored, if that is quantised and ran inside the node
    is_dequantised: bool = False  # for its product; otherwise such a weight was multiplied as it is stored


@dataclass(frozen=True)
class BlockReport:
    name: str
    backend: str  # that of its adapted layers; "torch" if it has none
    fused: bool
    reason: str | None = None  # why it is not fused
    parts: tuple[PartReport, ...] = ()


@dataclass(frozen=True)
class Report:
    trainable: int
    total: int
    blocks: list[BlockReport]
    loss: PartReport | None = None  # if the model has a head over a vocabulary, and was given labels

    def summary(self) -> str:
        """One line, with the first reason if any block is not fused."""
        fused, unfused = [b for b in self.blocks if b.fused], [b for b in self.blocks if not b.fused]
        where = f" on {' and '.join(sorted({block.backend for block in fused}))}" if fused else ""
        why = f"; {unfused[0].name} is not: {unfused[0].reason}" if unfused else ""
        return f"{len(fused)} of {len(self.blocks)} blocks fused{where}{why}"

    def __str__(self) -> str:
        rows = [("blocks", "back end", "fused")]
        remarks: list[tuple[str, ...]] = [()]
        for (_, backend, reason, own), group in itertools.groupby(
            self.blocks, lambda b: (_stem(b.name), b.backend, b.reason, _remarks(b))
        ):
            names = [block.name for block in group]
            name = names[0] if len(names) == 1 else f"{names[0]}-{names[-1].removeprefix(_stem(names[-1]))}"
            rows.append((name, backend, "yes" if reason is None else f"no: {reason}"))
            remarks.append(own)
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        lines = [f"{self.trainable:,} of {self.total:,} parameters train ({self.trainable / self.total:.2%})"]
        for (name, backend, fused), own in zip(rows, remarks, strict=True):
            lines += [f"{name:{widths[0]}}  {backend:{widths[1]}}  {fused}", *own]
        if (loss := self.loss) is not None:
            fused = f"not fused: {loss.reason}" if loss.backend == routes.TORCH else f"fused on {loss.backend}"
            lines.append(f"{loss.name} are {fused}")
        return "\n".join(lines)


def _remarks(block: BlockReport) -> tuple[str, ...]:
    """A line for each way in which some parts differ from what the block's row says."""
    names: dict[str, list[str]] = {}
    for part in block.parts:
        if part.reason is not None and part.backend != block.backend and part.name != REST:
            names.setdefault(f"{part.backend}: {part.reason}", []).append(part.name)
        elif part.codec is not None:
            dequantised = f"with its {part.codec} weight dequantised in the node"
            how = dequantised if part.is_dequantised else f"multiplied in {part.codec}"
            names.setdefault(f"{part.backend}, {how}", []).append(part.name)
    return tuple(f"  {', '.join(parts)} on {remark}" for remark, parts in names.items())


def _part(route: routes.Route, name: str) -> PartReport:
    if route.op is None:
        return PartReport(name, route.backend, route.reason)
    backend = backends.what_runs_where(route.backend)[route.op]
    reason = f"the {route.backend} back end has no kernel for it" if backend == "reference" else None
    if route.codec == called.CODEC:
        return PartReport(f"the update of {name}", backend, reason)
    is_dequantised = route.codec is not None and route.codec not in backends.load(route.backend).codecs
    return PartReport(name, backend, reason, route.codec, is_dequantised)


def _parts(block: Block, report: BlockReport, taken: list[routes.Route], root: nn.Module) -> tuple[PartReport, ...]:
    names: dict[object, str] = {module: path for path, module in (*root.named_modules(), *block.module.named_modules())}
    names |= {vars(layer)["binding"]: path for path, layer in block.module.named_modules() if "binding" in vars(layer)}
    weights: list[tuple[str, object]] = [
        (path, own) for path, layer in block.module.named_modules() for own in parameter_table(layer).values()
    ]
    names |= {weight.integers: path for path, weight in weights if isinstance(weight, Int8Weight)}
    parts = []
    for route in taken:
        name = route.subject if isinstance(route.subject, str) else names.get(route.subject)
        if name is not None:
            parts.append(_part(route, name))
    if not report.fused and report.backend != "none":
        parts.append(PartReport(REST, routes.TORCH, report.reason))
    elif report.fused and isinstance(layout := block.family.layout, OwnAttention):
        parts.append(PartReport(f"the rest around {layout.mlp}", routes.TORCH, "only its MLP is fused"))
    return tuple(dict.fromkeys(parts))


def _stem(name: str) -> str:
    return re.sub(r"\d+$", "", name)


def _report(
    block: Block, holder: Holder, outcomes: list[Outcome], seen: Tensor | None, dtype: torch.dtype | None
) -> BlockReport:
    reasons = [outcome.reason for outcome in outcomes if outcome.reason]
    if outcomes and not reasons:
        return BlockReport(block.path, str(outcomes[0].backend), True)
    if block.module not in holder.adapted_blocks:
        return BlockReport(block.path, "torch", False, "it has no adapter")
    if seen is None or dtype is None:
        return BlockReport(block.path, "none", False, "these inputs do not reach it")
    backend = backends.choose(holder.op, None, seen.device, dtype) if holder.switch.on else "torch"
    reason = reasons[0] if reasons else holder.adapted_blocks[block.module] or "its forward has been replaced"
    return BlockReport(block.path, backend, False, reason)


def explain(model: nn.Module, /, *args: object, **kwargs: object) -> Report:
    """Calls the model once with these inputs, and reports on each block.

    It changes nothing: random states, buffers and any cache among the inputs stay as they were.
    """
    model, (root, holder) = unwrap(model), require_holder(model)
    blocks = find_blocks(model)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    kwargs = {
        name: copy.deepcopy(value) if hasattr(value, "get_seq_length") else value for name, value in kwargs.items()
    }
    inputs: dict[nn.Module, tuple[Tensor, torch.dtype]] = {}

    taken: dict[nn.Module, list[routes.Route]] = {}

    outside: list[routes.Route] = []

    def leave_block(*_: object) -> None:
        routes.listener.routes = outside

    def note_input(block: nn.Module, given: tuple[object, ...], named: dict[str, object]) -> None:
        x = next(t for t in (*tree_leaves((given, named)), next(block.parameters())) if isinstance(t, Tensor))
        routes.listener.routes = taken.setdefault(block, [])
        inputs[block] = x.new_empty(0), checks.autocast_dtype(x) or x.dtype

    hooks = [block.module.register_forward_pre_hook(note_input, with_kwargs=True) for block in blocks]
    hooks += [block.module.register_forward_hook(leave_block) for block in blocks]
    outcomes: dict[nn.Module, list[Outcome]] = {}
    gpus = {parameter.device.index for parameter in root.parameters() if parameter.is_cuda}
    listener.outcomes = outcomes
    routes.listener.routes = outside
    try:
        with torch.no_grad(), torch.random.fork_rng(gpus), torch.compiler.set_stance("force_eager"):
            model(*args, **kwargs)
    finally:
        listener.outcomes = None
        routes.listener.routes = None
        for hook in hooks:
            hook.remove()
        for buffer, before in buffers:
            buffer.data.copy_(before)
    reports = [_report(b, holder, outcomes.get(b.module, []), *inputs.get(b.module, (None, None))) for b in blocks]
    reports = [
        replace(report, parts=_parts(block, report, taken.get(block.module, []), root))
        for block, report in zip(blocks, reports, strict=True)
    ]
    parameters = list(model.parameters())
    trainable = sum(p.numel() for p in parameters if p.requires_grad)
    loss = next((_part(route, LOSS) for route in reversed(outside) if route.subject == LOSS), None)
    return Report(trainable, sum(p.numel() for p in parameters), reports, loss)
