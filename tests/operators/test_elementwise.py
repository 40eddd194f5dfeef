import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from roundtrip.errors import UnsupportedError
from tests.operators.drawing import each_revision, formula, is_float
from tests.operators.runner import check, make_node, run_judge, run_reference, run_rule

UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Erf Exp Expm1 Floor Identity "
    "Log Log1p Neg Not Reciprocal Round Sign Sin Sinh Sqrt Tan"
)
BINARY = (
    "Add And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual Mul Or Sub Xor"
)
SPECIAL = [
    0,
    -0.0,
    1e-9,
    0.3,
    -1.5,
    239,
    248,
    448,
    464,
    465,
    -500,
    57344,
    61439,
    61440,
    1e6,
    np.inf,
    -np.inf,
    np.nan,
]


def operands(case, count, largest=None):
    shape, dtype = case.shape(), case.dtype()
    return [case.array(case.broadcastable(shape), dtype, largest) for _ in range(count)]


@each_revision(*UNARY.split())
def test_unary(case):
    case.check(case.array(case.shape(), largest=3 if case.operator == "Erf" else None))


@each_revision("IsNaN", "IsInf")
def test_special_values(case):
    x = case.random.choice([0, 1, np.inf, -np.inf, np.nan], case.shape(1)).astype(case.dtype())
    case.check(x, **case.flags("detect_negative", "detect_positive"))


@each_revision(*BINARY.split())
def test_binary(case):
    case.check(*operands(case, 2))


@each_revision("Div", "Mod")
def test_division(case):
    a, b = operands(case, 2)
    b = np.where((b == 0) | (b == -1), b.dtype.type(3), b)
    flags = case.flags("fmod")
    if flags and is_float(a.dtype) and case.opset < 28:
        flags["fmod"] = 1
    # onnxruntime's fmod of 64-bit integers goes through double.
    case.check(a, b, judge=formula(np.fmod) if flags.get("fmod") else run_judge, **flags)


@each_revision("Pow")
def test_power(case):
    shape, dtype = case.shape(), case.dtype()
    base = case.array(case.broadcastable(shape), dtype)
    exponent = case.array(case.broadcastable(shape), case.dtype(1) if case.opset >= 12 else dtype, 3)
    if not is_float(dtype):
        base, exponent = np.asarray(abs(base)), np.asarray(abs(exponent))
    case.check(base, exponent)


@each_revision("BitShift")
def test_shift(case):
    x = case.array(case.shape(), largest=None)
    by = case.array(x.shape, x.dtype, 8 * x.itemsize + 3 if case.opset >= 28 else 8 * x.itemsize - 1)
    case.check(x, by, direction=case.pick("LEFT", "RIGHT"))


@each_revision("Sum", "Mean", "Max", "Min")
def test_variadic(case):
    inputs = operands(case, case.integer(1, 3))
    if case.opset < 8:
        inputs = [np.array(x) for x in np.broadcast_arrays(*inputs)]
    case.check(*inputs)


@each_revision("Clip")
def test_clip(case):
    x = case.array(case.shape(), largest=None)
    low, high = (case.pick(case.array([], x.dtype), None) for _ in range(2))
    if case.opset >= 11:
        case.check(x, low, high)
    else:
        low, high = (None if bound is None else float(bound) for bound in (low, high))
        # onnxruntime refuses these attributes in the wrong order.
        case.check(x, min=low, max=high if None in (low, high) else max(low, high))


@each_revision("Where")
def test_where(case):
    shape, dtype = case.shape(), case.dtype(1)
    case.check(*[case.array(case.broadcastable(shape), kind, None) for kind in (bool, dtype, dtype)])


@each_revision("Cast", "CastLike")
def test_cast(case):
    x, target = case.array(case.shape(), largest=None), case.dtype("T2")
    if is_float(x.dtype) and target.kind == "u":
        x = np.asarray(abs(x))  # Out of range is undefined.
    if case.operator == "Cast":
        case.check(x, to=helper.np_dtype_to_tensor_dtype(target), judge=run_reference)
    else:
        case.check(x, np.zeros(1, target), judge=run_reference)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"])
def test_cast_to_float8(name, saturate):
    x = np.array(SPECIAL, np.float32)
    check("Cast", [x], 24, to=getattr(TensorProto, name), saturate=saturate, judge=run_reference)


def test_saturated_infinity_was_nan_without_signed_zero():
    # The specification's table changed at opset 24, and onnx.reference has only the newer one.
    x = np.array([np.inf, -np.inf, 1e6], np.float32)
    expected = formula(lambda x: np.array([np.nan, np.nan, 240], ml_dtypes.float8_e4m3fnuz))
    check("Cast", [x], 23, to=TensorProto.FLOAT8E4M3FNUZ, judge=expected)


@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
def test_cast_to_power_of_two(round_mode):
    x = np.array([0, 1e-44, 0.124, 0.25, 0.375, 1, 1.1, 1.5, 3e38, np.nan], np.float32)
    check("Cast", [x], 24, to=TensorProto.FLOAT8E8M0, round_mode=round_mode, judge=run_reference)


@each_revision("BitCast")
def test_bit_cast(case):
    source, target = case.pick(*[("f4", "i4"), ("u8", "f8"), ("f2", "u2"), ("i1", "u1")])
    case.check(case.array(case.shape(), source), to=helper.np_dtype_to_tensor_dtype(np.dtype(target)))


@pytest.mark.parametrize(("operator", "function"), [("Sub", np.subtract), ("Less", np.less)])
def test_broadcast_along_an_axis_before_opset_7(operator, function):
    a, b = np.arange(24, dtype="f").reshape(2, 3, 4), np.array([3, 9, 15], "f")
    check(operator, [a, b], 6, broadcast=1, axis=1, judge=formula(lambda a, b: function(a, b[:, None])))


@pytest.mark.parametrize(
    ("operator", "count", "attributes", "message"),
    [
        ("Cast", 1, {"to": TensorProto.STRING}, "STRING"),
        ("Cast", 1, {"to": TensorProto.INT4}, "INT4"),
        ("Cast", 1, {"to": 99}, "99"),
        ("BitCast", 1, {"to": TensorProto.INT8}, "one width"),
        ("BitShift", 2, {"direction": "UP"}, "direction is 'UP'"),
        ("Neg", 1, {"twice": 1}, "attribute twice"),
        ("Negate", 1, {}, "no rule"),
    ],
)
def test_what_is_not_handled_is_refused(operator, count, attributes, message):
    inputs = [np.ones(2, np.int32)] * count
    with pytest.raises(UnsupportedError, match=message):
        run_rule(make_node(operator, inputs, **attributes), inputs, 26)
