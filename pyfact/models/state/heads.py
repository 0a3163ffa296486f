"""The task head, which trains and is saved with the adapter, and the labels that go with it."""

import copy
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from ...compat.modules import buffer_table, child_table, parameter_table
from ...nn.factors import tensor_of
from ...nn.frozen import shape_of, weight_of
from ...weights import bits_of, int8
from ..discovery.family import find

Head = nn.Module | Tensor
Heads = Mapping[str, Head]

_OUTPUT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)
# Beside one of these, a head's other modules do not count classes.
_CLASSIFIERS = (
    *("classifier", "score", "classification_head", "decode_head", "auxiliary_head"),
    *("class_labels_classifier", "class_predictor"),
)
_WITH_NO_OBJECT_CLASS = ("class_labels_classifier", "class_predictor")


def head_at(model: nn.Module, path: str) -> Head | None:
    owner, _, name = path.rpartition(".")
    module = find(model, owner) if owner else model
    if not isinstance(module, nn.Module):
        return None
    return {**child_table(module), **parameter_table(module), **buffer_table(module)}.get(name)


def heads_at(model: nn.Module, paths: Mapping[str, str]) -> dict[str, Head]:
    heads = {name: head_at(model, path) for name, path in paths.items()}
    if missing := [paths[name] for name, head in heads.items() if head is None]:
        raise ValueError(f"this {type(model).__name__} has no {missing[0]}, which is part of the adapter's head")
    return {name: head for name, head in heads.items() if head is not None}


def tensors_of(head: Head) -> dict[str, Tensor]:
    """By what follows the head's own path in theirs."""
    if isinstance(head, Tensor):
        return {"": head}
    return {f".{key}": tensor for key, tensor in head.state_dict(keep_vars=True).items()}


def tensors_by_path(heads: Heads) -> dict[str, Tensor]:
    return {path + key: tensor for path, head in heads.items() for key, tensor in tensors_of(head).items()}


def head_tensors(heads: Heads) -> dict[str, Tensor]:
    """By their names in an adapter's file."""
    return {f"head.{path}": tensor for path, tensor in tensors_by_path(heads).items()}


def parameters_of(head: Head) -> list[nn.Parameter]:
    members = head.parameters() if isinstance(head, nn.Module) else [head]
    return [member for member in members if isinstance(member, nn.Parameter)]


def set_trainable(head: Head, trainable: bool) -> Head:
    for parameter in parameters_of(head):
        if parameter.is_floating_point():
            parameter.requires_grad_(trainable)
    return head


def quantised_layers(head: Head) -> list[nn.Linear]:
    members = head.modules() if isinstance(head, nn.Module) else ()
    return [layer for layer in members if isinstance(layer, nn.Linear) and bits_of(layer.weight)]


def is_quantised(head: Head) -> bool:
    return any(map(bits_of, parameters_of(head)))


def trainable_copy(head: Head) -> Head:
    """Its quantised linears become plain ones."""
    in_int8 = filter(int8.holds, parameters_of(head))
    plain: dict[int, object] = {id(weight): nn.Parameter(weight.dequantize().contiguous()) for weight in in_int8}
    for layer in quantised_layers(head):
        weight = weight_of(layer)
        linear = nn.Linear(layer.in_features, layer.out_features, False, "meta").train(layer.training)
        linear.weight = nn.Parameter(weight.to(weight.dtype if layer.bias is None else layer.bias.dtype).contiguous())
        linear.bias, plain[id(layer)] = copy.deepcopy(layer.bias), linear
    return set_trainable(copy.deepcopy(head, plain), True)


def _output_layer(head: Head) -> tuple[str, nn.Module] | None:
    members = head.named_modules() if isinstance(head, nn.Module) else ()
    layers = [(path, module) for path, module in members if isinstance(module, _OUTPUT_LAYERS)]
    linears = [layer for layer in layers if isinstance(layer[1], nn.Linear)]
    best = [layer for layer in layers if layer[0] == "classifier"] or linears or layers
    return best[-1] if best else None


def _output_layers(heads: Heads) -> dict[str, tuple[str, nn.Module]]:
    """Of the heads that give classes."""
    layers = {name: layer for name, head in heads.items() if (layer := _output_layer(head))}
    return {name: layer for name, layer in layers.items() if name.rpartition(".")[2] in _CLASSIFIERS} or layers


def resized(name: str, head: Head, shapes: Mapping[str, Sequence[int]]) -> Head:
    """With the number of classes or tokens that `shapes` has. A module changes in place. New tensors are unwritten."""
    if isinstance(head, Tensor):
        shape = tuple(shapes.get(f"head.{name}", head.shape))
        axis = int(head.dim() == 2 and len(head) == 1 and not isinstance(head, nn.Parameter))  # as BART's logit bias
        others = [[size for index, size in enumerate(sizes) if index != axis] for sizes in (shape, head.shape)]
        return head.new_empty(shape) if shape != head.shape and others[0] == others[1] else head
    path, layer = ("", head) if isinstance(head, nn.Embedding) else _output_layer(head) or ("", None)
    stored = shapes.get(".".join(filter(None, ("head", name, path, "weight"))))
    if layer is None or not stored or not stored[0]:
        return head
    rows, *rest = tensor_of(layer, "weight").shape
    if stored[0] != rows and list(stored[1:]) == rest and not name.endswith("pre_classifier"):
        new = {old: nn.Parameter(old.new_empty(stored[0], *old.shape[1:])) for old in layer.parameters(recurse=False)}
        for module in head.modules():  # a masked language model's head has its output layer's bias too
            for key, old in list(module.named_parameters(recurse=False)):
                setattr(module, key, new.get(old, old))
    return head


def class_count(heads: Heads) -> int | None:
    layers = [layer for _, layer in _output_layers(heads).values()]
    counts = {
        shape_of(layer)[0] if isinstance(layer, nn.Linear) else len(tensor_of(layer, "weight")) for layer in layers
    }
    return counts.pop() if len(counts) == 1 else None


def label_counts(heads: Heads) -> tuple[int, ...]:
    """How many labels may go with the heads. A detector's last class, "no object", may have none."""
    count = class_count(heads)
    if count is None:
        return ()
    return (count - 1, count) if any(name.endswith(_WITH_NO_OBJECT_CLASS) for name in heads) else (count,)


def _owners(model: nn.Module, paths: Mapping[str, str], heads: Heads) -> list[nn.Module]:
    return [model.get_submodule(paths[name].rpartition(".")[0]) for name in _output_layers(heads)]


def read_labels(model: nn.Module, paths: Mapping[str, str]) -> list[str] | None:
    """The class names that a transformers config gives this head."""
    heads = heads_at(model, paths)
    for owner in _owners(model, paths, heads):
        names = find(owner, "config.id2label")
        is_whole = isinstance(names, Mapping) and sorted(map(int, names)) == list(range(len(names)))
        if isinstance(names, Mapping) and is_whole and len(names) in label_counts(heads):
            return [str(names[index]) for index in sorted(names, key=int)]
    return None


def put_head(model: nn.Module, path: str, new: Head, with_ties: bool = True) -> None:
    """`with_ties` also replaces the model's other references to the old head's modules and parameters."""
    old = head_at(model, path)
    if new is old:
        return
    replacements: dict[int, Head] = {id(old): new}
    if isinstance(new, nn.Module) and isinstance(old, nn.Module):
        new.train(old.training)
        parts = dict(new.named_modules()) | dict(new.named_parameters())
        members = (*old.named_modules(), *old.named_parameters())
        replacements |= {id(part): parts[key] for key, part in members if key in parts}
    owner, _, attribute = path.rpartition(".")
    setattr(model.get_submodule(owner), attribute, new)
    for module in list(model.modules()) if with_ties else ():
        for attribute, member in (child_table(module) | parameter_table(module)).items():
            if id(member) in replacements:
                setattr(module, attribute, replacements[id(member)])


def _configs(model: nn.Module, paths: Mapping[str, str]) -> list[object]:
    configs = [find(owner, "config") for owner in _owners(model, paths, heads_at(model, paths))]
    return [config for config in configs if hasattr(config, "problem_type")]


def read_problem_type(model: nn.Module, paths: Mapping[str, str]) -> str | None:
    """It decides between a softmax and a sigmoid, in the loss and in a pipeline."""
    return next((vars(config).get("problem_type") for config in _configs(model, paths)), None)


def write_problem_type(model: nn.Module, paths: Mapping[str, str], problem_type: str | None) -> None:
    for config in _configs(model, paths):
        vars(config)["problem_type"] = problem_type


def write_labels(model: nn.Module, paths: Mapping[str, str], labels: Sequence[str] | None) -> None:
    """Brings the model's own record of its classes in line with its head."""
    heads = heads_at(model, paths)
    if not (counts := label_counts(heads)):
        return
    count = len(labels) if labels else counts[0]
    for owner in _owners(model, paths, heads):
        for attribute in ("num_labels", "num_classes"):
            if isinstance(vars(owner).get(attribute), int):
                setattr(owner, attribute, count)
        config = find(owner, "config")
        if hasattr(config, "id2label") and hasattr(config, "label2id") and not _is_vocabulary(config, count):
            names = labels or [f"LABEL_{index}" for index in range(count)]
            config.id2label, config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}


def _is_vocabulary(config: object, count: int) -> bool:
    return count == getattr(config, "vocab_size", None) != len(getattr(config, "id2label", ()))
