"""`Builder`, through which an export rule adds ONNX nodes.

`op.Mul(x, 2)` adds a node and returns its `Value`, whose `dtype`, `shape` and `rank` are known.
`op.multi("Split", 3, x, ...)` returns several. Write the newest form of an operator:

- Python numbers and lists become constants of the dtype that the operator wants there.
- What was an attribute at the target opset becomes one: `op.Unsqueeze(x, [1])`, `op.Clip(x, 0, 6)` and
  `op.ReduceMean(x, axes=[-1])` work at every opset. So do negative axes, and an attribute that the opset
  lacks if it has its default value. Changes of meaning (Softmax at 13, Resize at 11) are the rule's job.
- A dtype that the operator, or onnxruntime's kernel, does not take is computed in a wider one.
- Integers are never rounded: an operator that would take large ones through doubles is spelt out.
- What the opset cannot say raises `TooOld`, and the user is told the lowest opset that works.
- Equal nodes are made once, and those that nothing reads are dropped.

A size is an int or a `Number`, and both take `+`, `-`, `*`, `/`, `//` and `%`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any

import sympy
import torch

from roundtrip.exporters.lower.packed import Packing
from roundtrip.ir.tape import Dim, Var
from roundtrip.onnx.builder import MOST_FOLDED_ELEMENTS, NodeBuilder
from roundtrip.onnx.graph import Value
from roundtrip.onnx.inference import unknown_size
from roundtrip.onnx.numbers import Number, Size, is_float, is_natural
from roundtrip.onnx.schemas import TooOld

__all__ = ["END", "Builder", "Number", "Operand", "Size", "TooOld", "Value"]

Operand = Value | float
# The end of a slice that has none.
END = 2**63 - 1


class Builder(NodeBuilder):
    # The rules fill these in.
    substitutes, for_integers = {}, {}

    def __init__(self, opset: int) -> None:
        super().__init__(opset)
        # What torch returns from the call being lowered: a tree of things with a `dtype` and a `shape`.
        self.result: Any = None
        # The symbols that stand for the inputs' dynamic axes. Any other depends on data.
        self.axes: set[Dim] = set()
        # Those that stand for two axes of one input. Broadcasting can tie them, and then one may be 1.
        self.repeated: set[Dim] = set()
        # What the sizes of strided layers and views are made of. They fail where those would come to 0.
        self.positive: set[Dim] = set()
        # The axes' sizes in the example.
        self.hints: dict[Dim, int] = {}
        self.packing = Packing(self)
        # Lowers a tape's `Body` for these arguments, in place. It raises if a step has no ONNX form.
        self.inline: Callable[..., Any]

    def promote(self, *operands: Any) -> list[Value]:
        """The operands as tensors of the one dtype that torch would compute in."""
        dtype = self.result_type(*operands)
        return [self.cast(operand, dtype) for operand in operands]

    def result_type(self, *operands: Any) -> torch.dtype:
        # Tensors with axes rank above those without, and those above Python numbers. A lower rank
        # matters only if it is of a higher kind: bool, then integer, then floating point.
        ranks: dict[int, torch.dtype] = {}
        for item in operands:
            if type(item) is Value:
                rank, dtype = int(item.known_shape == ()), item.dtype
            else:
                rank, dtype = 2, item.dtype if isinstance(item, Number) else torch.tensor(item).dtype
                dtype = torch.get_default_dtype() if dtype.is_floating_point else dtype
            ranks[rank] = torch.promote_types(ranks.get(rank, dtype), dtype)
        return reduce(lambda a, b: b if _kind(b) > _kind(a) else a, [ranks[rank] for rank in sorted(ranks)])

    def size(self, x: Value, axis: int) -> Size:
        dim = x.shape[axis]
        if type(dim) is int:
            return dim
        known: Number | None = self.memo.get(("number", dim))
        if self.is_ambiguous(dim):
            axis %= x.rank
        elif known:
            return known
        else:
            # Read each size from the first tensor that had it.
            x, axis = self.memo.setdefault(("size", dim), (x, axis % x.rank))
        if self.opset >= 15:
            vector = self.Shape(x, start=axis, end=axis + 1)
        else:
            vector = self.Gather(self.Shape(x), [axis])
        number = self.memo["number", dim] = Number(self, vector, dim, natural=True)
        return number

    def is_ambiguous(self, dim: Dim) -> bool:
        """Whether two sizes with this expression may differ, so that each is read from its own tensor."""
        return bool(self.repeated) and not self.repeated.isdisjoint(getattr(dim, "free_symbols", ()))

    def sizes(self, x: Value) -> list[Size]:
        return [self.size(x, axis) for axis in range(x.rank)]

    def number(self, item: int | Value) -> Size:
        """torch takes a tensor of one integer wherever it takes an int."""
        return item if isinstance(item, int | Number) else Number(self, self.vector([item]))

    def product(self, sizes: Sequence[Size]) -> Size:
        fixed: Size = math.prod(size for size in sizes if isinstance(size, int))
        dynamic = [size for size in sizes if isinstance(size, Number)]
        return reduce(lambda a, b: a * b, [*dynamic, fixed]) if fixed else 0

    def numel(self, x: Value) -> Size:
        return self.product(self.sizes(x))

    def least(self, a: Any, b: Any) -> Any:
        """The smaller of two numbers."""
        return self._extreme_number("Min", a, b) or min(a, b)

    def greatest(self, a: Any, b: Any) -> Any:
        return self._extreme_number("Max", a, b) or max(a, b)

    def _extreme_number(self, operator: str, a: Any, b: Any) -> Number | None:
        if not (isinstance(a, Number) or isinstance(b, Number)):
            return None
        dtype = torch.float64 if is_float(a) or is_float(b) else torch.int64
        vector = self.extreme(operator, self.vector([a], dtype), self.vector([b], dtype), finite=True)
        return Number(self, vector, natural=(any if operator == "Max" else all)(map(is_natural, (a, b))))

    def extreme(self, operator: str, a: Value, b: Value, finite: bool = False) -> Value:
        """Max or Min of two tensors of one dtype."""
        if self.opset >= 12 or (self.opset >= 8 and a.dtype.is_floating_point):
            return self.node(operator, a, b)
        if finite or not a.dtype.is_floating_point:
            # Until then they take no integers.
            wins = self.Greater(a, b) if operator == "Max" else self.Less(a, b)
            if self.has("Where"):
                return self.Where(wins, a, b)
            return self.Add(self.Mul(self.Sub(a, b), self.cast(wins, a.dtype)), b)
        if a.shape != b.shape:
            # Nor do they broadcast.
            both = self.Add(a, b)
            a, b = (self.Expand(x, self.Shape(both)).declare(both.shape) for x in (a, b))
        return self.node(operator, a, b)

    def example(self, dim: Dim) -> int | None:
        """A size in the example, unless it depends on data."""
        if type(dim) is int:
            return dim
        return int(dim.subs(self.hints)) if dim.free_symbols <= self.hints.keys() else None

    def declare(self, x: Value, shape: tuple[Dim, ...]) -> Value:
        """State a value's shape, and offer it as the place to read its symbolic sizes from."""
        for axis, dim in enumerate(shape):
            if type(dim) is not int and not x.loose:
                self.memo.setdefault(("size", dim), (x, axis))
        return x.declare(shape)

    def may_be_empty(self, dim: Dim) -> bool:
        """Whether a size is 0, depends on data, or is that of a slice like `x[1:]`."""
        if type(dim) is int:
            return dim == 0
        if not dim.free_symbols <= self.axes:
            return True
        return not dim.is_Symbol and _is_cut_to_nothing(dim, self.positive, self.hints)

    def reshape(self, x: Value, sizes: Sequence[Any], shape: Sequence[Dim] | None = None) -> Value:
        """As in torch, with one -1 allowed. `shape` is the result's, if the caller knows it."""
        dims = tuple(map(_dim, sizes) if shape is None else shape)
        if dims == x.known_shape and not x.loose:
            return x
        if x.constant is not None and all(type(dim) is int for dim in dims):
            return self.constant(x.constant.reshape(dims))
        target = [dim if type(dim) is int else size for dim, size in zip(dims, sizes)]
        if x.known_shape is None or x.loose or any(map(self.may_be_empty, x.shape)):
            result = self._reshape_if_empty(x, target, dims)
            result.loose = False
            return result.declare(dims)
        source = x.producer.inputs[0] if x.producer and x.producer.op_type == "Reshape" else None
        if source and source.known_shape and not source.loose and _dynamic_axes(source) == _dynamic_axes(x):
            return self.reshape(source, sizes, dims)
        # A constant target needs no nodes: 0 keeps a dynamic axis where it is, and -1 stands for one more.
        for axis, dim in enumerate(dims[: x.rank]):
            if type(dim) is not int and dim == x.shape[axis]:
                target[axis] = 0
        dynamic = [axis for axis, size in enumerate(target) if isinstance(size, Value) or size == -1]
        if len(dynamic) == 1:
            target[dynamic[0]] = -1
        return self.Reshape(x, target).declare(dims)

    def _reshape_if_empty(self, x: Value, target: list[Any], dims: tuple[Dim, ...]) -> Value:
        """Unless told otherwise, which takes opset 14, ONNX reads 0 as "the size that this axis had"."""
        if self.opset >= 14 or -1 in target:
            return self.Reshape(x, target, allowzero=None if -1 in target else 1)
        had = () if x.loose else x.known_shape or ()
        unsure = [axis for axis, dim in enumerate(dims) if self.may_be_empty(dim)]
        if all(had[axis : axis + 1] == (dims[axis],) for axis in unsure):
            return self.Reshape(x, target)
        if len(unsure) == 1:
            return self.Reshape(x, [-1 if axis in unsure else size for axis, size in enumerate(target)])
        # Sizes that are only unknown to ONNX's inference are not 0 unless something has been selected.
        traced = [dim for dim in had + dims if not isinstance(dim, sympy.Dummy)]
        if not self.has_selected and (self.opset < 10 or not any(map(self.may_be_empty, traced))):
            return self.Reshape(x, target)
        # Fill an empty tensor up to sizes of 1, and cut those down afterwards.
        wanted = self.vector(target)
        sizes = self.extreme("Max", wanted, self.constant(1))
        missing = self.Sub(self.ReduceProd(sizes), self.ReduceProd(wanted))
        filled = self.Concat(self.Reshape(x, [-1]), self.Expand(self.constant(0, x.dtype), missing), axis=0)
        return self.Slice(
            self.Reshape(filled, sizes).declare(tuple(unknown_size() for _ in dims)), [0] * len(dims), wanted
        )

    def flat(self, x: Value) -> Value:
        return self.reshape(x, [self.numel(x)])

    def expand(self, x: Value, sizes: Sequence[Any]) -> Value:
        """Broadcast to these sizes."""
        dims = tuple(map(_dim, sizes))
        if dims == x.shape:
            return x
        if x.constant is not None and is_small(dims):
            return self.constant(x.constant.expand(dims))
        had = (1,) * (len(dims) - x.rank) + x.shape
        target = [1 if dim == old else size for dim, old, size in zip(dims, had, sizes)]
        return self.Expand(x, target).declare(dims)

    def broadcast(self, x: Value, sizes: Sequence[Any]) -> Value:
        """As assignment does: leading axes of 1 may be dropped too."""
        extra = list(range(x.rank - len(sizes)))
        return self.expand(self.Squeeze(x, extra) if extra else x, sizes)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        if x.constant is not None:
            rank = x.rank + len(axes)
            return self.constant(reduce(torch.unsqueeze, sorted(axis % rank for axis in axes), x.constant))
        return self.Unsqueeze(x, axes) if axes else x

    def permute(self, x: Value, axes: Sequence[int]) -> Value:
        order = [axis % len(axes) for axis in axes]
        if (node := x.producer) and node.op_type == "Transpose" and (source := node.inputs[0]):
            x, order = source, [node.attributes["perm"][axis] for axis in order]
        return x if order == sorted(order) else self.Transpose(x, perm=order)

    def transpose(self, x: Value, a: int, b: int) -> Value:
        order = list(range(x.rank))
        if order:
            order[a], order[b] = order[b], order[a]
        return self.permute(x, order)

    def slice(self, x: Value, axis: int, start: Any, stop: Any = END) -> Value:
        return self.Slice(x, [start], [stop], [axis])

    def full(self, sizes: Sequence[Any], fill: Operand, dtype: torch.dtype) -> Value:
        return self.expand(self.cast(fill, dtype), sizes)

    def arange(self, stop: Size, dtype: torch.dtype = torch.int64) -> Value:
        if isinstance(stop, int) and (is_small([stop]) or not self.has("Range")):
            return self.constant(torch.arange(stop, device="cpu"), dtype)
        return self.cast(self.Range(0, stop, 1).declare((_dim(stop),)), dtype)


def is_small(shape: Sequence[Dim]) -> bool:
    """Whether a constant of this shape is better stored than computed."""
    return all(type(dim) is int for dim in shape) and math.prod(shape) <= MOST_FOLDED_ELEMENTS


@lru_cache(1024)
def size_functions(dim: Dim) -> set[Dim]:
    """The parts of a size that are more than sums and products, such as `n // 2`."""
    return set() if type(dim) is int else dim.atoms(sympy.core.function.Application)


def _is_cut_to_nothing(dim: Dim, positive: set[Dim], hints: dict[Dim, int]) -> bool:
    if (parts := size_functions(dim)) and parts <= positive:
        return False
    example = {symbol: sympy.Integer(hints.get(symbol, 1)) for symbol in dim.free_symbols}
    ones = dict.fromkeys(example, sympy.S.One)
    try:
        return any(dim.xreplace(at) == 0 for at in (ones, *(example | {axis: ones[axis]} for axis in ones)))
    except ZeroDivisionError:
        return False


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _dim(size: Any) -> Dim:
    if isinstance(size, Number) and size.expr is not None:
        return size.expr
    return size if isinstance(size, int) and size >= 0 else unknown_size()


def _dynamic_axes(x: Value) -> dict[int, Dim]:
    return {axis: dim for axis, dim in enumerate(x.shape) if type(dim) is not int}


class NoAxes(NotImplementedError):
    """A rule is given an axis of a tensor that has none. It is called again with vectors of one element."""


def stored_type(traced: Var) -> tuple[torch.dtype, tuple[Dim, ...] | None]:
    """A complex tensor is held as a real one with a last axis of 2."""
    if traced.dtype.is_complex and traced.shape is not None:
        return traced.dtype.to_real(), (*traced.shape, 2)
    return traced.dtype, traced.shape
