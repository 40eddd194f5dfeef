"""How a loaded model reads and updates a transformers cache, without importing that library.

A saved cache is a tuple with a `KeyValues` for each layer, or an `EncoderDecoder` of two such tuples.
Its tensors have every position so far, even where the layer attends to a sliding window of them.
"""

from typing import Any

import torch
import torch.nn.functional as F

from roundtrip.errors import CallError

LAYER, PAIR = "KeyValues", "EncoderDecoder"
SLIDING = "DynamicSlidingWindowLayer"


def is_named(item: Any, *names: str) -> bool:
    """Whether its class is one of transformers' with these names. A subclass may hold other state."""
    return type(item).__name__ in names and type(item).__module__ == "transformers.cache_utils"


def is_cache_layer(item: Any) -> bool:
    return is_named(item, "DynamicLayer", SLIDING)


def is_cache(item: Any) -> bool:
    if is_named(item, "EncoderDecoderCache"):
        return is_cache(item.self_attention_cache) and is_cache(item.cross_attention_cache)
    return is_named(item, "DynamicCache") and all(
        is_cache_layer(layer) or is_named(layer, "DummyLayer") for layer in item.layers
    )


def every_position(layer: Any) -> tuple[torch.Tensor, ...]:
    """Its keys and values, with zeros for the positions that have left the window. Nothing reads those."""
    tensors = layer.keys, layer.values
    if is_named(layer, SLIDING) and (gone := (layer.cumulative_length or 0) - layer.keys.shape[-2]) > 0:
        return tuple(F.pad(x, (0, 0, gone, 0)) for x in tensors)
    return tensors


def read_cache(cache: Any) -> Any:
    """Nested tuples of its tensors, or None if it is empty."""
    if is_named(cache, "EncoderDecoderCache"):
        parts = read_cache(cache.self_attention_cache), read_cache(cache.cross_attention_cache)
        return tuple(part for part in parts if part) or None
    filled = (layer for layer in cache.layers if getattr(layer, "keys", None) is not None)
    return tuple(every_position(layer) for layer in filled if layer.keys.ndim > 1) or None


def update_cache(cache: Any, present: Any) -> None:
    """Add the positions that it lacks."""
    if is_named(cache, "EncoderDecoderCache"):
        if type(present).__name__ != PAIR:
            raise CallError("the model has no cache for an encoder. Pass a `DynamicCache`.")
        update_cache(cache.self_attention_cache, present[0])
        update_cache(cache.cross_attention_cache, present[1])
        cache.is_updated.update(dict.fromkeys(range(len(present[1])), True))
        return
    if type(present).__name__ == PAIR:
        raise CallError("the model has a cache for its encoder too. Pass an `EncoderDecoderCache`.")
    places = [at for at, layer in enumerate(cache.layers) if is_cache_layer(layer)]
    # A cache that was made without a config grows its layers as they are used.
    places += range(len(cache.layers), len(present))
    for at, (keys, values) in zip(places, present):
        if (seen := cache.get_seq_length(at)) < keys.shape[-2]:
            cache.update(keys[..., seen:, :], values[..., seen:, :], at)


def is_saved_cache(item: Any) -> bool:
    if type(item) is tuple:
        return bool(item) and all(type(part).__name__ == LAYER for part in item)
    return isinstance(item, tuple) and type(item).__name__ == PAIR


def with_cache(result: Any, cache: Any) -> Any:
    """The result with `cache`, now updated, in place of the tuples that stand for it."""
    found = []

    def swapped(item: Any) -> Any:
        if is_saved_cache(item):
            found.append(item)
            return cache
        if isinstance(item, dict):
            return type(item)({key: swapped(part) for key, part in item.items()})
        if isinstance(item, tuple | list):
            return getattr(item, "_make", type(item))(map(swapped, item))
        return item

    result = swapped(result)
    if len(found) != 1:
        raise CallError(
            f"the cache cannot be updated, since this call returns {len(found)} caches. "
            "Pass its tensors instead, as a tuple with the keys and values of each layer."
        )
    update_cache(cache, found[0])
    return result
