"""Which modules and parameters are a model's task head."""

import re
from collections.abc import Iterator, Sequence

from torch import nn

from ..nn.frozen import is_linear
from .family import FIRST_RULES, Block, package_of
from .heads import head_at

_LIBRARIES = ("transformers", "timm", "torchvision")
_TASK_MODEL = re.compile(r"For[A-Z]|DoubleHeads")
# What lies outside the blocks of these was trained with them, and is no new head.
_PRETRAINED_WHOLE = re.compile(r"CausalLM|MaskedLM|PreTraining|LMHead|Generation|Retrieval")
_NEVER_HEADS = ("lm_head", "shared", "pyfact")
_INSIDE_DETECTORS = ("class_embed", "bbox_embed", "enc_score_head", "denoising_class_embed")


def _places(blocks: Sequence[Block]) -> dict[str, tuple[nn.Module, Block]]:
    """Each module above the blocks, by its path and a dot, with the first block under it."""
    places: dict[str, tuple[nn.Module, Block]] = {}
    for block in blocks:
        steps = block.path.split(".")
        for depth, ancestor in enumerate(block.ancestors):
            places.setdefault("".join(f"{step}." for step in steps[:depth]), (ancestor, block))
    return places


def _named_by_families(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        for prefix, (ancestor, _) in _places([block]).items():
            # A user's own wrapper does not follow the library's names.
            usual = () if package_of(ancestor) == package_of(block.module) else ("classifier", "head")
            yield from (prefix + name for name in (*block.family.heads, *usual) if name in ancestor._modules)


def _of_a_transformers_model(model: nn.Module) -> Iterator[str]:
    kind = type(model).__name__
    if not _TASK_MODEL.search(kind) or _PRETRAINED_WHOLE.search(kind):
        return
    if model.can_generate() and not re.search("CTC|DoubleHeads", kind):  # type: ignore[operator]
        return
    for name, child in model.named_children():
        is_backbone = hasattr(child, "main_input_name") or name in ("backbone", model.base_model_prefix)
        if not is_backbone and (name not in _NEVER_HEADS or "CTC" in kind):
            yield name
    yield from (name for name, _ in model.named_parameters(recurse=False))
    if "Detection" in kind:
        yield from (path for path, _ in model.named_modules() if path.rpartition(".")[2] in _INSIDE_DETECTORS)


def _of_a_users_model(model: nn.Module, prefix: str, above_blocks: Sequence[str]) -> Iterator[str]:
    """The layers that it registers after its last blocks."""
    names = list(model._modules)
    last = max((index for index, name in enumerate(names) if f"{prefix}{name}." in above_blocks), default=len(names))
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for name in names[last + 1 :]:
        child = model._modules[name]
        if child is None or name in _NEVER_HEADS or package_of(child) in _LIBRARIES:
            continue
        has_layers = any(is_linear(module) or isinstance(module, nn.modules.conv._ConvNd) for module in child.modules())
        if has_layers and not any(id(parameter) in embeddings for parameter in child.parameters()):
            yield name


def _discovered(blocks: Sequence[Block]) -> Iterator[str]:
    places = _places(blocks)
    holding = [*places, *(f"{block.path}." for block in blocks)]
    in_library = [prefix for prefix, (module, _) in places.items() if package_of(module) in _LIBRARIES]
    for prefix, (module, _) in places.items():
        if hasattr(module, "main_input_name") and package_of(module) == "transformers":
            names = list(_of_a_transformers_model(module))
        elif package_of(module) in _LIBRARIES:
            names = ["head", "heads", "head_dist", "classifier", "fc"] if hasattr(module, "num_classes") else []
        elif prefix.startswith(tuple(in_library)):
            continue
        else:
            names = ["classifier", "head", *_of_a_users_model(module, prefix, holding)]
            names += _of_a_transformers_model(module) if hasattr(module, "can_generate") else []
        yield from (prefix + name for name in names if f"{prefix}{name}." not in holding)


def find_heads(model: nn.Module, blocks: Sequence[Block], named: Sequence[str] | None, rules: int) -> dict[str, str]:
    """The path of each head, by the name that it is stored under."""
    if named is not None:
        for path in named:
            if head_at(model, path) is None:
                raise ValueError(f"head names {path!r}, but {type(model).__name__} has no such module or parameter")
        return {path: path for path in named}
    candidates = list(_named_by_families([block for block in blocks if block.layer == 0 and not block.is_discovered]))
    if rules != FIRST_RULES:
        candidates += [*_named_by_families([b for b in blocks if not b.is_discovered]), *_discovered(blocks)]
    paths: dict[str, str] = {}
    taken: set[int] = set()
    for path in dict.fromkeys(candidates):
        head, name = head_at(model, path), path.rpartition(".")[2]
        own = {id(p) for p in (head.parameters() if isinstance(head, nn.Module) else [head]) if p is not None}
        if own and (rules == FIRST_RULES or not own <= taken):
            paths[path if name in paths else name] = path
            taken |= own
    return paths
