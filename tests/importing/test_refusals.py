"""What a user is told of a file that has no rule, and how they add one."""

import numpy as np
import onnx
import pytest
import torch

import roundtrip
from roundtrip.errors import CallError, FileError, UnsupportedError
from roundtrip.importers.registry import RULES
from tests.importing.graphs import parse

SCALED = """g (float[n, 3] x) => (float[n, 3] y) { h = local.Scaled<factor=2.5>(x, w)  y = Relu(h) }"""
WEIGHT = np.array([1, -2, 3], "f")


@pytest.fixture
def own_rules():
    yield
    for key in [key for key in RULES if key[0] == "local"]:
        del RULES[key]


def test_every_unsupported_operator_is_listed_at_once():
    text = """g (float[3] x, bool flag) => (float[3] y) {
        a = local.First(x)
        b = local.First(a)
        c = NoSuchOperator(b)
        y = If(flag) <
            then_branch = t () => (float[3] u) { u = local.Inside(c) },
            else_branch = e () => (float[3] v) { v = Neg(c) }>
    }"""
    with pytest.raises(UnsupportedError) as refusal:
        roundtrip.load(parse(text))
    for row in (
        "First (domain 'local', opset 1): 2 nodes",
        "Inside (domain 'local', opset 1): 1 node",
        "NoSuchOperator (domain 'ai.onnx', opset 18): 1 node",
        "@roundtrip.imports(",
    ):
        assert row in str(refusal.value)


def test_an_operator_in_a_loop_is_counted_once():
    text = """g (float[2] x, int64 count) => (float[?] y) {
        y = Loop(count, , x) <body = b (int64 i, bool go, float[?] h) => (bool on, float[?] next) {
            on = Identity(go)
            next = local.Step(h)
        }>
    }"""
    with pytest.raises(UnsupportedError, match=r"Step .*: 1 node\n"):
        roundtrip.load(parse(text))


@pytest.mark.usefixtures("own_rules")
def test_a_registered_rule_runs_trains_and_is_saved_as_its_node():
    @roundtrip.imports("Scaled", domain="local")
    def scaled(x, weight, *, factor):
        return x * weight * factor

    model, x = roundtrip.load(parse(SCALED, w=WEIGHT)), torch.rand(2, 3)
    torch.testing.assert_close(model(x), (x * torch.tensor(WEIGHT) * 2.5).relu())
    model(x).sum().backward()
    assert [weight.grad.any() for weight in model.parameters()] == [True]
    saved = roundtrip.to_onnx(model)
    node = saved.graph.node[0]
    assert (node.domain, node.op_type, node.attribute[0].f) == ("local", "Scaled", 2.5)
    assert torch.equal(roundtrip.load(saved)(x), model(x))


@pytest.mark.usefixtures("own_rules")
def test_an_attribute_that_a_registered_rule_lacks_is_an_error():
    roundtrip.imports("Scaled", domain="local")(lambda x, weight: x * weight)
    with pytest.raises(UnsupportedError, match="attribute factor"):
        roundtrip.load(parse(SCALED, w=WEIGHT))


@pytest.mark.parametrize(
    "node",
    [
        "y = Relu<odd=1>(x)",
        "y = Identity<odd=1>(x)",
        # These become layers, or shape arithmetic, without running their rules.
        "y = MatMul<odd=1>(x, square)",
        "y = Conv<odd=1>(x, kernel)",
        "y = LayerNormalization<odd=1>(x, row)",
        "y = Shape<odd=1>(x)",
        "h = Neg<odd=1>(row)  y = Add(x, h)",
        """y = If(flag) <odd=1, then_branch = t () => (float u) { u = Neg(x) },
                               else_branch = e () => (float v) { v = Abs(x) }>""",
    ],
)
def test_an_unknown_attribute_is_never_ignored(node):
    weights = {"square": np.eye(4, dtype="f"), "kernel": np.ones((2, 3, 1), "f"), "row": np.ones(4, "f")}
    with pytest.raises(UnsupportedError, match="odd"):
        roundtrip.load(parse(f"g (float[n, 3, 4] x, bool flag) => (float y) {{ {node} }}", **weights))


@pytest.mark.parametrize(
    "node",
    [
        'y = Gelu<approximate="odd">(x)',
        'y = Conv<auto_pad="odd">(x, kernel)',
        'y = MaxPool<auto_pad="odd", kernel_shape=[2]>(x)',
        'y = Pad<mode="odd">(x, pads)',
        'y = Resize<mode="odd">(x, , scales)',
        'y = RNN<direction="odd", hidden_size=2>(x, inward, onward)',
        'y = RNN<activations=["odd"], hidden_size=2>(x, inward, onward)',
    ],
)
def test_an_unknown_value_is_never_ignored(node):
    shapes = {"kernel": (2, 3, 1), "scales": 3, "inward": (1, 2, 4), "onward": (1, 2, 2)}
    weights = {name: np.ones(shape, "f") for name, shape in shapes.items()}
    proto = parse(f"g (float[n, 3, 4] x) => (float y) {{ {node} }}", 20, pads=np.ones(6, "i8"), **weights)
    with pytest.raises(UnsupportedError, match="odd"):
        roundtrip.load(proto)(torch.ones(2, 3, 4))


def test_strings_are_refused():
    with pytest.raises(UnsupportedError, match="strings"):
        roundtrip.load(parse("g (string[2] x) => (string[2] y) { y = Identity(x) }"))


def test_a_node_with_too_many_inputs_is_refused():
    with pytest.raises(FileError, match="Relu"):
        roundtrip.load(parse("g (float[2] x) => (float[2] y) { y = Relu(x, x) }"))


def test_an_axis_that_is_dropped_has_to_be_of_size_one():
    text = "g (float[n, m] x) => (float[n] y) { y = Squeeze(x, axes) }"
    model = roundtrip.load(parse(text, axes=[1]))
    assert model(torch.ones(3, 1)).shape == (3,)
    with pytest.raises(CallError, match="drops the axes"):
        model(torch.ones(3, 2))


def test_an_opset_that_lacks_an_operator_is_told_the_lowest_that_has_it():
    model = roundtrip.load(parse("g (float[n] x) => (float[?] y) { y = Unique(x) }"))
    with pytest.raises(roundtrip.RoundtripError, match="lowest opset that works is 11"):
        roundtrip.to_onnx(model, opset=9)


def test_a_recurrent_state_of_another_batch_is_refused():
    text = (
        "g (float[t, n, 3] x, float[1, m, 2] h) => (float y) { y = LSTM<hidden_size=2>(x, w, r, , , h, h) }"
    )
    proto = parse(text)
    proto.graph.input.extend(onnx.helper.make_tensor_value_info(name, 1, [1, 8, None]) for name in "wr")
    with pytest.raises(CallError, match="batch of 5"):
        roundtrip.load(proto)(*map(torch.ones, [(4, 5, 3), (1, 1, 2), (1, 8, 3), (1, 8, 2)]))
