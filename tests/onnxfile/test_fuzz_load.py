"""Damaged and forged copies of our own files load or are refused, within 2 GB and 10 seconds each."""

import json
import os
import random
import signal
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

import roundtrip
from roundtrip.onnx.record.digest import DIGEST_KEY, RECORD_KEY, digest, inline_data
from tests.onnxfile.test_fuzz import mutate

resource = pytest.importorskip("resource")
pytestmark = [
    pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads /proc"),
    pytest.mark.filterwarnings("ignore"),
]
COUNTS = [100, pytest.param(int(os.environ.get("EXAMPLES", 5000)), marks=pytest.mark.slow)]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    10**6,
    10**10,
    10**30,
    0.5,
    "",
    "x",
    "a.b",
    "'\n",
    "forward",
    "eval",
    [],
    {},
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout()
        self.scale = torch.rand(4)

    def forward(self, x, power=2):
        return x + self.drop(self.norm(self.linear(x))) ** power * self.scale


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.ReLU())
        self.blocks, self.gru = nn.ModuleList([Block(), Block()]), nn.GRU(4, 3, batch_first=True)
        self.blocks[1].linear.weight = self.blocks[0].linear.weight

    def forward(self, x):
        x = self.stem(x).flatten(2).transpose(1, 2)
        for block in self.blocks:
            x = block(x)
        return self.gru(x)[0][:, -1].reshape(x.shape[0], -1)


@pytest.fixture(scope="module")
def original():
    torch.manual_seed(0)
    return roundtrip.to_onnx(Net().to(memory_format=torch.channels_last), shapes=[("batch", 2, 3, 3)])


@contextmanager
def capped():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("it took 10 seconds"))
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (2 << 30), limits[1]))
    signal.setitimer(signal.ITIMER_PROF, 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.signal(signal.SIGPROF, handler)


def load_or_none(source):
    try:
        with capped():
            return roundtrip.load(source)
    except roundtrip.RoundtripError:
        return None


def check_damaged(original, seed):
    rng, copy = random.Random(seed), onnx.load_from_string(original.SerializeToString())
    if seed % 4:  # The record is most of the file, and would take most of the damage.
        tail = onnx.ModelProto(metadata_props=copy.metadata_props).SerializeToString()
        copy.ClearField("metadata_props")
        data = mutate(copy.SerializeToString(), rng) + tail
    else:
        data = mutate(copy.SerializeToString(), rng)
    model, x = load_or_none(data), torch.rand(2, 2, 3, 3, generator=torch.Generator().manual_seed(0))
    if model is None:
        return
    try:
        onnx.checker.check_model(data, full_check=True)
        with capped():
            session = onnxruntime.InferenceSession(data)
            (expected,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    except Exception:  # There is no judge for this one.
        return
    if model(x).isnan().any():  # onnxruntime's GRU turns NaN into numbers.
        (expected,) = ReferenceEvaluator(data).run(None, {session.get_inputs()[0].name: x.numpy()})
    # Damaged weights can be so large that rounding decides the result.
    if all(weight.abs().max() < 100 for weight in model.state_dict().values()):
        torch.testing.assert_close(model(x), torch.from_numpy(expected), atol=1e-3, rtol=1e-3, equal_nan=True)


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def check_forged(original, seed):
    """Anyone can compute the digest, so the reader must stand up to any record."""
    rng, copy = random.Random(seed), onnx.load_from_string(original.SerializeToString())
    entries = {entry.key: entry for entry in copy.metadata_props}
    record = json.loads(entries[RECORD_KEY].value)
    weights = set(record["tensors"])
    for _ in range(rng.choice([1, 1, 2])):
        (parent, key), (other, other_key) = rng.sample(list(places(record)), 2)
        change = rng.randrange(5)
        if change == 0:
            del parent[key]
        elif change == 1 and isinstance(parent, dict):
            parent[str(rng.choice([*ODD_VALUES, other_key]))] = parent.pop(key)
        else:
            parent[key] = json.loads(json.dumps(other[other_key] if change == 2 else rng.choice(ODD_VALUES)))
    entries[RECORD_KEY].value = text = json.dumps(record)
    named = record.get("tensors")
    entries[DIGEST_KEY].value = digest(copy, text, named if isinstance(named, dict) else weights, inline_data)
    load_or_none(copy)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("check", [check_damaged, check_forged])
def test_a_correct_load_or_a_refusal(original, check, count):
    for seed in range(count):
        try:
            check(original, seed)
        except BaseException as error:
            error.add_note(f"with seed {seed}")
            raise
