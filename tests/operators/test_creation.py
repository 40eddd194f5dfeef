import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from roundtrip.errors import CallError
from tests.operators.drawing import each_revision, ints
from tests.operators.runner import make_node, run_reference, run_rule

MANY = [200, 100]


@each_revision("ConstantOfShape")
def test_constant_of_shape(case):
    value = numpy_helper.from_array(case.array([1], case.dtype("T2"), None))
    case.check(ints(case.shape()), value=case.pick(value, None), judge=run_reference)


@each_revision("Range")
def test_range(case):
    dtype = case.dtype()
    start, limit, delta = (case.array([], dtype, largest) for largest in (20, 20, 3))
    case.check(start, limit, delta if delta else np.ones((), dtype))


@each_revision("EyeLike")
def test_eye_like(case):
    dtype = case.pick(None, TensorProto.INT32, TensorProto.DOUBLE)
    case.check(case.array(case.shape(2, 2)), k=case.integer(-5, 5), dtype=dtype, judge=run_reference)


@pytest.mark.parametrize("seed", [None, 1.5])
@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "dtype", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": MANY, "mean": 2.0, "scale": 0.5}, "f4", 2, 0.5),
        ("RandomNormalLike", [np.zeros(MANY, "i4")], {"dtype": TensorProto.DOUBLE}, "f8", 0, 1),
        ("RandomUniform", [], {"shape": MANY, "low": -1.0, "high": 2.0}, "f4", 0.5, 3 / 12**0.5),
        ("RandomUniformLike", [np.zeros(MANY, "f8")], {}, "f8", 0.5, 1 / 12**0.5),
        ("Bernoulli", [np.full(MANY, 0.2, "f4")], {"dtype": TensorProto.BOOL}, "?", 0.2, 0.4),
        ("Multinomial", [np.log(np.full((200, 2), [8, 2], "f4"))], {"sample_size": 100}, "i4", 0.2, 0.4),
    ],
)
def test_random_numbers_have_their_distribution(operator, inputs, attributes, dtype, mean, deviation, seed):
    node = make_node(operator, inputs, seed=seed, **attributes)
    (first,), (second,) = run_rule(node, inputs, 22), run_rule(node, inputs, 22)
    assert (first.dtype, list(first.shape)) == (dtype, MANY)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.03)
    assert np.array_equal(first, second) == (seed is not None)


def sequence(case, shape=None):
    dtype = case.pick("f4", "i8", "u1")
    return [case.array(shape or case.shape(), dtype) for _ in range(case.integer(1, 4))]


@each_revision("SequenceConstruct")
def test_construct(case):
    case.check(*sequence(case))


@each_revision("SequenceEmpty")
def test_empty(case):
    case.check(dtype=case.pick(None, TensorProto.INT64))


@each_revision("SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength")
def test_by_position(case):
    items = sequence(case)
    inserts = case.operator == "SequenceInsert"
    position = np.array(case.integer(-len(items), len(items) - 1 + inserts), case.pick("i4", "i8"))
    if case.operator != "SequenceAt":
        position = None if case.operator == "SequenceLength" else case.pick(position, None)
    case.check(items, *[case.array([2], items[0].dtype)] * inserts, position)


@each_revision("SplitToSequence")
def test_split_to_sequence(case):
    x = case.array(case.shape(1), case.pick("f4", "i8"))
    axis = case.axis(x.ndim)
    first = case.integer(0, x.shape[axis])
    split = case.pick(None, ints(case.integer(1, 3)), ints([first, x.shape[axis] - first]))
    case.check(x, split, axis=axis, **(case.flags("keepdims") if split is None else {}))


@each_revision("ConcatFromSequence")
def test_concat_from_sequence(case):
    shape, new_axis = case.shape(1), case.pick(0, 1)
    case.check(sequence(case, shape), axis=case.axis(len(shape) + new_axis), new_axis=new_axis)


def test_an_empty_optional_has_no_element():
    kind = helper.make_tensor_type_proto(TensorProto.FLOAT, [2])
    assert run_rule(make_node("Optional", [], type=kind), [], 18) == [None]
    assert run_rule(make_node("OptionalHasElement", []), [], 18) == [False]
    with pytest.raises(CallError, match="optional"):
        run_rule(helper.make_node("OptionalGetElement", ["x"], ["y"]), [None], 18)
