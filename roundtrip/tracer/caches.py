"""transformers' caches as a model's inputs and outputs: their trees, names and lengths.

A sliding-window layer drops old positions and counts them in a Python integer, which no graph can take.
So while a model is saved, such a layer keeps them all and hands attention just its window.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from roundtrip.ir.calls import is_cache_tree
from roundtrip.ir.graph import Struct, Tree
from roundtrip.nn.caches import (
    LAYER,
    PAIR,
    SLIDING,
    every_position,
    is_cache,
    is_cache_layer,
    is_named,
    is_saved_cache,
    update_cache,
)
from roundtrip.tracer.undo import redirect


def cache_tree(cache: Any, leaf: Callable[[Any], Any]) -> Tree:
    """Of an object that `is_cache`. It is None while that is empty."""
    if is_named(cache, "EncoderDecoderCache"):
        own, cross = (
            cache_tree(cache.self_attention_cache, leaf),
            cache_tree(cache.cross_attention_cache, leaf),
        )
        return (
            Struct("namedtuple", PAIR, {"decoder": own, "encoder": cross}) if own and cross else own or cross
        )
    filled = (layer for layer in cache.layers if is_cache_layer(layer) and layer.keys is not None)
    return (
        tuple(Struct("namedtuple", LAYER, {"key": leaf(x.keys), "value": leaf(x.values)}) for x in filled)
        or None
    )


def cache_names(tree: Tree, prefix: str) -> list[str] | None:
    """Optimum's names for the tensors, in order, if the tree is a cache."""
    parts = {"": tree}
    if type(tree) is Struct and tree.name == PAIR:
        parts = {f".{name}": part for name, part in tree.fields.items()}
    if not all(map(is_cache_tree, parts.values())):
        return None
    return [
        f"{prefix}.{at}{side}.{field}"
        for side, layers in parts.items()
        for at, layer in enumerate(layers)
        for field in layer.fields
    ]


def as_cache_object(item: Any, config: Any) -> Any:
    """A saved cache as the object that a transformers model takes. Anything else stays as it is."""
    if not is_saved_cache(item) or (home := sys.modules.get("transformers.cache_utils")) is None:
        return item
    cache = home.DynamicCache(config=config if hasattr(config, "get_text_config") else None)
    if type(item).__name__ == PAIR:
        cache = home.EncoderDecoderCache(cache, home.DynamicCache())
    update_cache(cache, item)
    return cache


def unwindowed(item: Any) -> Any:
    """An argument as it is, unless it is a cache with a sliding window: then a copy with every position."""
    if not is_cache(item):
        return item
    if is_named(item, "EncoderDecoderCache"):
        if (own := unwindowed(item.self_attention_cache)) is not item.self_attention_cache:
            item = copy.copy(item)
            item.self_attention_cache = own
    elif any(is_named(layer, SLIDING) for layer in item.layers):
        item = copy.copy(item)
        item.layers = list(map(copy.copy, item.layers))
        for layer in item.layers:
            if is_named(layer, SLIDING):
                # With this, the library's own code takes such a layer too.
                layer.record_past = True
                if layer.keys is not None:
                    layer.keys, layer.values = every_position(layer)
    return item


def keep_every_position() -> None:
    """Call this inside an `@undoes` function."""
    home = sys.modules.get("transformers.cache_utils")
    sliding: dict[str, Any] = {"update": _update, "get_seq_length": _length, "get_mask_sizes": _window}
    # The library's own length branches on whether the cache is empty.
    full: dict[str, Any] = {"get_seq_length": _length}
    for kind, methods in (SLIDING, sliding), ("DynamicLayer", full):
        for name, method in methods.items() if (cls := getattr(home, kind, None)) else ():
            redirect(cls, name, partial(_unless_subclass, cls, method, getattr(cls, name)))


def _unless_subclass(cls: Any, method: Any, original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    return (method if type(layer) is cls else original)(layer, *args, **kwargs)


def _length(layer: Any) -> Any:
    return layer.keys.shape[-2] if layer.keys is not None and layer.keys.ndim > 1 else 0


def _window(layer: Any, query_length: Any) -> tuple[Any, Any]:
    """How many positions the new queries may attend to, and the first of them."""
    if isinstance(query_length, torch.Tensor):
        query_length = query_length.shape[0]  # Older versions pass the queries' positions.
    first = torch.sym_max(_length(layer) - (layer.sliding_window - 1), 0)
    return _length(layer) + query_length - first, first


def _update(layer: Any, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    count, first = _window(layer, key_states.shape[-2])
    keys, values = super(type(layer), layer).update(key_states, value_states, *args, **kwargs)
    # Code that reads the count has to fail rather than get a stale one.
    layer.cumulative_length = None
    return keys.narrow(-2, first, count), values.narrow(-2, first, count)
