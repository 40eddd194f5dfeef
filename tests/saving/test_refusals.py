"""What cannot be kept is refused at `save`, and nothing is lost."""

import copy
import gc
import random
import weakref
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

import roundtrip
from roundtrip.testing import assert_roundtrip
from tests.saving.test_code import Net


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(-gradient.numpy())


def remembers(m, x):
    m.state = torch.cat([m.a(x).sum(0), getattr(m, "state", x[0])])
    return x * m.state.sum()


def queues(m, x):
    m.history.append(x)
    return sum(m.history)


def counts(m, x):
    m.calls = getattr(m, "calls", np.int64(0)) + 1
    return m.a(x) * m.calls


def swallows(m, x):
    try:
        return m.a(x) if x.sum() > 0 else x[0]
    except Exception:
        return x


def asserts_on_one_side(m, x):
    if x.sum() > 0:
        assert x.max() < 100
        return m.b(x[0])
    return m.a(x)


def halves_until_small(m, x):
    while True:
        x = x / 2
        if x.norm() < 1:
            return x


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (
            lambda m, x: m.a(x) if x.sum() > 0 else x[0],
            r"test_refusals.py:\d+\n.*x.sum\(\) > 0.*\n.*torch.cond",
        ),
        (swallows, "branches on a tensor's values"),
        (lambda m, x: torch.from_numpy(m.a(x).detach().numpy() * 2), "out of torch"),
        (lambda m, x: m.a(x) * random.triangular(), "random number outside torch"),
        (lambda m, x: m.a(x[:, :3]), "fails on the example"),
        (halves_until_small, "torch.while_loop"),
        (asserts_on_one_side, "branches on a tensor's values"),
        (lambda m, x: m.a(x) * np.random.exponential(), "random number outside torch"),
        (lambda m, x: m.a(x) * m.generator.random(), "random number outside torch"),
        (queues, "attribute `history`"),
        (remembers, "attribute `state`"),
        (counts, "attribute `calls`"),
    ],
)
def test_refusal_names_the_layer_and_changes_nothing(forward, message, tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(4), Net(forward))
    model[1].generator, model[1].history = np.random.default_rng(0), deque(maxlen=2)
    before, path = copy.deepcopy(model), tmp_path / "m.onnx"
    path.write_bytes(b"old")
    with pytest.raises(roundtrip.RoundtripError, match=rf"(?s)cannot save `1[`.].*{message}"):
        roundtrip.save(model, path, torch.randn(3, 4))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
    assert roundtrip.compare(model, before) == []
    assert vars(model[1]).keys() == vars(before[1]).keys()
    assert not model[1].history


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x if m.training and random.triangular() < 0.5 else m.a(x),
        lambda m, x: Reverse.apply(m.a(x)),
    ],
)
def test_what_only_training_misses_can_be_saved_for_eval(forward):
    model, x = Net(lambda m, x: m.inner(m.drop(x)), inner=Net(forward), drop=nn.Dropout()), torch.randn(3, 4)
    with pytest.raises(roundtrip.RoundtripError, match=r"(?s)`inner`.*training=False"):
        roundtrip.to_onnx(model, x)
    back = assert_roundtrip(model, x, training=False).train()
    with pytest.raises(roundtrip.RoundtripError, match="train mode"):
        back(x)
    back.inner.eval()
    assert not torch.equal(back(x), back(x))


def test_saving_leaves_the_model_its_modes_and_the_random_state():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout().eval())
    before, x = copy.deepcopy(model), torch.randn(3, 4)
    state = torch.get_rng_state()
    roundtrip.load(roundtrip.to_onnx(model, x))
    assert torch.equal(torch.get_rng_state(), state)
    assert roundtrip.compare(model, before) == []
    assert [module.training for module in model] == [True, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass an example"),
        ({"example": torch.ones(3, 4), "shapes": [(2, 3, 4)]}, r"example has shape \(3, 4\)"),
        ({"example": torch.ones(3, 4), "shapes": {"y": (2, 4)}}, "the inputs are"),
        ({"example": torch.ones(3, 4), "shapes": ("batch", 4)}, "one for each"),
        ({"example": torch.ones(3, 4), "input_names": ["weight"]}, "already in use"),
        ({"example": torch.ones(3, 4), "metadata": {"labels": [1]}}, "Give text"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(roundtrip.RoundtripError, match=message):
        roundtrip.to_onnx(nn.Linear(4, 2), **options)


@pytest.mark.parametrize("use", [roundtrip.to_onnx, roundtrip.summary, roundtrip.trace, assert_roundtrip])
@pytest.mark.parametrize("closure", [False, True])
def test_nothing_keeps_the_model_alive(use, closure):
    def run():
        model = Net(lambda m, x: m.a(x).sort(1).values[:, : int(len(x) / 2) + 1])
        use((lambda x: model(x)) if closure else model, torch.ones(3, 5, 4))
        return weakref.ref(model.a.weight)

    weight = run()
    gc.collect()
    assert weight() is None
