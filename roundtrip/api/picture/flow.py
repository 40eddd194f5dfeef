"""From a Program to boxes: which layer reads which, without the arithmetic on sizes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from roundtrip.api.picture.boxes import Box, operation_name, title_of
from roundtrip.api.picture.simplify import simplify
from roundtrip.api.summary import Row
from roundtrip.errors import RoundtripError
from roundtrip.ir.dataflow import chain_graph, graphs_of
from roundtrip.ir.graph import Attr, Block, CallNode, ForwardGraph, Ref, Tree, leaves, reads
from roundtrip.ir.program import ModuleSpec, Program, TensorSpec, join
from roundtrip.text import shape_text

# For each value, the boxes that its data comes from. Sizes and constants come from none.
Origins = dict[Ref, list[Box]]

_READS_SIZE = frozenset("shape size dim ndim numel len dtype device zeros_like ones_like full_like".split())  # noqa: SIM905
_REARRANGES = frozenset(
    "view view_as reshape reshape_as transpose permute T mT contiguous squeeze unsqueeze unflatten "  # noqa: SIM905
    "expand expand_as getitem to type_as float long bool clone detach".split()
)


class BoxBuilder:
    def __init__(self, program: Program, rows: Sequence[Row], depth: int | None) -> None:
        self.program, self.depth = program, depth
        rows_by_path = {row.path: row for row in rows}
        self.rows = {spec: rows_by_path[path] for path, spec in program.root.walk() if path in rows_by_path}

    def root(self) -> Box:
        module_spec, interface = self.program.root, self.program.interface
        graph = _graph(module_spec)
        specs = leaves(interface.inputs, TensorSpec) if interface else []
        inputs = [_value(spec) for spec in specs]
        outputs = [_value(spec) for spec in interface.outputs] if interface else []
        if graph is None:
            inside = [*inputs, self._module(module_spec, "", inputs, 0)]
            results = [inside[-1:]]
        else:
            inside, origins = _entries(graph)
            if len(inputs) == len(refs := leaves(graph.inputs, Ref)):
                inside, origins = inputs, {ref: [box] for ref, box in zip(refs, inputs)}
            inside += self._boxes(module_spec, graph.nodes, origins, 1)
            results = [origins.get(ref, []) for ref in leaves(graph.output, Ref)]
        for index, output in enumerate(outputs):
            # A single call can give several of the outputs.
            output.sources = results[index] if len(results) == len(outputs) else _union(results)
        title = f"{self.rows[module_spec].parameters:,} parameters"
        return Box("module", module_spec.class_name, detail=title, inside=simplify(inside + outputs))

    def _module(self, spec: ModuleSpec, name: str, sources: list[Box], depth: int) -> Box:
        row, activation = self.rows.get(spec), ""
        box = Box("weighted" if row and row.parameters else "layer", name, sources=list(sources))
        if row:
            box.detail = " ".join(map(shape_text, row.shapes))
            box.tooltip = f"{row.path}: {row.parameters:,} parameters"
        if spec.layer == "Fused" and spec.class_spec is None:
            spec, activation = spec.find("layer"), spec.find("activation").class_name
        box.title, box.activation = title_of(spec), activation
        if not activation and (self.depth is None or depth < self.depth) and (graph := _graph(spec)):
            inside, origins = _entries(graph)
            inside += self._boxes(spec, graph.nodes, origins, depth + 1)
            # A module that calls no other is a layer to the reader.
            if any(inner.kind in ("module", "weighted", "layer") for inner in inside):
                box.kind, box.inside = "module", _closed(inside, graph.output, origins)
            # One that only wraps a layer needs no frame.
            match box.inside:
                case [Box("port"), Box("weighted" | "layer", repeats=1) as layer, Box("port")]:
                    return replace(layer, name=join(name, layer.name), sources=box.sources)
        return box

    def _boxes(self, spec: ModuleSpec, nodes: Iterable[CallNode], origins: Origins, depth: int) -> list[Box]:
        boxes = []
        for node in nodes:
            results = _union(origins.get(ref, []) for ref in reads(node))
            name = node.target.path if isinstance(node.target, Attr) else operation_name(node.target)
            name = node.args[0] if node.target in ("onnx_op", "opaque_op") else name
            box = None
            if isinstance(node.target, Attr):
                box = self._module(spec.find(name), name, results, depth)
            elif blocks := leaves((node.args, node.kwargs), Block):
                port = Box("port")
                known = [ref for ref in reads(node) if origins.get(ref)]
                inner = {ref: [port] for ref in known + [ref for block in blocks for ref in block.inputs]}
                inside = self._boxes(spec, [n for block in blocks for n in block.nodes], inner, depth)
                inside = _closed([port, *inside], [block.output for block in blocks], inner)
                box = Box("module", title=name, sources=results, inside=inside)
            elif name in _READS_SIZE or name.startswith("new_"):
                results = []
            elif name in _REARRANGES:
                # Only `getitem` takes data from its other arguments, and it may be all that it takes.
                if name != "getitem":
                    results = _union(origins.get(ref, []) for ref in leaves(node.args[:1], Ref))
            elif results:
                box = Box("operation", title=name, sources=results)
            if box:
                boxes.append(box)
                results = [box]
            origins.update(dict.fromkeys(leaves(node.out, Ref), results))
            if name == "setitem":
                origins.update(dict.fromkeys(leaves(node.args[:1], Ref), results))
        return boxes


def _graph(spec: ModuleSpec) -> ForwardGraph | None:
    """What the module does in eval mode. None for a stock layer, which is not opened."""
    if graphs := [graph for graph in graphs_of(spec) if not graph.training]:
        return graphs[0]
    if spec.layer == "Sequential":
        return chain_graph(name for name, child in spec.children.items() if child)
    if spec.layer == "Module" and spec.children:
        raise RoundtripError(f"cannot draw `{spec.class_name}` without running it. Pass an example input.")
    return None


def _value(spec: TensorSpec) -> Box:
    shape = "" if spec.shape is None else f" {shape_text(spec.shape)}"
    return Box("value", spec.name, detail=str(spec.dtype).removeprefix("torch.") + shape)


def _entries(graph: ForwardGraph) -> tuple[list[Box], Origins]:
    """Several parameters need their names. One is just a port."""
    refs = {name: found for name, tree in graph.inputs.items() if (found := leaves(tree, Ref))}
    boxes = [Box("value", title=name) if len(refs) > 1 else Box("port") for name in refs]
    return boxes, {ref: [box] for box, found in zip(boxes, refs.values()) for ref in found}


def _closed(inside: list[Box], output: Tree, origins: Origins) -> list[Box]:
    results = _union(origins.get(ref, []) for ref in leaves(output, Ref))
    return simplify([*inside, Box("port", sources=results)])


def _union(groups: Iterable[list[Box]]) -> list[Box]:
    return list(dict.fromkeys(box for group in groups for box in group))
