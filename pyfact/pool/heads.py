"""The parts of heads that are no plain linears: convolutions, norms, embeddings and bare tensors.

Their tensors are stacked, a copy for each sample, and the module runs once under `vmap`.
"""

import torch
from torch import Tensor, nn

from ..compat.modules import buffer_table, parameter_table
from ..compat.trees import tree_flatten, tree_map_only, tree_unflatten
from ..nn.overlays import is_look_up
from .batch import Batch, Split, current
from .rows import Place
from .twin import with_tensors

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Without its children's."""
    both = {**dict(parameter_table(module).items()), **dict(buffer_table(module).items())}
    return {name: t for name, t in both.items() if t is not None}


def joined_path(*steps: str) -> str:
    return ".".join(filter(None, steps))


def stacked(split: Split, path: str, default: Tensor) -> Tensor:
    """The tensor of each share of the rows. One with fewer classes than another gets rows of zeros."""
    if path not in split.stacks:
        tensors = [owner.tensors.get(path, default) for owner in split.owners]
        is_ragged = len({tensor.shape for tensor in tensors}) > 1
        split.stacks[path] = nn.utils.rnn.pad_sequence(tensors, batch_first=True) if is_ragged else torch.stack(tensors)
    return split.stacks[path]


class Owner:
    """Answers another module that reads this one's tensors."""

    def __init__(self, module: nn.Module, place: Place) -> None:
        self.module, self.place = module, place

    def changes(self, batch: Batch, name: str) -> bool:
        return joined_path(self.place.path, name) in batch.changed

    def read(self, batch: Batch, name: str) -> Tensor:
        path, own = joined_path(self.place.path, name), own_tensors(self.module)[name]
        if batch.is_uniform:
            return batch.entries[0].tensors[path]
        if own.dim() < 2 or len(own) != 1:
            Place(path, False).give_up("it is used as one tensor for the whole batch")
        # Such as a class token, which the model would have broadcast over the batch.
        batch.rows.broadcast(self.place)
        batch.touched.add(self.place)
        return batch.probed(stacked(batch.whole, path, own).flatten(0, 1).clone(), batch.whole)


class PartStandIn:
    """Stands in for a childless module of which some adapters have a version of their own."""

    def __init__(self, module: nn.Module, place: Place, update_site: int | None) -> None:
        self.module, self.place, self.own_forward, self.tensors = module, place, module.forward, own_tensors(module)
        self.sites_inside = () if update_site is None else (update_site,)
        vars(module)["forward"] = self.forward

    def forward(self, *args: object, **kwargs: object) -> object:
        batch = current.get()
        paths = {name: joined_path(self.place.path, name) for name in self.tensors}
        paths = {name: path for name, path in paths.items() if batch and path in batch.changed}
        if batch is None or not paths:
            return self.own_forward(*args, **kwargs)
        if batch.uses(*self.sites_inside):
            self.place.give_up("it has both an update and tensors of its own, and its class is no plain linear")
        if batch.is_uniform:
            own = {name: batch.entries[0].tensors[path] for name, path in paths.items()}
            return with_tensors(self.module, own).forward(*args, **kwargs)

        leaves, structure = tree_flatten((args, kwargs))
        x = next((leaf for leaf in leaves if isinstance(leaf, Tensor)), torch.empty(()))
        split = batch.split(self.place, x.shape if x.dim() != 1 else (*x.shape, 1))
        shares = len(split.owners)
        if len(split.swapped(x)) % shares:
            self.place.give_up("its input holds all the samples in one row")
        if is_look_up(self.module) and len(leaves) == 1:
            return split.swapped(batch.probed(self._embedded(split, split.swapped(x)), split))
        if split.tokens_first:
            self.place.give_up("its input has the tokens before the batch")
        mapped = {i: t.unflatten(0, (shares, -1)) for i, t in enumerate(leaves) if _has_rows(t, len(x))}

        def one_share(tensors: dict[str, Tensor], own: dict[int, Tensor]) -> object:
            args, kwargs = tree_unflatten([own.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
            return with_tensors(self.module, tensors).forward(*args, **kwargs)

        stacks = {name: stacked(split, path, self.tensors[name]) for name, path in paths.items()}
        output = torch.vmap(one_share)(stacks, mapped)
        if isinstance(self.module, CONVOLUTIONS) and "weight" in paths:
            self._note_classes(
                batch, [len(o.tensors.get(paths["weight"], self.tensors["weight"])) for o in split.owners]
            )
        return tree_map_only(Tensor, lambda y: batch.probed(y.flatten(0, 1).contiguous(), split), output)

    def _embedded(self, split: Split, ids: Tensor) -> Tensor:
        """A table is too large for each sample to have a copy."""
        path = joined_path(self.place.path, "weight")
        tables = [owner.tensors.get(path, self.tensors["weight"]) for owner in split.owners]
        by_share = ids.reshape(len(tables), -1)
        if ((by_share < 0) | (by_share >= ids.new_tensor([len(table) for table in tables])[:, None])).any():
            raise IndexError(f"an index is out of range in {self.place.path}")
        modules = {id(table): with_tensors(self.module, {"weight": table}) for table in tables}
        rows = [modules[id(table)].forward(own) for table, own in zip(tables, by_share, strict=True)]
        return torch.cat(rows).view(*ids.shape, -1)

    def _note_classes(self, batch: Batch, classes: list[int]) -> None:
        batch.rows.inputs.check_classes(self.place.path, len(self.tensors["weight"]), classes)
        if len(set(classes)) > 1:
            batch.channels = classes


def _has_rows(value: object, rows: int) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0 and len(value) == rows
