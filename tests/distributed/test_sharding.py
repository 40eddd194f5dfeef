import itertools
import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import roundtrip
from roundtrip.onnx.io import read, reader
from tests.distributed import worker
from tests.onnxfile.models import model_of, weight
from tests.real_files import TEN


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(65, 65), nn.Linear(65, 65), nn.Linear(65, 3)
        self.second.weight = self.first.weight
        self.gain = nn.Parameter(torch.rand(1))  # One rank gets none of it.
        self.register_buffer("shift", torch.randn(65), persistent=False)
        self.scale = torch.rand(65)

    def forward(self, x):
        return self.head(self.second(self.first(x[:, None]).relu()) * self.scale + self.shift) * self.gain


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.lstm = nn.Conv2d(4, 64, 3), nn.BatchNorm2d(64), nn.LSTM(64, 48)

    def forward(self, x):
        return self.lstm(self.norm(self.conv(x)).flatten(2).permute(2, 0, 1))[0]


@pytest.mark.parametrize("record", [True, False], ids=["ours", "nodes alone"])
@pytest.mark.parametrize(("cls", "shape"), [(Net, (2, 65)), (Recurrent, (2, 4, 5, 5))])
def test_a_meta_model_gets_the_values_of_a_plain_load(cls, shape, record):
    proto = roundtrip.to_onnx(cls().to(memory_format=torch.channels_last), shapes=[shape])
    if not record:
        proto.ClearField("metadata_props")
    model, expected, x = roundtrip.load(proto, device="meta"), roundtrip.load(proto), torch.randn(shape)
    roundtrip.load_shards(model, proto)
    assert roundtrip.compare(model, expected) == []
    assert torch.equal(model(x), expected(x))


def test_new_layers_keep_their_values_or_are_refused():
    proto = roundtrip.to_onnx(Net(), shapes=[(2, 65)])
    model = roundtrip.load(proto, device="meta")
    model.head = nn.Linear(65, 7, device="meta")
    with pytest.raises(roundtrip.RoundtripError, match=r"no `head.weight` of shape \(7, 65\)"):
        roundtrip.load_shards(model, proto)
    assert model.first.weight.is_meta
    model.head = nn.Linear(65, 7)
    head = model.head.weight
    roundtrip.load_shards(model, proto)
    assert model.head.weight is head and not model.first.weight.is_meta


def test_wrapped_blocks_are_filled_and_shortened_lists_are_refused():
    original, x = nn.Sequential(*(nn.Linear(40, 40) for _ in range(3))), torch.randn(2, 40)
    proto = roundtrip.to_onnx(original, x)
    wrapped, shortened = (roundtrip.load(proto, device="meta") for _ in range(2))
    wrapped[1] = checkpoint_wrapper(wrapped[1])
    roundtrip.load_shards(wrapped, proto)
    assert torch.equal(wrapped(x), original(x))
    del shortened[0]
    with pytest.raises(roundtrip.RoundtripError, match="shorter than in the file"):
        roundtrip.load_shards(shortened, proto)


def test_parts_of_a_stored_tensor(monkeypatch):
    monkeypatch.setattr(reader, "_PART_BYTES", 700)
    cuts = [slice(None), slice(2, 7), slice(9, 9)]
    with read(model_of(initializers=[weight("w", 9, 8, 7)])) as file:
        (proto,) = file.proto.graph.initializer
        for window in itertools.product(cuts, repeat=3):
            expected = file.tensor(proto)[window]
            file.read_part(proto, window, found := torch.zeros(expected.shape))
            assert torch.equal(found, expected)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_two_ranks_train_as_one_process_does_and_each_holds_half(tmp_path, pytestconfig):
    roundtrip.save(Net(), tmp_path / "small.onnx", shapes=[("batch", 65)])
    large = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16)))
    roundtrip.save(large, tmp_path / "large.onnx", shapes=[("batch", "length", 2048)])
    alone = roundtrip.load(tmp_path / "small.onnx")
    losses = worker.train(alone)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(pytestconfig.rootpath)}
    subprocess.run([*torchrun, *rendezvous, worker.__file__, tmp_path], env=environment, check=True)

    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name in ("ddp", "fsdp"):
        assert torch.tensor([rank[name] for rank in ranks]).mean(0).tolist() == pytest.approx(
            losses, rel=1e-5
        )
        torch.testing.assert_close(roundtrip.load(tmp_path / f"{name}.onnx").state_dict(), alone.state_dict())
    assert max(rank["memory"] for rank in ranks) < 0.6 * (tmp_path / "large.onnx").stat().st_size


@pytest.mark.download
@pytest.mark.parametrize("name", TEN)
def test_real_files_give_the_results_of_a_plain_load(name):
    path = TEN[name].path()
    model = roundtrip.load(path, device="meta")
    roundtrip.load_shards(model, path)
    # Without values, some formulas are not recognised, so the layers can differ.
    inputs = TEN[name].inputs(0).values()
    with torch.no_grad():
        torch.testing.assert_close(model(*inputs), roundtrip.load(path)(*inputs), rtol=1e-4, atol=1e-4)
