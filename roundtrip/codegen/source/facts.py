"""What is certain about a graph's values from its calls alone, since a Program has no types."""

import torch

from roundtrip.codegen.expressions import BINARY
from roundtrip.ir.graph import Attr, CallNode, Ref, Tree, leaves, reads
from roundtrip.ir.program import ModuleSpec

METADATA = {"Tensor.size", "Tensor.shape", "Tensor.dtype", "Tensor.device"}
INDEXING = {"operator.getitem", "Tensor.__getitem__"}
VIEWS = INDEXING | {f"Tensor.{name}" for name in ("reshape", "view", "flatten", "squeeze", "unsqueeze")}
VIEWS |= {f"Tensor.{name}" for name in ("expand", "t", "transpose", "permute", "movedim", "unbind")}
FACTORIES = {"torch.arange", "torch.full", "torch.zeros", "torch.ones", "torch.tensor"}
# These draw no random numbers and refuse nothing on purpose, so they can be moved, or dropped if unused.
PURE = METADATA | VIEWS | FACTORIES | {*BINARY, "Tensor.to", "Tensor.nonzero", "torch.cat", "torch.stack"}
PURE |= {"math.ceil", "int", "max", "torch.where", "torch.index_put", "Tensor.gather"}


class Facts:
    def __init__(self, spec: ModuleSpec) -> None:
        self.spec = spec
        self.made: dict[Ref, CallNode] = {}
        # A dtype, or the `Ref` of a float dtype that follows `model.to`.
        self._dtypes: dict[Ref, torch.dtype | Ref | None] = {}
        # Values that come from a layer, and so are on the device of the weights.
        self.placed: set[Ref] = set()
        self._integers: set[Ref] = set()

    def note(self, node: CallNode) -> None:
        """Take in the graph's next call."""
        if type(node.out) is Ref:
            self.made[node.out], self._dtypes[node.out] = node, self._result_dtype(node)
            if self._gives_integer(node):
                self._integers.add(node.out)
        if self._is_placed(node):
            self.placed.update(leaves(node.out, Ref))

    def _is_placed(self, node: CallNode) -> bool:
        if type(node.target) is Attr:
            callee = self.spec.find(node.target.path)
            return any(item.parameters and not item.class_spec for _, item in callee.walk())
        if node.target in FACTORIES:
            return node.kwargs.get("device") in self.placed
        if node.target in (*VIEWS, "Tensor.device", "F.pad", "torch.index_put"):
            return any(type(x) is Ref and x in self.placed for x in node.args[:1])
        return node.target in (*BINARY, "torch.cat") and not self.placed.isdisjoint(reads(node))

    def maker(self, value: Tree, *targets: str) -> CallNode | None:
        node = self.made.get(value) if type(value) is Ref else None
        return node if node and node.target in targets else None

    def dtype(self, value: Tree) -> torch.dtype | Ref | None:
        if type(value) is Attr and isinstance(tensor := self.spec.find(value.path), torch.Tensor):
            return None if tensor.is_floating_point() else tensor.dtype
        return self._dtypes.get(value) if type(value) is Ref else None

    def named_dtype(self, dtype: Tree) -> torch.dtype | Ref | None:
        if (read := self.maker(dtype, "Tensor.dtype")) and type(read.args[0]) is Attr:
            tensor = self.spec.find(read.args[0].path)
            return dtype if tensor is not None and tensor.is_floating_point() else None
        return dtype if type(dtype) is torch.dtype else None

    def _result_dtype(self, node: CallNode) -> torch.dtype | Ref | None:
        if node.target in FACTORIES or node.target == "Tensor.to":
            return self.named_dtype(node.kwargs.get("dtype", node.args[-1] if node.args else None))
        if node.target in VIEWS - {"Tensor.view"}:
            return self.dtype(node.args[0])
        if BINARY.get(str(node.target)) in ("+", "-", "*"):
            found = {self.dtype(item) for item in node.args if not self.is_integer(item)}
            return found.pop() if len(found) == 1 and torch.bool not in found else None
        return None

    def is_integer(self, value: Tree) -> bool:
        """Whether it is a Python int for certain."""
        return type(value) is int or (type(value) is Ref and value in self._integers)

    def _gives_integer(self, node: CallNode) -> bool:
        if BINARY.get(str(node.target)) in ("+", "-", "*", "//"):
            return all(map(self.is_integer, node.args))
        return node.target in ("int", "math.ceil") or (node.target == "Tensor.size" and len(node.args) == 2)

    def is_float(self, value: Tree) -> bool:
        dtype = self.dtype(value)
        return type(dtype) is Ref or (type(dtype) is torch.dtype and dtype.is_floating_point)

    def constant(self, value: Tree) -> int | None:
        """The integer in a scalar that `load_state_dict` cannot change."""
        is_fixed = type(value) is Attr and value.path in self.spec.non_persistent
        tensor = self.spec.find(value.path) if is_fixed else None
        return int(tensor) if tensor is not None and tensor.dtype == torch.int64 and not tensor.ndim else None

    def is_dense(self, value: Tree) -> bool:
        """Whether it is laid out as a fresh result of arithmetic on it would be."""
        if view := self.maker(value, "Tensor.reshape", "Tensor.unsqueeze"):
            return self.is_dense(view.args[0])
        return type(value) is Ref and not self.maker(value, *VIEWS)
