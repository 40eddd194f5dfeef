"""Loads and saves in several threads disturb neither each other nor another thread's training."""

import builtins
import gc
import logging
import math
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import roundtrip
from roundtrip.exporters.lower.registry import RULES


class Sized(nn.Module):
    """It uses what capture redirects, from the same Python module as the training below."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()

    def forward(self, x):
        with torch.no_grad():
            scale = x.abs().mean() / math.sqrt(len(x))
        with torch.autocast("cpu", enabled=False):
            return self.drop(self.norm(self.linear(x))) * scale * int(x.shape[1])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.attention = nn.LSTM(4, 4, 2, dropout=0.5), nn.MultiheadAttention(4, 2)

    def forward(self, x):
        x = self.lstm(x[None])[0]
        return self.attention(x, x, x)[0]


class WithoutRule(nn.Module):
    """Its call goes through torch's own exporter, with a number that no cache has seen."""

    def __init__(self):
        super().__init__()
        self.beta = random.random()

    def forward(self, x):
        return torch.addr(x, x[:, 0], x[0], beta=self.beta)


def surroundings():
    return {
        "warning filters": list(warnings.filters),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": torch.is_autocast_enabled("cpu"),
        "defaults": (torch.get_default_dtype(), torch.empty(0).device, torch.backends.mkldnn.enabled),
        "tracing": (
            torch.compiler.is_compiling(),
            torch.compiler.is_exporting(),
            torch.onnx.is_in_onnx_export(),
        ),
        "builtins": (builtins.len, builtins.int, builtins.float, builtins.isinstance),
        "their results": (len(torch.ones(3)), type(int(2.5)), isinstance(1, int), math.sqrt(4), max(1, 2)),
        "output": (sys.stdout, sys.stderr, logging.root.manager.disable),
    }


def train(keep_going):
    """The loss of each step, which depends on all three global generators; and what changed meanwhile."""
    expected, changed, losses = surroundings(), set(), []
    model = Sized()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    while keep_going(len(losses)):
        loss = model(torch.randn(5, 4) + random.random() + np.random.rand()).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        changed |= {name for name, state in surroundings().items() if state != expected[name]}
    return losses, changed


def seed():
    for seeder in (torch.manual_seed, random.seed, np.random.seed):
        seeder(0)


def round_trip(model, x, path):
    roundtrip.save(model, path, x)
    again = roundtrip.to_onnx(roundtrip.load(path))
    stripped = onnx.load(path)
    stripped.ClearField("metadata_props")
    foreign = roundtrip.load(stripped)
    return path.read_bytes(), again.SerializeToString(), roundtrip.to_onnx(foreign).SerializeToString()


@pytest.fixture
def restless():
    """Threads take turns as often as they can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    "kinds", [[Sized, Recurrent] * 2, [WithoutRule, Sized] * 2], ids=["rules", "no rule"]
)
@pytest.mark.filterwarnings("ignore::roundtrip.errors.RoundtripWarning")
def test_threads_leave_each_other_alone(kinds, tmp_path, restless, monkeypatch):
    models, x = [kind() for kind in kinds], torch.randn(3, 4)
    # Libraries add warning filters of their own when they are first imported.
    round_trip(Recurrent(), x, tmp_path / "first.onnx")
    monkeypatch.delitem(RULES, "torch.addr")
    round_trip(kinds[0](), x, tmp_path / "first.onnx")
    train(lambda step: step < 1)
    before, ready = (surroundings(), set(globals()), gc.isenabled()), threading.Barrier(len(models) + 1)

    def job(index):
        ready.wait()
        return round_trip(models[index], x, tmp_path / f"{index}.onnx")

    seed()
    with ThreadPoolExecutor(len(models)) as pool:
        jobs = [pool.submit(job, index) for index in range(len(models))]
        losses, changed = train(
            lambda step: ready.wait() >= 0 if step == 0 else not all(j.done() for j in jobs)
        )
        files = [job.result() for job in jobs]

    assert changed == set()
    assert (surroundings(), set(globals()), gc.isenabled()) == before
    seed()
    assert losses == train(lambda step: step < len(losses))[0]
    assert files == [round_trip(model, x, tmp_path / "alone.onnx") for model in models]


def test_many_threads_share_one_model_and_one_path(tmp_path, restless):
    model, x, path = Sized(), torch.randn(3, 4), tmp_path / "m.onnx"
    roundtrip.save(model, path, x)
    first = path.read_bytes()

    def job(index):
        with torch.inference_mode(index % 2 == 1):
            roundtrip.save(model, path, x)
            return roundtrip.load(path), torch.is_inference_mode_enabled()

    with ThreadPoolExecutor(4) as pool:
        for index, (back, inferring) in enumerate(pool.map(job, range(8))):
            assert roundtrip.compare(model, back) == []
            assert inferring == (index % 2 == 1)
    assert model.training
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [first]
