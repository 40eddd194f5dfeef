"""A rule that `forward` calls as a whole refuses its node at `load`."""

import numpy as np
import onnx
import pytest
import torch

import roundtrip
from roundtrip.errors import UnsupportedError
from roundtrip.importers.registry import RULES
from tests.importing.graphs import parse

INPUTS = """float[n, 3, 8] x, float[n, 2, 8, 8] image, float[8, 24] w, float s, int64 i, int32[n] ends,
    int32 t, int32[n, 1, 3, 3] mask, uint8[n, 2, 8, 8] q, uint8[2, 2, 1, 1] k, uint8 z, uint8[8, 8] table"""
MS = "com.microsoft."
GQA = MS + "GroupQueryAttention<num_heads=1, kv_num_heads=1"
NODES = {
    MS + "Attention<num_heads=2, do_rotary=1>(x, w)": "do_rotary",
    MS + "Attention<num_heads=2>(x, w, , mask)": "mask's axes",
    MS + "QAttention<num_heads=2>(q, table, w, s, s, mask)": "mask's axes",
    MS + "MultiHeadAttention<num_heads=2>(x, x, x, , , , , , t)": "past_sequence_length",
    GQA + ", qk_output=1>(x, x, x, , , ends, t)": "qk_output",
    GQA + ">(x, x, x, , , ends, t, , , , , , s)": "k_scale",
    MS + "RotaryEmbedding<is_packed_batching=1>(x, i, w, w)": "is_packed_batching",
    MS + "MatMulNBits<K=8, N=8, bits=3, block_size=16>(x, table, w)": "bits is 3",
    MS + "MatMulNBits<K=8, N=8, block_size=16>(x, table, w, , ends)": "g_idx",
    MS + "GatherBlockQuantized<gather_axis=1>(table, ends, w)": "gather_axis",
    MS + 'FusedGemm<activation="Mish">(w, w)': "mish",
    MS + 'FusedConv<activation="Mish">(image, image)': "mish",
    MS + 'GridSample<mode="area">(image, image)': "area",
    MS + 'QLinearAveragePool<kernel_shape=[1, 1], auto_pad="ODD">(q, s, z, s, z)': "ODD",
    'QLinearConv<auto_pad="ODD">(q, s, z, k, s, z, s, z)': "ODD",
    "ConvInteger<pads=[1]>(q, k, z)": "do not fit",
    "QuantizeLinear<output_dtype=23>(x, s)": "under 8 bits",
    'LSTM<direction="up">(x, x, x)': "direction",
    'GRU<activations=["Mish", "Tanh"]>(x, x, x)': "mish",
    'RoiAlign<mode="sum">(image, w, i)': "sum",
    "NonMaxSuppression<center_point_box=2>(x, x)": "center_point_box",
    'BitShift<direction="UP">(q, q)': "UP",
    'Pad<mode="mirror">(x, i)': "mirror",
    'Resize<mode="area">(image, , s)': "area",
    'Cast<to=24, round_mode="odd">(x)': "odd",
    "HannWindow<output_datatype=8>(i)": "STRING",
    "MelWeightMatrix<output_datatype=8>(i, i, i, s, s)": "STRING",
    "DFT(x)": "last axis",
}


@pytest.mark.parametrize("node", NODES)
def test_a_built_in_rule_refuses_at_load(node):
    with pytest.raises(UnsupportedError, match=f"cannot load the .*{NODES[node]}"):
        roundtrip.load(parse(f"g ({INPUTS}) => (y) {{ y = {node} }}", 24))


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="this onnx has no DequantizePacked")
def test_an_unknown_block_format_is_refused_at_load():
    text = 'g (uint8[18] x) => (y) { y = DequantizePacked<format="odd", shape=[32]>(x) }'
    with pytest.raises(UnsupportedError, match="odd"):
        roundtrip.load(parse(text, onnx.defs.onnx_opset_version()))


def test_so_does_a_rule_of_the_users(monkeypatch):
    monkeypatch.setitem(RULES, ("local", "Scale"), {})

    @roundtrip.imports("Scale", domain="local")
    def scale(x: torch.Tensor, *, by: int) -> torch.Tensor:
        if by < 0:
            raise UnsupportedError("`by` is negative.")
        return x * by

    with pytest.raises(UnsupportedError, match="negative"):
        roundtrip.load(parse("g (float[n] x) => (float[n] y) { y = local.Scale<by=-1>(x) }"))


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize(
    "node",
    [
        "w = DequantizeLinear<block_size=-2>(q, s) y = MatMul(x, w)",
        "a = QuantizeLinear<block_size=-2>(x, s) y = DequantizeLinear<block_size=-2>(a, s)",
        "y = com.microsoft.MatMulNBits<K=4, N=4, bits=4, block_size=-2>(x, q, s)",
        "y = com.microsoft.GatherBlockQuantized<block_size=-2>(q, i, s)",
    ],
)
def test_a_negative_block_size(node, dequantize):
    tensors = {"q": np.ones((4, 4), np.uint8), "s": np.ones((4, 2), np.float32)}
    proto = parse(f"g (float[4, 4] x, int64[2] i) => (float[] y) {{ {node} }}", 21, **tensors)
    with pytest.raises(roundtrip.RoundtripError, match="block_size is -2"):
        roundtrip.load(proto, dequantize=dequantize)


def test_scales_that_do_not_fit_their_weight():
    tensors = {"q": np.ones((4, 4), np.uint8), "s": np.ones(3, np.float32)}
    proto = parse(
        "g (float[4, 4] x) => (float[] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }", **tensors
    )
    with pytest.raises(roundtrip.RoundtripError, match="do not fit each other"):
        roundtrip.load(proto, dequantize=True)
