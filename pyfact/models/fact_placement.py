"""Where FacT's factors go."""

import functools
import re
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from ..config import FacTConfig
from ..formats import FORMATS
from ..nn.binding import Binding, shared_factors, slot_factors
from ..nn.fact import FacTAttention, FacTLinear, FacTReadLinear, start_reading, stop_reading
from ..nn.frozen import PLAIN_ATTENTIONS, PLAIN_LINEARS, is_plain, like_weight, shape_of
from .adaptable import lookalikes_in, why_not_adaptable
from .blocks.fused import FusedBlock
from .family import USER_FAMILIES, Block, module_at
from .fusion import fuse
from .holder import Holder
from .readers import Reading, readings_in
from .segments import Linear, Segment

OUTSIDE = "outside"  # in place of a tower, for a PEFT adapter's linears that lie in no block


def key_of(block: Block, name: str) -> str:
    return f"{block.tower}.layer{block.layer}.{name}"


def _check_all_found(field: str, asked: Sequence[str] | None, found: set[str]) -> None:
    if missing := [name for name in asked or () if name not in found]:
        raise ValueError(f"{field} names {', '.join(missing)}, but this model has only {', '.join(sorted(found))}")


def _forward_checking_calls(block: nn.Module, paths: list[str], *args: object, **kwargs: object) -> object:
    """A block's first call: the update of a linear that is neither called nor read would be skipped in silence."""
    if torch.compiler.is_compiling():
        return type(block).forward(block, *args, **kwargs)
    called: set[nn.Module] = set()
    hooks = [block.get_submodule(path).register_forward_pre_hook(lambda layer, _: called.add(layer)) for path in paths]
    try:
        output = type(block).forward(block, *args, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()
    if skipped := [path for path in paths if block.get_submodule(path) not in called]:
        raise RuntimeError(
            f"{type(block).__name__} never called {', '.join(skipped)}, so the update would have no effect. "
            "Make it call the layer, or leave that role out."
        )
    vars(block).pop("forward", None)
    return output


def _check_first_call(holder: Holder, block: Block, paths: list[str]) -> None:
    """A block that runs fused has no need of it: that was checked against its own forward."""
    standing = vars(block.module).get("forward")
    fused = getattr(standing, "__self__", None)
    if standing is None or (isinstance(fused, FusedBlock) and isinstance(fused.description, str)):
        holder.adapted_blocks[block.module] = holder.adapted_blocks[block.module] or str(
            getattr(fused, "description", "")
        )
        holder.override(block.module, "forward", functools.partial(_forward_checking_calls, block.module, paths))


def _listed(reasons: Mapping[str, str]) -> str:
    """Equal layers of many blocks are named once."""
    groups: dict[tuple[str, str], list[str]] = {}
    for path, reason in reasons.items():
        groups.setdefault((re.sub(r"\d+(?=\.)", "", path), reason), []).append(path)
    return "; ".join(
        f"{paths[0]}{f' and {len(paths) - 1} like it' if len(paths) > 1 else ''} ({reason})"
        for (_, reason), paths in groups.items()
    )


class FacTPlacement:
    """Making one gives the holder its factors and checks everything. Only `attach` changes the model."""

    def __init__(self, model: nn.Module, holder: Holder, config: FacTConfig, blocks: Sequence[Block]) -> None:
        _check_all_found("towers", config.towers, {block.tower for block in blocks})
        self.holder, self.config, self.ranks = holder, config, holder.coverage.ranks
        self.blocks = [block for block in blocks if config.towers is None or block.tower in config.towers]
        self.bindings: dict[nn.Module, Binding] = {}
        self.readings: dict[nn.Module, Reading] = {}  # for the layers whose weight a parent may read
        self.attentions: list[nn.Module] = []  # each nn.MultiheadAttention with an adapted projection
        self.left_out: dict[str, str] = {}  # by path, with the reason
        found = {role for block in self.blocks for linear in block.linears for role in linear.roles}
        _check_all_found("roles", config.roles, found)
        for block in self.blocks:
            self._place_block(block)
        for key in self.ranks or ():
            if key.startswith(f"{OUTSIDE}."):
                self._place_outside(model, key)
        if self.left_out and (self.ranks is not None or not self.bindings):
            raise ValueError(f"FacT cannot adapt {_listed(self.left_out)}")

    def _place_block(self, block: Block) -> None:
        readings = readings_in(block.module, [linear.path for linear in block.linears])
        for linear in block.linears:
            layer, segments = block.module.get_submodule(linear.path), self._segments(block, linear)
            chosen = [self._is_chosen(block, linear, segment) for segment in segments]
            if not any(chosen) or layer in self.bindings:
                continue
            if reason := why_not_adaptable(layer, readings.get(linear.path)):
                self.left_out[f"{block.path}.{linear.path}"] = reason
                continue
            self.holder.adapted_blocks[block.module] = None if self.config.fuse_blocks else "fuse_blocks is off"
            keys = [key_of(block, s.name) if is_chosen else None for s, is_chosen in zip(segments, chosen, strict=True)]
            self._bind(layer, f"{block.tower}.stage{block.stage}", block.width, keys, [s.width for s in segments])
            self._note_readers(block.module, linear.path, readings.get(linear.path))
        if self.config.roles is None and self.ranks is None and block.family not in USER_FAMILIES:
            self.left_out |= {f"{block.path}.{path}": what for path, what in lookalikes_in(block.module).items()}

    def _place_outside(self, model: nn.Module, key: str) -> None:
        path = key.removeprefix(f"{OUTSIDE}.")
        layer = module_at(model, path)
        if layer is None:
            raise ValueError(f"it adapts {path}, which this model does not have")
        parent, _, name = path.rpartition(".")
        reading = readings_in(model.get_submodule(parent), [name]).get(name)
        if reason := why_not_adaptable(layer, reading):
            self.left_out[path] = reason
            return
        rows, columns = shape_of(layer)
        self._bind(layer, f"{OUTSIDE}_shared", columns, [key], [rows])
        self._note_readers(model.get_submodule(parent), name, reading)

    def _segments(self, block: Block, linear: Linear) -> Sequence[Segment]:
        roles = self.config.roles
        is_whole = roles is None or set(linear.roles) <= set(roles)
        if is_whole and not FORMATS[self.config.format].cuts_fused_linears:
            return [Segment(linear.name, linear.roles, sum(segment.width for segment in linear.segments))]
        if linear.is_guessed and not is_whole and set(linear.roles) & set(roles or ()):
            warnings.warn(
                f"{type(block.module).__name__}.{linear.path} is taken to have equal parts; if it has not, give its "
                "Family a dict of the roles' widths",
                stacklevel=2,
            )
        return linear.segments

    def _is_chosen(self, block: Block, linear: Linear, segment: Segment) -> bool:
        if self.ranks is not None:
            return key_of(block, segment.name) in self.ranks
        if self.config.roles is None:
            return True
        asked = [role in self.config.roles for role in segment.roles]
        if any(asked) and not all(asked):
            raise ValueError(
                f"{block.path}.{linear.path} holds {', '.join(segment.roles)} in rows that cannot be told apart: "
                "name all of them in roles, or none"
            )
        return any(asked)

    def _bind(self, layer: nn.Module, stage: str, block: int, keys: Sequence[str | None], widths: list[int]) -> None:
        holder, config, like, columns = self.holder, self.config, like_weight(layer), shape_of(layer)[1]
        shared = holder.add(stage, shared_factors(config, block, like))
        slots = [
            holder.add(key, slot_factors(config, block, (width, columns), like, (self.ranks or {}).get(key)))
            if key
            else None
            for key, width in zip(keys, widths, strict=True)
        ]
        self.bindings[layer] = Binding(config, block, shared, slots, tuple(widths), holder.switch)

    def _note_readers(self, owner: nn.Module, path: str, reading: Reading | None) -> None:
        layer, parent = owner.get_submodule(path), owner.get_submodule(path.rpartition(".")[0])
        if reading is not None and type(layer) in (*PLAIN_LINEARS, *PLAIN_ATTENTIONS):
            self.readings[layer] = reading
        self.attentions += [module for module in (layer, parent) if type(module) in PLAIN_ATTENTIONS]

    def _rebind(self, layer: nn.Module, binding: Binding) -> None:
        holder = self.holder
        holder.override(layer, "binding", binding)
        if not is_plain(layer):
            holder.hooks.append(layer.register_forward_hook(binding.after_forward, prepend=True, with_kwargs=True))
        elif isinstance(layer, nn.Linear):
            holder.reclass(layer, FacTReadLinear if layer in self.readings else FacTLinear)
        else:
            holder.override(layer, "forward", functools.partial(binding.conv1d_forward, layer))

    def attach(self) -> None:
        holder = self.holder
        for attention in dict.fromkeys(self.attentions):
            holder.override(attention, "binding", self.bindings.get(attention))
            holder.reclass(attention, FacTAttention)
        for layer, binding in self.bindings.items():
            if layer not in self.attentions:
                self._rebind(layer, binding)
        holder.bindings = dict(self.bindings)
        for reader in dict.fromkeys(module for reading in self.readings.values() for module in reading.readers):
            holder.hooks.append(reader.register_forward_pre_hook(start_reading))
            holder.hooks.append(reader.register_forward_hook(stop_reading, always_call=True))
        adapted = [block for block in self.blocks if block.module in holder.adapted_blocks]
        if self.config.fuse_blocks:
            fuse(holder, adapted)
        for block in adapted:
            if block.layer == 0 and block.family in USER_FAMILIES:
                _check_first_call(holder, block, self._always_called(block))
            for ancestor in block.ancestors:
                if isinstance(ancestor, nn.TransformerEncoder):  # its nested tensors reach no layer of ours
                    holder.override(ancestor, "use_nested_tensor", False)
        if self.left_out:
            warnings.warn(f"FacT cannot adapt {_listed(self.left_out)}", stacklevel=4)

    def _always_called(self, block: Block) -> list[str]:
        layers = {
            linear.path: block.module.get_submodule(linear.path)
            for linear in block.linears
            if not linear.roles[0].startswith("cross_")
        }
        return [path for path, layer in layers.items() if layer in self.bindings and layer not in self.readings]
