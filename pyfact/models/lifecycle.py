"""Putting an adapter into a model, switching it off, and taking it out."""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn

from ..config import Config
from ..nn.binding import Binding
from ..nn.dora import DoraBinding
from ..nn.frozen import weight_of
from ..weights import bits_of
from ..wording import some
from .blocks.fused import FusedBlock
from .blocks.fusion import anchor_gradients
from .discovery.family import Block, find_blocks, package_of
from .loss.head import fuse_losses
from .methods import Attachment, method_of, tokens
from .methods.overlaying import attach_overlays
from .methods.sites import Site
from .state import heads as head_tools
from .state.fingerprint import Fingerprint, fingerprint_of
from .state.guards import add_guards, notice_training
from .state.holder import Holder, find_holder, require_holders
from .state.masters import Rounding
from .state.originals import Originals
from .state.placement import Placement, TokenTable
from .state.records import records_following
from .state.tensors import HOLDER, is_sharded, is_within, parameters_by_path

Model = TypeVar("Model", bound=nn.Module)


@dataclass
class Fitting:
    """An adapter made to fit a model. Making one may raise; attaching it cannot, so no model is left half changed."""

    model: nn.Module
    holder: Holder
    blocks: list[Block]
    attachment: Attachment

    def check_overlays(self, replacements: Mapping[int, Tensor]) -> None:
        """`replacements` are about to take the place of the model's tensors with these ids."""
        for overlay in self.attachment.overlays:
            if reason := overlay.why_not_for(replacements.get(id(overlay.stored), overlay.stored).shape):
                path = next(path for path, module in self.model.named_modules() if module is overlay.module)
                raise ValueError(f"in {path}, {reason}")

    def start_from_backbone(self) -> None:
        """A new adapter's magnitudes and rows are the backbone's, so that the model stays as it was."""
        self.check_overlays({})
        for layer, binding in self.attachment.bindings.items():
            if isinstance(binding, DoraBinding):
                binding.start(weight_of(layer))
        for overlay in self.attachment.overlays:
            overlay.start()

    def attach(self, fingerprint: Fingerprint, extras: Sequence[str] = (), untied: Collection[str] = ()) -> None:
        """`extras` are the paths of further tensors that a load is about to change."""
        model = self.model
        holder = self.holder
        holder.original_labels = head_tools.read_labels(model, holder.head_paths)
        holder.original_problem_type = head_tools.read_problem_type(model, holder.head_paths)
        holder.originals = Originals(model, self.blocks, fingerprint)
        for parameter in model.parameters():
            parameter.requires_grad_(False).grad = None
        with records_following(model):
            holder.originals.keep(model, [*holder.head_paths.values(), *extras], untied)
        for head in holder.heads_of(model).values():
            head_tools.set_trainable(head, True)
        anchor_gradients(holder, self.blocks)
        holder.move_into(model, self.blocks)
        self.attachment.attach()
        attach_overlays(model, holder, self.attachment.overlays)
        fuse_losses(model, holder)
        add_guards(model, holder)
        notice_training(model, holder)


def blocks_to_adapt(model: nn.Module) -> list[Block]:
    if is_sharded(model):
        raise ValueError("this model is sharded: apply or load the adapter first, then call fully_shard")
    if any(package_of(module) == "peft" for module in model.modules()):
        raise ValueError(
            "this model already has a PEFT adapter: load the plain backbone, and give the PEFT folder to "
            "pyfact.load_adapter; or fold it in first, with PEFT's merge_and_unload"
        )
    return find_blocks(model)


def check_unadapted(model: nn.Module, blocks: Sequence[Block]) -> None:
    stand_ins = [value for block in blocks for module in block.module.modules() for value in vars(module).values()]
    if find_holder(model) or any(
        isinstance(getattr(value, "__self__", value), Binding | Site | FusedBlock) for value in stand_ins
    ):
        raise ValueError("this model already has an adapter; load_adapter swaps it, and merge folds it in")


def blocks_beside_head(blocks: list[Block], config: Config) -> list[Block]:
    """Blocks that only the search found give way to a head that is named."""
    named = config.head or ()
    return [b for b in blocks if not (b.is_discovered and any(is_within(b.path, path) for path in named))] or blocks


def fit(
    model: nn.Module,
    blocks: list[Block],
    config: Config,
    placements: Sequence[Placement],
    token_tables: Sequence[TokenTable],
    heads: Mapping[str, str],
) -> Fitting:
    holder = Holder(config, sorted({block.family.name for block in blocks}), placements, token_tables)
    holder.head_paths = dict(heads)
    attachment = method_of(config).bind(model, blocks, holder)
    adapted = {*attachment.bindings, *attachment.sites, *(overlay.module for overlay in attachment.overlays)}
    rows = tokens.bind(model, holder)
    for table, overlay in zip(token_tables, rows, strict=True):
        if overlay.module in adapted:
            raise ValueError(f"{table.path} cannot have both a pair and trained tokens")
    attachment.overlays += rows
    adapted |= {overlay.module for overlay in rows}
    for name, head in holder.heads_of(model).items():
        if isinstance(head, nn.Module) and not adapted.isdisjoint(head.modules()):
            raise ValueError(f"head names {holder.head_paths[name]!r}, which overlaps the adapted layers")
    return Fitting(model, holder, blocks, attachment)


def _write_classes(model: nn.Module, holder: Holder, labels: Sequence[str] | None, problem_type: str | None) -> None:
    head_tools.write_labels(model, holder.head_paths, labels)
    head_tools.write_problem_type(model, holder.head_paths, problem_type)


def _beyond_restoring(model: nn.Module, holder: Holder) -> str | None:
    """With the originals in place: what was changed by hand while it was frozen."""
    if is_sharded(model):
        return None
    changed = fingerprint_of(model, find_blocks(model)).differences(holder.originals.fingerprint)
    paths = list(dict.fromkeys(source.path for source in changed))
    return f"{some(paths)} changed after the adapter went in, and no copy was kept" if paths else None


def detach(model: nn.Module, holder: Holder, *, keep_trained: Rounding | None = None) -> None:
    """With `keep_trained`, what has trained stays, and is rounded to the model's dtype by that function."""
    if keep_trained is None:
        holder.originals.put_back(model, holder.masters)
        holder.masters.release()
        _write_classes(model, holder, holder.original_labels, holder.original_problem_type)
    else:
        holder.masters.release(keep_trained)
    holder.undo()
    delattr(model.get_submodule(holder.host_path), HOLDER)
    for path, parameter in parameters_by_path(model).items():
        parameter.requires_grad_(path in holder.originals.was_trainable and not bits_of(parameter))


def remove_adapter(model: Model) -> Model:
    """Discards the adapter and its head, and leaves the model as it was before `apply`."""
    for root, holder in require_holders(model).values():
        detach(root, holder)
        if reason := _beyond_restoring(root, holder):
            warnings.warn(f"the adapter is gone, but this is not quite the backbone: {reason}", stacklevel=2)
    return model


@contextmanager
def switched_off(root: nn.Module, holder: Holder) -> Iterator[None]:
    labels = head_tools.read_labels(root, holder.head_paths)
    problem_type = head_tools.read_problem_type(root, holder.head_paths)
    holder.switch.on = False
    try:
        with holder.originals.in_place(root, holder.masters):
            _write_classes(root, holder, holder.original_labels, holder.original_problem_type)
            yield
    finally:
        holder.switch.on = True
        _write_classes(root, holder, labels, problem_type)


@contextmanager
def disable_adapter(model: Model) -> Iterator[Model]:
    """Runs the model as it was before `apply`: without the adapter, and with its original head, labels and buffers."""
    with ExitStack() as stack:
        for root, holder in require_holders(model).values():
            if holder.switch.on:
                notice_training(root, holder)
                stack.enter_context(switched_off(root, holder))
                if reason := _beyond_restoring(root, holder):
                    raise ValueError(f"cannot run the model as it was: {reason}")
        yield model
