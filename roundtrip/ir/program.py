"""A model as data: the tree of its modules, and how it is called."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from roundtrip.ir.file_names import FileNames
from roundtrip.ir.functions import CALL_MODULE
from roundtrip.ir.graph import Attr, ForwardGraph, Ref, Tree, attrs_in, attrs_of, blocks_of, leaves, walk

# The plain attributes whose values a class spec holds: the positions of each among its float literals, or
# None if it cannot be changed.
Reads = dict[str, list[int] | None]


@dataclass(frozen=True)
class MethodSpec:
    """A method other than `forward`: a graph for each way to call it, and its parameters' defaults."""

    graphs: tuple[ForwardGraph, ...]
    defaults: dict[str, Tree]


@dataclass(frozen=True)
class ClassSpec:
    """A custom module's class. With no graphs it inherits `forward` from its stock base, if any."""

    name: str
    graphs: tuple[ForwardGraph, ...] = ()
    # Default values of the parameters of `forward`.
    defaults: dict[str, Tree] = field(default_factory=dict)
    # Paths of the submodules that `train()` leaves in eval mode.
    keep_eval: tuple[str, ...] = ()
    # False if it has no graphs because its own `forward` was never called. Calling it then raises.
    inherits_forward: bool = True
    # Paths of the submodules that `eval()` leaves in train mode.
    keep_train: tuple[str, ...] = ()
    # What `train(mode)` does to weights, before it sets the mode.
    train_graphs: tuple[ForwardGraph, ...] = ()
    methods: dict[str, MethodSpec] = field(default_factory=dict)

    @property
    def method_graphs(self) -> tuple[ForwardGraph, ...]:
        return tuple(graph for method in self.methods.values() for graph in method.graphs)

    @property
    def all_graphs(self) -> tuple[ForwardGraph, ...]:
        return (*self.graphs, *self.train_graphs, *self.method_graphs)

    @cached_property
    def paths(self) -> list[str]:
        """The paths of all the submodules and tensors that it refers to."""
        found = [attr.path for graph in self.all_graphs for attr in attrs_in(graph)]
        return list(dict.fromkeys([*found, *self.keep_eval, *self.keep_train]))

    @cached_property
    def module_paths(self) -> set[str]:
        """The paths that it calls, or sets the mode of."""
        nodes = [node for graph in self.all_graphs for node in walk(graph.nodes)]
        called = {node.target.path for node in nodes if type(node.target) is Attr}
        return called | {*self.keep_eval, *self.keep_train}

    @cached_property
    def tensor_paths(self) -> set[str]:
        """The paths that it uses as values, other than as a keyword argument of a submodule."""
        graphs = self.all_graphs
        found = leaves([graph.output for graph in graphs], Attr)
        for node in (node for graph in graphs for node in walk(graph.nodes)):
            if type(node.target) is Attr:
                found += leaves((node.args, [x for x in node.kwargs.values() if type(x) is not Attr]), Attr)
            else:
                found += attrs_of(node)
            found += [attr for block in blocks_of(node) for attr in leaves(block.output, Attr)]
        return {attr.path for attr in found}

    @cached_property
    def keyword_paths(self) -> list[tuple[str, str, str]]:
        """The callee, the keyword and the path of each of those. Only these may be paths of modules."""
        return [
            (node.target.path, name, item.path)
            for graph in self.all_graphs
            for node in walk(graph.nodes)
            if type(node.target) is Attr
            for name, item in node.kwargs.items()
            if type(item) is Attr
        ]

    @cached_property
    def called_parameters(self) -> set[str]:
        """The parameters of `forward` that it calls as modules."""
        found: set[str] = set()
        for graph in self.graphs:
            called = {node.args[0] for node in walk(graph.nodes) if node.target == CALL_MODULE}
            found |= {name for name, item in graph.inputs.items() if type(item) is Ref and item in called}
        return found


@dataclass(eq=False)
class ModuleSpec:
    """One module. A shared module is the same `ModuleSpec` twice, and a tied weight the same tensor.

    `layer` names a stock class in `ir.layers`, and `settings` are its constructor's keywords.
    A `class_spec` makes it a custom subclass of that layer; of "Module" in the usual case.
    """

    layer: str = "Module"
    settings: dict[str, Tree] = field(default_factory=dict)
    class_spec: ClassSpec | None = None
    children: dict[str, ModuleSpec | None] = field(default_factory=dict)
    # A plain tensor here becomes a trainable `nn.Parameter`; an `nn.Parameter` is used as it is.
    parameters: dict[str, torch.Tensor | None] = field(default_factory=dict)
    buffers: dict[str, torch.Tensor | None] = field(default_factory=dict)
    non_persistent: set[str] = field(default_factory=set)
    # Tensors that `forward` reads, and that the original module had not registered.
    constants: dict[str, torch.Tensor] = field(default_factory=dict)
    # Attributes of a stock layer that differ from what its constructor sets.
    attributes: dict[str, Tree] = field(default_factory=dict)
    # A custom module's plain attributes, as `ir.plain_data` makes them, and those that `forward` has read.
    plain: dict[str, Tree] = field(default_factory=dict)
    reads: Reads = field(default_factory=dict)

    @property
    def class_name(self) -> str:
        return self.class_spec.name if self.class_spec else self.layer

    def tensors(self) -> dict[str, torch.Tensor]:
        """Its own parameters, buffers and constants."""
        everything = self.parameters | self.buffers | self.constants
        return {name: tensor for name, tensor in everything.items() if tensor is not None}

    def walk(self) -> Iterator[tuple[str, ModuleSpec]]:
        """Each module spec once, under its first path, in the order of `named_modules()`."""
        seen: set[ModuleSpec] = set()
        stack = [("", self)]
        while stack:
            path, spec = stack.pop()
            if spec not in seen:
                seen.add(spec)
                yield path, spec
                if spec.children:
                    stack += [(join(path, name), kid) for name, kid in reversed(spec.children.items()) if kid]

    def find(self, path: str) -> Any:
        """The module spec or tensor at a dotted path, or None."""
        found: Any = self
        for name in path.split(".") if path else ():
            if not isinstance(found, ModuleSpec):
                return None
            spec, found = found, None
            for home in (spec.children, spec.parameters, spec.buffers, spec.constants):
                if name in home:
                    found = home[name]
                    break
        return found


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of the ONNX graph."""

    name: str
    dtype: torch.dtype
    # An int is a fixed axis, and a name or None a dynamic one. With no shape, the rank is unknown.
    shape: tuple[int | str | None, ...] | None
    # Sizes that the model is known to run at, if any are.
    example: tuple[int, ...] | None = None
    # Axes that `forward` relies on to be of their fixed size, or equal to the others of their name.
    enforced: tuple[int, ...] = ()
    # What holds the tensor, outermost first: "sequence", "optional", or one from `onnx.opaque_nodes`.
    wrappers: tuple[str, ...] = ()
    # For a matrix that the file returns as a map for each row: the key of each column.
    keys: tuple[int | str, ...] = ()


@dataclass(frozen=True)
class Default:
    """The tensor that is the default of one of the graph's inputs."""

    # As `interface.tensors_by_path` spells it.
    path: str
    # The input is `tensor.permute(axes)`.
    axes: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Header:
    """The fields in which a file describes itself."""

    doc_string: str = ""
    domain: str = ""
    model_version: int = 0
    graph_name: str = "main"
    graph_doc_string: str = ""


@dataclass(frozen=True)
class SavedCall:
    """A call of the model other than the graph's: of a further method, or of `forward` in another form."""

    method: str
    # As in `Interface`.
    inputs: dict[str, Tree]


@dataclass(frozen=True)
class Interface:
    """What a loaded model knows of its file, so that it can be saved again with no example."""

    # For each parameter of the root's `forward`, in order: a tree of `TensorSpec`s and literals.
    inputs: dict[str, Tree]
    outputs: tuple[TensorSpec, ...] = ()
    opset: int | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    # False if only eval mode was kept.
    training: bool = True
    header: Header = Header()
    # The inputs that `forward` does not take, by name.
    defaults: dict[str, Default] = field(default_factory=dict)
    calls: tuple[SavedCall, ...] = ()
    # The runtime whose own operators the graph may use.
    target: str = "onnx"
    # Whether `forward` computes with sizes wherever its author did, so that no literal in it comes from one.
    keeps_sizes: bool = field(default=False, compare=False, repr=False)
    # None of these is saved: whether the file's padding followed from its sizes, another tool's names for
    # inner tensors, and the outputs before a `cut`.
    pads_by_size: bool = field(default=False, compare=False, repr=False)
    names: FileNames | None = field(default=None, compare=False, repr=False)
    cut_off: tuple[TensorSpec, ...] = field(default=(), compare=False, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A stored pickle lacks the fields that were added after it."""
        vars(self).update(vars(Interface({})) | state)


@dataclass
class Program:
    root: ModuleSpec
    interface: Interface | None = None


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
