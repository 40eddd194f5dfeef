"""How two models differ in what only running them would show: their code, hooks and plain attributes.

Code and hooks are compared for models that cannot be traced, since their inputs are not known.
"""

import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from roundtrip.api.compare import tensors
from roundtrip.api.compare.trees import label, same_paths
from roundtrip.ir.graph import LITERAL_TYPES
from roundtrip.ir.layers import MODULE_STATE
from roundtrip.ir.program import ModuleSpec, Program

_DEEPEST = 12
_LONGEST_SHOWN = 80
# A recurrent layer lists its parameters again, and a loaded model keeps its interface.
_BOOKKEEPING = ("_flat_weight", "_roundtrip")
_ABSENT = object()


def differences(a: nn.Module, b: nn.Module, specs: dict[nn.Module, ModuleSpec]) -> Iterator[str]:
    others, comparer = dict(b.named_modules()), _Comparer(a, b)
    for path, x in a.named_modules():
        if (y := others.get(path)) is None:
            continue
        if specs[x].layer != specs[y].layer or not comparer.alike(_methods(type(x)), _methods(type(y))):
            yield f"{label(path)}: the code of its class differs"
        if not comparer.alike(_hooks(x), _hooks(y)):
            yield f"{label(path)}: hooks differ"
        compared = {*MODULE_STATE, *specs[x].settings, *specs[x].attributes, *specs[y].attributes}
        for name in vars(x) | vars(y):
            if name not in compared and not name.startswith(_BOOKKEEPING):
                pair = [vars(side).get(name, _ABSENT) for side in (x, y)]
                if not comparer.alike(*pair):
                    plain = all(type(item) in LITERAL_TYPES for item in pair)
                    yield f"{label(path)}: {name} " + (
                        "is {!r} against {!r}".format(*pair) if plain else "differs"
                    )


def kept_differences(a: Program, b: Program) -> Iterator[str]:
    """In the plain attributes that both have, since a file leaves some out."""
    text = functools.cache(lambda key: repr(trees[key]))
    trees = {id(tree): tree for p in (a, b) for _, spec in p.root.walk() for tree in spec.plain.values()}
    for path, x, y in same_paths(a.root, b.root):
        for name in (name for name in x.plain if name in y.plain):
            left, right = text(id(x.plain[name])), text(id(y.plain[name]))
            if left != right:
                is_short = len(left + right) < _LONGEST_SHOWN
                yield f"{label(path)}: {name} " + (f"is {left} against {right}" if is_short else "differs")


def _hooks(module: nn.Module) -> list[list[Any]]:
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [list(getattr(module, f"_{kind}_hooks").values()) for kind in kinds]


def _methods(cls: type) -> dict[str, Any]:
    """The methods that the user's classes define."""
    own = [base for base in reversed(cls.__mro__) if not base.__module__.startswith(("torch.", "builtins"))]
    found = {name: item for base in own for name, item in vars(base).items()}
    return {name: item for name, item in found.items() if callable(item) and name != "__init__"}


class _Comparer:
    """Equality of any two objects, in which the two models' modules stand for their paths."""

    def __init__(self, *models: nn.Module) -> None:
        self.paths = [{id(module): path for path, module in model.named_modules()} for model in models]

    def alike(self, a: Any, b: Any, depth: int = _DEEPEST) -> bool:
        if a is b or not depth:
            return True
        if id(a) in self.paths[0] or id(b) in self.paths[1]:
            return self.paths[0].get(id(a)) == self.paths[1].get(id(b))
        if type(a) is not type(b):
            return False
        if isinstance(a, torch.Tensor):
            return not any(tensors.differences("", a, b))
        if isinstance(a, np.ndarray):
            return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
        x, y = _parts(a), _parts(b)
        if x is None or y is None:
            return bool(a == b) or (a != a and b != b) or not _has_value(a)
        return x.keys() == y.keys() and all(self.alike(x[key], y[key], depth - 1) for key in x)


def _has_value(item: Any) -> bool:
    """An object such as a lock or an open file is equal only to itself, and says nothing of the model."""
    defines_equality = any("__eq__" in vars(base) for base in type(item).__mro__[:-1])
    return defines_equality or callable(item) or type(item) in LITERAL_TYPES


def _parts(item: Any) -> Mapping[Any, Any] | None:
    """What an object is made of, or None if `==` is to judge it."""
    match item:
        case types.FunctionType():
            cells = [cell.cell_contents for cell in item.__closure__ or ()]
            return dict(enumerate([item.__code__, item.__defaults__, item.__kwdefaults__, cells]))
        case types.CodeType():
            return dict(enumerate([item.co_code, item.co_consts, item.co_names]))
        case types.MethodType():
            return dict(enumerate([item.__func__, item.__self__]))
        case functools.partial():
            return dict(enumerate([item.func, item.args, item.keywords]))
        case type():
            return {"name": item.__qualname__}
        case torch.utils.hooks.RemovableHandle():
            return {}
        case Mapping():
            return item
        case list() | tuple():
            return dict(enumerate(item))
        case types.ModuleType():
            return None
    return getattr(item, "__dict__", None) or None
