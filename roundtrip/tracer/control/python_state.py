"""Python's objects in the middle of a trace, as a structure that can be compared and the values in it."""

from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from roundtrip.ir.graph import LITERAL_TYPES
from roundtrip.tracer.model_state import ModelState
from roundtrip.tracer.proxy import TracedNumber

# From a tensor, a number or another literal to its part of the structure, and to what is to replace it.
Leaf = Callable[[Any], tuple[Any, Any]]

_DEEPEST = 8


class StateWalker:
    """What `state` already held is known by its identity, since `state` reports the changes to it."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        # No other object can get the identity of one that is kept here.
        self._kept: list[Any] = []

    def walk(self, item: Any, leaf: Leaf, depth: int = _DEEPEST) -> tuple[Any, Any]:
        """The structure, and the item with its leaves replaced. Only tuples are made anew for that."""
        kind = type(item)
        if kind in LITERAL_TYPES or issubclass(kind, torch.Tensor | TracedNumber):
            return leaf(item)
        if kind is range:
            return item, item

        def each(parts: Any) -> tuple[Any, list[Any]]:
            pairs = [self.walk(part, leaf, depth - 1) for part in parts]
            return tuple(structure for structure, _ in pairs), [part for _, part in pairs]

        if depth and issubclass(kind, tuple):
            structure, parts = each(item)
            is_same = all(new is old for new, old in zip(parts, item))
            return (kind, structure), item if is_same else getattr(kind, "_make", kind)(parts)
        is_new = depth and not self._state.holds(item) and not issubclass(kind, nn.Module | type | ModuleType)
        if is_new and kind is slice:
            structure, parts = each((item.start, item.stop, item.step))
            return (kind, structure), slice(*parts)
        if is_new and kind is list:
            structure, item[:] = each(item)
            return (kind, structure), item
        if is_new and kind is MethodType:
            return each((item.__func__, item.__self__))[0], item
        if is_new and kind is FunctionType:
            # Its cells are variables of the function that made it, and are walked there.
            return (item.__code__, each(item.__defaults__ or ())[0]), item
        homes = [item] if issubclass(kind, dict) else []
        homes += [vars(item)] if hasattr(item, "__dict__") else []
        if not (is_new and homes):
            self._kept.append(item)
            return id(item), item
        structures = []
        for home in homes:
            keys = list(home)
            structure, parts = each([dict.__getitem__(home, key) for key in keys])
            dict.update(home, zip(keys, parts))
            structures.append((tuple(keys), structure))
        return (kind, *structures), item
