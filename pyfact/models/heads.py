"""The task head, which trains and is saved with the adapter, and the labels that go with it."""

import copy
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from .family import Block, find, package_of


def find_heads(model: nn.Module, blocks: Sequence[Block], named: Sequence[str] | None) -> dict[str, str]:
    """The path of each head, by the name that it is stored under."""
    if named is not None:
        for path in named:
            if not isinstance(find(model, path), nn.Module):
                raise ValueError(f"head names {path!r}, but {type(model).__name__} has no such module")
            if any(f"{block.path}.".startswith(f"{path}.") or path.startswith(f"{block.path}.") for block in blocks):
                raise ValueError(f"head names {path!r}, which overlaps the transformer's blocks")
        return {path: path for path in named}
    paths: dict[str, str] = {}
    for block in blocks:
        if block.layer:
            continue
        for depth, ancestor in enumerate(block.ancestors):
            # A user's own wrapper does not follow the library's names.
            usual = () if package_of(ancestor) == package_of(block.module) else ("classifier", "head")
            for name in (*block.family.heads, *usual):
                head = ancestor._modules.get(name)
                path = ".".join([*block.path.split(".")[:depth], name])
                if head is not None and list(head.parameters()) and path not in paths.values():
                    paths[path if name in paths else name] = path
    return paths


def head_tensors(heads: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    return {
        f"head.{name}.{key}": tensor
        for name, head in heads.items()
        for key, tensor in head.state_dict(keep_vars=True).items()
    }


def _last_linear(head: nn.Module) -> tuple[str, nn.Linear] | None:
    linears = [(path, module) for path, module in head.named_modules() if isinstance(module, nn.Linear)]
    return linears[-1] if linears else None


def resized(name: str, head: nn.Module, shapes: Mapping[str, Sequence[int]]) -> nn.Module:
    """The head itself, or a copy for the number of classes that `shapes` has."""
    last = _last_linear(head)
    shape = None if last is None else shapes.get(".".join(filter(None, ("head", name, last[0], "weight"))))
    if last is None or shape is None or len(shape) != 2 or shape[1] != last[1].in_features:
        return head
    if shape[0] in (0, last[1].out_features):
        return head
    head = copy.deepcopy(head)
    linear = head.get_submodule(last[0])
    linear.out_features = shape[0]  # type: ignore[assignment]
    for key, old in list(linear.named_parameters(recurse=False)):
        setattr(linear, key, nn.Parameter(old.new_empty(shape[0], *old.shape[1:])))
    return head


def class_count(heads: Mapping[str, nn.Module]) -> int | None:
    counts = {last[1].out_features for last in map(_last_linear, heads.values()) if last is not None}
    return counts.pop() if len(counts) == 1 else None


def _owners(model: nn.Module, paths: Mapping[str, str]) -> list[nn.Module]:
    return [model.get_submodule(path.rpartition(".")[0]) for path in paths.values()]


def read_labels(model: nn.Module, paths: Mapping[str, str]) -> list[str] | None:
    """The class names that a transformers config gives this head."""
    count = class_count({name: model.get_submodule(path) for name, path in paths.items()})
    for owner in _owners(model, paths):
        names = find(owner, "config.id2label")
        if isinstance(names, Mapping) and count and sorted(map(int, names)) == list(range(count)):
            return [str(names[index]) for index in sorted(names, key=int)]
    return None


def install_heads(
    model: nn.Module, paths: Mapping[str, str], heads: Mapping[str, nn.Module], labels: Sequence[str] | None
) -> None:
    """Puts the heads in place, and brings the model's own record of its classes in line with them."""
    count = class_count(heads)
    for name, path in paths.items():
        heads[name].train(model.get_submodule(path).training)
        model.set_submodule(path, heads[name])
    if count is None:
        return
    for owner in _owners(model, paths):
        for attribute in ("num_labels", "num_classes"):
            if isinstance(vars(owner).get(attribute), int):
                setattr(owner, attribute, count)
        config = find(owner, "config")
        if hasattr(config, "id2label") and hasattr(config, "label2id"):
            names = labels or [f"LABEL_{index}" for index in range(count)]
            config.id2label, config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}
