"""Layers as Keras 3 spells them, by way of tf2onnx or of torch's exporter."""

import pytest
import torch
from torch import nn

import roundtrip
from roundtrip import edit
from tests.importing.graphs import assert_agrees, loaded, parse, saved_again


def weighted(model):
    """What holds each parameter."""
    return [type(module).__name__ for module in model.modules() if list(module.parameters(recurse=False))]


def with_names(proto, **names):
    for node in proto.graph.node:
        node.name = names.get(node.output[0], "")
    return proto


def spread(mean):
    """`scale` from `centred`."""
    return f"""
        squares = Mul(centred, centred)
        wide = {mean}(squares)
        rest = {mean}(centred)
        excess = Mul(rest, rest)
        difference = Sub(wide, excess)
        zero = Constant<value_float=0.0>()
        variance = Max(difference, zero)
        eps = Constant<value_float=0.001>()
        padded = Add(variance, eps)
        root = Sqrt(padded)
        inverse = Reciprocal(root)
        scale = Mul(inverse, w)"""


def test_a_layer_norm_with_transposes_pushed_into_it():
    text = f"""g (float[t, n, 6] x) => (float[n, t, 6] y) {{
        average = GlobalAveragePool(x)
        there = Transpose<perm=[1, 0, 2]>(average)
        back = Transpose<perm=[1, 0, 2]>(there)
        centred = Sub(x, back)
        {spread("GlobalAveragePool")}
        gain = Transpose<perm=[1, 0, 2]>(scale)
        rows = Transpose<perm=[1, 0, 2]>(x)
        again = Sub(rows, there)
        scaled = Mul(again, gain)
        y = Add(scaled, b)
    }}"""
    names = {name: f"Transpose__{at}" for at, name in enumerate(["there", "back", "gain", "rows"])}
    proto = with_names(parse(text, 15, w=torch.randn(1, 1, 6), b=torch.randn(6)), **names)
    assert weighted(loaded(proto, (torch.randn(3, 2, 6),))) == ["LayerNorm"]


def test_a_group_norm_with_the_channels_last():
    mean = "ReduceMean<axes=[1, 3]>"
    text = f"""g (float[n, 5, 2, 3] x) => (float[n, 5, 2, 3] y) {{
        average = {mean}(x)
        centred = Sub(x, average)
        {spread(mean)}
        scaled = Mul(centred, scale)
        y = Add(scaled, b)
    }}"""
    proto = parse(text, 15, w=torch.randn(1, 1, 2, 3), b=torch.randn(1, 1, 2, 3))
    assert weighted(loaded(proto, (torch.randn(2, 5, 2, 3),))) == ["GroupNorm"]


def test_a_batch_norm_uses_no_batch_until_its_statistics_are_measured():
    text = """g (float[n, 2, 5] x) => (float[n, 5, 3] y) {
        product = Conv(x, kernel)
        moved = Transpose<perm=[0, 2, 1]>(product)
        biased = Add(moved, bias)
        rising = Relu(biased)
        negated = Neg(biased)
        falling = Relu(negated)
        leak = Mul(falling, slope)
        active = Add(rising, leak)
        scaled = Mul(active, w)
        y = Add(scaled, b)
    }"""
    vectors = {name: torch.randn(1, 1, 3) for name in ("bias", "slope", "w", "b")}
    proto = with_names(parse(text, kernel=torch.randn(3, 2, 1), **vectors), y="net/norm/batchnorm/add_1")
    x = torch.randn(8, 2, 5) + 2
    model = loaded(proto, (x,)).train()
    assert sorted(weighted(model)) == ["BatchNorm1d", "Conv1d", "PReLU"]
    assert_agrees(proto, model, x[:2])
    edit.freeze(model)
    edit.unfreeze(model)
    assert_agrees(proto, model.train(), x[:2])

    edit.restore_norms(model, [x])
    assert_agrees(proto, model.eval(), x[:2])
    assert_agrees(proto, model.train(), x)
    [norm] = [module for module in model.modules() if type(module) is nn.BatchNorm1d]
    assert norm.training and norm.momentum == 0.1


def test_a_fused_batch_norm_stays_in_eval_mode():
    text = "g (float[n, 3] x) => (float[n, 3] y) { s = Mul(x, w) t = Add(s, b) y = Relu(t) }"
    proto = with_names(parse(text, w=torch.randn(3), b=torch.randn(3)), t="net/norm/batchnorm/add_1")
    model = roundtrip.load(proto).train()
    assert weighted(model) == ["BatchNorm1d"]
    assert_agrees(proto, model, torch.randn(4, 3) + 3)


def test_the_projections_of_attention():
    text = """g (float[n, 5, 6] x) => (float[n, 5, 4] y) {
        product = MatMul(x, u)
        heads = Reshape(product, shape)
        first = Add(heads, a)
        other = Einsum<equation="abc,cde->abde">(x, v)
        second = Add(other, b)
        both = Mul(first, second)
        y = Einsum<equation="abcd,cde->abe">(both, w)
    }"""
    shapes = {"u": (6, 6), "a": (2, 3), "v": (6, 2, 3), "b": (2, 3), "w": (2, 3, 4)}
    proto = parse(text, shape=[-1, 5, 2, 3], **{name: torch.randn(shape) for name, shape in shapes.items()})
    assert weighted(loaded(proto, (torch.randn(2, 5, 6),))) == ["Linear"] * 3


GRU = """
    first, second = Split<axis=0>(biases)
    own_bias = Squeeze(second, origin)
    given_bias = Squeeze(first, origin)
    own = Add(recurrent, own_bias)
    given = Add(product, given_bias)
    xz, xr, xn = Split<axis=-1>(given)
    hz = Slice(own, start0, end0, axes)
    hr = Slice(own, start1, end1, axes)
    hn = Slice(own, start2, end2, axes)
    sz = Add(xz, hz)
    sr = Add(xr, hr)
    z = Sigmoid(sz)
    r = Sigmoid(sr)
    reset = Mul(r, hn)
    sn = Add(xn, reset)
    candidate = Tanh(sn)
    unit = Constant<value_float=1.0>()
    share = Sub(unit, z)
    fresh = Mul(share, candidate)
    kept = Mul(z, h)
    new = Add(kept, fresh)"""
RNN = "given = Add(product, biases) total = Add(given, recurrent) new = Tanh(total)"


def looped(cell, bound="length"):
    text = f"""g (float[t, n, 3] x, float[n, 2] start) => (float[t, n, 2] y, float[n, 2] last) {{
        sizes = Shape(x)
        length = Gather(sizes, zero)
        real = Cast<to=1>(length)
        nought = Constant<value_float=0.0>()
        begins = Less(nought, real)
        time, last, y = Loop(length, begins, zero, start) <
            body = step (int64 i, bool go, int64 at, float[n, 2] h)
            => (bool on, int64 later, float[n, 2] carried, float[n, 2] new) {{
                later = Add(at, one)
                reached = Cast<to=1>(later)
                end = Cast<to=1>({bound})
                on = Less(reached, end)
                row = Gather(x, at)
                product = MatMul(row, kernel)
                recurrent = MatMul(h, own_kernel)
                {cell}
                carried = Identity(new)
        }}>
    }}"""
    width, weights = 2, {"zero": 0, "one": 1, "two": 2, "biases": torch.randn(2)}
    if cell != RNN:
        width, weights = 6, weights | {"biases": torch.randn(2, 6), "origin": [0], "axes": [0, 1]}
        for gate in range(3):
            weights |= {f"start{gate}": [0, 2 * gate], f"end{gate}": [2**31 - 1, 2 * gate + 2]}
    return parse(text, 15, kernel=torch.randn(3, width), own_kernel=torch.randn(2, width), **weights)


SEQUENCES = [(torch.randn(length, batch, 3), torch.randn(batch, 2)) for length, batch in [(5, 2), (3, 4)]]


@pytest.mark.parametrize(("cell", "kind"), [(GRU, "GRU"), (RNN, "RNN")], ids=["gru", "rnn"])
def test_a_loop_over_time(cell, kind):
    proto = looped(cell)
    model = loaded(proto, *SEQUENCES)
    assert weighted(model) == [kind]
    saved_again(model, proto, *SEQUENCES)


@pytest.mark.parametrize(
    ("cell", "bound"),
    [(GRU, "two"), (GRU.replace("hz = Slice(own, start0, end0", "hz = Slice(own, start1, end1"), "length")],
    ids=["stops early", "other gates"],
)
def test_a_loop_that_is_no_gru(cell, bound):
    assert "GRU" not in weighted(loaded(looped(cell, bound), *SEQUENCES))
