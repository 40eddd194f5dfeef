"""All the Python state that a model's code can reach, saved so that it can be put back after a run.

Closures and hooks point at the user's own modules, so those are what runs, and no copy would do.
"""

import functools
import gc
import random
import re
import sys
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, repeat
from operator import is_, is_not
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from roundtrip.ir.graph import LITERAL_TYPES, leaves
from roundtrip.ir.layers import MODULE_STATE
from roundtrip.tracer.proxy import TracedNumber
from roundtrip.tracer.undo import MISSING, store, stored

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)

# How many references are followed from a module. A trainer or a data set may hang on one.
_DEPTH = 5
_MOST_ITEMS = 4096
_LARGEST_ARRAY = 1 << 20
_ENTRY_POINTS = ("forward", "train", "eval", "__call__", "__getattr__")
_FUNCTION_METHODS = ("forward", "setup_context", "backward", "vjp")
_LRU_CACHE = type(functools.cache(len))
_SEALED_PACKAGES = sys.stdlib_module_names - {"__main__"} | {"torch", "roundtrip", "numpy", "sympy", "mpmath"}
_OWN_TABLES = ("_modules", "_parameters", "_buffers")


@dataclass(frozen=True)
class Origin:
    """The module's path, and the attribute or global name, through which something was reached."""

    path: str
    name: str
    is_global: bool = False


@dataclass(frozen=True, eq=False)
class StateChange:
    """`home[key]` has another value than it had. Without a key, it is all of a sequence."""

    origin: Origin
    home: Any
    key: Any
    value: Any
    # The leaves of the old value and of the new one.
    old: list[Any]
    new: list[Any]

    def current(self) -> Any:
        return list(self.home) if self.key is None else _get(self.home, self.key)

    def put(self, item: Any) -> None:
        if self.key is None:
            _refill(self.home, item, is_global=False)
        else:
            _put(self.home, self.key, item)


class ModelState:
    def __init__(self, model: nn.Module, *others: nn.Module, objects: Iterable[Any] = ()) -> None:
        """`objects` are further things that the code can reach, such as its arguments."""
        # What has been found, apart from containers: the user's functions, and generators of random numbers.
        self.functions: list[FunctionType] = []
        self.generators: list[Any] = []
        self.tensors: list[tuple[torch.Tensor, bool]] = []
        self._containers: list[tuple[Any, Any, Origin]] = []
        # Most containers are empty tables of hooks.
        self._empty: list[Any] = []
        # Single globals, class attributes and closure cells.
        self._slots: dict[tuple[int, Any], tuple[Any, Any, Origin]] = {}
        self._arrays: list[tuple[np.ndarray[Any, Any], bytes]] = []
        self._caches: list[tuple[Any, int]] = []
        self._seen: set[Any] = set()
        self._queue: deque[tuple[Any, Origin, int, type | None]] = deque()
        modules = [*model.named_modules(), *(("", module) for module in others)]
        self.modules = [module for _, module in modules]
        self._seen.update(map(id, self.modules))
        for path, module in modules:
            self._add_module(module, path, _DEPTH)
        self._add(objects, Origin("", "arguments"), _DEPTH + 2)
        while self._queue:
            self._visit(*self._queue.popleft())

    def holds(self, item: Any) -> bool:
        return id(item) in self._seen

    def changes(self, ignored: Container[str] = ()) -> dict[tuple[int, Any], StateChange]:
        """What differs now, apart from the attributes of modules that are `ignored`."""
        found = [
            StateChange(origin, home, key, new, leaves(old, object), leaves(new, object))
            for (_, key), (home, old, origin) in self._slots.items()
            if (new := _get(home, key)) is not old
        ]
        for home, before, origin in self._containers:
            if _is_unchanged(home, before):
                continue
            if not isinstance(home, dict):
                found.append(
                    StateChange(origin, home, None, home, leaves(before, object), leaves(list(home), object))
                )
                continue
            for key in _changed_keys(home, before):
                if origin.name or key not in ignored:
                    old, new = before.get(key, MISSING), dict.get(home, key, MISSING)
                    where = origin if origin.name else Origin(origin.path, str(key))
                    found.append(StateChange(where, home, key, new, leaves(old, object), leaves(new, object)))
        return {(id(change.home), change.key): change for change in found}

    def restore(self) -> None:
        for (_, key), (home, old, origin) in self._slots.items():
            if (new := _get(home, key)) is not old and (not origin.is_global or _is_data(new)):
                _put(home, key, old)
        for home, before, origin in self._containers:
            if not _is_unchanged(home, before):
                _refill(home, before, origin.is_global)
        for home in filter(None, self._empty):
            home.clear()
        for tensor, requires_grad in self.tensors:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
        for array, data in self._arrays:
            if array.tobytes() != data:
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)
        for cache, misses in self._caches:
            # Single entries cannot be taken out of it.
            if cache.cache_info().misses != misses and _holds_tensors(gc.get_referents(cache)):
                cache.cache_clear()

    def _add(self, items: Iterable[Any], origin: Origin, depth: int, owner: type | None = None) -> None:
        for item in items:
            key = (id(item), owner) if owner else id(item)
            is_near = depth > 0 or isinstance(item, torch.Tensor)
            if type(item) not in LITERAL_TYPES and is_near and key not in self._seen:
                self._seen.add(key)
                self._queue.append((item, origin, depth - 1, owner))

    def _add_module(self, module: nn.Module, path: str, depth: int) -> None:
        state = vars(module)
        self._containers.append((state, dict(state), Origin(path, "")))
        for name, item in state.items():
            if name in _OWN_TABLES and isinstance(item, dict):
                self._containers.append((item, dict(item), Origin(path, "")))
                self._add(item.values(), Origin(path, name), depth)
            elif type(item) in LITERAL_TYPES:
                continue
            elif name in MODULE_STATE and not item:
                self._empty.append(item)
            else:
                self._add([item], Origin(path, name), depth)
        if (type(module), "class") not in self._seen:
            self._seen.add((type(module), "class"))
            self._add_members(type(module), _ENTRY_POINTS, Origin(path, ""), depth)

    def _add_members(self, cls: type, names: Iterable[str], origin: Origin, depth: int) -> None:
        for base in cls.__mro__:
            for name in () if is_library(base.__module__) else vars(base).keys() & names:
                item = vars(base)[name]
                if isinstance(item, FunctionType | property | staticmethod | classmethod | _LRU_CACHE):
                    # Following a class's own methods takes the search no further from the model.
                    self._add([item], origin, depth + 1, cls)
                else:
                    self._add_slot(base, name, Origin(origin.path, name, True), depth)

    def _add_slot(self, home: Any, key: str, origin: Origin, depth: int, owner: type | None = None) -> None:
        item = _get(home, key)
        self._slots.setdefault((id(home), key), (home, item, origin))
        self._add([item], origin, depth, owner if type(item) is FunctionType else None)

    def _visit(self, item: Any, origin: Origin, depth: int, owner: type | None) -> None:
        # Mocks and proxies can claim any class.
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            self.tensors.append((item, item.requires_grad))
            self._add((item._backward_hooks or {}).values(), origin, depth)
        elif issubclass(kind, nn.Module):
            self._add_module(item, origin.path, depth)
        elif issubclass(kind, dict | list | deque | set | tuple):
            before = dict(dict.items(item)) if issubclass(kind, dict) else list(item)
            if not issubclass(kind, tuple):
                self._containers.append((item, before, origin))
            if len(before) <= _MOST_ITEMS:
                self._add(before.values() if isinstance(before, dict) else before, origin, depth)
        elif kind is FunctionType:
            self._visit_function(item, origin, depth, owner)
        elif kind is MethodType:
            self._add([item.__self__], origin, depth + 1)
            self._add([item.__func__], origin, depth + 1, type(item.__self__))
        elif kind is BuiltinMethodType or kind.__name__ == "cython_function_or_method":
            self._add([getattr(item, "__self__", None)], origin, depth + 1)
        elif issubclass(kind, type) and issubclass(item, torch.autograd.Function):
            self._add_members(item, _FUNCTION_METHODS, origin, depth)
        elif kind is functools.partial:
            self._add([item.func, *item.args, *item.keywords.values()], origin, depth + 1)
        elif kind in (property, staticmethod, classmethod):
            self._add([item.fget if kind is property else item.__func__], origin, depth + 1, owner)
        elif kind is _LRU_CACHE:
            self._caches.append((item, item.cache_info().misses))
            self._add([item.__wrapped__], origin, depth + 1, owner)
        elif issubclass(kind, GENERATORS):
            self.generators.append(item)
        elif kind is np.ndarray:
            if item.flags.writeable and item.nbytes <= _LARGEST_ARRAY and item.dtype.kind in "biufc":
                self._arrays.append((item, item.tobytes()))
        elif (kind is SimpleNamespace or not is_library(kind.__module__)) and not issubclass(
            kind, type | ModuleType
        ):
            with suppress(AttributeError):
                self._add([object.__getattribute__(item, "__dict__")], origin, depth + 1)
            self._add_members(kind, _ENTRY_POINTS, origin, depth - 1)

    def _visit_function(self, function: FunctionType, origin: Origin, depth: int, owner: type | None) -> None:
        namespace, code = function.__globals__, function.__code__
        is_sealed = is_library(namespace.get("__name__"))
        # A decorator, even one of torch's, holds the function that it wraps in a cell.
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if not is_sealed:
                self._add_slot(cell, "", Origin(origin.path, name, origin.is_global), depth + 1, owner)
            elif type(inner := _get(cell, "")) in (FunctionType, MethodType):
                self._add([inner], origin, depth + 1, owner)
        if is_sealed:
            return
        self.functions.append(function)
        self._add(function.__defaults__ or (), origin, depth)
        names = names_in(code)
        if owner:
            self._add_members(owner, names, origin, depth)
        for name in namespace.keys() & names:
            item = namespace[name]
            if not issubclass(type(item), type | ModuleType):
                self._add_slot(namespace, name, Origin(origin.path, name, True), depth)
            elif issubclass(type(item), type):
                self._add_members(item, names, Origin(origin.path, name, True), depth - 1)
                self._add([item], Origin(origin.path, name, True), depth + 1)
            elif not is_library(vars(item).get("__name__")):
                for inner in vars(item).keys() & names:
                    self._add_slot(vars(item), inner, Origin(origin.path, inner, True), depth)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the lambdas and comprehensions in it."""
    yield code
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield from codes_in(item)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The global names and attributes that a function mentions."""
    return frozenset(name for inner in codes_in(code) for name in inner.co_names)


def is_library(module: object) -> bool:
    """Whether a module is Python's, torch's or ours. Their loggers and queues are left alone."""
    return str(module).partition(".")[0] in _SEALED_PACKAGES


def is_installed(cls: type) -> bool:
    """Whether a class comes from a package in the environment, and is not the user's own."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return re.search(r"[\\/](site|dist)-packages[\\/]", file) is not None


def _get(home: Any, key: Any) -> Any:
    if type(home) is not CellType:
        return stored(home, key)
    try:
        return home.cell_contents
    except ValueError:
        return MISSING


def _put(home: Any, key: Any, item: Any) -> None:
    if type(home) is not CellType:
        store(home, key, item)
    elif item is MISSING:
        del home.cell_contents
    else:
        home.cell_contents = item


def _is_unchanged(home: Any, before: Any) -> bool:
    if len(home) != len(before):
        return False
    if type(before) is dict:
        return not before or all(map(is_, dict.values(home), before.values()))
    return all(map(is_, home, before))


def _changed_keys(home: dict[Any, Any], before: dict[Any, Any]) -> list[Any]:
    """It runs no Python for a key, since a run changes a few entries in the dict of every module."""
    keys = {**before, **home}
    old, new = (map(dict.get, repeat(side), keys, repeat(MISSING)) for side in (before, home))
    return list(compress(keys, map(is_not, old, new)))


def _refill(home: Any, before: Any, is_global: bool) -> None:
    if not isinstance(home, dict):
        known = set(map(id, before))
        if not is_global or all(_is_data(item) for item in home if id(item) not in known):
            home.clear()
            (home.update if isinstance(home, set) else home.extend)(before)
        return
    for key in _changed_keys(home, before):
        if not is_global or _is_data(dict.get(home, key, MISSING)):
            if key in before:
                home[key] = before[key]
            else:
                del home[key]
    if not is_global and list(home) != list(before):
        for key in before:
            home[key] = home.pop(key)


def _is_data(item: Any) -> bool:
    """Only data is undone in globals. A new function or object there is a registration or a lazy import."""
    kinds = torch.Tensor, np.ndarray, int, float, torch.Size
    return item is MISSING or any(isinstance(leaf, kinds) for leaf in leaves(item, object))


def _holds_tensors(items: list[Any]) -> bool:
    found = leaves([[*item, *item.values()] if type(item) is dict else item for item in items], object)
    return any(isinstance(leaf, torch.Tensor | TracedNumber) for leaf in found)
