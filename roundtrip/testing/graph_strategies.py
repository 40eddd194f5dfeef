"""The strategy for ONNX graphs that roundtrip did not write."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
import onnx
import torch
from hypothesis import reject
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from roundtrip.onnx.runtime import CannotRun, Runtime
from roundtrip.testing.cases import GraphCase, execute
from roundtrip.testing.graph_pieces import PIECES, activation, convolution, linear
from roundtrip.testing.module_drafts import is_modest
from roundtrip.testing.runtime_gaps import newest_opset

Item = TypeVar("Item")

_TRIES = 4
# `make_node` raises ValueError for an empty list, which is what a convolution of a matrix has for strides.
_REFUSALS = (ValueError, CannotRun, onnx.defs.SchemaError, ValidationError, InferenceError)


@st.composite
def graphs(draw: st.DrawFn, max_steps: int = 5) -> GraphCase:
    """Small ONNX models that onnxruntime runs, at any opset, with layers spelt as other exporters do.

    >>> from hypothesis import find
    >>> case = find(roundtrip.testing.graphs(), lambda case: True)
    >>> model = roundtrip.testing.assert_imports(case.proto, case.inputs)
    """
    writer = GraphWriter(draw)
    for _ in range(max_steps):
        any(writer.attempt(writer.pick([linear, convolution, activation, *PIECES])) for _ in range(_TRIES))
        if len(writer.values) > 1 and draw(st.integers(0, 4)) == 0:
            break
    if len(writer.values) == 1:
        reject()
    also = writer.values[1:-1] and writer.pick([[], [], [writer.pick(writer.values[1:-1])]])
    text = onnx.printer.to_text(writer.model([writer.values[-1], *also]))
    lines = [
        "import onnx",
        "import torch",
        "import roundtrip",
        "",
        f'proto = onnx.parser.parse_model("""\n{text}\n""")',
    ]
    names = execute([*lines, *writer.examples], {})
    return GraphCase(names["inputs"], names["others"], "\n".join([*lines, *writer.examples]), names["proto"])


class GraphWriter:
    """Builds a graph piece by piece. `op.Add(x, 1.0)` adds a node and gives the name of its result."""

    def __init__(self, draw: st.DrawFn) -> None:
        self.draw = draw
        self.opset = draw(st.just(17) | st.integers(9, newest_opset()))
        self.scoped, self.constant_nodes = draw(st.booleans()), draw(st.integers(0, 3)) == 3
        self.random = np.random.default_rng(draw(st.integers(0, 99)))
        shape = (2, *(self.pick([4, 3, 2, 5, 1]) for _ in range(self.pick([1, 2, 3, 3]))))
        dynamic = self.pick([[0], [], [0, *range(2, len(shape))], [0, 1]])
        sizes = [[size + step * (axis in dynamic) for axis, size in enumerate(shape)] for step in (1, -1)]
        others = ", ".join(f"(torch.randn({size}),)" for size in sizes if dynamic and all(size))
        self.examples = ["torch.manual_seed(0)", f"inputs = (torch.randn({shape}),)", f"others = [{others}]"]
        names = execute(["import torch", *self.examples], {})
        self.feeds = [names["inputs"], *names["others"]]
        # An axis that works only at a few sizes close to each other is not dynamic.
        self.large = [torch.ones([size * (5 if axis in dynamic else 1) for axis, size in enumerate(shape)])]
        dims = [f"axis{axis}" if axis in dynamic else size for axis, size in enumerate(shape)]
        self.input = helper.make_tensor_value_info("x", TensorProto.FLOAT, dims)
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        # The result of each piece so far, and its shape in the example.
        self.values, self.shapes = ["x"], {"x": shape}
        # The last value's smallest size along each axis, over all examples.
        self.smallest = [min(sizes) for sizes in zip(*(feed[0].shape for feed in self.feeds))]
        self._numbers, self._scope = count(), ""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[self.values[-1]]

    @property
    def per_channel(self) -> tuple[int, ...]:
        return (self.shape[1], *[1] * (len(self.shape) - 2))

    def pick(self, items: Sequence[Item]) -> Item:
        return self.draw(st.sampled_from(items))

    def either(self, ways: Sequence[Callable[[], str]]) -> str:
        return self.pick(ways)()

    def ints(self, length: int, low: int, high: int) -> list[int]:
        return [self.draw(st.integers(low, high)) for _ in range(length)]

    def earlier(self) -> str:
        return self.pick(self.values[::-1])

    def weight(self, *shape: int, role: str = "weight") -> str:
        """Its values are sixty-fourths, which print exactly. Now and then an earlier one is used again."""
        alike = [t.name for t in self.tensors if tuple(t.dims) == shape and t.name.endswith(role)]
        if alike and self.draw(st.integers(0, 5)) == 5:
            return alike[0]
        values = self.random.integers(8 if role == "running_var" else -64, 64, shape) / 64
        name = f"{self._scope}.{role}" if self.scoped else f"w{next(self._numbers)}_{role}"
        return self._constant(values, name if name not in self._taken() else None)

    def node(self, operator: str, *inputs: Any, **settings: Any) -> str:
        """A setting becomes an attribute or an input, whichever it is at this opset."""
        schema = onnx.defs.get_schema(operator, self.opset)
        if operator in ("Add", "Mul") and self.draw(st.booleans()):
            inputs = inputs[::-1]
        given = {key: value for key, value in settings.items() if value is not None}
        names = [item if isinstance(item, str) else self._constant(item) for item in inputs]
        for formal in schema.inputs[len(names) :]:
            needed = formal.option == onnx.defs.OpSchema.FormalParameterOption.Single
            names.append(self._constant(given.pop(formal.name, [])) if needed or formal.name in given else "")
        while not names[-1]:
            names.pop()
        result = f"v{next(self._numbers)}"
        label = f"/{self._scope.replace('.', '/')}/{operator}_{result}" if self.scoped else None
        self.nodes.append(helper.make_node(operator, names, [result], label, **given))
        return result

    def __getattr__(self, operator: str) -> Callable[..., str]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return partial(self.node, operator)

    def branch(self, body: Callable[[], str]) -> onnx.GraphProto:
        start = len(self.nodes)
        result = helper.make_tensor_value_info(body(), TensorProto.FLOAT, None)
        nodes, self.nodes = self.nodes[start:], self.nodes[:start]
        return helper.make_graph(nodes, f"branch{next(self._numbers)}", [], [result])

    def attempt(self, piece: Callable[["GraphWriter", str], str]) -> bool:
        """Add a piece, if the checker and onnxruntime accept it and its result is modest at every size."""
        before = list(self.nodes), list(self.tensors)
        self._scope = f"block{len(self.values) // 2}.{piece.__name__}{len(self.values)}"
        try:
            result = piece(self, self.values[-1])
            runtime = Runtime(self.model([result]))
            *outputs, _ = (runtime(feed)[0] for feed in (*self.feeds, self.large))
            if all(is_modest(output) and output.ndim == outputs[0].ndim > 1 for output in outputs):
                self.shapes[result] = tuple(outputs[0].shape)
                onnx.checker.check_model(self.model([result]), full_check=True)
                self.values.append(result)
                self.smallest = [min(sizes) for sizes in zip(*(output.shape for output in outputs))]
                return True
        except _REFUSALS:
            pass
        self.nodes, self.tensors = before
        return False

    def model(self, outputs: list[str]) -> onnx.ModelProto:
        ends = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * len(shape) if shape else None)
            for name, shape in zip(outputs, map(self.shapes.get, outputs))
        ]
        graph = helper.make_graph(self.nodes, "drawn", [self.input], ends, self.tensors)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8)

    def _taken(self) -> set[str]:
        return {tensor.name for tensor in self.tensors} | {node.output[0] for node in self.nodes}

    def _constant(self, values: Any, name: str | None = None) -> str:
        array = np.asarray(values)
        name = name or f"c{next(self._numbers)}"
        tensor = numpy_helper.from_array(array.astype(np.float32 if array.dtype.kind == "f" else np.int64))
        if self.constant_nodes:
            self.nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        else:
            tensor.name = name
            self.tensors.append(tensor)
        return name
