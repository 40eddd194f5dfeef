"""An imported operator that is one call of `onnx_op` saves at other opsets than its own."""

import inspect

import onnx
import pytest
import torch

import roundtrip
from roundtrip.errors import ExportError
from tests.importing.graphs import operators, parse, run_onnxruntime

IMAGE = "float[n, 2, h, w] x"
SCALES = "s = Constant<value=float[4] {1, 1, 2, 2}>()"
# Its own opset, its inputs, and its nodes. `h` and `w` are at least 4.
CASES = {
    "GridSample": (16, f"{IMAGE}, float[n, 3, w, 2] g", 'y = GridSample<mode="bicubic">(x, g)'),
    "GridSample-20": (20, f"{IMAGE}, float[n, 3, w, 2] g", 'y = GridSample<padding_mode="border">(x, g)'),
    "Upsample": (9, IMAGE, f'{SCALES} y = Upsample<mode="linear">(x, s)'),
    "Resize-10": (10, IMAGE, f'{SCALES} y = Resize<mode="linear">(x, s)'),
    "Resize": (
        18,
        IMAGE,
        f'{SCALES} y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, "", s)',
    ),
    "Resize-sizes": (
        13,
        f"{IMAGE}, float[n, 2, w, h] z",
        's = Shape(z) y = Resize<nearest_mode="ceil">(x, "", "", s)',
    ),
    "Resize-down": (10, IMAGE, "s = Constant<value=float[4] {1, 1, 0.5, 0.75}>() y = Resize(x, s)"),
    "Upsample-7": (7, IMAGE, "y = Upsample<scales=[1.0, 1.0, 1.5, 2.0]>(x)"),
    "Pad": (19, IMAGE, 'p = Constant<value=int64[8] {1, 1, 2, 0, 0, 0, 1, 3}>() y = Pad<mode="wrap">(x, p)'),
    "Pad-by-a-size": (
        19,
        IMAGE,
        "s = Shape<start=0, end=1>(x) z = Constant<value=int64[7] {1, 0, 0, 0, 0, 0, 1}>() "
        'p = Concat<axis=0>(z, s) y = Pad<mode="wrap">(x, p)',
    ),
    "LayerNormalization": (
        17,
        "float[n, h, 3] x, float[3] s",
        "a, m, d = LayerNormalization(x, s) b = Add(a, m) y = Mul(b, d)",
    ),
    "Attention": (
        23,
        "float[n, 2, h, 4] q, float[n, 2, w, 4] k",
        "y = Attention<softcap=2.0, is_causal=1>(q, k, k)",
    ),
    "RotaryEmbedding": (
        23,
        "float[n, 2, h, 4] x, float[n, h, 2] c",
        "y = RotaryEmbedding<interleaved=1>(x, c, c)",
    ),
    "AveragePool": (19, IMAGE, "y = AveragePool<kernel_shape=[2, 2], dilations=[2, 2]>(x)"),
    "LpPool": (18, IMAGE, "y = LpPool<kernel_shape=[2, 2], dilations=[2, 1]>(x)"),
    "DeformConv": (
        19,
        f"{IMAGE}, float[3, 2, 1, 1] k, float[n, 2, h, w] o",
        "y = DeformConv(x, k, o)",
    ),
    "GatherND": (
        13,
        IMAGE,
        "i = ArgMax<axis=1>(x) a = ReduceMax<axes=[3], keepdims=0>(i) b = Transpose<perm=[0, 2, 1]>(a) "
        "y = GatherND<batch_dims=1>(x, b)",
    ),
    "TopK": (18, IMAGE, "k = Constant<value=int64[1] {2}>() y, i = TopK<largest=0>(x, k)"),
    "RoiAlign": (
        10,
        IMAGE,
        "b = Constant<value=float[1, 4] {0, 0, 2, 3}>() i = Constant<value=int64[1] {0}>() "
        "y = RoiAlign<output_height=2>(x, b, i)",
    ),
    "DequantizeLinear": (
        13,
        IMAGE,
        "s = Constant<value=float[2] {0.1, 0.3}>() z = Constant<value=uint8[2] {100, 120}>() "
        "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
    ),
    "LRN": (11, IMAGE, "a = Hardmax<axis=1>(x) y = LRN<size=3>(a)"),
}
QUICK = {("GridSample", 11), ("GridSample", 20), ("Resize", 11), ("Upsample", 13), ("Attention", 13)}
QUICK |= {("RoiAlign", 16), ("DequantizeLinear", 11), ("Pad", 18), ("TopK", 9), ("GatherND", 11)}
# Their torch spellings have no nodes there either, or need the sizes.
TOO_OLD = {("RoiAlign", 9), ("Resize-sizes", 9), ("Resize-sizes", 10), ("Resize-down", 9)}


def file_of(name):
    opset, inputs, nodes = CASES[name]
    return parse(f"g ({inputs}) => (float[] y) {{ {nodes} }}", opset)


def inputs_of(proto, **sizes):
    shapes = [x.type.tensor_type.shape.dim for x in proto.graph.input]
    return [torch.randn([dim.dim_value or sizes[dim.dim_param] for dim in shape]) for shape in shapes]


@pytest.mark.parametrize(
    ("name", "opset"),
    [
        pytest.param(name, opset, marks=() if (name, opset) in QUICK else pytest.mark.slow)
        for name in CASES
        for opset in (9, 10, 11, 13, 16, 18, 20)
        if (name, opset) not in TOO_OLD
    ],
)
def test_it_computes_the_same_at_every_size(name, opset):
    proto = file_of(name)
    model = roundtrip.load(proto)
    assert "onnx_op" in inspect.getsource(model.forward)
    saved = roundtrip.to_onnx(model, opset=opset)
    onnx.checker.check_model(saved, full_check=True)
    for sizes in ({"n": 1, "h": 4, "w": 7}, {"n": 3, "h": 6, "w": 5}):
        inputs = inputs_of(proto, **sizes)
        expected = run_onnxruntime(proto, *inputs)
        torch.testing.assert_close(run_onnxruntime(saved, *inputs), expected, rtol=1e-4, atol=1e-5)
    back = roundtrip.load(saved)
    assert roundtrip.compare(back, model) == []
    assert roundtrip.to_onnx(back).SerializeToString() == saved.SerializeToString()


def test_it_stays_one_node_where_it_can():
    assert operators(roundtrip.to_onnx(roundtrip.load(file_of("Resize")), opset=11).graph) == ["Resize"]
    assert operators(roundtrip.to_onnx(roundtrip.load(file_of("GridSample")), opset=20).graph) == [
        "GridSample"
    ]


def test_a_refusal_gives_the_lowest_opset_that_works():
    with pytest.raises(ExportError, match=r"(?s)RoiAlign is not in the standard.*works is 10"):
        roundtrip.to_onnx(roundtrip.load(file_of("RoiAlign")), opset=9)
