import math

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import TensorProto

from roundtrip.importers.operators import quantised_matmul
from tests.operators.drawing import each_revision, formula
from tests.operators.layers import maybe, real, scalar, scales, stored, window
from tests.operators.runner import bind_node, check, make_node, run_reference


@each_revision("QuantizeLinear", "DequantizeLinear")
def test_linear_quantisation(case):
    dtype = case.pick(np.uint8, np.int8, *[np.uint16, np.int16] * (case.opset >= 21))
    shape = case.shape(1, empty=False)
    axis = case.axis(len(shape))
    blocked = [
        math.ceil(size / 2) if index == axis % len(shape) else size for index, size in enumerate(shape)
    ]
    forms = [([], {}), ([shape[axis]], {"axis": axis}), (blocked, {"axis": axis, "block_size": 2})]
    form, settings = case.pick(*forms[: 1 + (case.opset >= 13) + (case.opset >= 21 and shape[axis] > 2)])
    x = real(case, *shape) * 3 if case.operator == "QuantizeLinear" else stored(case, dtype, *shape)
    case.check(x, scales(case, *form), maybe(case, stored(case, dtype, *form)), **settings)


def test_halves_round_to_even_before_the_zero_point_is_added():
    check(
        "QuantizeLinear", [scalar([0.5, 1.5, 2.5, -0.5, np.inf, -np.inf]), scalar(1), scalar(3, np.int8)], 13
    )


@pytest.mark.parametrize("code", [TensorProto.INT4, TensorProto.UINT4, TensorProto.INT2])
def test_narrow_types_saturate_at_their_own_range(code):
    x = torch.arange(-20.0, 20.0)
    (y,) = bind_node(make_node("QuantizeLinear", [x, x], output_dtype=code), 25)(x, torch.tensor(1.0))
    limits = ml_dtypes.iinfo(getattr(ml_dtypes, TensorProto.DataType.Name(code).lower()))
    assert y.tolist() == x.clamp(limits.min, limits.max).tolist()


@each_revision("DynamicQuantizeLinear")
def test_dynamic_quantisation(case):
    x = real(case, *case.shape(1, empty=False))
    case.check(case.pick(x, abs(x), -abs(x), x * 0), outputs=3)


@pytest.mark.parametrize("in_bytes", [False, True])
@pytest.mark.parametrize("types", [(np.uint8, np.int8), (np.uint8, np.uint8), (np.int8, np.int8)])
@pytest.mark.parametrize("terms", [1, 3, 2000])
def test_integer_products_are_exact(monkeypatch, in_bytes, types, terms):
    # Without VNNI, onnxruntime saturates pairs of products, so the formula is the judge.
    monkeypatch.setattr(quantised_matmul, "_has_byte_products", lambda: in_bytes)
    random = np.random.default_rng(0)
    a, b = (
        random.integers(100, 256, shape).astype(t) for shape, t in zip([(2, 3, terms), (terms, 4)], types)
    )
    exact = formula(lambda a, b, a_zero, b_zero: (a.astype("i4") - a_zero) @ (b.astype("i4") - b_zero))
    for b_zero in (0, [1, 2, 3, 4]):
        check("MatMulInteger", [a, b, scalar(7, types[0]), scalar(b_zero, types[1])], 10, judge=exact)


@each_revision("MatMulInteger", "QLinearMatMul")
def test_quantised_matmul(case):
    dtype = case.pick(np.uint8, np.int8)
    a, b = (
        stored(case, dtype, *case.pick([3], [2, 3], [0]), 5),
        stored(case, dtype, *case.pick([], [1]), 5, 4),
    )
    columns = case.pick([], [4]) if b.ndim == 2 else []
    a_zero, b_zero = stored(case, dtype), stored(case, dtype, *columns)
    if case.operator == "MatMulInteger":
        case.check(a, b, maybe(case, a_zero), maybe(case, b_zero), judge=run_reference)
    else:
        case.check(
            a,
            scales(case),
            a_zero,
            b,
            scales(case, *columns),
            b_zero,
            scalar(0.3),
            a_zero,
            judge=run_reference,
        )


@each_revision("ConvInteger", "QLinearConv")
def test_quantised_conv(case):
    settings, sizes = window(case, case.integer(1, 2))
    channels = case.pick(2, 70)
    x, weight = (
        stored(case, np.uint8, 2, 2 * channels, *sizes),
        stored(case, np.uint8, 4, channels, *settings["kernel_shape"]),
    )
    x_zero, weight_zero = stored(case, np.uint8), stored(case, np.uint8)
    if case.operator == "ConvInteger":
        case.check(x, weight, maybe(case, x_zero), maybe(case, weight_zero), group=2, **settings)
    else:
        operands = x, scales(case), x_zero, weight, scales(case, *case.pick([], [4])), weight_zero
        bias = maybe(case, stored(case, np.int16, 4).astype(np.int32))
        case.check(*operands, scalar(channels / 2), x_zero, bias, group=2, **settings)
