"""What a file keeps when it is loaded and saved again."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import roundtrip
from tests.importing.graphs import loaded, operators, parse, saved_again, session

RANDOM = np.random.default_rng(0)


def real(*shape):
    return RANDOM.standard_normal(shape).astype("f")


def packed(name, *shape):
    bits = int(name[-1])
    lowest = -(2 ** (bits - 1)) if name.startswith("INT") else 0
    if not hasattr(TensorProto, name):
        pytest.skip(f"this onnx has no {name}")
    dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))
    return RANDOM.integers(lowest, lowest + 2**bits, shape).astype(dtype)


def twice(proto, *examples):
    """The file after a load and a save, which a second of each leaves as it is."""
    saved = saved_again(loaded(proto, *examples), proto, *examples)
    assert roundtrip.to_onnx(roundtrip.load(saved)) == saved
    return saved


def stored_types(proto):
    return sorted(item.data_type for item in proto.graph.initializer if item.dims)


@pytest.mark.parametrize("name", ["INT4", "UINT4", "INT2", "UINT2"])
@pytest.mark.parametrize("zero", ["", ", zero"])
def test_a_packed_matrix_keeps_its_type(name, zero):
    weights = {"w": packed(name, 512, 256), "scale": real(16, 256) / 99}
    weights |= {"zero": packed(name, 16, 256)} if zero else {}
    text = f"""g (float[n, 512] x) => (float[n, 256] y) {{
        real = DequantizeLinear<axis=0, block_size=32>(w, scale{zero})
        y = MatMul(x, real) }}"""
    proto = parse(text, 21 if "4" in name else 25, **weights)
    saved = twice(proto, [torch.eye(512)[::99]])
    assert stored_types(saved) == stored_types(proto)
    assert operators(saved.graph) == operators(proto.graph)
    assert saved.ByteSize() < 1.05 * proto.ByteSize()


@pytest.mark.parametrize("name", ["INT4", "UINT4"])
@pytest.mark.parametrize("zero", ["", ", zero"])
@pytest.mark.parametrize("opset", [17, 21])
def test_a_packed_table_keeps_its_type(name, zero, opset):
    weights = {"w": packed(name, 9, 32), "scale": real(9, 2)} | ({"zero": packed(name, 9, 2)} if zero else {})
    text = f"""g (int64[n] ids) => (float[n, 32] y) {{
        y = com.microsoft.GatherBlockQuantized<block_size=16>(w, ids, scale{zero}) }}"""
    proto = parse(text, opset, **weights)
    saved = twice(proto, [torch.tensor([0, 8, -2])])
    assert stored_types(saved) == stored_types(proto)
    assert [node.attribute for node in saved.graph.node] == [node.attribute for node in proto.graph.node]


@pytest.mark.parametrize(("domain", "opset"), [("", 21), ("com.microsoft.", 17)])
def test_activations_are_rounded_to_a_packed_type(domain, opset):
    text = f"""g (float[n] x) => (float[n] y) {{
        q = {domain}QuantizeLinear(x, scale, zero)
        y = {domain}DequantizeLinear(q, scale, zero) }}"""
    proto = parse(text, opset, scale=np.float32(0.3), zero=packed("INT4"))
    assert operators(twice(proto, [torch.linspace(-9, 9, 50)]).graph) == operators(proto.graph)


@pytest.mark.parametrize("to", [TensorProto.FLOAT, TensorProto.INT32])
def test_a_packed_weight_that_is_cast_stays_packed(to):
    text = f"""g (float[n, 64] x) => (float[n, 64] y) {{
        v = Cast<to={to}>(w) u = Cast<to=1>(v) y = MatMul(x, u) }}"""
    saved = twice(parse(text, 21, w=packed("INT4", 64, 64)), [torch.ones(2, 64)])
    assert stored_types(saved) == [TensorProto.INT4]


def test_a_float_of_four_bits_stays_packed():
    w = np.array([0.5, -6, 3, 0]).astype(helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT4E2M1))
    proto = parse("g (float s) => (float[4] y) { y = DequantizeLinear(w, s) }", 23, w=w)
    saved = roundtrip.to_onnx(roundtrip.load(proto))
    onnx.checker.check_model(saved, full_check=True)
    assert saved.graph.initializer[0].raw_data == proto.graph.initializer[0].raw_data
    assert roundtrip.load(saved)(torch.tensor(2.0)).tolist() == [1, -12, 6, 0]


def test_packed_inputs_and_outputs_keep_their_types():
    text = """g (int4[n] x, float s) => (uint4[n] y) {
        real = DequantizeLinear(x, s)
        y = QuantizeLinear<output_dtype=21>(real, s) }"""
    proto = parse(text, 21)
    saved = roundtrip.to_onnx(roundtrip.load(proto))
    onnx.checker.check_model(saved, full_check=True)
    assert (saved.graph.input, saved.graph.output) == (proto.graph.input, proto.graph.output)


def test_what_a_packed_type_cannot_hold_is_refused():
    text = "g (float s) => (float[4] y) { y = DequantizeLinear(w, s) }"
    model = roundtrip.load(parse(text, 21, w=packed("INT4", 4)))
    with pytest.raises(roundtrip.RoundtripError, match="lowest opset that works is 21"):
        roundtrip.to_onnx(model, opset=19)
    model.w[0] = 100
    with pytest.raises(roundtrip.RoundtripError, match="values that int4 cannot hold"):
        roundtrip.to_onnx(model)


def names(values):
    return [[dim.dim_param or dim.dim_value for dim in item.type.tensor_type.shape.dim] for item in values]


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x) flat = Flatten(x) r = Relu(flat) y = Reshape(r, s)",
        "s = Shape(x) c = ConstantOfShape(s) y = Sigmoid(c)",
        "s = Shape(x) m = GlobalAveragePool(x) y = Resize(m, , , s)",
    ],
)
def test_axes_of_one_name_may_differ(body):
    proto = parse(f"g (float[1, 3, dyn, dyn] x) => (float[1, 3, dyn, dyn] y) {{ {body} }}")
    wide = torch.randn(1, 3, 8, 12)
    saved = twice(proto, [wide], [torch.randn(1, 3, 5, 5)])
    assert names(saved.graph.input) == names(proto.graph.input)
    assert names(roundtrip.to_onnx(roundtrip.load(proto), wide).graph.input) == names(proto.graph.input)


def test_inputs_that_share_a_name_may_differ():
    text = """g (float[n] a, float[n] b) => (float[m] y) {
        s = Shape(b) c = ConstantOfShape(s) y = Concat<axis=0>(a, c) }"""
    assert names(twice(parse(text), [torch.ones(2), torch.ones(5)]).graph.input) == [["n"], ["n"]]


def test_a_model_that_needs_axes_of_one_name_to_be_equal_checks_them():
    proto = roundtrip.to_onnx(lambda a, b: torch.cat([a, b]).chunk(2)[::-1], shapes=[("n",), ("n",)])
    back = roundtrip.load(proto)
    assert back(torch.zeros(3), torch.ones(3))[0].tolist() == [1, 1, 1]
    assert roundtrip.to_onnx(back) == proto
    with pytest.raises(roundtrip.RoundtripError, match="axis 0 has to be 3"):
        back(torch.zeros(3), torch.ones(5))


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ([1, 48000, 1], "y = STFT(x, step, window)"),
        ([1, 1, 48000], "y = LpPool<kernel_shape=[400], strides=[160]>(x)"),
        ([1, 1, 48000], "y = AveragePool<kernel_shape=[200], strides=[160], dilations=[2]>(x)"),
        ([1, 1, 48000], "y, places = MaxPool<kernel_shape=[400], strides=[160]>(x) z = Identity(places)"),
    ],
)
def test_windows_are_not_stored_as_indices(shape, body):
    proto = parse(f"g (float{shape} x) => (y) {{ {body} }}", 19, step=np.int64(160), window=real(400) / 99)
    saved = twice(proto, [torch.randn(shape) / 9])
    assert saved.ByteSize() < 16_000
    assert ("STFT" in operators(saved.graph)) == ("STFT" in body)


def test_the_header_is_kept():
    proto = parse("encoder (float[n] x) => (float[n] y) { y = Relu(x) }")
    proto.doc_string, proto.domain, proto.model_version = "Trained on café menus.", "org.example", 7
    proto.graph.doc_string = "One layer."
    saved = twice(proto, [torch.randn(3)])
    assert (saved.doc_string, saved.domain, saved.model_version) == (proto.doc_string, "org.example", 7)
    assert (saved.graph.name, saved.graph.doc_string) == ("encoder", "One layer.")


DEFAULTS = {
    "scalar": ("y = Mul(x, a)", {"a": np.float32(2)}),
    "folded": ("n = Neg(a) y = Add(x, n)", {"a": real(4)}),
    "read twice": ("h = Add(x, a) y = Mul(h, a)", {"a": np.ones(4, "f")}),
    "unread": ("y = Relu(x)", {"a": np.int64(1)}),
    "count": ("y, places = TopK(x, a)", {"a": np.array([1])}),
    "shape": ("h = Reshape(x, a) y = Relu(h)", {"a": np.array([-1, 1])}),
    "bound": ("y = Slice(x, a, b)", {"a": np.array([0, 1]), "b": np.array([2, 3])}),
    "linear": ("h = MatMul(x, a) s = Add(h, b) y = Relu(s)", {"a": real(4, 4), "b": real(4)}),
    "large": ("y = Gemm(x, a, b)", {"a": real(4, 300), "b": real(300)}),
    "reshaped": ("y = Gemm<transB=1>(x, a, b)", {"a": real(3, 4), "b": real(1, 3)}),
    "branch": (
        "y = If(a) <then_branch = t () => (p) { p = Neg(x) }, else_branch = e () => (q) { q = Abs(x) }>",
        {"a": np.array(False)},
    ),
}


def with_defaults(body, weights):
    proto = parse(f"g (float[n, 4] x) => (y) {{ {body} }}", **weights)
    for item in proto.graph.initializer:
        item.name = f"onnx::{item.name}"
        proto.graph.input.append(helper.make_tensor_value_info(item.name, item.data_type, item.dims))
    for node in proto.graph.node:
        node.input[:] = [f"onnx::{name}" if name in weights else name for name in node.input]
    return proto


@pytest.mark.parametrize("name", DEFAULTS)
def test_an_input_with_a_default_can_still_be_given(name):
    proto, x = with_defaults(*DEFAULTS[name]), torch.randn(2, 4)
    saved = twice(proto, [x])
    assert {str(item) for item in saved.graph.input} == {str(item) for item in proto.graph.input}
    unfused = roundtrip.to_onnx(roundtrip.load(saved, fuse=False))
    for item in proto.graph.initializer:
        old = numpy_helper.to_array(item)
        new = (
            old + real(*old.shape) if old.dtype == "f" else np.where(old == -1, old, old + np.ones_like(old))
        )
        feeds = {"x": x.numpy(), item.name: np.asarray(new)}
        for file in (saved, unfused):
            np.testing.assert_allclose(*[session(f).run(None, feeds)[0] for f in (file, proto)], 1e-4, 1e-5)


@pytest.mark.parametrize("name", ["linear", "large"])
def test_weights_that_are_inputs_are_still_layers(name):
    model = roundtrip.load(with_defaults(*DEFAULTS[name]))
    assert any(type(module) is nn.Linear for module in model.modules())


def test_before_ir_version_4_a_listed_initializer_is_a_constant():
    proto = with_defaults(*DEFAULTS["scalar"])
    proto.ir_version = 3
    assert [item.name for item in roundtrip.to_onnx(roundtrip.load(proto)).graph.input] == ["x"]
