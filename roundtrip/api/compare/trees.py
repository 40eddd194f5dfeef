"""How two trees of module specs differ: in their layers, settings, tensors and sharing."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from roundtrip.api.compare import tensors
from roundtrip.codegen.expressions import tree_source
from roundtrip.errors import ExportError
from roundtrip.ir.encoding import same
from roundtrip.ir.memory_layout import overlaps
from roundtrip.ir.program import ModuleSpec, join

_KINDS = {"parameter": "parameters", "buffer": "buffers", "module": "children"}


class Structural(str):
    """A difference after which the two `forward`s cannot be compared."""


def label(path: str) -> str:
    return path or "(root)"


def same_paths(a: ModuleSpec, b: ModuleSpec) -> Iterator[tuple[str, ModuleSpec, ModuleSpec]]:
    others = dict(b.walk())
    return ((path, spec, others[path]) for path, spec in a.walk() if path in others)


class Trees:
    def __init__(self) -> None:
        # On each side, the first path of every module spec and tensor.
        self.first: tuple[dict[int, str], dict[int, str]] = {}, {}
        self.tensors: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def differences(self, a: ModuleSpec, b: ModuleSpec) -> Iterator[str]:
        yield from self._modules("", a, b)
        # Memory that overlaps only in part cannot be saved, and is not told apart here.
        with suppress(ExportError):
            sides = [overlaps({path: pair[side] for path, pair in self.tensors.items()}) for side in (0, 1)]
            for path in sides[0] | sides[1]:
                x, y = (f"in {side[path]}" if path in side else "its own" for side in sides)
                if x != y:
                    yield f"{path}: memory is {x} against {y}"

    def _modules(self, path: str, a: ModuleSpec, b: ModuleSpec) -> Iterator[str]:
        if a.class_name != b.class_name:
            yield Structural(f"{label(path)}: is a {a.class_name} against a {b.class_name}")
            return
        # A subclass's settings may be in the code of its `forward` on the other side.
        if a.layer == b.layer:
            settings = a.settings | a.attributes, b.settings | b.attributes
            for name in settings[0] | settings[1]:
                x, y = (side.get(name, ...) for side in settings)
                if not same(x, y):
                    yield f"{label(path)}: {name} is {_show(x)} against {_show(y)}"
        for name in sorted((a.non_persistent ^ b.non_persistent) & a.buffers.keys() & b.buffers.keys()):
            yield f"{join(path, name)}: is a persistent buffer in only one"
        for kind, field in _KINDS.items():
            left, right = ({k: v for k, v in getattr(s, field).items() if v is not None} for s in (a, b))
            for name in left | right:
                if name in left and name in right:
                    yield from self._pair(join(path, name), left[name], right[name])
                else:
                    side = "first" if name in left else "second"
                    yield Structural(f"{join(path, name)}: this {kind} is only in the {side}")
            if left.keys() == right.keys() and list(left) != list(right):
                yield f"{label(path)}: the {field} are in another order"

    def _pair(self, path: str, a: Any, b: Any) -> Iterator[str]:
        firsts = [side.setdefault(id(item), path) for side, item in zip(self.first, (a, b))]
        if firsts[0] != firsts[1]:
            x, y = ("its own" if first == path else f"shared with {first}" for first in firsts)
            yield f"{path}: is {x} against {y}"
        elif firsts[0] == path and isinstance(a, ModuleSpec):
            yield from self._modules(path, a, b)
        elif firsts[0] == path:
            if mismatch := tensors.mismatch(path, a, b):
                yield Structural(mismatch)
                return
            yield from tensors.differences(path, a, b)
            if a.layout == torch.strided and not nn.parameter.is_lazy(a):
                self.tensors[path] = a, b


def _show(setting: Any) -> str:
    return "the default" if setting is ... else tree_source(setting, lambda attr: str(attr.path))
