"""nn.MultiheadAttention, from the projections and the attention that were already recognised in it."""

from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from roundtrip.importers.frontend import operations
from roundtrip.importers.frontend.constants import constant, make_constant
from roundtrip.importers.frontend.node_scopes import place_of
from roundtrip.importers.frontend.queries import Dim, dims, only_reader
from roundtrip.importers.patterns.attention import Attention
from roundtrip.importers.patterns.layer import RecognisedLayer
from roundtrip.importers.patterns.layouts import Shape, chain_to, shapes_along, traced_back
from roundtrip.importers.patterns.registry import Replacement, parts, require, swapped
from roundtrip.ir.program import ModuleSpec
from roundtrip.onnx.graph import Node, Value
from roundtrip.onnx.types import Type

# The layouts are piecewise linear, so a wrong one shows at nearly every element.
_PROBES = 64


@dataclass
class _Projection:
    node: Node
    chain: list[Value]
    # The first of the layer's rows that this one uses.
    start: int = 0

    @property
    def x(self) -> Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    @property
    def spec(self) -> ModuleSpec:
        return self.node.rule.spec  # type: ignore[no-any-return]


def _linear(node: Node | None) -> RecognisedLayer | None:
    rule = node and node.rule
    return rule if isinstance(rule, RecognisedLayer) and rule.spec.class_name == "Linear" else None


def multihead(node: Node) -> Replacement | None:
    """The whole layer, if the node is its output projection."""
    out = _linear(node)
    if not out or not out.file_names["weight"].endswith("out_proj.weight") or not node.inputs[0]:
        return None
    attended, merging = chain_to(node.inputs[0])
    core, unflatten = attended.producer, only_reader(node.outputs[0])
    attention = core and core.rule
    require(isinstance(attention, Attention) and attention.scale is None, "it does not project attention")
    require(unflatten and unflatten.op_type == "Reshape", "the rows are not set apart again")
    assert core and unflatten and isinstance(attention, Attention)
    projections = []
    for source, chain in map(chain_to, filter(None, core.inputs[:3])):
        maker = source.producer
        require(maker and _linear(maker) and place_of(maker) == place_of(node), "another module projects")
        assert maker is not None
        projections.append(_Projection(maker, chain))
    y = unflatten.outputs[0]
    width = out.spec.settings["out_features"]
    heads = _check_layouts(projections, attention, merging, y, width)
    values = [item for p in projections for item in (p.node.outputs[0], *p.chain)]
    values += [attended, *merging, node.outputs[0]]
    nodes = [*filter(None, (value.producer for value in values)), unflatten]
    for value in values:
        _read_sizes_elsewhere(value, [p.x for p in projections])

    inputs = [p.x for p in projections]
    sources, after = [parts(x, swapped).get("x") for x in inputs], only_reader(y)
    batch_first = all(sources) and bool(after and parts(after.outputs[0], swapped))
    if batch_first and after:
        inputs, y, nodes = list(filter(None, sources)), after.outputs[0], [*nodes, after]
    made = _layer(projections, out, heads, batch_first)
    rank = len(dims(attended))

    def rule(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Any:
        if mask is None:
            return made(q, k, v, need_weights=False)[0]
        mask = attention.additive(mask, q)
        batch, length, others = q.size(1 - batch_first), q.size(batch_first), k.size(batch_first)
        whole = (batch, heads, length, others) if rank == 4 else (batch * heads, length, others)
        return made(q, k, v, attn_mask=mask.expand(*whole).flatten(0, -3), need_weights=False)[0]

    return Replacement(rule, [*inputs, *filter(None, core.inputs[3:])], [y], nodes).with_size_readers()


def _check_layouts(
    projections: list[_Projection], attention: Attention, merging: list[Value], y: Value, width: int
) -> int:
    """The number of heads, if the nodes split and join them as torch's layer does."""
    require(
        all(len(dims(p.x)) == 3 and None not in dims(p.x) for p in projections), "the sizes are not known"
    )
    symbols = dict.fromkeys(dim for p in projections for dim in dims(p.x)[:2] if not isinstance(dim, int))
    sizes: dict[Dim, int] = dict(zip(symbols, (5, 7, 11, 13, 17, 19)))
    # The older exporter writes the keys' length as a number. Such a file runs at that length only.
    for p in projections:
        baked = (
            dims(v)[0] for v in p.chain if (n := v.producer) and n.op_type == "Reshape" and len(dims(v)) == 3
        )
        if isinstance(length := next(baked, None), int) and dims(p.x)[0] in sizes:
            sizes[dims(p.x)[0]] = length
    # The layer needs one batch size, and as many values as keys.
    for one, other in [
        *((dims(p.x)[1], dims(projections[0].x)[1]) for p in projections),
        (dims(projections[2].x)[0], dims(projections[1].x)[0]),
    ]:
        if one in sizes:
            sizes[one] = sizes.get(other) or int(other or 0)
    starts: Any = [[sizes.get(dim, dim) for dim in dims(p.x)[:2]] for p in projections]
    paths = [
        shapes_along((*start, p.spec.settings["out_features"]), p.chain, sizes)
        for p, start in zip(projections, starts)
    ]
    (length, batch), depth = starts[0], paths[0][-1][-1]
    require(batch * length * depth > 0 and width % depth == 0, "the heads do not divide the width")
    heads, random = width // depth, Random(0)
    leading = (batch, heads) if len(paths[0][-1]) == 4 else (batch * heads,)

    def probes(count: int) -> tuple[list[Any], list[Any]]:
        """Some elements' indices, as attention sees them and as the projections do."""
        b, h, at, d = (
            np.array(random.choices(range(size), k=_PROBES)) for size in (batch, heads, count, depth)
        )
        return [*np.unravel_index(b * heads + h, leading), at, d], [at, b, h * depth + d]

    for p, shapes, order in zip(projections, paths, (None, attention.order, None)):
        order = order or tuple(range(len(shapes[-1])))
        count, wanted = shapes[0][0], (*leading, shapes[0][0], depth)
        require(tuple(shapes[-1][axis] for axis in order) == wanted, "the heads have another shape")
        index, expected = probes(count)
        found = traced_back([index[at] for at in np.argsort(order)], p.chain, shapes)
        p.start = int(found[2][0] - expected[2][0])
        require(np.array_equal([*found[:2], found[2] - p.start], expected), "the heads are split otherwise")
    joined: list[Shape] = shapes_along((*leading, length, depth), merging, sizes)
    require(joined[-1] == (length * batch, width), "the heads are joined otherwise")
    index, (at, b, column) = probes(length)
    require(np.array_equal(traced_back([at * batch + b, column], merging, joined), index), "they are mixed")
    require(shapes_along(joined[-1], [y], sizes)[-1] == (length, batch, width), "the rows are regrouped")
    return heads


def _layer(
    projections: list[_Projection], out: RecognisedLayer, heads: int, batch_first: bool
) -> RecognisedLayer:
    width, widths = out.spec.settings["out_features"], [p.spec.settings["in_features"] for p in projections]
    require(widths[0] == width, "the queries have another width")
    biased = any(spec.settings["bias"] for spec in (out.spec, *(p.spec for p in projections)))

    def rows(role: str) -> list[Tensor]:
        return [_filled(p.spec, role)[p.start : p.start + width] for p in projections]

    def packed(role: str) -> Tensor:
        whole = _filled(projections[0].spec, role)
        in_order = [(p.node, p.start) for p in projections] == [
            (projections[0].node, at * width) for at in range(3)
        ]
        return whole if in_order and len(whole) == 3 * width else torch.cat(rows(role))

    apart = ("q_proj_weight", "k_proj_weight", "v_proj_weight")
    own: dict[str, Tensor | None] = dict.fromkeys(("in_proj_weight", *apart, "in_proj_bias"))
    own |= {"in_proj_weight": packed("weight")} if len(set(widths)) == 1 else dict(zip(apart, rows("weight")))
    if biased:
        own["in_proj_bias"], out.spec.parameters["bias"] = packed("bias"), _filled(out.spec, "bias")
    settings = {"embed_dim": width, "num_heads": heads, "bias": biased, "kdim": widths[1], "vdim": widths[2]}
    spec = ModuleSpec("MultiheadAttention", settings | {"batch_first": batch_first}, parameters=own)
    spec.children["out_proj"] = replace(out.spec, layer="NonDynamicallyQuantizableLinear")
    return RecognisedLayer(spec, {"out_proj.weight": out.file_names["weight"]}, returns=(None, None))


def _filled(linear: ModuleSpec, role: str) -> Tensor:
    """A Linear's weight or bias. Optimisers drop a bias of zeros."""
    tensors = linear.tensors()
    return tensors[role] if role in tensors else tensors["weight"].new_zeros(len(tensors["weight"]))


def _read_sizes_elsewhere(value: Value, inputs: list[Value]) -> None:
    """Masks take their sizes from the projections, which are about to go. The inputs have them too."""
    shapes = [
        node for node in value.readers() if node.op_type == "Shape" and not any(node.attributes.values())
    ]
    for node in [reader for shape in shapes for reader in shape.outputs[0].readers()]:
        index = constant(node.inputs[1]) if node.op_type == "Gather" else None
        rank = len(dims(value))
        if index is None or index.ndim or not node.graph or not -rank <= int(index) < rank:
            continue
        size = dims(value)[int(index)]
        if isinstance(size, int) and not node.outputs[0].is_output:
            node.outputs[0].replace_with(make_constant("", torch.tensor(size), weight=False))
        elif x := next((x for x in inputs if size in dims(x)), None):
            shape = Value("", Type(TensorProto.INT64, (3,)))
            node.graph.add(
                Node(operations.make("", "Shape", node.version, {}, 1), [x], [shape], node.name), node
            )
            node.set_inputs([shape, make_constant("", torch.tensor(dims(x).index(size)), weight=False)])
