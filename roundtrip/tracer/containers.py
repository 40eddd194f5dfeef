"""Converting the containers and objects that models take and return to trees, and back."""

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from roundtrip.ir.graph import LITERAL_TYPES, Struct, Tree, leaves
from roundtrip.ir.names import is_identifier
from roundtrip.ir.tape import Body, Var
from roundtrip.nn.caches import is_cache, is_cache_layer
from roundtrip.nn.checks import fields_of
from roundtrip.nn.outputs import Output, named_tuple
from roundtrip.tracer.caches import cache_tree
from roundtrip.tracer.proxy import TracedNumber

Convert = Callable[[Any], Any]

_SEALED = (nn.Module, TracedNumber, type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)


def to_tree(item: Any, leaf: Convert, other: Convert) -> Tree:
    """`leaf` converts tensors and symbolic sizes, and `other` whatever is no container or literal."""
    kind = type(item)
    if kind in LITERAL_TYPES or kind is Var or kind is Body:
        return item
    if kind is dict and all(type(key) in LITERAL_TYPES for key in item):
        return {key: to_tree(part, leaf, other) for key, part in item.items()}
    if kind is tuple:
        return tuple([to_tree(part, leaf, other) for part in item])
    if isinstance(item, (torch.Tensor, TracedNumber)):
        return leaf(item)
    if isinstance(item, tuple | list | range):
        items = [to_tree(part, leaf, other) for part in item]
        if names := getattr(item, "_fields", None) or getattr(kind, "__match_args__", None):
            return Struct("namedtuple", kind.__name__, dict(zip(names, items)))
        return tuple(items) if isinstance(item, tuple) else items
    if kind is slice:
        return slice(*to_tree((item.start, item.stop, item.step), leaf, other))
    # A dataclass that holds no tensors is a configuration.
    is_record = kind is Output or (
        dataclasses.is_dataclass(item) and (isinstance(item, Mapping) or holds_tensors(item))
    )
    if (is_record or isinstance(item, Mapping)) and all(
        type(key) in LITERAL_TYPES for key in fields_of(item)
    ):
        fields = {key: to_tree(part, leaf, other) for key, part in fields_of(item).items()}
        return Struct("output", "Output", fields) if is_record else fields
    return item.item() if isinstance(item, np.generic) else other(item)


def flattened(item: Any, leaf: Convert) -> Tree:
    """Like `to_tree`. Any other object, such as a cache, becomes named tuples of the tensors in it."""
    return to_tree(item, leaf, partial(_tensors_inside, leaf, set()))


def _tensors_inside(leaf: Convert, seen: set[int], item: Any) -> Tree:
    if isinstance(item, torch.Tensor):
        return leaf(item)
    if id(item) in seen:
        return None
    seen.add(id(item))
    if is_cache(item):
        return cache_tree(item, leaf)
    parts = [_tensors_inside(leaf, seen, part) for part in _contents(item)]
    found = tuple(part for part in parts if part is not None)
    if len(found) == 1 and not isinstance(item, tuple | list):
        return found[0]
    if found and not isinstance(item, tuple | list | Mapping):
        fields = {name: part for name, part in zip(_attributes(item), parts) if part is not None}
        if all(is_identifier(name) and name[0] != "_" for name in (type(item).__name__, *fields)):
            return Struct("namedtuple", type(item).__name__, fields)
    return found or None


def _contents(item: Any) -> list[Any]:
    if isinstance(item, tuple | list | Mapping):
        return list(item.values() if isinstance(item, Mapping) else item)
    return list(_attributes(item).values())


def _attributes(item: Any) -> Any:
    if isinstance(item, _SEALED):
        return {}
    if is_cache_layer(item):
        return {"keys": item.keys, "values": item.values}
    return fields_of(item) if dataclasses.is_dataclass(item) else getattr(item, "__dict__", {})


def holds_tensors(item: Any, depth: int = 6) -> bool:
    if isinstance(item, torch.Tensor):
        return True
    return depth > 0 and any(holds_tensors(part, depth - 1) for part in _contents(item))


def counters(item: Any, depth: int = 6) -> Iterator[tuple[str, int, list[torch.Tensor]]]:
    """The integer attributes of objects that come back as tuples, each with the tensors beside it."""
    if depth == 0 or isinstance(item, torch.Tensor) or is_cache(item) or not holds_tensors(item):
        return
    if not isinstance(item, tuple | list | Mapping) and not dataclasses.is_dataclass(item):
        tensors = tensors_in(item)
        for name, part in vars(item).items():
            if type(part) is int:
                yield f"{type(item).__name__}.{name}", part, tensors
    for part in _contents(item):
        yield from counters(part, depth - 1)


def copied(item: Any, swap: Convert, depth: int = 8) -> Any:
    """A copy of the containers and objects in `item`, with `swap` on the rest."""
    if type(item) in LITERAL_TYPES or depth == 0:
        return item

    def inner(part: Any) -> Any:
        return copied(part, swap, depth - 1)

    if isinstance(item, tuple):
        parts = [inner(part) for part in item]
        return item._make(parts) if hasattr(item, "_make") else type(item)(parts)
    if isinstance(item, list | dict | set):
        made: Any = copy.copy(item)
        for key in (
            [] if isinstance(item, set) else list(item) if isinstance(item, dict) else range(len(item))
        ):
            made[key] = inner(made[key])
        return made
    if not isinstance(item, torch.Tensor) and _contents(item):
        made = copy.copy(item)
        for name, part in _attributes(item).items():
            object.__setattr__(made, name, inner(part))
        return made
    return swap(item)


def tensors_in(item: Any) -> list[torch.Tensor]:
    return leaves(flattened(item, lambda tensor: tensor), torch.Tensor)


def with_tensors(item: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return copied(item, lambda part: change(part) if isinstance(part, torch.Tensor) else part)


def from_tree(tree: Tree, leaf: Convert) -> Any:
    """The objects that a loaded model would take or return for a tree."""
    if type(tree) is Struct:
        fields = from_tree(tree.fields, leaf)
        return Output(fields) if tree.kind == "output" else named_tuple(tree.name, fields)
    if type(tree) is dict:
        return {key: from_tree(item, leaf) for key, item in tree.items()}
    return type(tree)(from_tree(item, leaf) for item in tree) if type(tree) in (tuple, list) else leaf(tree)
