"""The ONNX graph that a load reads and rewrites, and that a save builds.

These classes are plain. With onnx-ir's, which check each change, a load takes over a tenth longer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, final

import onnx
import torch

from roundtrip.onnx.dtypes import HOLDING_DTYPES, PACKED_DTYPES, code_of
from roundtrip.onnx.schemas import schema_of
from roundtrip.onnx.types import FLOATS, Shape, Type


@dataclass(eq=False, slots=True)
class Operation:
    """An operator with its attributes. A file's nodes that agree in all of this share one."""

    domain: str
    name: str
    opset: int
    outputs: int
    # With tuples for lists. In a file's graph, with the schema's defaults too.
    attributes: dict[str, Any]
    # Those that differ from the defaults, as an import rule takes them, and that rule bound to them.
    settings: dict[str, Any] = field(default_factory=dict)
    rule: Any = None
    protos: Sequence[onnx.AttributeProto] = ()
    schema: onnx.defs.OpSchema | None = field(init=False)
    # The name, if the operator is in the standard domain.
    standard: str = field(init=False)
    # The output types that have been inferred, by input types.
    inferred: dict[Any, list[Type]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.schema = schema_of(self.domain, self.name, self.opset)
        self.standard = "" if self.domain else self.name


@dataclass(eq=False, slots=True)
class Value:
    """A tensor, or a sequence or optional of them. One that a save builds has no name until it is written."""

    name: str
    type: Type
    # Its elements, if it takes part in shape arithmetic.
    numbers: Any = None
    # Its contents, if they are fixed. It then has no producer.
    constant: torch.Tensor | None = None
    # Whether it is stored as the file's trained weights are, so that it may become a parameter.
    weight: bool = False
    producer: Node | None = field(default=None, repr=False)
    # Which of its producer's outputs it is.
    index: int = 0
    # Each node that reads it, with the position of the input.
    uses: dict[tuple[Node, int], None] = field(default_factory=dict, repr=False)
    is_output: bool = False
    # Whether a node that is not constant reads it.
    read_at_run_time: bool = False
    # The file's `metadata_props` for it.
    notes: dict[str, str] | None = None
    # What has been made of a weight, so that one which is used twice stays one weight.
    derived: dict[Any, Any] | None = None
    # What the file's main graph calls it.
    names: tuple[str, ...] = ()
    # Whether it comes after a `squeeze()`, and so has fewer axes than `shape` says when a dynamic size is 1.
    loose: bool = False
    # Whether it is stored as a weight, but was never learnt: a Fourier basis, say.
    fixed: bool = False

    if TYPE_CHECKING:

        def __bool__(self) -> Literal[True]: ...

    @staticmethod
    def of(dtype: torch.dtype, shape: Shape | None, wrappers: tuple[str, ...] = ()) -> Value:
        return Value("", Type(code_of(dtype), shape, wrappers))

    def like(self, **changes: Any) -> Value:
        """A new value of the same type, but for these fields of `Type`."""
        return Value("", self.type._replace(**changes), loose=self.loose)

    @property
    def code(self) -> int:
        return self.type.code

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that torch holds it in."""
        return HOLDING_DTYPES[self.type.code]

    @property
    def packed(self) -> int:
        """Its `code` if that has under 8 bits, or else 0."""
        return self.type.code if self.type.code in PACKED_DTYPES else 0

    @property
    def known_shape(self) -> Shape | None:
        return self.type.shape

    @property
    def shape(self) -> Shape:
        if (shape := self.type.shape) is None:
            raise NotImplementedError("the rank of a tensor is unknown")
        return shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def wrappers(self) -> tuple[str, ...]:
        return self.type.wrappers

    @property
    def is_float(self) -> bool:
        return self.type.code in FLOATS

    @property
    def is_sequence(self) -> bool:
        return self.type.wrappers[:1] == ("sequence",)

    @property
    def is_read(self) -> bool:
        return self.is_output or bool(self.uses)

    def declare(self, shape: Shape | None, dtype: torch.dtype | None = None) -> Value:
        """State what ONNX's inference cannot infer."""
        self.type = Type(code_of(dtype) if dtype and not self.packed else self.code, shape, self.wrappers)
        return self

    def remembered(self, key: Any, make: Callable[[], Any]) -> Any:
        self.derived = self.derived or {}
        if key not in self.derived:
            self.derived[key] = make()
        return self.derived[key]

    def readers(self) -> list[Node]:
        return list({node: None for node, _ in self.uses})

    def replace_with(self, new: Value) -> None:
        """For all its readers, and among its graph's outputs."""
        if new is self:
            return
        for node, index in self.uses:
            node.inputs[index] = new
        new.uses |= self.uses
        new.names += self.names
        self.uses = {}
        if self.is_output and self.producer and (graph := self.producer.graph):
            graph.outputs = [new if value is self else value for value in graph.outputs]
            self.is_output, new.is_output = False, True


_NO_GRAPHS: dict[str, Graph] = {}


@final
class Node:
    __slots__ = (
        *("domain", "graph", "graphs", "inputs", "makers", "name", "notes", "op_type", "operation"),
        *("outputs", "place", "position", "rule"),
    )
    # Its place in the graph's order, which a node that is added later shares with the one it stands for.
    position: int

    def __init__(
        self,
        operation: Operation,
        inputs: Sequence[Value | None],
        outputs: list[Value],
        name: str = "",
        notes: dict[str, str] | None = None,
    ) -> None:
        self.operation, self.domain, self.op_type = operation, operation.domain, operation.name
        self.inputs, self.outputs, self.name, self.notes = list(inputs), list(outputs), name, notes
        # None once it has been removed.
        self.graph: Graph | None = None
        # Its branches or its body, by attribute.
        self.graphs = _NO_GRAPHS
        # The function of its inputs that it stands for, if it has been recognised.
        self.rule: Any = None
        # Caches of `node_scopes.place_of` and of the matcher, or `...` until they are filled.
        self.place: Any = ...
        self.makers: Any = ...
        for index, value in enumerate(inputs):
            if value is not None:
                value.uses[self, index] = None
        for index, value in enumerate(outputs):
            value.producer, value.index = self, index

    @property
    def attributes(self) -> dict[str, Any]:
        return self.operation.attributes

    @property
    def version(self) -> int:
        return self.operation.opset

    def is_read(self) -> bool:
        return bool(self.outputs[0].uses) or any(value.is_read for value in self.outputs)

    def set_inputs(self, inputs: Iterable[Value | None]) -> None:
        for index, value in enumerate(self.inputs):
            if value is not None:
                del value.uses[self, index]
        self.inputs = list(inputs)
        for index, value in enumerate(self.inputs):
            if value is not None:
                value.uses[self, index] = None

    def remove(self) -> None:
        """Take it out of its graph. It no longer counts as a reader of anything."""
        self.graph, self.outputs = None, []
        self.set_inputs(())
        for graph in self.graphs.values():
            for node in graph.nodes:
                node.remove()

    def needs(self) -> list[Value | None]:
        """Its inputs, and those of the nodes in its graphs."""
        inner = [value for graph in self.graphs.values() for node in graph.nodes for value in node.needs()]
        return self.inputs + inner


class Graph:
    def __init__(self, inputs: list[Value], nodes: list[Node], outputs: list[Value]) -> None:
        """Nodes that the outputs do not need are removed."""
        self.inputs, self.nodes = inputs, nodes
        self._is_sorted = True
        for position, node in enumerate(nodes):
            node.graph, node.position = self, position
        self.set_outputs(outputs)
        self.remove_dead_nodes()

    def set_outputs(self, outputs: list[Value]) -> None:
        self.outputs = outputs
        for value in outputs:
            value.is_output = True

    def append(self, node: Node, first: bool = False) -> Node:
        """Add a node after all the others, or before them."""
        node.graph, node.position = self, -1 if first else len(self.nodes)
        self.nodes.insert(0 if first else len(self.nodes), node)
        return node

    def add(self, node: Node, beside: Node) -> None:
        """The node takes its place in the order at the next `tidy`."""
        node.graph, node.position = self, beside.position
        self.nodes.append(node)
        self.mark_unsorted()

    def mark_unsorted(self) -> None:
        """A node may now read one that comes after it."""
        self._is_sorted = False

    def tidy(self) -> None:
        """Forget the nodes that were removed, and put each one after those that it reads."""
        self.nodes = [node for node in self.nodes if node.graph is self]
        if self._is_sorted:
            return
        placed: dict[Node, None] = {}
        opened: set[Node] = set()
        pending = sorted(self.nodes, key=lambda node: node.position)[::-1]
        while pending:
            makers = [value.producer for value in pending[-1].needs() if value]
            if missing := [node for node in makers if node and node.graph is self and node not in placed]:
                assert pending[-1] not in opened, "a rewrite has made a cycle"
                opened.add(pending[-1])
                pending += sorted(missing, key=lambda node: -node.position)
            else:
                placed[pending.pop()] = None
        self.nodes, self._is_sorted = list(placed), True
        for position, node in enumerate(self.nodes):
            node.position = position

    def remove_dead_nodes(self) -> None:
        self.tidy()
        for node in reversed(self.nodes):
            if not node.is_read():
                node.remove()
        self.tidy()

    def break_cycles(self) -> None:
        """Break its reference cycles, so that its memory and any replaced tensors are freed at once."""
        for node in self.all_nodes():
            node.inputs, node.outputs, node.graph = [], [], None

    def walk(self) -> Iterator[Graph]:
        """This graph, then those inside it."""
        yield self
        for node in self.nodes:
            for graph in node.graphs.values():
                yield from graph.walk()

    def all_nodes(self) -> list[Node]:
        return [node for graph in self.walk() for node in graph.nodes]
