"""A PEFT LoRA folder, in our names."""

import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..compat.transformers import OldNames, input_table
from ..config import FacTConfig
from ..formats.dora import MAGNITUDE
from ..models.discovery.family import Block, find, module_at
from ..models.methods import tokens
from ..models.methods.fact_choice import placement_outside, placements_of
from ..models.state.placement import Placement
from .fields import read_description
from .peft_options import PeftOptions
from .peft_pairs import TENSOR, Pair, PairReader
from .stored import AdapterError, Kept, Stored

DESCRIPTION = "adapter_config.json"
PREFIX = "base_model.model."
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # the rows themselves, in spite of their name
# `bias="all"` writes a saved module's biases again, and a table is written with the rows that its tokens had.
_COPY = re.compile(r"\.(modules_to_save|original_module)\.|\.trainable_tokens_original$")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
_TASK_HEADS = ("classifier", "score", "qa_outputs")


def _tied_to_input(model: nn.Module) -> list[str]:
    """The input embedding's path, and then those of the tables that PEFT knows to be tied to it."""
    table = input_table(model)
    if table is None or not find(model, "config.tie_word_embeddings"):
        return []
    return sorted(tokens.sharing_weight(model, table), key=lambda path: module_at(model, path) is not table)


def _is_same_update(follower: Pair, table: Pair) -> bool:
    """A head that is tied to a table holds its pair transposed, with the scale on the other factor."""
    if follower.parameter is not None:
        return follower.a.equal(table.a) and follower.b.equal(table.b)
    if (follower.a.shape, follower.b.shape) != (table.b.T.shape, table.a.T.shape):
        return False
    probe = torch.arange(follower.a.shape[1], dtype=torch.float64).cos()
    return torch.allclose(follower.b @ (follower.a.double() @ probe), table.a.T.double() @ (table.b.T @ probe))


class _Places:
    """The placement of each pair."""

    def __init__(self, model: nn.Module, blocks: Sequence[Block]) -> None:
        self.model = model
        self.in_blocks = {
            (block.module.get_submodule(linear.path), linear.parameter, placement.rows): placement
            for block in reversed(blocks)
            for linear in (*block.linears, *block.experts)
            for segments in (linear.segments if linear.parameter else (), [linear.whole])
            for placement in placements_of(block, linear, segments)
        }

    def of(self, pair: Pair) -> Placement:
        module = self.model.get_submodule(pair.path)
        outside = placement_outside(pair.path, module, pair.parameter)
        rows = pair.first_row, pair.first_row + pair.b.shape[-2]
        inside = (self.in_blocks.get((module, pair.parameter, own)) for own in (rows, outside.rows))
        placement = next(filter(None, inside), outside)._replace(rank=pair.a.shape[-2])
        if isinstance(module, nn.Embedding):  # the folder may have a longer table too
            return placement._replace(shape=(outside.shape[0], pair.a.shape[1]))
        return placement


@dataclass
class PeftFolder:
    options: PeftOptions
    tensors: dict[str, Tensor]  # by path from the model

    def _module_of(self, key: str) -> str | None:
        """The module that was trained whole, if this tensor is part of one."""
        endings = (*self.options.names("modules_to_save"), *_TASK_HEADS)
        steps = key.split(".")
        owners = [".".join(steps[:depth]) for depth in range(1, len(steps))]
        return next((owner for owner in owners if owner.endswith(endings)), None)

    def _add_rest(self, stored: Stored, rest: Mapping[str, Tensor], names: OldNames, tied: Sequence[str]) -> None:
        """PEFT trains a copy of each saved module. Any other tensor it writes in place, and trains only if a bias."""
        kept: dict[str, Kept] = {}
        trains_table = bool(tied) and self._module_of(f"{tied[0]}.weight") is not None
        for key, tensor in rest.items():
            plain = _WRAPPERS.sub("", key)
            path = names.tensor(plain) or plain
            owner = path.rpartition(".")[0]
            stays_tied = trains_table and owner in tied and self.options.is_on("ensure_weight_tying")
            module = owner if stays_tied else None if plain != key else self._module_of(path)
            stored.tensors[f"head.{path}"] = tensor
            name = module or path
            kept[name] = Kept(name, name, is_head=bool(module), is_tied=stays_tied or not module)
            if module is None and not (path.endswith("bias") and self.options.config.get("bias", "none") != "none"):
                stored.frozen.append(f"head.{path}")
        stored.kept = list(kept.values())

    def _add_pairs(self, stored: Stored, model: nn.Module, blocks: Sequence[Block], pairs: Sequence[Pair]) -> None:
        assert isinstance(stored.config, FacTConfig)
        places = _Places(model, blocks)
        order = {module: index for index, module in enumerate(model.modules())}
        tied = _tied_to_input(model) if self.options.is_on("ensure_weight_tying") else []
        lead = next((pair for pair in pairs if [pair.path] == tied[:1] and pair.magnitude is None), None)
        for pair in sorted(pairs, key=lambda pair: order[model.get_submodule(pair.path)]):
            if lead is not None and pair is not lead and pair.path in tied and _is_same_update(pair, lead):
                stored.placements.append(places.of(lead)._replace(path=pair.path, role=pair.path))
                continue
            placement = places.of(pair)
            stored.placements.append(placement)
            stored.tensors[f"{placement.key}.a"] = pair.a
            stored.tensors[f"{placement.key}.b"] = pair.b / stored.config.multiplier
            if pair.magnitude is not None:
                stored.tensors[f"{placement.key}.{MAGNITUDE}"] = pair.magnitude
            if self.options.start == "mica":
                stored.frozen.append(f"{placement.key}.b")

    def _token_groups(self, model: nn.Module, names: OldNames) -> Iterator[tuple[list[str], list[int], Tensor]]:
        """The paths of the tables that share some rows, the ids of those, and their values."""
        named = [key.removesuffix(TOKEN_ROWS) for key in self.tensors if key.endswith(TOKEN_ROWS)]
        if self.options.is_on("trainable_token_indices") and not named:
            raise ValueError("it has trainable_token_indices, and no rows for them")
        paths = {names.module(name) or name: name for name in named}
        rows = {path: self.tensors[name + TOKEN_ROWS] for path, name in paths.items()}
        tied = _tied_to_input(model)
        stays_tied = bool(tied) and tied[0] in rows and all(rows[tied[0]].equal(rows[p]) for p in tied if p in rows)
        for path, name in paths.items():
            if not isinstance(module_at(model, path), nn.Embedding | nn.Linear):
                raise ValueError(f"it has trained tokens in {path}, which is no table of this model")
            if not (stays_tied and path in tied[1:]):
                yield tied if stays_tied and path == tied[0] else [path], self.options.token_ids(name), rows[path]

    def _stored(self, model: nn.Module, blocks: Sequence[Block]) -> Stored:
        options = self.options
        names = OldNames(model)
        taken = [key for key in self.tensors if TENSOR.fullmatch(key) or _COPY.search(key) or key.endswith(TOKEN_ROWS)]
        rest = {key: tensor for key, tensor in self.tensors.items() if key not in taken}
        if others := [key for key in rest if ".lora_" in key]:
            raise ValueError(f"it holds {others[0]}, which is no part of a pair")
        pairs = PairReader(model, names, options, self.tensors).pairs()
        groups = list(self._token_groups(model, names))
        config = FacTConfig(
            format="dora" if options.is_on("use_dora") else "lora",
            rank=options.rank(""),
            scale=options.scale("") or 1.0,
            dropout=options.config.get("lora_dropout") or 0.0,  # type: ignore[arg-type]
            tokens=[each for _, ids, _ in groups for each in ids],
        )
        stored = Stored(config, {}, token_tables=tokens.keyed([(paths, ids) for paths, ids, _ in groups], model))
        keys = {table.path: table.key for table in stored.token_tables}
        stored.tensors |= {f"{keys[paths[0]]}.rows": rows for paths, _, rows in groups}
        self._add_pairs(stored, model, blocks, pairs)
        self._add_rest(stored, rest, names, _tied_to_input(model))
        return stored

    def for_model(self, model: nn.Module, blocks: Sequence[Block], check_base: bool) -> Stored:
        try:
            return self._stored(model, blocks)
        except (TypeError, re.error) as error:
            raise ValueError(f"its {DESCRIPTION} is wrong: {error}") from error


def _read_tensors(locate: Callable[[str], Path]) -> dict[str, Tensor]:
    try:
        return load_file(locate("adapter_model.safetensors"))
    except FileNotFoundError:
        tensors = torch.load(locate("adapter_model.bin"), map_location="cpu", weights_only=True)
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ValueError("it is no dict of tensors")
    return tensors


def read(locate: Callable[[str], Path]) -> PeftFolder:
    file = locate(DESCRIPTION)
    try:
        options = PeftOptions(read_description(file))
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"cannot read the PEFT adapter {file}: {error}") from error
    try:
        tensors = _read_tensors(locate)
    except (SafetensorError, OSError, pickle.UnpicklingError, RuntimeError, EOFError, ValueError) as error:
        raise AdapterError(
            f"the PEFT adapter {file.parent} has no whole adapter_model.safetensors or adapter_model.bin: {error}"
        ) from error
    return PeftFolder(options, {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()})
