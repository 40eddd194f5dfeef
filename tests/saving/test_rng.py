"""The usual draws outside torch are kept and the others refused, whatever else runs in the process."""

import random
import threading

import numpy as np
import onnxruntime
import pytest
import torch

import roundtrip
from roundtrip.testing import assert_roundtrip
from tests.saving.test_code import Net


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_an_imported_draw_is_refused_beside_an_idle_thread(draw):
    finished = threading.Event()
    threading.Thread(target=finished.wait).start()
    try:
        with pytest.raises(roundtrip.RoundtripError, match="random number"):
            roundtrip.to_onnx(lambda x: x + draw(), torch.ones(2))
    finally:
        finished.set()


@pytest.mark.parametrize("is_alone", [True, False])
def test_noise_beside_dropout_leaves_torchs_generator_alone(is_alone):
    def forward(m, x):
        noise = torch.randn_like(x) + torch.rand_like(x) + torch.randint_like(x, 2, 5)
        return torch.nn.functional.dropout(m.a(x) + noise, 0.5, m.training)

    model, x, finished = Net(forward), torch.ones(3, 4), threading.Event()
    before = torch.get_rng_state()
    if not is_alone:
        threading.Thread(target=finished.wait).start()
    try:
        roundtrip.to_onnx(model, x)
    finally:
        finished.set()
    assert torch.equal(torch.get_rng_state(), before)


def dropped_layer(m, x):
    unused = random.gauss(0, 1)  # noqa: F841 - it moves the generator
    return x if m.training and random.random() < 0.5 else m.a(x) * random.uniform(1, 2)


def noisy(m, x):
    noise = torch.from_numpy(np.random.normal(0, scale=2, size=x.shape)).float()
    return m.a(x) + noise + torch.FloatTensor(np.random.rand(x.size(0), 1)) * np.random.randint(3)


def mixed(m, x):
    share = np.random.beta(2, 2) if m.training else 1
    return m.a(x).roll(random.randint(0, 2), 1) * share + np.random.binomial(1, 0.5)


@pytest.mark.parametrize("forward", [dropped_layer, noisy, mixed])
def test_a_loaded_model_draws_from_the_same_generators(forward):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]

    model, before = Net(forward), states()
    finished = threading.Event()
    threading.Thread(target=finished.wait).start()
    try:
        proto = roundtrip.to_onnx(model, torch.randn(3, 4))
    finally:
        finished.set()
    assert states() == before
    back, x = roundtrip.load(proto), torch.randn(5, 4)
    assert roundtrip.to_onnx(back) == proto
    for seed in range(12):
        results = []
        for each in (model, back):
            random.seed(seed), np.random.seed(seed)
            results.append((each.train(seed % 3 > 0)(x).tolist(), states()))
        assert results[0] == results[1]
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    assert len({session.run(None, {"x": x.numpy()})[0].tobytes() for _ in range(30)}) > 1


def test_the_harness_seeds_those_generators():
    assert_roundtrip(Net(dropped_layer), torch.randn(3, 4))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: (np.random.seed(0), x * np.random.rand())[1], "sets the seed"),
        (lambda m, x: x * torch.from_numpy(np.exp(np.random.rand(4))), "computes in NumPy"),
        (lambda m, x: x * torch.from_numpy(np.random.uniform(np.zeros(4), 1)), "outside torch"),
    ],
)
def test_other_uses_of_numpys_generator_are_refused(forward, message):
    np.random.seed(0)
    with pytest.raises(roundtrip.RoundtripError, match=message):
        roundtrip.to_onnx(Net(forward), torch.ones(2, 4))
