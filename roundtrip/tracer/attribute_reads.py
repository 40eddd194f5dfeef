"""Noting which plain attributes of its custom modules a model's code reads while it is traced."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from roundtrip.ir.layers import LAYERS, MODULE_STATE
from roundtrip.tracer.capture import Captured
from roundtrip.tracer.undo import override, undoes

Key = tuple[nn.Module, str]
_GENERATED = "roundtrip.generated"
_MACHINERY = MODULE_STATE | {"_recipe"}


class AttributeReads:
    def __init__(self, model: nn.Module, floats: dict[Key, float] | None = None) -> None:
        """The code gets `floats` in place of those attributes."""
        self.modules = {id(m): m for m in model.modules() if LAYERS.get(type(m).__name__) is not type(m)}
        # What code other than a generated `forward` has read.
        self.names: dict[nn.Module, set[str]] = defaultdict(set)
        # Each float is handed out as an object of its own, so that `id` finds it among the literals.
        self.floats = dict(floats or {})
        self._copies_floats = floats is None
        of_class: Callable[[type], dict[str, Any]] = cache(_class_attributes)
        self._watched = {key: _plain(of_class(type(m)) | vars(m)) for key, m in self.modules.items()}

    @undoes
    def during(self, trace: Callable[[], Captured]) -> Captured:
        # Most generated modules have nothing to watch, and the override slows every read.
        classes = {type(module) for key, module in self.modules.items() if self._watched[key]}
        originals = {cls: cls.__getattribute__ for cls in classes}
        for cls, original in originals.items():
            override(cls, "__getattribute__", self._reader(original))
        return trace()

    def _reader(self, original: Any) -> Callable[[nn.Module, str], Any]:
        thread, watched = threading.get_ident(), self._watched

        def read(module: nn.Module, name: str) -> Any:
            item = original(module, name)
            if name not in watched.get(id(module), ()) or threading.get_ident() != thread:
                return item
            reader = str(sys._getframe(1).f_globals.get("__name__"))
            if reader != _GENERATED:
                if reader.startswith("roundtrip.") and not reader.startswith("roundtrip.testing"):
                    return item
                # A loaded model follows `.to()`, whatever such an attribute says.
                if type(item) is not torch.device:
                    self.names[module].add(name)
            if type(item) is not float or item is not watched[id(module)][name]:
                return item
            if self._copies_floats:
                return self.floats.setdefault((module, name), item * 1.0)
            return self.floats.get((module, name), item)

        return read


def _class_attributes(cls: type) -> dict[str, Any]:
    """Those that are no methods."""
    return {
        name: item
        for base in cls.__mro__[::-1]
        if base not in (nn.Module, object)
        for name, item in vars(base).items()
        if not hasattr(type(item), "__get__") or name == "config"
    }


def _plain(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: item for name, item in attributes.items() if name not in _MACHINERY and name[:2] != "__"}
