"""Runs the model's attention on a narrow private copy, and finds the arithmetic of ours that gives the same."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....nn.frozen import shape_of
from ...discovery.source import arguments_of
from .. import conventions, copies
from ..copies import NARROW, Draw
from ..sublayer import BlockCall
from .caches import empty_layer
from .code import AttentionCode
from .insides import CAP, TABLES, Arithmetic, Insides

BATCH, TOKENS, STATES = 2, 5, 3

# Code made of these has no threshold, so if it agrees with ours on random input, it does on any. A clamp, or a scale
# that grows in steps with the position, would not show in a trial.
_SMOOTH = frozenset(
    {
        *("__get__", "__getitem__", "size", "dim", "numel", "empty", "tensor", "to", "type", "type_as", "float"),
        *("view", "reshape", "flatten", "unflatten", "transpose", "permute", "unsqueeze", "expand", "contiguous"),
        *("split", "chunk", "unbind", "cat", "stack", "repeat_interleave"),
        *("add", "__radd__", "sub", "neg", "mul", "__rmul__", "div", "pow", "square", "mean", "rsqrt", "tanh"),
        *("linear", "matmul", "bmm", "baddbmm", "rms_norm", "softmax", "dropout", "scaled_dot_product_attention"),
    }
)


class _Functions(TorchFunctionMode):
    """Notes the name of each torch function that runs."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        self.names.add(getattr(function, "__name__", repr(function)))
        return function(*args, **kwargs or {})


def _narrow_copy(insides: Insides, draw: Draw) -> Insides:
    """Its settings have other values, which shows that they are the ones that the forward reads."""
    module = insides.module
    layers = [module.get_submodule(path) for path in insides.projections]
    output = module.get_submodule(insides.output)
    given = {layer: copies.linear_like(layer, (shape_of(layer)[0], NARROW), draw) for layer in layers}
    given[output] = copies.linear_like(output, (NARROW, shape_of(output)[1]), draw)
    copied = Insides(copies.copy_of(module, draw, given), insides.projections, insides.output, insides.cross)
    settings = vars(copied.module)
    if copied.scale_name:
        settings[copied.scale_name] = 1.3 / insides.head_width**0.5
    if copied.dropout_name:
        settings[copied.dropout_name] = 0.3
    if settings.get(CAP) is not None:
        settings[CAP] = 1.5
    for index, part in enumerate(filter(None, (copied.dropout_module, *copied.sublayer.after))):
        vars(part.module)["p"] = 0.4 + 0.1 * index
    return copied


def _new_cache(is_pair: bool) -> Any:
    from transformers import DynamicCache, EncoderDecoderCache

    return EncoderDecoderCache(DynamicCache(), DynamicCache()) if is_pair else DynamicCache()


def _contents(cache: Any) -> list[Tensor]:
    """Of all its layers, with a mark for where each lies."""
    parts = [vars(cache)[name] for name in ("self_attention_cache", "cross_attention_cache") if name in vars(cache)]
    layers = [(side, *each) for side, part in enumerate(parts or [cache]) for each in enumerate(part.layers)]
    found = [torch.tensor([1.0, *(number for number, is_set in vars(cache).get("is_updated", {}).items() if is_set)])]
    for side, number, layer in layers:
        found += [torch.tensor([1.0, side, number]), layer.keys, layer.values] if layer.get_seq_length() else []
    return found


class _Trial:
    """One call of the copy: in training with a mask, or else in evaluation, with a cache if the forward takes one."""

    def __init__(self, copied: Insides, code: AttentionCode, table_width: int | None, cache: str | None) -> None:
        draw = copies.drawing()
        self.copied = copied
        self.cache = cache
        self.hidden = draw(BATCH, TOKENS, NARROW)
        self.states = draw(BATCH, STATES, NARROW) if copied.cross else None
        self.keys = STATES if copied.cross else TOKENS
        # Any arithmetic with an argument that should be inert raises, and the message has its name.
        inert = code.keywords.intersection(conventions.INERT)
        self.kwargs: dict[str, object] = {name: type(name, (), {})() for name in inert}
        self.kwargs["attention_mask"] = None
        if table_width is not None:
            self.kwargs[TABLES] = draw(BATCH, TOKENS, table_width), draw(BATCH, TOKENS, table_width)
        self.trains = cache == "training"
        if self.trains:
            noise = draw(BATCH, 1, TOKENS, self.keys)
            self.kwargs["attention_mask"] = (
                noise if conventions.implementation(copied.module) == "eager" else noise > -1
            )

        copied.module.train(self.trains)
        self.own_cache = self._cache()
        cache_names = [name for name in conventions.CACHES if name in arguments_of(copied.module)]
        kwargs = self.kwargs | dict.fromkeys(cache_names[:1], self.own_cache)
        kwargs |= {} if self.states is None else {"key_value_states": self.states}
        torch.default_generator.manual_seed(0)
        with _Functions() as functions:
            self.own = code.forward(copied.module, self.hidden, **kwargs)[0]
        self.functions = functions.names

    def _cache(self) -> Any:
        return _new_cache(self.cache == "pair") if self.cache in ("plain", "pair") else None

    def confirms(self, arithmetic: Arithmetic) -> bool:
        copied, cache, place = self.copied, self._cache(), None
        copied.module.train(self.trains)
        if cache is not None:
            place = empty_layer(cache, vars(copied.module)["layer_idx"], self.keys, copied.cross, True)
        assert not isinstance(place, str), place
        attending = copied.attending(arithmetic, self.hidden, self.states, self.kwargs, place)
        if isinstance(attending, str):
            return False
        described = copies.fused([copied.sublayer], BlockCall(self.hidden, attending, self.states, attending))
        own, ours = [self.own], [described]
        if cache is not None:
            own += _contents(self.own_cache)
            ours += _contents(cache)
        return len(own) == len(ours) and all(map(copies.agree, own, ours))


def _search(insides: Insides, code: AttentionCode, table_width: int | None) -> Arithmetic | str:
    copied = _narrow_copy(insides, copies.drawing())
    kinds = ["plain"] * (not insides.cross) + ["pair"] * code.knows_pairs if code.takes_cache else []
    caches: list[str | None] = ["training", *kinds] if kinds else ["training", None]
    trials = [_Trial(copied, code, table_width, cache) for cache in caches]
    functions = {name for trial in trials for name in trial.functions}
    if unknown := sorted(functions - _SMOOTH):
        return f"it computes with {unknown[0]}"
    caps = "tanh" in functions
    if caps and vars(copied.module).get(CAP) is None:
        return "it computes with tanh"
    rotations = [(True, False), (True, True)] if table_width is not None and not insides.cross else []
    for rotates, interleaved in (*rotations, (False, False)):
        arithmetic = Arithmetic(rotates=rotates, interleaved=interleaved, caps=caps)
        if all(trial.confirms(arithmetic) for trial in trials):
            return arithmetic
    return "it computes something that the kernels do not"


_verdicts: dict[tuple[object, ...], Arithmetic | str] = {}


def arithmetic_of(insides: Insides, code: AttentionCode, table_width: int | None) -> Arithmetic | str:
    """Under its present settings, and with cos and sin of this width. Or why ours cannot stand in for it."""
    module = insides.module
    members = tuple((path, type(member).forward) for path, member in module.named_modules())
    sizes = insides.heads, insides.key_heads, insides.head_width, table_width
    settings = repr([(name, value) for (_, name), value in zip(code.settings, code.values(), strict=True)])
    kind = conventions.implementation(module), getattr(module, "is_causal", None), insides.cross
    key = members, *code.functions, *code.registered, sizes, settings, kind
    if key not in _verdicts:
        try:
            with copies.apart():
                _verdicts[key] = _search(insides, code, table_width)
        except Exception as error:  # whatever a foreign forward raises, it can still run itself
            _verdicts[key] = f"it could not be checked ({type(error).__name__}: {error})"
    return _verdicts[key]
