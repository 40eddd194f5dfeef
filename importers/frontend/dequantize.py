"""Turning the quantised operators of a prepared graph into float ones, with float weights."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from onnx import TensorProto

from roundtrip.errors import FileError, UnsupportedError
from roundtrip.importers.binding import bind
from roundtrip.importers.frontend.constants import constant, make_constant
from roundtrip.importers.frontend.dequantized_values import (
    DequantizedValues,
    Input,
    Scaling,
    add,
    fold_reshapes,
    tensors,
    weight,
)
from roundtrip.importers.frontend.queries import only_reader
from roundtrip.importers.operators import codebook_matmul, experts
from roundtrip.importers.operators.quantisation import block_weight, dequantize_table
from roundtrip.onnx.graph import Graph, Node, Value

Results = Sequence[Value] | None

# These are the float operator of the same name, on operands of three inputs each.
_QLINEAR = re.compile("QLinear(Add|Mul|Sigmoid|LeakyRelu|Softmax|AveragePool|GlobalAveragePool|Concat|Where)")
_QUANTISED_LAYERS = re.compile(
    r"QLinear.+|Q(Gemm|Attention|Embed.+)|.+Integer.*|DynamicQuantize(MatMul|LSTM)|MatMulNBits|.+BlockQuantized"
    r"|MatMulBlockQuantized.+|MatMulBnb4|QMoE"
)


def dequantize(prepared: Graph) -> None:
    """In place. Activations are no longer rounded. Its inputs and outputs keep their types."""
    values = DequantizedValues()
    # Inner graphs read the outer ones' values, which have to be final by then.
    graphs = list(prepared.walk())
    for graph in graphs:
        for node in list(graph.nodes):
            rewrite = Rewrite(node, values)
            try:
                results = rewrite.results()
            except UnsupportedError as error:
                raise UnsupportedError(
                    f"cannot load the {node.op_type} node {node.name!r}: {error}"
                ) from None
            except (RuntimeError, IndexError, ArithmeticError) as error:
                reason = str(error).partition("\n")[0].rstrip(".")
                raise FileError(
                    f"cannot dequantise the {node.op_type} node {node.name!r}: its weights, scales and "
                    f"attributes do not fit each other ({reason})."
                ) from error
            if results is not None:
                for old, new in zip(rewrite.replaced, results):
                    _replace(old, new)
    for graph in reversed(graphs):
        graph.remove_dead_nodes()
    left = Counter(node.op_type for node in prepared.all_nodes() if _QUANTISED_LAYERS.fullmatch(node.op_type))
    if left:
        listed = ", ".join(f"{count} {name}" for name, count in left.items())
        raise UnsupportedError(
            f"cannot find constant weights and their scales to dequantise these nodes: {listed}. "
            "Without `dequantize=True` they run as written."
        )


def _replace(old: Value, new: Value) -> None:
    node = old.producer
    if node and old.is_output:
        # The output keeps its name and type, even if the new value is an input or a constant.
        new = add(node, "Identity", [new], [old])[0]
        new.type = old.type if old.code else new.type
    old.replace_with(new)
    if constant(new) is not None:
        fold_reshapes(new)


class Rewrite:
    """Rewrites one node on floats. A result that was quantised gets a QuantizeLinear, which readers undo."""

    def __init__(self, node: Node, values: DequantizedValues) -> None:
        self.node, self.values, self.settings = node, values, dict(node.operation.settings)
        self.replaced = node.outputs
        # Omitted inputs at the end read as None, too.
        self.inputs: list[Input] = [*node.inputs, *[None] * 18]

    def results(self) -> Results:
        if self.node.domain not in ("", "com.microsoft") or self.settings.pop("channels_last", 0):
            return None
        if found := _QLINEAR.fullmatch(self.node.op_type):
            return self._qlinear(found[1])
        method = _METHODS.get(self.node.op_type)
        return method(self) if method else None

    def _input(self, stored: int, scale: int, zero: int, axis: int = 1) -> Value:
        """The float for the inputs at these positions."""
        return self.values.of(
            self.node, self.inputs[stored], Scaling(self.inputs[scale], self.inputs[zero], axis)
        )

    def _emit(self, operator: str, *inputs: Input) -> Sequence[Value]:
        given = list(inputs)
        while given[-1] is None:
            given.pop()
        return add(self.node, operator, given, **self.settings)

    def _requantize(self, y: Sequence[Value], scale: int, like: int) -> Results:
        """Quantise with the inputs from `scale` on. With no zero point, the type is that of input `like`."""
        zero, other = self.inputs[scale + 1], self.inputs[like]
        dtype = zero.code if zero else other and other.code
        inputs = [y[0], self.inputs[scale], zero]
        (stored,) = add(self.node, "QuantizeLinear", inputs, output_dtype=int(dtype or 0))
        stored.type = stored.type._replace(code=dtype or TensorProto.UINT8)
        return [stored]

    def _affine(self, a: Value, b: Value, bias: Input) -> Results:
        product = add(self.node, "MatMul", [a, b])
        return product if bias is None else add(self.node, "Add", [product[0], bias])

    def _bias(self, index: int) -> Input:
        """An integer bias is in units of the product of the two operands' scales."""
        bias, scales = self.inputs[index], [self.inputs[1], self.inputs[4]]
        if bias is None:
            return None
        known = tensors(scales)
        scale = (
            make_constant("", known[0] * known[1], weight=True)
            if known
            else add(self.node, "Mul", scales, [bias])[0]
        )
        return self.values.of(self.node, bias, Scaling(scale, axis=-1))

    def dequantize_linear(self) -> Results:
        scaling = Scaling(self.inputs[1], self.inputs[2], **self.settings)
        return [self.values.of(self.node, self.inputs[0], scaling)]

    def dequantize_packed(self) -> Results:
        known, packed = tensors(self.node.inputs), self.inputs[0]
        if not known or not packed:
            return None
        (tensor,) = bind("", self.node.op_type, self.node.version, self.settings, 1)(*known)
        return [weight(packed.name, tensor)]

    def _qlinear(self, operator: str) -> Results:
        first = {"Concat": 2, "Where": 1}.get(operator, 0)
        count = (len(self.node.inputs) - first) // 3
        operands = [self._input(start, start + 1, start + 2) for start in range(first, first + 3 * count, 3)]
        y = self._emit(operator, *self.inputs[: operator == "Where"], *operands)
        return self._requantize(y, 0 if operator == "Concat" else first + 3 * count, first)

    def qlinear_conv(self) -> Results:
        y = self._emit("Conv", self._input(0, 1, 2), self._input(3, 4, 5, axis=0), self._bias(8))
        return self._requantize(y, 6, 0)

    def qlinear_matmul(self) -> Results:
        return self._requantize(
            self._emit("MatMul", self._input(0, 1, 2, -2), self._input(3, 4, 5, -1)), 6, 0
        )

    def qgemm(self) -> Results:
        b = self._input(3, 4, 5, axis=0 if self.settings.get("transB") else 1)
        self.settings["beta"] = self.settings.get("alpha", 1.0)
        y = self._emit("Gemm", self._input(0, 1, 2), b, self._bias(6))
        return y if self.inputs[7] is None else self._requantize(y, 7, 0)

    def integer_product(self) -> Results:
        """Dynamic quantisation's `Cast(product) * (a_scale * b_scale)`."""
        cast, bias = only_reader(self.node.outputs[0]), None
        if cast and cast.op_type == "Add":
            bias = _before_rounding(cast.inputs[cast.inputs[0] is self.node.outputs[0]])
            cast = only_reader(cast.outputs[0]) if bias else None
        scaled = only_reader(cast.outputs[0]) if cast and cast.op_type == "Cast" else None
        source = self.inputs[0] and self.inputs[0].producer
        if not cast or not scaled or scaled.op_type != "Mul" or not source or len(source.outputs) != 3:
            return None
        both, a_scale = _other_factor(scaled, cast.outputs[0]), source.outputs[1]
        b_scale = both and _other_factor(both.producer, a_scale)
        if b_scale is None:
            return None
        convolves = self.node.op_type == "ConvInteger"
        a = self.values.of(self.node, self.inputs[0], Scaling(a_scale, self.inputs[2]))
        b = self.values.of(
            self.node, self.inputs[1], Scaling(b_scale, self.inputs[3], 0 if convolves else -1)
        )
        self.replaced = scaled.outputs
        return self._emit("Conv", a, b, bias) if convolves else self._affine(a, b, bias)

    def integer_to_float(self) -> Results:
        return self._affine(self._input(0, 2, 4, axis=-2), self._input(1, 3, 5, axis=-1), self.inputs[6])

    def dynamic_matmul(self) -> Results:
        x = self.inputs[0]
        return None if x is None else self._affine(x, self._input(1, 2, 3, axis=-1), self.inputs[4])

    def matmul_nbits(self) -> Results:
        (x, packed, _, _, groups, bias), known = self.inputs[:6], tensors(self.inputs[1:4])
        if not x or not packed or not known or groups or self.settings.get("weight_prepacked"):
            return None
        sizes = {name: self.settings.get(name, 4) for name in ("K", "N", "bits", "block_size")}
        return self._affine(x, weight(packed.name, block_weight(*known, **sizes).T), bias)

    def matmul_bnb4(self) -> Results:
        (x, packed), known = self.inputs[:2], tensors(self.inputs[1:3])
        if not x or not packed or not known:
            return None
        sizes = {name: self.settings.get(name, 0) for name in ("K", "N", "block_size", "quant_type")}
        matrix = codebook_matmul.bnb4_weight(*known, **sizes)
        return self._affine(
            x, weight(packed.name, matrix.T if self.settings.get("transB", 1) else matrix), None
        )

    def matmul_small_floats(self) -> Results:
        has_four_bits = "Fp4" in self.node.op_type
        (x, stored), known = self.inputs[:2], tensors(self.inputs[1 : 3 + has_four_bits])
        if not x or not stored or not known or not x.is_float:
            return None
        decode: Any = codebook_matmul.float4_weight if has_four_bits else codebook_matmul.float8_weight
        matrix = decode(*known, **self.settings).to(x.dtype)
        return self._affine(x, weight(stored.name, matrix.T), self.inputs[4 + has_four_bits])

    def experts(self) -> Results:
        x, logits = self.inputs[:2]
        if self.inputs[14]:
            raise UnsupportedError(
                "the float MoE has no `router_weights`. Load it without `dequantize=True`."
            )
        if not x or not x.is_float or not (known := tensors(self.inputs[2:])):
            return None
        given = [x, logits]
        for at, stored in enumerate(experts.stored_experts([x, logits, *known], self.settings)):
            matrices = torch.stack([stored.matrix(index).to(x.dtype) for index in range(len(stored.steps))])
            steps, _, bias = self.inputs[2 + 3 * at :][:3]
            given += [steps and weight(steps.name, matrices), bias]
        self.settings = {name: item for name, item in self.settings.items() if name not in experts.STORAGE}
        # QMoE always does this, as its rule says.
        self.settings["normalize_routing_weights"] = 1
        return self._emit("com.microsoft.MoE", *given)

    def gather_blocks(self) -> Results:
        table, known = self.inputs[0], tensors([self.inputs[0], *self.inputs[2:4]])
        if not table or not known:
            return None
        axis = self.settings.pop("gather_axis", 0)
        rows = weight(table.name, dequantize_table(*known, **self.settings))
        return add(self.node, "Gather", [rows, self.inputs[1]], axis=axis)

    def dynamic_lstm(self) -> Results:
        weights = []
        for stored, scale, zero in ([self.inputs[i] for i in group] for group in [(1, 8, 9), (2, 10, 11)]):
            if not stored or not (known := tensors([stored, scale, zero])):
                return None
            steps, unit, middle = known[0].mT, *(item.reshape(len(known[0]), -1, 1) for item in known[1:])
            weights.append(weight(stored.name, ((steps.float() - middle) * unit).contiguous()))
        return self._emit("LSTM", self.inputs[0], *weights, *self.inputs[3:8])

    def attention(self) -> Results:
        operands = self._input(0, 3, 6), self._input(1, 4, 7, axis=-1)
        return self._emit("com.microsoft.Attention", *operands, *(self.inputs[index] for index in (2, 5, 8)))

    def embed_layer_norm(self) -> Results:
        weights = [self.inputs[index] and self._input(index, index + 6, index + 11) for index in range(2, 7)]
        y = self._emit("com.microsoft.EmbedLayerNormalization", *self.inputs[:2], *weights, self.inputs[7])
        for lengths in y[1:]:
            lengths.type = lengths.type._replace(code=TensorProto.INT32)
        return y


_METHODS = {
    "DequantizeLinear": Rewrite.dequantize_linear,
    "DequantizePacked": Rewrite.dequantize_packed,
    "QLinearConv": Rewrite.qlinear_conv,
    "QLinearMatMul": Rewrite.qlinear_matmul,
    "QGemm": Rewrite.qgemm,
    "MatMulInteger": Rewrite.integer_product,
    "ConvInteger": Rewrite.integer_product,
    "MatMulIntegerToFloat": Rewrite.integer_to_float,
    "DynamicQuantizeMatMul": Rewrite.dynamic_matmul,
    "MatMulNBits": Rewrite.matmul_nbits,
    "MatMulBnb4": Rewrite.matmul_bnb4,
    "MatMulBlockQuantizedFp4Weight": Rewrite.matmul_small_floats,
    "MatMulBlockQuantizedFp8Weight": Rewrite.matmul_small_floats,
    "QMoE": Rewrite.experts,
    "GatherBlockQuantized": Rewrite.gather_blocks,
    "DynamicQuantizeLSTM": Rewrite.dynamic_lstm,
    "QAttention": Rewrite.attention,
    "QEmbedLayerNormalization": Rewrite.embed_layer_norm,
}


def _before_rounding(value: Input) -> Input:
    """Early quantisers keep a float bias, and add `Floor(bias / scale)` to the integer product."""
    node = value.producer if value else None
    while node and node.op_type in ("Reshape", "Cast", "Floor", "Round") and node.inputs[0]:
        node = node.inputs[0].producer
    bias = node.inputs[0] if node and node.op_type == "Div" else None
    return bias if (tensor := constant(bias)) is not None and tensor.ndim == 1 else None


def _other_factor(node: Node | None, factor: Value) -> Input:
    if node is None or node.op_type != "Mul" or factor not in node.inputs:
        return None
    return node.inputs[node.inputs[0] is factor]
