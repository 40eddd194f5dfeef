"""Files with onnxruntime's operators for language models: they train or dequantise, and are saved again."""

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import roundtrip
from tests.importing.graphs import assert_agrees, operators, run
from tests.operators.layers import MICROSOFT, scalar
from tests.operators.runner import make_model, make_node
from tests.operators.test_language_models import SWIGLU, codes, int32, noise, quantised_experts


def file_of(operator, inputs, given, outputs=1, **settings):
    """The first `given` inputs are the graph's, and the others are weights. An axis of 7 is dynamic."""
    proto, feeds = make_model(make_node(operator, inputs, outputs, MICROSOFT, **settings), inputs, 1)
    for value in list(proto.graph.input)[given:]:
        proto.graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
        proto.graph.input.remove(value)
    for size in (size for value in proto.graph.input for size in value.type.tensor_type.shape.dim):
        if size.dim_value == 7:
            size.dim_param = "tokens"
    return proto, tuple(map(torch.from_numpy, feeds.values()))


def shorter(inputs):
    return [x[tuple(slice(2 if size == 7 else None) for size in x.shape)].contiguous() for x in inputs]


FLOAT = {
    "MoE": (
        [noise(7, 8), noise(7, 4), noise(4, 12, 8) / 3, noise(4, 12), noise(4, 8, 6) / 3],
        2,
        {"k": 2} | SWIGLU,
    ),
    "LinearAttention": (
        [noise(2, 7, 8), noise(2, 7, 8), noise(2, 7, 12), noise(2, 4, 4, 3)],
        3,
        {"q_num_heads": 2, "kv_num_heads": 4, "update_rule": "linear", "outputs": 2},
    ),
    "GatedDeltaNet": (
        [
            noise(2, 7, 28),
            None,
            None,
            None,
            noise(2, 7, 4),
            noise(2, 7, 4),
            noise(2, 4, 3, 4),
            noise(4),
            noise(4),
        ],
        4,
        {"gate_activation": "softplus", "beta_activation": "sigmoid", "qk_l2_norm": 1, "outputs": 2},
    ),
    "CausalConvWithState": ([noise(2, 4, 7), noise(4, 1, 3), noise(4), noise(2, 4, 2)], 1, {"outputs": 2}),
}


@pytest.mark.parametrize("operator", FLOAT)
def test_float_ones_train_and_are_saved_as_they_were(operator):
    given, count, settings = FLOAT[operator]
    proto, inputs = file_of(operator, given, count, **settings)
    model = roundtrip.load(proto)
    assert_agrees(proto, model, *inputs)
    run(model, *inputs)[0].square().mean().backward()
    assert [bool(weight.grad.any()) for weight in model.parameters()] == [True] * len(proto.graph.initializer)
    torch.optim.SGD(model.parameters(), 0.01).step()
    again = roundtrip.to_onnx(model)
    assert operators(again.graph) == [operator]
    assert_agrees(again, model, *shorter(inputs))


EIGHT = ml_dtypes.float8_e4m3fn
QUANTISED = {
    "QMoE": (
        [noise(7, 32), noise(7, 4), *quantised_experts(4, 16, True)[2:]],
        {"k": 2, "block_size": 16} | SWIGLU,
    ),
    "MatMulBnb4": ([noise(7, 16), codes(40), noise(5)], {"K": 16, "N": 5, "block_size": 16, "quant_type": 1}),
    "MatMulBlockQuantizedFp4Weight": (
        [noise(7, 32), codes(5, 16), codes(5, 2) // 4, scalar(0.5), None, noise(5)],
        {},
    ),
    "MatMulBlockQuantizedFp8Weight": (
        [noise(7, 8), noise(5, 8).astype(EIGHT), noise(5, 1), None, noise(5)],
        {},
    ),
}


@pytest.mark.parametrize("operator", QUANTISED)
def test_quantised_ones_are_saved_as_they_were_or_become_float(operator):
    given, settings = QUANTISED[operator]
    proto, inputs = file_of(operator, given, 1 + (operator == "QMoE"), **settings)
    stored = roundtrip.load(proto)
    assert not list(stored.parameters())
    again = roundtrip.to_onnx(stored)
    assert operators(again.graph) == [operator]
    model = roundtrip.load(again, dequantize=True)
    torch.testing.assert_close(model(*inputs), stored(*inputs))
    assert operator == "QMoE" or any(type(module) is nn.Linear for module in model.modules())
    model(*inputs).sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())
    assert_agrees(roundtrip.to_onnx(model), model, *shorter(inputs))


def test_a_quantised_cache_keeps_its_type_and_its_scales_do_not_train():
    past, scale = codes(1, 2, 3, 16).view(np.int8), np.full((1, 2, 1, 16), 0.02, "f")
    given = [
        noise(1, 7, 128),
        None,
        None,
        past,
        past,
        int32(9),
        scalar(10, np.int32),
        *[None] * 5,
        scale,
        scale,
    ]
    settings = {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": 8}
    proto, inputs = file_of("GroupQueryAttention", given, 5, 3, num_heads=4, kv_num_heads=2, **settings)
    model = roundtrip.load(proto)
    assert not list(model.parameters())
    assert_agrees(roundtrip.to_onnx(model, inputs), model, *inputs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp4", "nvfp4"])
def test_experts_in_4_bit_floats(kind):
    block, dtype = (32, ml_dtypes.float8_e8m0fnu) if kind == "fp4" else (16, EIGHT)
    up, down = (
        [codes(4, 32, rows // 2), abs(noise(4, rows, 32 // block)).astype(dtype)] for rows in (64, 32)
    )
    given = [noise(7, 32), noise(7, 4), *up, None, *down, *[None] * 8, noise(4) / 16, noise(4) / 16]
    proto, inputs = file_of("QMoE", given, 2, k=2, quant_type=kind, block_size=block, **SWIGLU)
    # onnxruntime runs these only as floats on the CPU.
    again = roundtrip.to_onnx(roundtrip.load(proto))
    assert operators(again.graph) == ["QMoE"]
    assert_agrees(roundtrip.to_onnx(roundtrip.load(again, dequantize=True)), roundtrip.load(again), *inputs)


@pytest.mark.slow
def test_sequences_that_lie_end_to_end():
    given = [noise(7, 6), noise(6, 1, 3), int32(0, 2, 7), None, noise(2, 6, 2)]
    proto, inputs = file_of("VarlenCausalConvWithState", given, 4, outputs=2)
    model = roundtrip.load(proto)
    assert_agrees(roundtrip.to_onnx(model), model, *inputs)
