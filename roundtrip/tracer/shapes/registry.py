"""The table of shape rules, and what they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from roundtrip._torch import FloorDiv
from roundtrip.ir.tape import Dim
from roundtrip.tracer.symbolic_sizes import SymbolicSizes, plain


class KernelError(Exception):
    """A torch call does not take its arguments. `unmet` are the sizes that it had found to differ."""

    def __init__(self, message: str, unmet: Sequence[tuple[Dim, Dim]] = ()) -> None:
        super().__init__(message)
        self.unmet = unmet

    def as_torch_raises_it(self) -> "KernelError":
        """The same error, of a class that the model's own `except` catches as it would torch's."""
        kinds = (IndexError, ValueError, TypeError, AssertionError, NotImplementedError)
        kind = next((kind for kind in kinds if isinstance(self.__cause__, kind)), RuntimeError)
        return type(kind.__name__, (KernelError, kind), {})(str(self), self.unmet)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Meta:
    """A tensor without its data or, if `shape` is None, a number."""

    dtype: torch.dtype
    shape: Any
    # Which of the call's tensors it shares memory with.
    base: int | None = None
    expr: Dim = None

    def resized(self, axis: int, size: Dim, base: int | None = None) -> "Meta":
        return Meta(self.dtype, (*self.shape[:axis], size, *self.shape[axis + 1 :]), base)


@dataclass
class NamedResults:
    """A tuple with named fields, as `torch.max` and its kin return."""

    cls: type
    items: list[Any]


class Shaper:
    """What a rule may ask about the call and its sizes."""

    def __init__(self, sizes: SymbolicSizes, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        self.hint, self.naturals, self._environment = sizes.hint, sizes.naturals, sizes.environment
        self.equalities: list[tuple[Dim, Dim]] = []
        # Whether a size of 1 would do in place of an equal one.
        self.broadcasts = False

    def unknown(self) -> Dim:
        return plain(self._environment.unknown_size())

    def match(self, a: Dim, b: Dim) -> bool:
        """Whether two sizes are equal in the example. If so, they are taken to be equal always."""
        # Nothing can be learnt of a size that depends on data, and the call itself will check it.
        if a == b or self.hint(a) is None or self.hint(b) is None:
            return True
        if self.hint(a) != self.hint(b):
            return False
        self.equalities.append((a, b))
        return True

    def one_dtype(self, *tensors: Meta | None) -> None:
        """Some fake kernels let mixed dtypes through, where the real ones do not."""
        if len(dtypes := {x.dtype: None for x in tensors if x is not None}) > 1:
            raise KernelError(f"`{self.name}` is given {' and '.join(map(str, dtypes))}")

    def broadcast(self, a: Sequence[Dim], b: Sequence[Dim]) -> tuple[Dim, ...] | None:
        rank = max(len(a), len(b))
        shape = []
        self.broadcasts = True
        for x, y in zip((1,) * (rank - len(a)) + tuple(a), (1,) * (rank - len(b)) + tuple(b)):
            if x == 1 or y == 1:
                shape.append(y if x == 1 else x)
            elif x != y and None in (self.hint(x), self.hint(y)) and int not in (type(x), type(y)):
                shape.append(self.unknown())  # Either may turn out to be 1.
            elif self.match(x, y):
                shape.append(y if isinstance(y, int) else x)
            elif self.match(x, 1) or self.match(y, 1):
                shape.append(y if self.hint(x) == 1 else x)
            else:
                return None
        return tuple(shape)


Rule = Callable[..., Any]
SHAPE_RULES: dict[str, Rule] = {}


def shapes(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        SHAPE_RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def both(names: str) -> list[str]:
    return [f"{home}.{name}" for name in names.split() for home in ("torch", "Tensor")]


def dim_of(size: Any) -> Dim:
    return size.expr if type(size) is Meta and size.shape is None else size


def dims_of(sizes: Any) -> list[Dim] | None:
    """The sizes of `view(2, 3)` or `view((2, 3))`."""
    sizes = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    dims = [dim_of(size) for size in sizes]
    return dims if all(isinstance(dim, int | sympy.Expr) for dim in dims) else None


def floor_div(a: Dim, b: Dim) -> Dim:
    return a // b if isinstance(a, int) and isinstance(b, int) else plain(FloorDiv(a, b))


def per_axis(setting: Any, rank: int) -> list[Any]:
    settings = list(setting) if isinstance(setting, tuple | list) else [setting]
    return [dim_of(item) for item in (settings * rank if len(settings) == 1 else settings)]
