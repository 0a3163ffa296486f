"""Which modules and parameters are a model's task head."""

import re
from collections.abc import Iterator, Mapping, Sequence

from torch import nn

from ...compat.modules import Convolution, child_table
from ...compat.transformers import is_transformers_model
from ...nn.frozen import is_linear
from ..discovery.family import LIBRARIES, Block, is_library_model, package_of
from .heads import head_at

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
            yield from (prefix + name for name in (*block.family.heads, *usual) if name in child_table(ancestor))


def _of_a_transformers_model(model: nn.Module) -> Iterator[str]:
    kind = type(model).__name__
    if not _TASK_MODEL.search(kind) or _PRETRAINED_WHOLE.search(kind):
        return
    if model.can_generate() and not re.search("CTC|DoubleHeads", kind):  # type: ignore[operator]
        return
    for name, child in model.named_children():
        is_backbone = is_transformers_model(child) or name in ("backbone", model.base_model_prefix)
        if not is_backbone and (name not in _NEVER_HEADS or "CTC" in kind):
            yield name
    yield from (name for name, _ in model.named_parameters(recurse=False))
    if "Detection" in kind:
        yield from (path for path, _ in model.named_modules() if path.rpartition(".")[2] in _INSIDE_DETECTORS)


def _of_a_users_model(model: nn.Module, prefix: str, above_blocks: Sequence[str], wraps: bool) -> Iterator[str]:
    """The layers that it registers after its last blocks. If it `wraps` a library's model, no checkpoint has the
    earlier ones either, so those train too, unless they are frozen."""
    names = list(child_table(model))
    last = max((index for index, name in enumerate(names) if f"{prefix}{name}." in above_blocks), default=len(names))
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for index, (name, child) in enumerate(child_table(model).items()):
        if child is None or name in _NEVER_HEADS or is_library_model(child):
            continue
        if index <= last and not (wraps and _is_new(model, child)):
            continue
        has_layers = any(is_linear(module) or isinstance(module, Convolution) for module in child.modules())
        if has_layers and not any(id(parameter) in embeddings for parameter in child.parameters()):
            yield name


def _is_new(wrapper: nn.Module, child: nn.Module) -> bool:
    borrowed = {p for module in wrapper.modules() if is_library_model(module) for p in module.parameters()}
    return all(parameter.requires_grad and parameter not in borrowed for parameter in child.parameters())


def _is_stage(prefix: str, places: Mapping[str, tuple[nn.Module, Block]]) -> bool:
    """Whether it lies in a list of modules that hold blocks, as a U-Net's stages do. What ends a stage is no head."""
    lists = [place for place, (module, _) in places.items() if isinstance(module, nn.ModuleList)]
    return any(prefix.startswith(place) for place in lists if place)


def _discovered(blocks: Sequence[Block]) -> Iterator[str]:
    places = _places(blocks)
    holding = [*places, *(f"{block.path}." for block in blocks)]
    in_library = [prefix for prefix, (module, _) in places.items() if is_library_model(module)]
    for prefix, (module, _) in places.items():
        is_users = package_of(module) not in LIBRARIES
        if is_transformers_model(module) and not is_users:
            names = list(_of_a_transformers_model(module))
        elif not is_users:
            names = ["head", "heads", "head_dist", "classifier", "fc"] if hasattr(module, "num_classes") else []
        elif prefix.startswith(tuple(place for place in in_library if place != prefix)):
            continue
        else:
            wraps = prefix not in in_library and any(place.startswith(prefix) for place in in_library)
            own = [] if _is_stage(prefix, places) and not wraps else _of_a_users_model(module, prefix, holding, wraps)
            names = ["classifier", "head", *own]
            names += _of_a_transformers_model(module) if hasattr(module, "can_generate") else []
        yield from (prefix + name for name in names if f"{prefix}{name}." not in holding)


def find_heads(model: nn.Module, blocks: Sequence[Block], named: Sequence[str] | None = None) -> dict[str, str]:
    """The path of each head, by the name that it is stored under."""
    if named is not None:
        for path in named:
            if head_at(model, path) is None:
                raise ValueError(f"head names {path!r}, but {type(model).__name__} has no such module or parameter")
        return {path: path for path in named}
    known = [block for block in blocks if not block.is_discovered]
    first_layers = [block for block in known if block.layer == 0]
    candidates = [*_named_by_families(first_layers), *_named_by_families(known), *_discovered(blocks)]
    paths: dict[str, str] = {}
    taken: set[int] = set()
    for path in dict.fromkeys(candidates):
        head, name = head_at(model, path), path.rpartition(".")[2]
        own = {id(p) for p in (head.parameters() if isinstance(head, nn.Module) else [head]) if p is not None}
        if not own <= taken:
            paths[path if name in paths else name] = path
            taken |= own
    return paths
