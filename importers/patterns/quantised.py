"""Quantised layers, as subclasses of Linear, Conv and Embedding that give floats, and pass gradients on.

Each has a generated `forward` with the file's own operators, so it is saved as it was. Its integers are in
`qweight`. Its `weight` is empty, and there for libraries such as peft, which read a layer's dtype and rank
from it.
"""

from typing import Any

import torch
from onnx import TensorProto
from torch import nn

from roundtrip.importers.frontend.constants import constant
from roundtrip.importers.frontend.dequantized_values import float_name, same_scaling
from roundtrip.importers.frontend.node_scopes import same_module
from roundtrip.importers.frontend.queries import Weight, dims
from roundtrip.importers.operators.common import MICROSOFT
from roundtrip.importers.operators.quantisation import FIELD_BITS
from roundtrip.importers.patterns.layer import RecognisedLayer
from roundtrip.importers.patterns.registry import NoMatch, Replacement, Rule, require
from roundtrip.importers.patterns.windows import WindowAttributes
from roundtrip.ir.graph import Attr, CallNode, ForwardGraph, Ref
from roundtrip.ir.program import ClassSpec, ModuleSpec
from roundtrip.nn.operators import OWN_DOMAIN, onnx_op
from roundtrip.onnx.dtypes import HOLDING_DTYPES
from roundtrip.onnx.graph import Node, Value

_WEIGHT = ("qweight", "weight_scale", "weight_zero_point")
_BIAS = ("qbias", "bias_scale", "bias_zero_point")
_OUTPUT = ("output_scale", "output_zero_point")


def quantised_layer(node: Node) -> Replacement | None:
    """The layer whose product this node is."""
    make = _LAYERS.get((node.domain, node.op_type))
    try:
        return make(_Layer(node)) if make else None
    except NoMatch:
        return None


def rounding(node: Node) -> Replacement | None:
    """A QuantizeLinear and the DequantizeLinear that undoes it, as one call that has a gradient."""
    if not (first := _rounds(node)):
        return None
    opset, inputs = node.version, [value for value in first.inputs if value]
    return Replacement(
        lambda *given: onnx_op("QuantizeDequantize", *given, opset=opset, domain=OWN_DOMAIN),
        inputs,
        node.outputs,
        [node],
    )


def _is(node: Node | None, operator: str) -> bool:
    return node is not None and not node.domain and node.op_type == operator


def _maker(value: Value | None, operator: str) -> Node | None:
    return value.producer if value and _is(value.producer, operator) else None


def _reader(value: Value, operator: str) -> Node | None:
    """The node that alone reads a value, in the same graph, if it is of this operator."""
    readers = [node for node, _ in value.uses]
    is_alone = len(readers) == 1 and not value.is_output and value.producer is not None
    is_near = is_alone and value.producer is not None and readers[0].graph is value.producer.graph
    return readers[0] if is_near and _is(readers[0], operator) else None


def _other(node: Node, value: Value) -> Value | None:
    return node.inputs[node.inputs[0] is value]


def _rounds(last: Node | None) -> Node | None:
    """The QuantizeLinear that a node undoes, if they have one constant scale and whole bytes."""
    first = _maker(last.inputs[0], "QuantizeLinear") if last and _is(last, "DequantizeLinear") else None
    if not first or not last or (first.operation.settings.keys() | last.operation.settings) - {"axis"}:
        return None
    stored, scale = first.outputs[0], constant(first.inputs[1])
    is_plain = not stored.packed and not stored.is_float and scale is not None and scale.numel() == 1
    return first if is_plain and same_scaling(first.inputs[1:], last.inputs[1:]) else None


class _Layer:
    """Collects a layer's tensors, and the calls of its `forward`."""

    def __init__(self, node: Node) -> None:
        self.node, self.end, self.x = node, node.outputs[0], Ref("x")
        # Omitted inputs at the end read as None, too.
        self.inputs = [*node.inputs, *[None] * 7]
        self._calls: list[CallNode] = []
        self._spec, self._values = (
            ModuleSpec(parameters=dict.fromkeys(("weight", "bias"))),
            dict[str, Value](),
        )

    def call(self, target: str, *args: Any, **kwargs: Any) -> Ref:
        self._calls.append(CallNode(out := Ref(str(len(self._calls))), target, args, kwargs))
        return out

    def like(self, node: Node, *args: Any, operator: str = "", domain: str = "") -> Ref:
        """A call of a node's operator, or of another, with the node's attributes."""
        given = list(args)
        while given[-1] is None:
            given.pop()
        where = {"domain": domain or node.domain} if domain or node.domain else {}
        settings = node.operation.settings
        require(settings.get("block_size", 0) >= 0, "its rule refuses it")
        return self.call("onnx_op", operator or node.op_type, *given, opset=node.version, **where, **settings)

    def hold(self, roles: tuple[str, ...], values: list[Value | None]) -> list[Any]:
        """Make buffers of constants."""
        held: list[Any] = [None] * len(roles)
        for index, (role, value) in enumerate(zip(roles, values)):
            if value is not None:
                require((tensor := constant(value)) is not None and tensor.numel(), "it is computed")
                assert tensor is not None
                self._spec.buffers[role] = value.remembered("buffer", tensor.contiguous)
                self._values[role], held[index] = value, Attr(role)
                if value.packed:
                    kind = TensorProto.DataType.Name(value.code).lower()
                    held[index] = self.call("as_packed", Attr(role), kind)
        return held

    def dequantised(self, roles: tuple[str, ...], value: Value | None) -> Ref:
        """The floats that a DequantizeLinear makes of constants."""
        node = value and value.producer
        require(node and node.op_type == "DequantizeLinear" and node.domain in ("", MICROSOFT), "it is float")
        assert node is not None
        return self.like(node, *self.hold(roles, node.inputs))

    def bias(self, value: Value | None, size: int, axis: int = -1, rank: int = 1) -> Any:
        if value is None:
            return None
        if (tensor := constant(value)) is None:
            require(dims(value) == (size,) and axis == -1, "the bias is not one value per output")
            return self.dequantised(_BIAS, value)
        require(Weight(value, tensor).lies_along(axis, size, rank), "the bias is not one value per output")
        self._spec.parameters["bias"], self._values["bias"] = tensor.reshape(size), value
        return Attr("bias")

    def added(self, y: Ref, size: int, spatial: int = 0) -> Ref:
        """With the bias that the same module adds next, if there is one. It may round the product first."""
        first = _reader(self.end, "QuantizeLinear")
        last = first and _reader(first.outputs[0], "DequantizeLinear")
        product = last.outputs[0] if last and _rounds(last) else self.end
        add = _reader(product, "Add")
        if not add or self._values.keys() & {"bias", "qbias"} or not same_module(self.end, add.outputs[0]):
            return y
        value, rank = _other(add, product), max(len(dims(self.end)), 2 + spatial if spatial else 1)
        source = _maker(value, "DequantizeLinear")
        if source and any(item and constant(item) is None for item in source.inputs):
            return y
        try:
            bias = self.bias(value, size, 1 if spatial else -1, rank)
        except NoMatch:
            return y
        if first and product is not self.end:
            scaling = filter(None, self.hold(_OUTPUT, first.inputs[1:]))
            y = self.call(
                "onnx_op", "QuantizeDequantize", y, *scaling, opset=first.version, domain=OWN_DOMAIN
            )
        self.end = add.outputs[0]
        bias = self.call("Tensor.view", bias, -1, *[1] * spatial) if spatial else bias
        return self.call("operator.add", y, bias)

    def made(self, layer: str, y: Ref, rank: int, **settings: Any) -> RecognisedLayer:
        spec, scale = self._spec, self._spec.buffers["weight_scale"]
        assert scale is not None
        dtype = HOLDING_DTYPES[self.end.code] if self.end.is_float else scale.dtype
        # Each call of a shared layer has to find the very same tensors.
        spec.parameters["weight"] = self._values["qweight"].remembered(
            ("empty", dtype), lambda: nn.Parameter(torch.empty((0,) * rank, dtype=dtype), requires_grad=False)
        )
        spec.layer, spec.settings = layer, settings
        if layer == "Embedding":
            del spec.parameters["bias"]
        else:
            settings["bias"] = spec.parameters["bias"] is not None
        graph = ForwardGraph({"input": self.x}, tuple(self._calls), y)
        spec.class_spec = ClassSpec(f"Quantized{layer}", (graph,))
        names = {role: value.name for role, value in self._values.items()}
        # The layer's path comes from the names that its weights had as floats.
        names["weight"] = float_name(names["qweight"])
        if "qbias" in names:
            names["bias"] = float_name(names["qbias"])
        return RecognisedLayer(spec, names)

    def linear(self, x: Value | None, y: Ref, inputs: Any, outputs: Any) -> Replacement:
        require(type(inputs) is type(outputs) is int, "the weight's sizes are not known")
        y = self.added(y, outputs)
        return self.replacement(self.made("Linear", y, 2, in_features=inputs, out_features=outputs), x)

    def replacement(self, rule: Rule, x: Value | None) -> Replacement:
        assert x is not None
        return Replacement(rule, [x], [self.end], home=self.node)


def _matrix(value: Value | None) -> tuple[Any, ...]:
    require(value and [*map(type, dims(value))] == [int, int], "the weight is not a fixed matrix")
    assert value is not None
    return dims(value)


def _matmul(layer: _Layer) -> Replacement:
    x, weight = layer.inputs[:2]
    sizes, transpose = _matrix(weight), _maker(weight, "Transpose")
    if transpose and transpose.attributes.get("perm") in (None, (1, 0)):
        y = layer.call("F.linear", layer.x, layer.dequantised(_WEIGHT, transpose.inputs[0]))
    else:
        y = layer.call("operator.matmul", layer.x, layer.dequantised(_WEIGHT, weight))
    return layer.linear(x, y, *sizes)


def _gemm(layer: _Layer) -> Replacement:
    (x, weight, bias), settings = layer.inputs[:3], layer.node.operation.settings
    require(settings.keys() <= {"transB"}, "it is scaled, or does not multiply rows")
    inputs, outputs = _matrix(weight)[:: -1 if settings else 1]
    matrix, shift = layer.dequantised(_WEIGHT, weight), layer.bias(bias, outputs)
    if settings:
        y = layer.call("F.linear", layer.x, matrix, shift)
    elif shift:
        y = layer.call("torch.addmm", shift, layer.x, matrix)
    else:
        y = layer.call("operator.matmul", layer.x, matrix)
    return layer.linear(x, y, inputs, outputs)


def _convolution_settings(layer: _Layer) -> tuple[WindowAttributes, dict[str, Any]]:
    (x, weight), given = layer.inputs[:2], layer.node.attributes
    shape: tuple[Any, ...] = dims(weight) if weight else ()
    require(x and len(shape) > 2 and all(type(size) is int for size in shape), "it has no fixed kernel")
    assert x is not None
    window, groups = WindowAttributes.of(given, shape[2:], dims(x)[2:]), given["group"]
    require(groups > 0 and shape[0] % groups == 0, "the groups do not divide the channels")
    return window, {
        "in_channels": shape[1] * groups,
        "out_channels": shape[0],
        "kernel_size": window.kernel,
        "stride": window.stride,
        "padding": window.padding or (0,) * len(window.kernel),
        "dilation": window.dilation,
        "groups": groups,
    }


def _convolution(layer: _Layer) -> Replacement:
    x, weight, bias = layer.inputs[:3]
    filters = layer.dequantised(_WEIGHT, weight)
    window, settings = _convolution_settings(layer)
    count, given = (
        len(window.kernel),
        {name: settings[name] for name in ("stride", "padding", "dilation", "groups")},
    )
    y = layer.call(f"F.conv{count}d", layer.x, filters, layer.bias(bias, settings["out_channels"]), **given)
    made = layer.made(f"Conv{count}d", y, count + 2, **settings)
    return layer.replacement(made if window.padding else window.padded(made), x)


def _dynamic_source(stored: Value | None, zero: Value | None) -> Node:
    source = _maker(stored, "DynamicQuantizeLinear")
    require(source and [stored, zero] == source.outputs[::2], "the input is not quantised in each run")
    assert source is not None
    return source


def _integer_product(layer: _Layer) -> Replacement:
    """`Cast(product) * (x_scale * weight_scale)`."""
    stored, weight, zero, weight_zero = layer.inputs[:4]
    source, cast = _dynamic_source(stored, zero), _reader(layer.end, "Cast")
    scaled = cast and _reader(cast.outputs[0], "Mul")
    both = cast and scaled and _maker(_other(scaled, cast.outputs[0]), "Mul")
    require(both and source.outputs[1] in both.inputs, "the product is not scaled back")
    assert scaled and both
    require(scaled.outputs[0].code == TensorProto.FLOAT, "it does not give float32")
    scale, layer.end = _other(both, source.outputs[1]), scaled.outputs[0]
    held = layer.hold(_WEIGHT, [weight, scale, weight_zero])
    assert scale is not None
    if layer.node.op_type == "MatMulInteger":
        require(len(dims(scale)) < 2, "the scale adds axes")
        y = layer.like(layer.node, layer.x, *held, operator="DynamicMatMul", domain=OWN_DOMAIN)
        return layer.linear(source.inputs[0], y, *_matrix(weight))
    window, settings = _convolution_settings(layer)
    require(dims(scale) in ((), (1,)), "the scale is not one number")
    count = len(window.kernel)
    given = {"strides": list(window.stride), "dilations": list(window.dilation), "group": settings["groups"]}
    given |= {"pads": [*settings["padding"]] * 2, "opset": layer.node.version, "domain": OWN_DOMAIN}
    y = layer.call("onnx_op", "DynamicConv", layer.x, *filter(None, held), **given)
    made = layer.made(f"Conv{count}d", layer.added(y, settings["out_channels"], count), count + 2, **settings)
    # Zeros are in every range, so it is the same to pad before rounding.
    return layer.replacement(made if window.padding else window.padded(made), source.inputs[0])


def _fused_product(layer: _Layer) -> Replacement:
    """onnxruntime's optimiser makes these of dynamic quantisation's nodes."""
    x, weight, scale, zero, bias = layer.inputs[:5]
    if layer.node.op_type == "MatMulIntegerToFloat":
        stored, weight, stored_scale, scale, stored_zero, zero, bias = layer.inputs[:7]
        source = _dynamic_source(stored, stored_zero)
        require(stored_scale is source.outputs[1], "the input has another scale")
        x = source.inputs[0]
    inputs, outputs = _matrix(weight)
    held = *layer.hold(_WEIGHT, [weight, scale, zero]), layer.bias(bias, outputs)
    return layer.linear(
        x, layer.like(layer.node, layer.x, *held, operator="DynamicQuantizeMatMul"), inputs, outputs
    )


def _blocks(layer: _Layer) -> Replacement:
    x, weight, scale, zero, groups, bias = layer.inputs[:6]
    inputs, outputs = (layer.node.attributes.get(name) for name in "KN")
    given = layer.node.attributes
    is_plain = groups is None and not given.get("weight_prepacked") and given.get("bits", 4) in FIELD_BITS
    require(is_plain and given.get("block_size"), "its rule refuses it")
    held = *layer.hold(_WEIGHT, [weight, scale, zero]), None, layer.bias(bias, outputs or 0)
    return layer.linear(x, layer.like(layer.node, layer.x, *held), inputs, outputs)


def _embedding(layer: _Layer) -> Replacement:
    """A table is dequantised whole, or only its rows are."""
    (table, ids), given = layer.inputs[:2], layer.node.attributes
    require(not given.get("axis") and not given.get("gather_axis"), "it does not pick rows")
    require(constant(ids) is None, "it picks fixed rows")
    rows, width = _matrix(table)
    if layer.node.domain:
        require(table and table.packed, "its rule has to check how it is packed")
        stored, *scaling = layer.hold(_WEIGHT, [table, *layer.inputs[2:4]])
        require(given.get("quantize_axis", 1) in (1, -1), "its rule refuses it")
        y = layer.like(layer.node, stored, layer.x, *scaling)
    elif last := constant(table) is not None and _reader(layer.end, "DequantizeLinear"):
        require(last.inputs[1] and not dims(last.inputs[1]), "its scales lie along the result")
        (stored, *scaling), layer.end = layer.hold(_WEIGHT, [table, *last.inputs[1:]]), last.outputs[0]
        y = layer.like(last, layer.call("operator.getitem", stored, layer.x), *scaling)
    else:
        y = layer.call("operator.getitem", layer.dequantised(_WEIGHT, table), layer.x)
    return layer.replacement(layer.made("Embedding", y, 2, num_embeddings=rows, embedding_dim=width), ids)


_LAYERS = {
    ("", "Gather"): _embedding,
    (MICROSOFT, "GatherBlockQuantized"): _embedding,
    ("", "MatMul"): _matmul,
    ("", "Gemm"): _gemm,
    ("", "Conv"): _convolution,
    ("", "MatMulInteger"): _integer_product,
    ("", "ConvInteger"): _integer_product,
    (MICROSOFT, "DynamicQuantizeMatMul"): _fused_product,
    (MICROSOFT, "MatMulIntegerToFloat"): _fused_product,
    (MICROSOFT, "MatMulNBits"): _blocks,
}
