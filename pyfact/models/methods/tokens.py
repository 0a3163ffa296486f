"""`tokens=`: which tables have rows that train. It goes with any method."""

from collections.abc import Sequence

from torch import nn

from ...compat.modules import parameter_table
from ...compat.transformers import input_table, output_table
from ...nn.frozen import like_weight
from ...nn.overlays import RowOverlay, TokenRows
from ..discovery.family import module_at
from ..state.holder import Holder
from ..state.placement import TokenTable
from .adaptable import why_no_overlay


def _vocabulary(table: nn.Module) -> int:
    return table.num_embeddings if isinstance(table, nn.Embedding) else table.out_features  # type: ignore[return-value]


def sharing_weight(model: nn.Module, table: nn.Module) -> list[str]:
    """The paths of the embeddings and heads that have this one's weight, with its own."""
    weight = parameter_table(table).get("weight")
    tables = {path: m for path, m in model.named_modules() if isinstance(m, nn.Embedding | nn.Linear)}
    return [path for path, m in tables.items() if m is table or parameter_table(m).get("weight", m) is weight]


def keyed(groups: Sequence[tuple[Sequence[str], Sequence[int]]], model: nn.Module) -> list[TokenTable]:
    """Each group is the paths that share one table, and its ids."""
    tables: list[TokenTable] = []
    for paths, ids in groups:
        is_embedding = any(isinstance(module_at(model, path), nn.Embedding) for path in paths)
        stem = f"tokens.{'embedding' if is_embedding else 'head'}"
        earlier = len({table.key for table in tables if table.key.startswith(stem)})
        tables += [TokenTable(f"{stem}_{earlier + 1}" if earlier else stem, path, tuple(ids)) for path in paths]
    return tables


def choose(model: nn.Module, ids: Sequence[int] | None) -> list[TokenTable]:
    """Every embedding and LM head over the vocabulary of the first embedding."""
    if not ids:
        return []
    inputs = [table for table in map(input_table, model.modules()) if isinstance(table, nn.Embedding)]
    if not inputs:
        raise ValueError(
            f"tokens needs an embedding of tokens, and no get_input_embeddings() in this {type(model).__name__} gives "
            "an nn.Embedding"
        )
    heads = [table for table in map(output_table, model.modules()) if isinstance(table, nn.Linear)]
    tables = [table for table in dict.fromkeys([*inputs, *heads]) if _vocabulary(table) == _vocabulary(inputs[0])]
    groups = dict.fromkeys(tuple(sharing_weight(model, table)) for table in tables)
    return keyed([(paths, ids) for paths in groups], model)


def locate(model: nn.Module, stored: Sequence[TokenTable], ids: Sequence[int] | None) -> list[TokenTable]:
    """Where a path is gone, as under another task model, the tables are chosen as for a new adapter."""
    if all(isinstance(module_at(model, table.path), nn.Embedding | nn.Linear) for table in stored):
        return list(stored)
    in_order = {table.key: table.ids for table in stored}  # of the rows, which a PEFT folder does not sort
    return [table._replace(ids=in_order.get(table.key, table.ids)) for table in choose(model, ids)]


def bind(model: nn.Module, holder: Holder) -> list[RowOverlay]:
    overlays = []
    for table in holder.token_tables:
        module = model.get_submodule(table.path)
        if reason := why_no_overlay(module, "weight"):
            raise ValueError(f"tokens cannot train in {table.path}: {reason}")
        rows = TokenRows(like_weight(module), table.ids, module.get_parameter("weight").shape[1])
        overlays.append(RowOverlay(module, "weight", holder.switch, holder.add(table.key, rows)))
    return overlays
