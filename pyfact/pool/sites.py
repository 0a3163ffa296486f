"""Numbers the places in a model where an adapter can act, and turns a fitted adapter into an `Entry` for them."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..calls.bank import Bank, Down, Steps, steps_of
from ..checkpoints.fitting import Backbone, Fitted
from ..compat.modules import Convolution, child_table
from ..models.blocks.fused import description_for, host_path
from ..models.blocks.fusion import spare_unread_tokens
from ..models.discovery.family import Block, find_blocks
from ..models.methods.uniadapter import layout_for
from ..models.state import heads as head_tools
from ..nn.dora import DoraBinding
from ..nn.frozen import is_conv1d, is_linear, is_plain, like_weight, shape_of, stored_weight, weight_of
from ..nn.overlays import Overlay, PairOverlay
from ..ops.factored import bands_of_each
from ..weights import bits_of
from . import reads
from .batch import Entry
from .blocks import MixedBlock
from .branches import MixedBranches, key_value_steps
from .heads import Owner, PartStandIn, joined_path, own_tensors
from .linears import LinearStandIn
from .overlays import BareParameters
from .rows import Place, media_modules

# It readies a module of the pool's model for an adapter. It cannot fail, and may be repeated.
Opening = Callable[[], None]


@dataclass
class _Draft:
    steps: dict[int, Steps] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    openings: list[Opening] = field(default_factory=list)


class Sites:
    """`model` is a twin of the backbone's, and gets the stand-ins."""

    def __init__(self, backbone: Backbone, model: nn.Module) -> None:
        self.model, self.twins = model, dict(zip(backbone.model.modules(), model.modules(), strict=True))
        media, numbers, blocks = media_modules(model), itertools.count(), find_blocks(model)
        self.places = {module: Place(path, module in media) for path, module in model.named_modules()}
        self.linears = {
            module: LinearStandIn(module, place, next(numbers), next(numbers))
            for module, place in self.places.items()
            if is_linear(module)
        }
        self.branches = {
            block.module: MixedBranches(block, self._place_like(block.module), numbers)
            for block in blocks
            if layout_for(block) is not None
        }
        self.count, self.like = next(numbers), like_weight(blocks[0].first_layer)
        self.opened: set[nn.Module] = set()
        self.with_bare_updates: set[nn.Module] = set()
        self.holders: dict[int, list[tuple[nn.Module, str]]] = {}  # of each tensor, by its id
        for module in self.places:
            for name, tensor in own_tensors(module).items():
                self.holders.setdefault(id(tensor), []).append((module, name))
        self.paths: dict[nn.Module, list[str]] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            self.paths.setdefault(module, []).append(path)
        self.head_paths = backbone.heads
        self.own_heads = head_tools.heads_at(backbone.model, self.head_paths)
        labels = head_tools.read_labels(backbone.model, self.head_paths)
        self.plain = Entry(self._bank({}), {}, None if labels is None else tuple(labels))
        self.blocks = blocks
        self._fuse(blocks)

    def _place_like(self, module: nn.Module) -> Place:
        """A module's output may be laid out otherwise than its input."""
        return Place(self.places[module].path, self.places[module].sees_media)

    def _fuse(self, blocks: list[Block]) -> None:
        last: dict[str, tuple[Block, MixedBlock]] = {}
        for block in blocks:
            host = block.module.get_submodule(host_path(block))
            if description_for(block) is not None and "forward" not in vars(host):
                mixed = MixedBlock(block, self.places[host], self.linears, self.branches.get(block.module))
                vars(host)["forward"], last[block.tower] = mixed.forward, (block, mixed)
            for ancestor in block.ancestors:
                if isinstance(ancestor, nn.TransformerEncoder):  # its nested tensors reach no layer of ours
                    ancestor.use_nested_tensor = False
        spare_unread_tokens(last.values())

    def _bank(self, steps: dict[int, Steps]) -> Bank:
        return Bank(steps, self.count, self.like.device, self.like.dtype)

    @torch.no_grad()
    def entry_for(self, fitted: Fitted) -> tuple[Entry, list[Opening]]:
        """This changes nothing. The entry may be used once the openings have run."""
        assert fitted.fitting is not None
        draft = _Draft()
        attachment = fitted.fitting.attachment
        for block, site in attachment.sites.items():
            branches = self.branches[self.twins[block]]
            draft.openings.append(functools.partial(branches.open, branches.take(site, draft.steps, draft.tensors)))
        for layer, key_value in attachment.key_value_sites.items():
            self._add_update(draft, layer, key_value_steps(key_value.adapter))
        for layer, binding in attachment.bindings.items():
            updates = binding.updates(binding.adapted)
            shares = bands_of_each(updates, binding.bands())
            self._add_update(draft, layer, steps_of(updates, shares, shape_of(layer)[1], binding.config.multiplier))
        changes: dict[nn.Module, dict[str, Tensor]] = {}
        for module, name, tensor in self._head_tensors(fitted):
            changes.setdefault(module, {})[name] = tensor.detach()
        for layer, binding in attachment.bindings.items():
            if isinstance(binding, DoraBinding):
                self._add_gains(draft, layer, binding, changes.get(self.twins[layer], {}))
        tables: dict[tuple[object, ...], Tensor] = {}
        for overlay in attachment.overlays:
            self._add_overlay(draft, overlay, changes, tables)
        for module, tensors in changes.items():
            self._add_head(draft, module, tensors)
        return Entry(self._bank(draft.steps), draft.tensors, self._labels(fitted)), draft.openings

    def _add_update(self, draft: _Draft, layer: nn.Module, steps: Steps) -> None:
        linear = self.linears[self.twins[layer]]
        draft.steps[linear.update_site] = steps
        draft.openings.append(functools.partial(linear.open, "has_updates"))

    def _add_gains(self, draft: _Draft, layer: nn.Module, binding: DoraBinding, own: dict[str, Tensor]) -> None:
        """`own` are the layer's tensors of which the adapter has its own version."""
        linear = self.linears[self.twins[layer]]
        weight = own.get(linear.weight_name)
        gain = binding.gains(weight_of(layer) if weight is None else weight.T if is_conv1d(layer) else weight)
        bias = own.get(linear.bias_name, linear.frozen.bias())
        draft.tensors[linear.gain_path] = gain
        draft.tensors[linear.offset_path] = torch.zeros_like(gain) if bias is None else (1 - gain) * bias

    def _add_overlay(
        self,
        draft: _Draft,
        overlay: Overlay,
        changes: dict[nn.Module, dict[str, Tensor]],
        merged: dict[tuple[object, ...], Tensor],
    ) -> None:
        """A table or a convolution becomes the adapter's own, like a head. `merged` has those that are tied, once."""
        module = self.twins[overlay.module]
        own = changes.get(module, {}).get(overlay.name)
        is_bare = not isinstance(module, nn.Embedding | nn.Linear | Convolution)
        if isinstance(overlay, PairOverlay) and is_bare and own is None:
            source = BareParameters(module, self.places[module])
            draft.tensors |= source.tensors_for(overlay.name, overlay.on(overlay.stored))
            draft.openings.append(functools.partial(self._open_bare, source))
            return
        key = id(overlay.stored), *overlay.owners
        if key not in merged:
            merged[key] = overlay.merged((overlay.stored if own is None else own).to(overlay.stored.dtype), seed=0)
        changes.setdefault(module, {})[overlay.name] = merged[key]

    def _open_bare(self, source: BareParameters) -> None:
        if source.module not in self.with_bare_updates:
            self.with_bare_updates.add(source.module)
            reads.intercept(source.module, source)

    def _head_tensors(self, fitted: Fitted) -> Iterator[tuple[nn.Module, str, Tensor]]:
        """Each with the module that holds its original, and with those that are tied to that."""
        for head_path, head in fitted.heads.items():
            for suffix, tensor in head_tools.tensors_of(head).items():
                path, _, name = (head_path + suffix).rpartition(".")
                module = self.model.get_submodule(path)
                if head_path not in fitted.untied:
                    for holder, alias in self.holders[id(own_tensors(module)[name])]:
                        yield holder, alias, tensor
                    continue
                if suffix and (others := [p for p in self.paths[module] if not f"{p}.".startswith(f"{head_path}.")]):
                    raise ValueError(f"it replaces {path} but not {others[0]}, which is the same module")
                yield module, name, tensor

    def _add_head(self, draft: _Draft, module: nn.Module, tensors: dict[str, Tensor]) -> None:
        own, linear = own_tensors(module), self.linears.get(module)
        if linear is not None and not (is_plain(module) or bits_of(stored_weight(module))):
            linear = None  # its class may compute more than a product
        if linear is not None and linear.weight_name in tensors:
            weight, bias = tensors.pop(linear.weight_name), tensors.pop(linear.bias_name, own.get(linear.bias_name))
            draft.steps[linear.head_site] = Steps([Down(weight.T if is_conv1d(module) else weight, bias=bias)])
            draft.openings.append(functools.partial(linear.open, "has_heads"))
        for name, tensor in tensors.items():
            tensor = tensor.to(own[name].dtype)
            if tensor.shape != own[name].shape or not torch.equal(tensor, own[name]):
                draft.tensors[joined_path(self.places[module].path, name)] = tensor
                draft.openings.append(functools.partial(self._open_owner, module, linear is None))
                if linear is not None and name == linear.bias_name:
                    draft.openings.append(functools.partial(linear.open, "has_biases"))

    def _open_owner(self, module: nn.Module, needs_stand_in: bool) -> None:
        if module not in self.opened:
            self.opened.add(module)
            reads.intercept(module, Owner(module, self.places[module]))
            if needs_stand_in and not child_table(module):
                linear = self.linears.get(module)
                PartStandIn(module, self.places[module], None if linear is None else linear.update_site)

    def _labels(self, fitted: Fitted) -> tuple[str, ...] | None:
        """Those that `load_adapter` would leave in the model's config."""
        if fitted.stored.labels:
            return tuple(fitted.stored.labels)
        heads = {name: fitted.heads.get(self.head_paths[name], head) for name, head in self.own_heads.items()}
        counts, own = head_tools.label_counts(heads), self.plain.labels
        return own if own is None or not counts or len(own) in counts else tuple(f"LABEL_{i}" for i in range(counts[0]))
