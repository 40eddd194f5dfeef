# ruff: noqa: E501 - graphs in text read best with a signature on one line
"""The ways that a file may lay out its nodes and weights."""

import inspect

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import roundtrip
from tests.importing.graphs import assert_agrees, loaded, operators, parse, saved_again

RANDOM = np.random.default_rng(0)


def weight(*shape):
    return RANDOM.standard_normal(shape).astype("f")


def batches(*shapes):
    return [(torch.from_numpy(weight(*shape)),) for shape in shapes]


LAYER = "g (float[n, 3] x) => (float[n, 3] y) { a = MatMul(x, w)  b = Tanh(a)  y = Add(b, x) }"
ROWS = batches((1, 3), (4, 3))


def test_nodes_need_not_be_in_order():
    proto = parse(LAYER, w=weight(3, 3))
    shuffled = onnx.ModelProto.FromString(proto.SerializeToString())
    shuffled.graph.node.reverse()
    assert_agrees(proto, roundtrip.load(shuffled), *ROWS[1])


@pytest.mark.parametrize("storage", ["sparse", "constant node", "input with a default", "external"])
def test_a_weight_trains_however_it_is_stored(storage, tmp_path):
    dense = np.triu(weight(3, 3))
    plain, proto, source = parse(LAYER, w=dense), parse(LAYER), tmp_path / "model.onnx"
    if storage == "sparse":
        values, places = map(numpy_helper.from_array, (dense[dense != 0], np.flatnonzero(dense)), "wi")
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [3, 3]))
    elif storage == "constant node":
        proto.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=plain.graph.initializer[0]))
    else:
        proto.graph.initializer.extend(plain.graph.initializer)
    if storage == "input with a default":
        proto.graph.input.append(helper.make_tensor_value_info("w", 1, [3, 3]))
    onnx.save(proto, source, save_as_external_data=storage == "external", size_threshold=0)
    model = roundtrip.load(source)
    assert_agrees(plain, model, *ROWS[1])
    assert [parameter.shape for parameter in model.parameters()] == [(3, 3)]


def test_local_functions_take_attributes_and_call_each_other():
    text = """g (float[n, 3] x) => (float[n, 3] y) { h = local.Outer<slope=0.3>(x, w)  y = local.Outer(h, w) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Outer <slope: float = 0.1> (x, w) => (y) { h = MatMul(x, w)  y = local.Inner<amount: float = @slope>(h) }
        <domain: "local", opset_import: ["": 18]>
        Inner <amount> (x) => (y) { y = LeakyRelu<alpha: float = @amount>(x) }"""
    proto = parse(text, w=weight(3, 3))
    model = loaded(proto, *ROWS)
    assert len(list(model.parameters())) == 1
    saved_again(model, proto, *ROWS)


def test_a_graph_that_is_passed_on_keeps_the_attributes_of_the_function_that_wrote_it():
    text = """g (float[n, 3] x, bool flag) => (float[n, 3] y) { y = local.Outer<slope=0.5>(x, flag) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Outer <slope> (x, flag) => (y) {
            y = local.Inner<slope=0.1, branch = b () => (float[n, 3] u) { u = LeakyRelu<alpha: float = @slope>(x) }>(flag)
        }
        <domain: "local", opset_import: ["": 18]>
        Inner <slope, branch> (flag) => (y) { y = If(flag) <then_branch: graph = @branch, else_branch: graph = @branch> }"""
    y = roundtrip.load(parse(text))(-torch.ones(1, 3), torch.tensor(True))
    assert y.tolist() == [[-0.5] * 3]


def test_only_what_was_learnt_becomes_a_parameter():
    text = """g (float[n, 3, 3] x) => (float[n, 3, 3] y) {
        normal = BatchNormalization(x, scale, shift, mean, variance)
        picked = Gather<axis=1>(normal, order)
        hidden = Add(picked, future)
        halved = Mul(hidden, half)
        y = Softmax(halved)
    }"""
    stored = {name: abs(weight(3)) for name in ("scale", "shift", "mean", "variance")}
    future = np.triu(np.full((3, 3), -np.inf, "f"), 1)
    proto = parse(text, order=[2, 0, 1], future=future, half=np.float32(0.5), **stored)
    (x,) = batches((2, 3, 3))[0]
    model = loaded(proto, (x,))
    assert [item.tolist() for item in model.parameters()] == [stored[k].tolist() for k in ("scale", "shift")]
    model(x.requires_grad_()).square().sum().backward()
    assert x.grad.any()


@pytest.mark.parametrize(("name", "dtype"), [("float16", torch.float16), ("double", torch.float64)])
def test_other_precisions_are_kept(name, dtype):
    proto = parse(LAYER.replace("float", name), w=weight(3, 3).astype(name))
    model = roundtrip.load(proto)
    x = ROWS[1][0].to(dtype)
    expected = torch.tanh(x @ torch.tensor(numpy_helper.to_array(proto.graph.initializer[0]))) + x
    torch.testing.assert_close(model(x), expected)
    assert roundtrip.to_onnx(model).graph.initializer[0].data_type == proto.graph.initializer[0].data_type


def test_a_file_from_before_opset_7_is_saved_at_opset_7():
    model = roundtrip.load(
        parse("g (float[n, 3] x) => (float[n, 3] y) { y = Add<broadcast=1>(x, w) }", 6, w=weight(3))
    )
    saved = roundtrip.to_onnx(model)
    assert saved.opset_import[0].version == 7
    assert_agrees(saved, model, *ROWS[1])


def test_a_declared_batch_of_one_is_dynamic_unless_the_graph_needs_it():
    dynamic = roundtrip.load(parse(LAYER.replace("n,", "1,"), w=weight(3, 3)))
    assert dynamic(torch.ones(5, 3)).shape == (5, 3)
    needed = roundtrip.load(parse("g (float[1, 3] x) => (float[3] y) { y = Squeeze(x, axes) }", axes=[0]))
    assert needed(torch.ones(1, 3)).shape == (3,)
    with pytest.raises(roundtrip.RoundtripError):
        needed(torch.ones(5, 3))


# The text, its weights, and examples. No size is guessed right for these at first.
SAVED_WITH_NO_EXAMPLE = {
    "named channels": (
        "g (float[n, c, h, w] x) => (float[n, 2, ?, ?] y) { y = Conv(x, kernel) }",
        {"kernel": weight(2, 3, 3, 3)},
        batches((1, 3, 5, 4), (2, 3, 6, 9)),
    ),
    "a mask as long as two inputs": (
        """g (float[n, new] x, float[n, total] mask, float[n, old] past) => (float[n, ?] y) {
            both = Concat<axis=1>(past, x)
            y = Mul(both, mask)
        }""",
        {},
        [tuple(torch.rand(2, size) for size in sizes) for sizes in [(1, 4, 3), (5, 7, 2)]],
    ),
    "a short table of positions": (
        """g (float[n, length] x) => (float[n, length] y) {
            length = Shape<start=1>(x)
            first = Slice(table, zero, length)
            y = Add(x, first)
        }""",
        {"table": weight(9), "zero": [0]},
        batches((1, 9), (3, 4)),
    ),
    "axes that are an input": (
        "g (float[n, 3, 2] x, int64[1] axes) => (float[?, ?] y) { s = ReduceSum<keepdims=0>(x, axes)  y = Exp(s) }",
        {},
        [(torch.rand(4, 3, 2), torch.tensor([axis])) for axis in (0, 2)],
    ),
    "a count that is a vector of one": (
        "g (float[n, m] x) => (float[n, ?] y) { m = Shape<start=1>(x)  y, places = TopK(x, m) }",
        {},
        batches((1, 3), (2, 5)),
    ),
    "an axis that is dropped": (
        "g (float[n, m, 3] x) => (float[n, 3] y) { s = Squeeze(x, axes)  y = Neg(s) }",
        {"axes": [1]},
        batches((1, 1, 3), (4, 1, 3)),
    ),
    "a resize before a recurrent layer": (
        """g (float[t, n, 3] x) => (float[?, 1, n, 2] y) {
            long = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, , scales)
            y = RNN<hidden_size=2>(long, w, r)
        }""",
        {"scales": np.array([1.5, 1, 1], "f"), "w": weight(1, 2, 3), "r": weight(1, 2, 2)},
        batches((3, 1, 3), (4, 2, 3)),
    ),
    "a branch on how many were found": (
        """g (float[n] x) => (float[?] y, int64 flag) {
            positive = Greater(x, nothing)
            found = Compress(x, positive)
            count = Size(found)
            equal = Equal(count, zero)
            flag = Cast<to=7>(equal)
            none = Cast<to=9>(flag)
            y = If(none) <
                then_branch = a () => (float[?] u) { u = Identity(x) },
                else_branch = b () => (float[?] v) { v = Neg(found) }>
        }""",
        {"nothing": np.float32(0), "zero": 0},
        [(torch.tensor([1.0, -2, 3]),), (-torch.ones(2),)],
    ),
    "a decoder's fused attention with a cache": (
        """g (float[n, new, 16] x, int64[n, total] mask, float[n, 1, old, 8] keys, float[n, 1, old, 8] values)
            => (float[n, new, 16] y, float[n, 1, total, 8] all_keys, float[n, 1, total, 8] all_values) {
            lengths = ReduceSum<keepdims=0>(mask, ones)
            before = Sub(lengths, ones)
            last = Cast<to=6>(before)
            shape = Shape(mask)
            size = Gather(shape, one)
            total = Cast<to=6>(size)
            k = MatMul(x, narrow)
            heads, all_keys, all_values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(x, k, k, keys, values, last, total)
            mixed = com.microsoft.MatMulNBits<K=16, N=16, block_size=16>(heads, packed, scales)
            y = Add(mixed, x)
        }""",
        {
            "ones": [1],
            "one": 1,
            "narrow": weight(16, 8),
            "packed": np.arange(128, dtype="u1").reshape(16, 1, 8),
            "scales": weight(16) / 8,
        },
        [
            (
                torch.rand(n, new, 16),
                torch.ones(n, old + new, dtype=torch.int64),
                *torch.rand(2, n, 1, old, 8),
            )
            for n, new, old in [(1, 3, 0), (2, 1, 5)]
        ],
    ),
    "fused operators on the rows that were found": (
        """g (float[n, 4] x, bool[n] wanted) => (float[?, 4] y) {
            rows = Compress<axis=0>(x, wanted)
            a = com.microsoft.DynamicQuantizeMatMul(rows, steps, scale)
            b = com.microsoft.BiasGelu(a, bias)
            y = com.microsoft.DynamicQuantizeMatMul(b, steps, scale)
        }""",
        {"steps": np.arange(16, dtype="i1").reshape(4, 4), "scale": np.float32(0.1), "bias": weight(4)},
        [(batches((3, 4))[0][0], torch.tensor([True, False, True]))],
    ),
    "a loop variable that starts as a placeholder": (
        """g (float[n, 3] x, int64 count) => (float[n, 3] y) {
            y = Loop(count, , nothing) <body = b (int64 i, bool go, float[] last) => (bool on, float[n, 3] next) {
                on = Identity(go)
                step = Cast<to=1>(i)
                next = Mul(x, step)
            }>
        }""",
        {"nothing": np.float32(0)},
        [(torch.rand(4, 3), torch.tensor(3))],
    ),
}


@pytest.mark.parametrize("name", SAVED_WITH_NO_EXAMPLE)
def test_a_loaded_model_is_saved_with_no_example(name):
    text, weights, examples = SAVED_WITH_NO_EXAMPLE[name]
    proto = parse(text, **weights)
    saved_again(loaded(proto, *examples), proto, *examples)


@pytest.mark.parametrize("table", [weight(2, 40), np.ones((2, 40), "i8")], ids=["weight", "indices"])
def test_the_shape_of_a_stored_tensor_is_plain_numbers(table):
    text = "g (float[n] x) => (float[2, 40] y) { shape = Shape(table)  y = Reshape(x, shape) }"
    model = loaded(parse(text, table=table), *batches((80,)))
    assert "onnx_op" not in inspect.getsource(model.forward)


def test_shape_arithmetic_makes_no_tensors():
    text = """g (float[n, m, 4] x) => (float[?, 4] y) {
        n = Shape<end=1>(x)
        m = Shape<start=1, end=2>(x)
        rows = Mul(n, m)
        target = Concat<axis=0>(rows, four)
        y = Reshape(x, target)
    }"""
    proto, (x,) = parse(text, four=[4]), batches((2, 3, 4))[0]
    model = loaded(proto, (x,))
    with torch.profiler.profile() as profile:
        model(x)
    assert {event.name for event in profile.events()} <= {"aten::flatten", "aten::reshape", "aten::view"}
    assert len(operators(saved_again(model, proto, (x,)).graph)) == 1


def test_a_size_is_read_after_the_slice_that_changes_it():
    proto = parse(
        """main (float[n, m] x) => (float[n, k] y) {
            inner = Slice(x, one, minus_one, one)
            sizes = Shape(inner)
            length = Gather(sizes, one)
            count = Cast<to = 1>(length)
            total = ReduceSum<axes = [1]>(inner)
            mean = Div(total, count)
            y = Div(mean, count)
        }""",
        opset=10,
        one=[1],
        minus_one=[-1],
    )
    loaded(proto, [torch.randn(2, 5)], [torch.randn(3, 4)])


def test_a_power_of_a_tensor_of_unknown_rank_loads():
    text = "g (float[n, 3] x, int64[k] shape) => (float[] y) { r = Reshape(x, shape) p = Pow(r, two) t = Sigmoid(r) y = Mul(p, t) }"
    loaded(parse(text, two=np.float32(2)), (torch.randn(2, 3), torch.tensor([3, 2])))
