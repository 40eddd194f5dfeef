"""Products of matrices, and Einstein sums."""

import string
from collections.abc import Sequence
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Operand, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.arithmetic import in_result_dtype, mul, scaled
from roundtrip.exporters.rules.linear import affine
from roundtrip.exporters.rules.reductions import total
from roundtrip.exporters.rules.shapes import diagonal, listed, roll
from roundtrip.onnx.inference import unknown_size


@exports("torch.matmul", "torch.linalg.matmul", "operator.matmul", "torch.dot", "torch.vdot", "torch.mv")
def matmul(op: Builder, x: Value, other: Value) -> Value:
    a, b = in_result_dtype(op, x, other)
    if min(a.rank, b.rank) == 1 and any(map(op.may_be_empty, a.shape + b.shape)):
        # onnxruntime mistakes the shapes of empty products with a vector.
        axes = [axis for axis, y in ((-2, a), (-1, b)) if y.rank == 1]
        a, b = op.unsqueeze(a, *range(2 - a.rank)), op.unsqueeze(b, *range(b.rank, 2))
        return op.Squeeze(op.MatMul(a, b), axes)
    return affine(op, a, b, None)


@exports("torch.mm", "torch.bmm")
def mm(op: Builder, x: Value, mat2: Value) -> Value:
    return matmul(op, x, mat2)


@exports("torch._grouped_mm")
def grouped_mm(
    op: Builder, a: Value, b: Value, offs: Value | None = None, bias: None = None, out_dtype: Any = None
) -> Value:
    """One MatMul a group. Runtimes fold the slicing of a weight, and skip the groups that are empty."""
    if bias is not None:
        raise NotImplementedError("its rule takes no bias")
    if offs is None:
        return op.MatMul(a, b)
    if type(count := offs.shape[0]) is not int:
        raise NotImplementedError("the number of groups has to be fixed")
    ends = op.cast(offs, torch.int64)

    def groups(x: Value, axis: int) -> list[Value]:
        """The last piece of a matrix is what lies past the last group."""
        if x.rank == 3:
            return [op.Gather(x, index, axis=0) for index in range(count)]
        edges = op.Concat([0], ends, op.vector([op.size(x, axis)]), axis=0)
        lengths = op.Sub(op.slice(edges, 0, 1), op.slice(edges, 0, 0, -1))
        pieces = op.multi("Split", count + 1, x, lengths, axis=axis)
        return [y.declare((*x.shape[:axis], unknown_size(), *x.shape[axis + 1 :])) for y in pieces]

    left, right = groups(a, int(b.rank == 2)), groups(b, int(a.rank == 3))
    products = [op.MatMul(x, y) for x, y in zip(left[:count], right)]
    if a.rank == b.rank:
        return op.Concat(*[op.unsqueeze(x, 0) for x in products], axis=0)
    # torch leaves the rest of the result uninitialised.
    sizes = [op.size(left[-1], 0), op.size(right[-1], 1)]
    return op.Concat(*products, op.full(sizes, 0, a.dtype), axis=a.rank - 2)


def _added(op: Builder, x: Value, product: Value, beta: Operand, alpha: Operand) -> Value:
    # With a beta of 0, NaN in `x` does not show.
    product = scaled(op, product, alpha)
    return product if beta == 0 else op.Add(product, scaled(op, op.cast(x, product.dtype), beta))


@exports("torch.addmm")
def addmm(op: Builder, x: Value, mat1: Value, mat2: Value, *, beta: Operand = 1, alpha: Operand = 1) -> Value:
    if x.dtype.is_floating_point and beta == alpha == 1:
        return op.Gemm(mat1, mat2, x)
    return baddbmm(op, x, mat1, mat2, beta=beta, alpha=alpha)


@exports("torch.baddbmm", "torch.addmv")
def baddbmm(
    op: Builder, x: Value, batch1: Value, batch2: Value, *, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    return _added(op, x, matmul(op, batch1, batch2), beta, alpha)


@exports("torch.addbmm")
def addbmm(
    op: Builder, x: Value, batch1: Value, batch2: Value, *, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    return _added(op, x, total(op, matmul(op, batch1, batch2), 0), beta, alpha)


@exports("torch.outer", "torch.ger")
def outer(op: Builder, x: Value, vec2: Value) -> Value:
    return mul(op, op.unsqueeze(x, 1), vec2)


@exports("torch.addr")
def addr(op: Builder, x: Value, vec1: Value, vec2: Value, *, beta: Operand = 1, alpha: Operand = 1) -> Value:
    return _added(op, x, outer(op, vec1, vec2), beta, alpha)


@exports("torch.linalg.vecdot")
def vecdot(op: Builder, x: Value, y: Value, *, dim: int = -1) -> Value:
    return total(op, mul(op, x, y), dim)


@exports("torch.linalg.cross")
def linalg_cross(op: Builder, x: Value, other: Value, *, dim: int = -1) -> Value:
    def half(shift: int) -> Value:
        return op.Mul(roll(op, x, -shift, dim), roll(op, other, shift, dim))

    return op.Sub(half(1), half(-1))


@exports("torch.cross")
def cross(op: Builder, x: Value, other: Value, dim: int | None = None) -> Value:
    return linalg_cross(op, x, other, dim=x.shape.index(3) if dim is None else dim)


@exports("torch.kron")
def kron(op: Builder, x: Value, other: Value) -> Value:
    rank = max(x.rank, other.rank)
    a, b = (op.unsqueeze(y, *range(rank - y.rank)) for y in (x, other))
    product = mul(op, op.unsqueeze(a, *range(1, 2 * rank, 2)), op.unsqueeze(b, *range(0, 2 * rank, 2)))
    return op.reshape(product, [m * n for m, n in zip(op.sizes(a), op.sizes(b))])


@exports("torch.inner")
def inner(op: Builder, x: Value, other: Value) -> Value:
    return tensordot(op, x, other, [[-1], [-1]]) if x.rank and other.rank else mul(op, x, other)


@exports("torch.tensordot")
def tensordot(op: Builder, a: Value, b: Value, dims: Any = 2) -> Value:
    if isinstance(dims, Value):
        raise NotImplementedError("its axes are in a tensor")
    left, right = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    first, second = list(range(a.rank)), list(range(a.rank, a.rank + b.rank))
    for i, j in zip(left, right):
        second[j] = first[i]
    return _contract(
        op, [(a, first), (b, second)], [n for n in first + second if (n in first) != (n in second)]
    )


@exports("torch.einsum")
def einsum(op: Builder, equation: Any, *operands: Any) -> Value:
    if not isinstance(equation, str):
        raise NotImplementedError("its rule takes an equation")
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [(x, _labels(text, x.rank)) for x, text in zip(listed(operands), left.split(","))]
    if not arrow:
        right = "..." + "".join(sorted(n for n in string.ascii_letters if left.count(n) == 1))
    return _contract(op, terms, _labels(right, len(op.result.shape)))


def _labels(text: str, rank: int) -> list[Any]:
    """The axes of an ellipsis are numbered from its end, as they broadcast."""
    before, _, after = text.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


_Term = tuple[Value, list[Any]]


def _contract(op: Builder, terms: Sequence[_Term], output: list[Any]) -> Value:
    """As matrix products, which every opset has and runtimes do faster than Einsum."""
    first, *rest = [_without_repeats(op, op.cast(x, op.result.dtype), labels) for x, labels in terms]
    while rest:
        second, *rest = rest
        first = _pair(op, first, second, output + [label for _, labels in rest for label in labels])
    x, labels = _keep(op, first, output)
    return op.permute(x, [labels.index(label) for label in output])


def _without_repeats(op: Builder, x: Value, labels: list[Any]) -> _Term:
    for axis, label in enumerate(labels):
        if (earlier := labels.index(label)) < axis:
            others = [other for place, other in enumerate(labels) if place not in (earlier, axis)]
            return _without_repeats(op, diagonal(op, x, 0, earlier, axis), [*others, label])
    return x, labels


def _keep(op: Builder, term: _Term, needed: Sequence[Any]) -> _Term:
    """Sum over the axes that are not needed."""
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return op.cast(total(op, x, axes), x.dtype) if axes else x, [label for label in labels if label in needed]


def _pair(op: Builder, first: _Term, second: _Term, needed: list[Any]) -> _Term:
    # Against an axis of 1 that broadcasts, a sum is not a matrix product.
    dims = [dict(zip(labels, x.shape)) for x, labels in (first, second)]
    shared = [n for n in dims[0] if n in dims[1] and (dims[0][n] == 1) == (dims[1][n] == 1)]
    (a, left), (b, right) = (_keep(op, term, needed + shared) for term in (first, second))
    batch = [label for label in left if label in right and label in needed]
    summed = [label for label in shared if label not in needed]
    rows, columns = [n for n in left if n not in right], [n for n in right if n not in left]

    def matrices(x: Value, labels: list[Any], *groups: list[Any]) -> Value:
        x = op.permute(x, [labels.index(label) for group in (batch, *groups) for label in group])
        sizes, middle = op.sizes(x), len(batch) + len(groups[0])
        return op.reshape(
            x, [*sizes[: len(batch)], op.product(sizes[len(batch) : middle]), op.product(sizes[middle:])]
        )

    product = op.node(
        "MatMul" if summed else "Mul", matrices(a, left, rows, summed), matrices(b, right, summed, columns)
    )
    sizes = [op.size(a, left.index(n)) for n in rows] + [op.size(b, right.index(n)) for n in columns]
    return op.reshape(product, op.sizes(product)[:-2] + sizes), batch + rows + columns
