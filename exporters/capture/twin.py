"""A copy of a model's modules, for tracing to run in and change. It shares the model's tensors."""

import functools
import random
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from roundtrip.errors import ExportError
from roundtrip.exporters.capture.belongings import Belongings
from roundtrip.exporters.capture.objects import copied
from roundtrip.exporters.capture.standins import TracedTensor
from roundtrip.program.graph import LITERAL_TYPES, leaves
from roundtrip.program.layers import MODULE_STATE

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_CONTAINERS = frozenset({dict, OrderedDict, list, set})


class Twin:
    def __init__(self, model: nn.Module, on_assign: Callable[[Any, Any], None]) -> None:
        """`on_assign` hears of each buffer that is replaced: its old tensor and its new one."""
        named = list(model.named_modules())
        self.copies = {id(module): object.__new__(type(module)) for _, module in named}
        self.modules: dict[str, nn.Module] = {path: self.copies[id(module)] for path, module in named}
        self.paths = {id(module): path for path, module in self.modules.items()}
        self.root = self.modules[""]
        self.belongings = Belongings()
        self._start: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        for path, module in named:
            for name in vars(module).keys() - MODULE_STATE:
                self.belongings.add(vars(module)[name], (path, name))
            state = {name: self._copy(item) for name, item in vars(module).items()}
            state.pop("_compiled_call_impl", None)
            state["_buffers"] = _Buffers(state["_buffers"], on_assign)
            vars(self.copies[id(module)]).update(state)

    def remember(self) -> None:
        self._start = {id(m): (dict(vars(m)), dict(m._parameters)) for m in self.modules.values()}

    def forget(self) -> None:
        self.copies, self.modules, self._start, self.root = {}, {}, {}, nn.Identity()

    def is_altered(self, module: nn.Module, stock: bool) -> bool:
        """Whether its mode has changed since `remember`, or a stock layer's settings or weights have."""
        if not stock:
            return module.training is not self._start[id(module)][0]["training"]
        for part in module.modules():
            if id(part) not in self._start:
                return True
            state, parameters = self._start[id(part)]
            if any(weight is not parameters.get(name) for name, weight in part._parameters.items()):
                return True
            new = (name for name, item in vars(part).items() if item is not state.get(name, item))
            if any(name != "forward" and not name.startswith("_") for name in new):
                return True
        return False

    def attributes(self) -> dict[tuple[str, str], list[Any]]:
        """What is in the plain attributes, for seeing whether a call has changed any."""
        shared = self.belongings.contents()
        return {
            (path, name): leaves(item, object) + shared.get((path, name), [])
            for path, module in self.modules.items()
            for name, item in vars(module).items()
            if name not in MODULE_STATE and name != "forward"
        }

    def _copy(self, item: Any) -> Any:
        if type(item) in LITERAL_TYPES:
            return item
        if type(item) in _CONTAINERS and not item:
            return type(item)()
        return copied(item, self._swap, objects=False)

    def _swap(self, item: Any) -> Any:
        if isinstance(item, types.MethodType) and id(item.__self__) in self.copies:
            return types.MethodType(item.__func__, self.copies[id(item.__self__)])
        if type(item) is functools.partial:
            return functools.partial(
                self._swap(item.func), *self._copy(item.args), **self._copy(item.keywords)
            )
        return _NoChance() if isinstance(item, _GENERATORS) else self.copies.get(id(item), item)


def changed(before: dict[Any, list[Any]], after: dict[Any, list[Any]]) -> list[Any]:
    def alike(a: Any, b: Any) -> bool:
        return _unconverted(a) is _unconverted(b) or (
            type(a) is type(b) and type(a) in LITERAL_TYPES and a == b
        )

    return [
        key
        for key, items in after.items()
        if len(items) != len(old := before.get(key, [])) or not all(map(alike, items, old))
    ]


def _unconverted(item: Any) -> Any:
    """`self.table = self.table.to(x)` changes nothing where the dtype is right already."""
    if type(item) is not TracedTensor:
        return item
    value = item.value
    while value.base is not None and value.step is not None and value.step.target == "Tensor.to":
        value = value.base
    return value if value.tensor is None else value.tensor


class _NoChance:
    """In place of a generator of random numbers, whose draws would be baked in as constants."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not any(hasattr(kind, name) for kind in _GENERATORS):
            raise AttributeError(name)
        raise ExportError("It draws a random number outside torch. Draw it with `torch.rand`.")


class _Buffers(dict[str, torch.Tensor | None]):
    def __init__(self, buffers: Any, on_assign: Callable[[Any, Any], None]) -> None:
        super().__init__(buffers)
        self._first = dict(buffers)
        self._on_assign = on_assign

    def __setitem__(self, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is not self.get(name):
            self._on_assign(self._first.get(name), tensor)
        super().__setitem__(name, tensor)
