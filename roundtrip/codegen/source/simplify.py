"""Peephole rewrites of one graph. Each keeps the values, provided that no call writes to a tensor."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

import torch

from roundtrip.codegen.expressions import BINARY
from roundtrip.codegen.source.facts import INDEXING, METADATA, PURE, VIEWS, Facts
from roundtrip.ir.graph import Attr, Block, CallNode, ForwardGraph, Ref, Tree, leaves, map_tree, reads
from roundtrip.ir.program import ModuleSpec

Body = TypeVar("Body", ForwardGraph, Block)

_EVERYTHING = slice(None)


def simplified(graph: ForwardGraph, spec: ModuleSpec) -> ForwardGraph:
    return _Simplifier(spec).body(graph, {})


class _Simplifier:
    """A rule returns a new call, or the value that stands for the call's result, or None."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._facts = Facts(spec)
        self._same: dict[Ref, Tree] = {}
        self._nodes: list[CallNode] = []
        self._seen: dict[str, Ref] = {}
        self._serial = count()

    def body(self, body: Body, seen: dict[str, Ref]) -> Body:
        outer = self._nodes, self._seen
        self._nodes, self._seen = [], dict(seen)
        for node in body.nodes:
            args, kwargs = map_tree(self._current, (node.args, node.kwargs))
            self._add(CallNode(node.out, node.target, args, kwargs))
        output = map_tree(self._current, body.output)
        nodes, (self._nodes, self._seen) = self._nodes, outer
        return replace(body, nodes=_without_unused(nodes, output), output=output)

    def _current(self, leaf: Any) -> Any:
        if type(leaf) is Block:
            return self.body(leaf, self._seen)
        return self._same.get(leaf, leaf) if type(leaf) is Ref else leaf

    def _add(self, node: CallNode) -> None:
        if type(node.out) is Ref and type(node.target) is str:
            rule = _RULES.get(BINARY.get(node.target, node.target))
            if (better := rule and rule(self, node)) is not None:
                if type(better) is CallNode:
                    return self._add(better)
                self._same[node.out] = better
                return None
            if node.target in METADATA or node.target == "Tensor.nonzero":
                is_own_device = node.target == "Tensor.device" and node.args[0] in self._facts.placed
                key = "device" if is_own_device else repr((node.target, node.args, node.kwargs))
                first = self._seen.setdefault(key, node.out)
                if first is not node.out:
                    self._same[node.out] = first
                    return None
        self._facts.note(node)
        return self._nodes.append(node)

    def _emit(self, target: str, *args: Tree, **kwargs: Tree) -> Tree:
        self._add(CallNode(out := Ref(f"simplified {next(self._serial)}"), target, args, kwargs))
        return self._current(out)

    def _neutral(self, node: CallNode, number: int) -> Tree:
        """The other operand, where one is that number and does not change its dtype."""
        for x, literal in (node.args, node.args[::-1]) if len(node.args) == 2 and not node.kwargs else ():
            if type(literal) in (int, float) and literal == number and self._facts.is_dense(x):
                is_int = self._facts.is_integer(x) or self._facts.dtype(x) == torch.int64
                # Adding zero turns -0.0 into 0.0, and counting gives no -0.0.
                is_exact = number == 1 or self._facts.maker(x, "torch.arange")
                if (is_int and type(literal) is int) or (self._facts.is_float(x) and is_exact):
                    return x
        return None

    def _adds_nothing(self, x: Tree, other: Tree) -> bool:
        """For ONNX's Add, whose operands have one dtype. As in onnxruntime, -0.0 stays -0.0."""
        if type(other) in (int, float):
            return other == 0 and self._facts.maker(x, *VIEWS) is not None and self._facts.is_dense(x)
        made, zeros = (
            self._facts.made.get(x) if type(x) is Ref else None,
            self._facts.maker(other, "torch.zeros"),
        )
        if not made or type(made.target) is not Attr or not zeros or [*map(type, zeros.args)] != [list]:
            return False
        # Only a convolution's rank is known here.
        if not (conv := re.fullmatch(r"Conv(\d)d", self._facts.spec.find(made.target.path).layer)):
            return False
        sizes = [size and size.args for size in (self._facts.maker(s, "Tensor.size") for s in zeros.args[0])]
        own = [(x, axis) for axis in range(int(conv[1]) + 2)]
        return sizes in (own, [(*made.args, 0), *own[1:]])

    def add(self, node: CallNode) -> Tree:
        if node.target == "operator.add" and self._adds_nothing(*node.args):
            return node.args[0]
        if (same := self._neutral(node, 0)) or node.kwargs or type(number := node.args[1]) is not float:
            return same
        zeros = self._facts.maker(node.args[0], "torch.zeros")
        # Every float dtype holds these numbers exactly.
        if (
            zeros
            and self._facts.is_float(zeros.out)
            and number in range(256)
            and [*map(type, zeros.args)] == [list]
        ):
            return CallNode(node.out, "torch.full", (*zeros.args, number), zeros.kwargs)
        # An author's `Tensor.add` may be of a mask, which cannot be subtracted from.
        if number < 0 and node.target == "operator.add":
            return CallNode(node.out, "operator.sub", (node.args[0], -number))
        return None

    def multiply(self, node: CallNode) -> Tree:
        return self._neutral(node, 1)

    def ceil(self, node: CallNode) -> Tree:
        return node.args[0] if self._facts.is_integer(node.args[0]) else None

    def to(self, node: CallNode) -> Tree:
        dtype = self._facts.named_dtype(node.args[1]) if len(node.args) == 2 and not node.kwargs else None
        return node.args[0] if dtype is not None and dtype == self._facts.dtype(node.args[0]) else None

    def full(self, node: CallNode) -> Tree:
        name = {"(0.0,)": "torch.zeros", "(0,)": "torch.zeros", "(1.0,)": "torch.ones"}.get(
            repr(node.args[1:])
        )
        is_plain = node.kwargs.get("dtype") is not None
        return CallNode(node.out, name, node.args[:1], node.kwargs) if name and is_plain else None

    def expand(self, node: CallNode) -> Tree:
        sizes = leaves(node.args[1:], object)
        return node.args[0] if sizes and all(size == -1 for size in sizes) else None

    def transpose(self, node: CallNode) -> Tree:
        inner = self._facts.maker(node.args[0], "Tensor.t")
        return inner.args[0] if inner and node.args[1:] == (0, 1) else None

    def permute(self, node: CallNode) -> Tree:
        order = leaves(node.args[1:], object)
        if not order or any(type(axis) is not int for axis in order):
            return None
        if order == list(range(len(order))):
            return node.args[0]
        inner = self._facts.maker(node.args[0], "Tensor.permute", "Tensor.transpose", "Tensor.movedim")
        if not inner or reads(inner)[1:] or inner.kwargs or type(inner.args[0]) is not Ref:
            return None
        # Each axis has its own number as its size, so this holds no data.
        axes = torch.empty(list(range(len(order))))
        moved = getattr(axes, str(inner.target).removeprefix("Tensor."))(*inner.args[1:]).permute(order)
        return CallNode(node.out, node.target, (inner.args[0], *moved.shape))

    def cat(self, node: CallNode) -> Tree:
        """On other axes than the last, `stack` may choose other strides."""
        if node.args[1:] != (-1,) or node.kwargs or type(node.args[0]) not in (list, tuple):
            return None
        parts = [self._facts.maker(item, "Tensor.unsqueeze") for item in node.args[0]]
        items = [part.args[0] for part in parts if part and part.args[1:] == node.args[1:]]
        return CallNode(node.out, "torch.stack", (items, node.args[1])) if len(items) == len(parts) else None

    def squeeze(self, node: CallNode) -> Tree:
        """`x[1:2].squeeze(0)` is `x[1]`, in a graph from ONNX, where that axis cannot be empty."""
        if (undone := self._facts.maker(node.args[0], "Tensor.unsqueeze")) and undone.args[1:] == node.args[
            1:
        ] != ():
            return undone.args[0]
        inner = self._facts.maker(node.args[0], "operator.getitem")
        *whole, last = _index(inner) or [None]
        if not inner or type(last) is not slice or node.args[1:] != (len(whole),) or last.step is not None:
            return None
        start = last.start or 0
        if (
            any(i != _EVERYTHING for i in whole)
            or type(start) is not int
            or start < 0
            or last.stop != start + 1
        ):
            return None
        return CallNode(node.out, inner.target, (inner.args[0], (*whole, start) if whole else start))

    def getitem(self, node: CallNode) -> Tree:
        index = _index(node)
        stack = self._facts.maker(node.args[0], "torch.stack")
        items = stack.args[0] if stack and stack.args[1:] == (-1,) and type(stack.args[0]) is list else []
        # Floats may round differently once they have other strides.
        if (
            index[:-1] == [...]
            and type(index[-1]) is int
            and {*map(self._facts.dtype, items)} == {torch.int64}
        ):
            return items[index[-1]]
        inner = self._facts.maker(node.args[0], *INDEXING)
        before = _index(inner)
        if inner and before and all(type(item) is slice for item in before) and index[len(before) :]:
            is_basic = all(type(item) in (slice, int) for item in index)
            if is_basic and all(item == _EVERYTHING for item in index[: len(before)]):
                return CallNode(node.out, node.target, (inner.args[0], (*before, *index[len(before) :])))
        return None

    def onnx_op(self, node: CallNode) -> Tree:
        """The operators that have a short spelling once sizes may be read from tensors."""
        if node.kwargs.keys() != {"opset"}:
            return None
        match node.args:
            case "GatherND", x, indices:
                if nonzero := self._facts.maker(indices, "Tensor.nonzero"):
                    index = self._emit("Tensor.nonzero", nonzero.args[0], as_tuple=True)
                else:
                    index = self._emit("Tensor.unbind", indices, -1)
                return CallNode(node.out, "operator.getitem", (x, index))
            case "Squeeze", x, [int(axis)]:
                return CallNode(node.out, "Tensor.squeeze", (x, axis))
            case "Expand", x, list(sizes):
                shape = self._emit("torch.broadcast_shapes", self._emit("Tensor.shape", x), sizes)
                return CallNode(node.out, "Tensor.expand", (x, shape))
            case "Slice", x, start, end, [int(axis)], [1] if axis >= 0:
                span = slice(self._number(start) or None, self._number(end))
                return CallNode(node.out, "operator.getitem", (x, (*[_EVERYTHING] * axis, span)))
            case "Range", start, Ref() as limit, step if self._facts.constant(step) == 1:
                first = self._number(start)
                # torch refuses a limit below the start, where ONNX gives an empty result.
                end = self._emit("max", self._number(limit), first)
                device = self._emit("Tensor.device", limit)
                bounds = (end,) if first == 0 else (first, end)
                return CallNode(node.out, "torch.arange", bounds, {"device": device})
        return None

    def _number(self, value: Tree) -> Tree:
        """A tensor or a list of one integer, as that integer."""
        if type(value) not in (Ref, Attr):
            return leaves(value, object)[0]
        return self._emit("int", value) if (constant := self._facts.constant(value)) is None else constant


_RULES: dict[str, Callable[[_Simplifier, CallNode], Tree]] = {
    "+": _Simplifier.add,
    "*": _Simplifier.multiply,
    "math.ceil": _Simplifier.ceil,
    "onnx_op": _Simplifier.onnx_op,
    "operator.getitem": _Simplifier.getitem,
    "Tensor.__getitem__": _Simplifier.getitem,
    "Tensor.expand": _Simplifier.expand,
    "Tensor.permute": _Simplifier.permute,
    "Tensor.squeeze": _Simplifier.squeeze,
    "Tensor.to": _Simplifier.to,
    "Tensor.transpose": _Simplifier.transpose,
    "torch.cat": _Simplifier.cat,
    "torch.full": _Simplifier.full,
}


def _index(node: CallNode | None) -> list[Tree]:
    return [] if node is None else [*node.args[1]] if type(node.args[1]) is tuple else [node.args[1]]


def _without_unused(nodes: Iterable[CallNode], output: Tree) -> tuple[CallNode, ...]:
    needed, kept = set(leaves(output, Ref)), []
    for node in reversed(list(nodes)):
        if node.target not in PURE or not needed.isdisjoint(leaves(node.out, Ref)):
            needed.update(reads(node))
            kept.append(node)
    return tuple(kept[::-1])
