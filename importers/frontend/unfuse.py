"""Taking onnxruntime's fused nodes apart, so that their weights can become layers.

Each function has its operator's inputs. It returns the outputs, or None to leave the node whole, which it
decides before it adds anything. The attention kernels stay: no runtime would find them again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from onnx import TensorProto

from roundtrip import budget
from roundtrip.importers.binding import signature
from roundtrip.importers.frontend import unfuse_diffusion
from roundtrip.importers.frontend.constants import make_constant
from roundtrip.importers.frontend.fused_node import (
    FusedNode,
    Input,
    Outputs,
    is_stored,
    literal,
    new_operation,
    trimmed,
)
from roundtrip.importers.frontend.queries import dims, same_dims, tidy
from roundtrip.importers.frontend.shape_inference import ShapeInference
from roundtrip.importers.operators.common import MICROSOFT
from roundtrip.importers.registry import find_rule
from roundtrip.onnx.graph import Graph, Node, Operation, Value
from roundtrip.onnx.types import Type

# The attributes of each activation, in the order in which a fused node lists them.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
_PROJECTIONS = "query", "key", "value"


def parts(node: FusedNode, inputs: Sequence[Input]) -> Outputs:
    """Add the nodes that it stands for, if it is a fused one. Returns their values for its outputs."""
    function = _UNFUSERS.get(node.operation.name)
    if function is None or not _is_onnxruntimes(node.operation):
        return None
    _, *formal = signature(function).parameters.values()
    given = [*inputs, *[None] * (len(formal) - len(inputs))]
    lacks = any(value is None and item.annotation is Value for item, value in zip(formal, given))
    if lacks or any(given[len(formal) :]):
        return None
    return node.named(function(node, *given[: len(formal)]))


def _is_onnxruntimes(operation: Operation) -> bool:
    """Some of its operators are in the standard domain. A user's rule may give one another meaning."""
    rule = find_rule(operation.domain, operation.name, operation.opset)
    is_ours = rule is not None and rule.function.__module__.startswith("roundtrip.importers.")
    return is_ours and operation.domain in ("", MICROSOFT) and not operation.schema


def unfuse(prepared: Graph) -> None:
    """Take apart the fused nodes of a graph that has been read, whose weights were quantised until now."""
    inference = _WithoutNewNames()

    def emit(old: Node, operation: Operation, inputs: list[Input], name: str) -> list[Value]:
        outputs = [Value("", kind) for kind in inference.types(operation, inputs)]
        assert old.graph is not None
        old.graph.add(Node(operation, inputs, outputs, name), old)
        return outputs

    for graph in list(prepared.walk()):
        for node in [node for node in graph.nodes if node.domain == MICROSOFT]:
            fused = FusedNode(node.operation, node.name, [y.name for y in node.outputs], partial(emit, node))
            for old, new in zip(node.outputs, parts(fused, node.inputs) or ()):
                if new:
                    old.replace_with(new)
        graph.remove_dead_nodes()


class _WithoutNewNames(ShapeInference):
    """It does not know which symbols the graph has already."""

    def named(self, kind: Type) -> Type:
        return kind


def _module_of(weight: Value, operator: str) -> str:
    """The name that torch's exporter gives the node of the module with this weight."""
    path, _, role = weight.name.rpartition(".")
    return f"/{path}/{operator}" if path and role == "weight" else ""


def _activation(node: FusedNode, numbers: Sequence[float | None]) -> Callable[[Value], Value] | None:
    if not (kind := node.settings.get("activation")):
        return lambda y: y
    if kind not in _ACTIVATIONS:
        return None
    given = {name: tidy(number) for name, number in zip(_ACTIVATIONS[kind], numbers) if number is not None}
    return lambda y: node.add(kind, y, name=node.last, **given)


def _conv(node: FusedNode, x: Value, weight: Value, bias: Input, skip: Input) -> Outputs:
    finish = _activation(node, node.settings.get("activation_params", ()))
    if not finish or weight.constant is None or not node.gives(0):
        return None
    window = node.only("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
    y = node.add("Conv", x, weight, bias, name=node.name, **window)
    return [finish(node.add("Add", y, skip) if skip else y)]


def _gemm(node: FusedNode, a: Value, b: Value, c: Input) -> Outputs:
    second = "gamma" if node.settings.get("activation") == "Selu" else "beta"
    finish = _activation(node, [node.settings.get(f"activation_{name}") for name in ("alpha", second)])
    if not finish or not is_stored(b, 2) or not node.gives(0):
        return None
    return [
        finish(node.add("Gemm", a, b, c, name=node.name, **node.only("alpha", "beta", "transA", "transB")))
    ]


def _matmul(node: FusedNode, a: Value, b: Value) -> Outputs:
    if min(len(dims(a)), len(dims(b))) < 2 or not a.is_float or not node.gives(0):
        return None

    def arranged(x: Value, side: str) -> Value:
        order = list(range(x.rank))
        if node.settings.get(f"transBatch{side}"):
            order.insert(-1, order.pop(0))
        if node.settings.get(f"trans{side}"):
            order[-2:] = order[-1], order[-2]
        if order == sorted(order):
            return x
        if side == "B" and x.rank == 2 and x.constant is not None and x.constant.is_contiguous():
            # The Linear that is made of this holds the stored tensor itself, so any tie is kept.
            return make_constant(x.name, x.constant.T, weight=x.weight)
        return node.add("Transpose", x, name=node.name, perm=order)

    y, alpha = (
        node.add("MatMul", arranged(a, "A"), arranged(b, "B"), name=node.name),
        node.settings.get("alpha", 1),
    )
    return [y if alpha == 1 else node.add("Mul", y, literal(alpha, a.dtype), name=node.last)]


def _gelu(node: FusedNode, x: Value, bias: Input) -> Outputs:
    if not node.gives(0):
        return None
    kind = "tanh" if node.operation.name == "FastGelu" else "none"
    return [node.add("Gelu", node.biased(x, bias), name=node.last, approximate=kind)]


def _quick_gelu(node: FusedNode, x: Value) -> Outputs:
    if not x.is_float or not node.gives(0):
        return None
    alpha = node.settings.get("alpha", 1.702)
    scaled = x if alpha == 1 else node.add("Mul", x, literal(alpha, x.dtype), name=node.last)
    return [node.add("Mul", x, node.add("Sigmoid", scaled, name=node.last), name=node.last)]


def _normalised(node: FusedNode, x: Value, scale: Value, offset: Input, epsilon: float) -> Value:
    kind = "RMSNormalization" if "Simplified" in node.operation.name else "LayerNormalization"
    settings = {"epsilon": epsilon} | node.only("axis", "epsilon", "stash_type")
    return node.add(kind, x, scale, offset, name=node.last or _module_of(scale, kind), **settings)


def _norm(node: FusedNode, x: Value, scale: Value, offset: Input) -> Outputs:
    return [_normalised(node, x, scale, offset, 1e-5)] if node.gives(0) else None


def _skip_norm(node: FusedNode, x: Value, skip: Value, scale: Value, offset: Input, bias: Input) -> Outputs:
    if not is_stored(scale, 1) or not node.gives(0, 3):
        return None
    if _is_product(skip) and not _is_product(x):
        total = node.add("Add", x, node.biased(skip, bias))
    else:
        total = node.add("Add", node.biased(x, bias), skip)
    return [_normalised(node, total, scale, offset, 1e-12), None, None, total]


def _skip_rms_norm(node: FusedNode, x: Value, skip: Value, scale: Value, bias: Input) -> Outputs:
    return _skip_norm(node, x, skip, scale, None, bias)


def _is_product(value: Value) -> bool:
    return value.producer is not None and "MatMul" in value.producer.op_type


def _embed_norm(
    node: FusedNode,
    ids: Value,
    segments: Input,
    word_table: Value,
    position_table: Value,
    segment_table: Input,
    scale: Value,
    offset: Value,
    mask: Input,
    positions: Input,
) -> Outputs:
    if not is_stored(word_table, 2) or not node.gives(0, 1, 2):
        return None
    if positions is None:
        length = node.add("Gather", node.add("Shape", ids), literal(1))
        positions = node.add("Range", literal(0), length, literal(1))
    total = None
    for table, rows in ((word_table, ids), (position_table, positions), (segment_table, segments)):
        if table and rows:
            found = node.add("Gather", table, rows, name=_module_of(table, "Gather"))
            total = node.add("Add", total, found) if total else found
    assert total is not None
    # With no mask, the lengths are zeros: no id differs from itself.
    kept = node.add("Equal", mask, literal(1, torch.int32)) if mask else node.add("Less", ids, ids)
    lengths = node.add("ReduceSum", node.add("Cast", kept, to=TensorProto.INT32), literal([1]), keepdims=0)
    return [_normalised(node, total, scale, offset, 1e-12), lengths, total]


def _thirds(packed: Value, sizes: Sequence[int]) -> list[Value]:
    """The columns for the queries, the keys and the values. Nodes that share the whole share these."""

    def cut() -> list[Value]:
        assert packed.constant is not None
        runs = packed.constant.tensor_split(list(accumulate(sizes))[:2], -1)
        budget.allocate(packed.constant.nbytes)
        # Copies, so that no two parameters share memory. A matrix is laid out as a Linear holds it.
        copies = [run.t().clone(memory_format=torch.contiguous_format).t() for run in runs]
        return [make_constant("", copy, weight=packed.weight) for copy in copies]

    return packed.remembered(tuple(sizes), cut)  # type: ignore[no-any-return]


def _attend(node: FusedNode, inputs: Sequence[Input], outputs: int) -> list[Value]:
    settings = node.only("num_heads", "mask_filter_value", "scale", "unidirectional")
    operation = new_operation(MICROSOFT, "MultiHeadAttention", 1, settings, outputs)
    results = node.emit(operation, trimmed(inputs), node.last or node.name)
    query, _, value = inputs[:3]
    assert query is not None and value is not None
    results[0].type = query.type._replace(shape=(*dims(query)[:2], *dims(value)[2:]) or None)
    return results


def _attention(
    node: FusedNode, x: Value, weight: Value, bias: Input, mask: Input, past: Input, score_bias: Input
) -> Outputs:
    if not is_stored(weight, 2) or (bias and not is_stored(bias, 1)) or len(dims(x)) not in (0, 3):
        return None
    width: Any = weight.shape[1]
    sizes = node.settings.get("qkv_hidden_sizes") or [width // 3] * 3
    if len(sizes) != 3 or min(sizes) < 1 or sum(sizes) != width or (bias and bias.shape != (width,)):
        return None
    if any(node.only("do_rotary", "past_present_share_buffer").values()) or not node.gives(0, 1):
        return None
    # MultiHeadAttention takes no mask that also says where each sequence starts.
    if mask and len(dims(mask)) not in (2, 3) and not _has_lengths(mask, x):
        return None
    x.type = x.type._replace(code=x.code or weight.code, shape=dims(x) or (None,) * 3)
    scope = node.last.rpartition("/")[0] or f"/{node.name.replace('/', '_') or 'attention'}"
    matrices = _thirds(weight, sizes)
    biases = _thirds(bias, sizes) if bias else [None] * 3
    projected = [
        node.biased(node.add("MatMul", x, matrix, name=f"{scope}/{role}/MatMul"), own)
        for role, matrix, own in zip(_PROJECTIONS, matrices, biases)
    ]
    cache = [node.add("Gather", past, literal(index)) for index in range(2)] if past else []
    y, *present = _attend(node, [*projected, None, mask, score_bias, *cache], 2 * len(node.outputs) - 1)
    halves = [node.add("Unsqueeze", half, literal([0])) for half in present]
    return [y, node.add("Concat", *halves, axis=0) if halves else None]


def _has_lengths(mask: Value, x: Value) -> bool:
    """Whether the mask is one number for each sequence."""
    summed = mask.producer and mask.producer.op_type == "ReduceSum" and len(dims(mask)) == 1
    return bool(summed) or same_dims(dims(mask), dims(x)[:1])


def _multi_head(
    node: FusedNode,
    query: Value,
    key: Value,
    value: Value,
    bias: Value,
    mask: Input,
    score_bias: Input,
    past_key: Input,
    past_value: Input,
) -> Outputs:
    """Its bias goes back to the three products before it."""
    sizes: Any = [dims(x)[2] if len(dims(x)) == 3 else None for x in (query, key, value)]
    if not is_stored(bias, 1) or not all(type(size) is int for size in sizes) or bias.shape != (sum(sizes),):
        return None
    biased = map(node.biased, (query, key, value), _thirds(bias, sizes))
    return _attend(node, [*biased, None, mask, score_bias, past_key, past_value], len(node.outputs))


_UNFUSERS: dict[str, Callable[..., Outputs]] = {
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    **dict.fromkeys(["FusedMatMul", "TransposeMatMul"], _matmul),
    **dict.fromkeys(["Gelu", "BiasGelu", "FastGelu"], _gelu),
    "QuickGelu": _quick_gelu,
    **dict.fromkeys(["LayerNormalization", "SimplifiedLayerNormalization"], _norm),
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "EmbedLayerNormalization": _embed_norm,
    "Attention": _attention,
    "MultiHeadAttention": _multi_head,
    **unfuse_diffusion.UNFUSERS,
}
