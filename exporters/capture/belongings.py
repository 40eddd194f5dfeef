"""The plain objects that modules hold. A twin shares them, so what tracing does to them has to be undone."""

import sys
from collections import deque
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from roundtrip.program.graph import LITERAL_TYPES

_DEPTH = 4


class Belongings:
    def __init__(self) -> None:
        # By identity: the container, what it held, and the module's path and attribute that lead to it.
        self._found: dict[int, tuple[Any, Any, tuple[str, str]]] = {}

    def add(self, item: Any, owner: tuple[str, str], depth: int = _DEPTH) -> None:
        if type(item) in LITERAL_TYPES or depth == 0:
            return
        container = item if isinstance(item, tuple | list | dict | deque) else _state(item)
        if container is not None and id(container) not in self._found:
            before = dict(container) if isinstance(container, dict) else list(container)
            self._found[id(container)] = container, before, owner
            for part in _parts(before):
                self.add(part, owner, depth - 1)

    def contents(self) -> dict[tuple[str, str], list[Any]]:
        found: dict[tuple[str, str], list[Any]] = {}
        for container, _, owner in self._found.values():
            found.setdefault(owner, []).extend(_parts(container))
        return found

    def restore(self) -> None:
        for container, before, _ in self._found.values():
            if list(map(id, _parts(container))) != list(map(id, _parts(before))):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(before)


def _parts(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _state(item: Any) -> dict[str, Any] | None:
    """The attributes of an object of the user's, or of a library's. Loggers and the like are left alone."""
    package = type(item).__module__.partition(".")[0]
    is_foreign = package in sys.stdlib_module_names and type(item) is not SimpleNamespace
    if is_foreign or package in ("torch", "roundtrip") or isinstance(item, nn.Module | torch.Tensor | type):
        return None
    return getattr(item, "__dict__", None)
