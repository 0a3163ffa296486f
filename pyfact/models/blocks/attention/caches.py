"""transformers makes a cache in training too. An empty one gets what the model's attention would put there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....compat.torch import is_in_backward
from ..conventions import CACHES


class CacheLayer(NamedTuple):
    """An attention's place in a `DynamicCache`."""

    cache: Any
    number: int
    updated: dict[int, bool] | None = None  # where a cross-attention notes that it has been here
    is_filled: bool = False  # by the first run of the checkpoint that is now being recomputed

    def store_for(self, heads: int, key_heads: int, table_dtype: torch.dtype | None) -> "Store":
        return Store(self, heads, key_heads, table_dtype)


@dataclass(eq=False)
class Store:
    place: CacheLayer
    heads: int
    key_heads: int
    table_dtype: torch.dtype | None  # of cos and sin, to which the model promotes its keys under autocast

    def _by_head(self, sources: Sequence[Tensor]) -> list[Tensor]:
        """k and v. They are slices, since autograd lets nobody change the results of a `split` in place."""
        if len(sources) == 3:
            return [source.unflatten(-1, (self.key_heads, -1)).transpose(1, 2) for source in sources[1:]]
        qkv = sources[0].unflatten(-1, (self.heads + 2 * self.key_heads, -1)).transpose(1, 2)
        return [qkv[:, self.heads : -self.key_heads], qkv[:, -self.key_heads :]]

    def __call__(self, *sources: Tensor) -> Tensor:
        """It gives the keys, since a step of a kept run must give a tensor."""
        keys, values = self._by_head(sources)
        cache, number, updated, is_filled = self.place
        if is_filled:
            return keys
        if self.table_dtype is not None:
            keys = keys.to(torch.promote_types(keys.dtype, self.table_dtype))
        if updated is not None:
            updated[number] = True
        if not keys.requires_grad or torch.compiler.is_compiling():
            return cache.update(keys, values, number)[0]

        # The node has saved their memory anyway, so the cache gets views in the place of copies.
        slides = number < len(cache.layers) and cache.layers[number].is_sliding
        counted = slice(None if slides else 0)  # only a sliding layer keeps a count of its own
        cache.update(keys[:, :, counted], values[:, :, counted], number)
        layer = cache.layers[number]
        first = keys.shape[2] - layer.keys.shape[2] if slides else 0
        layer.keys = keys[:, :, first:].to(layer.keys.dtype)
        layer.values = values[:, :, first:].to(layer.values.dtype)
        return keys


def given_cache(kwargs: Mapping[str, object]) -> object:
    for name in CACHES:
        if kwargs.get(name) is not None:
            return kwargs[name]
    return None


def empty_layer(cache: Any, number: int, keys: int, cross: bool, knows_pairs: bool) -> CacheLayer | str:
    """Or why the model's attention must serve this cache. `knows_pairs` is whether that takes an encoder-decoder's."""
    from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
    from transformers.cache_utils import EncoderDecoderCache as Pair

    updated = None
    if knows_pairs and isinstance(cache, Pair):
        updated = cache.is_updated if cross else None
        cache = cache.cross_attention_cache if cross else cache.self_attention_cache
    is_plain = isinstance(cache, DynamicCache) and type(cache).update is Cache.update and "update" not in cache.__dict__
    if not is_plain or cache.offloading or (cross and updated is None):
        return "its cache is no plain DynamicCache"
    kind = type(cache.layers[number]) if number < len(cache.layers) else cache.layer_class_to_replicate
    if kind is not DynamicLayer and kind is not DynamicSlidingWindowLayer:
        return "its cache is no plain DynamicCache"
    length = cache.get_seq_length(number)
    if length == 0 and not (updated is not None and updated.get(number)):
        return CacheLayer(cache, number, updated)
    if not torch.compiler.is_compiling() and length == keys and is_in_backward():
        return CacheLayer(cache, number, updated, is_filled=True)
    return "its cache holds earlier tokens"
