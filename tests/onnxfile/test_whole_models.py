"""Files, through `save` and `load`."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from torch import nn

import roundtrip
from roundtrip.onnx.io import writer
from tests.onnxfile.models import model_of, value, weight

AWKWARD = [
    "a.b",
    "a_b",
    "a/b",
    "forward",
    "class",
    "self",
    "training",
    "0",
    'it\'s "x"',
    "x\nraise",
    "ﬁ",
    "fi",
]


def mlp():
    return nn.Sequential(nn.Linear(30, 40), nn.BatchNorm1d(40), nn.ReLU(), nn.Linear(40, 20))


@pytest.mark.parametrize("role", ["weights", "inputs", "outputs", "nodes"])
def test_awkward_names_stay_distinct(role):
    def names(kind):
        return AWKWARD if kind == role else [f"{kind}{index}" for index in range(len(AWKWARD))]

    xs, ws, ys = names("inputs"), names("weights"), names("outputs")
    nodes = [helper.make_node("MatMul", [x, w], [y], n) for x, w, y, n in zip(xs, ws, ys, names("nodes"))]
    weights = [weight(name, 3, 2, seed=seed) for seed, name in enumerate(ws)]
    proto = model_of(nodes, weights, [value(x, [1, 3]) for x in xs], [value(y, [1, 2]) for y in ys])
    inputs = torch.randn(len(xs), 1, 3)
    model = roundtrip.load(proto)
    again = roundtrip.to_onnx(model)
    assert [v.name for v in (*again.graph.input, *again.graph.output)] == xs + ys
    for file in (proto, again):
        expected = onnxruntime.InferenceSession(file.SerializeToString()).run(
            ys, dict(zip(xs, inputs.numpy()))
        )
        torch.testing.assert_close(
            torch.stack(roundtrip.load(file)(*inputs)), torch.tensor(np.stack(expected))
        )


def test_our_external_data_and_onnxs_both_come_back_identical(tmp_path, monkeypatch):
    model = mlp()
    proto = roundtrip.to_onnx(model, shapes=[("batch", 30)])
    onnx.save(proto, tmp_path / "theirs.onnx", save_as_external_data=True, size_threshold=0)
    assert roundtrip.compare(model, tmp_path / "theirs.onnx") == []
    monkeypatch.setattr(writer, "MAX_PROTOBUF_BYTES", 8000)
    roundtrip.save(model, tmp_path / "m.onnx", shapes=[("batch", 30)])
    loaded = roundtrip.load(tmp_path / "m.onnx")
    roundtrip.save(loaded, tmp_path / "m.onnx")
    assert len(list(tmp_path.glob("m.onnx.*.data"))) == 1
    assert roundtrip.compare(model, tmp_path / "m.onnx") == roundtrip.compare(model, loaded) == []


def test_threads_disturb_neither_each_other_nor_training():
    models, x = [mlp() for _ in range(6)], torch.randn(4, 30)

    def round_trip(model):
        roundtrip.save(model, buffer := io.BytesIO(), x)
        foreign = onnx.load_from_string(buffer.getvalue())
        foreign.ClearField("metadata_props")
        return (
            buffer.getvalue(),
            roundtrip.load(buffer.getvalue())(x).tolist(),
            roundtrip.load(foreign)(x).tolist(),
        )

    def train():
        torch.manual_seed(1)
        model = nn.Sequential(mlp(), nn.Dropout())
        optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(5):
            model(torch.randn(4, 30)).square().mean().backward()
            optimiser.step()
        return [weight.tolist() for weight in model.parameters()]

    expected, trained = list(map(round_trip, models)), train()
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(round_trip, model) for model in models]
        while not all(future.done() for future in futures):
            assert train() == trained
    assert [future.result() for future in futures] == expected


@pytest.mark.slow
def test_three_gigabytes(tmp_path):
    # One weight is past 2 GiB by itself, and both are stored transposed.
    model = nn.Sequential(nn.Linear(24_000, 24_000), nn.ReLU(), nn.Linear(24_000, 10_000))
    path, x = tmp_path / "m.onnx", torch.randn(1, 2, 24_000)
    try:
        roundtrip.save(model, path, x)
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) > 3 << 30
        onnx.checker.check_model(path, full_check=True)
        assert roundtrip.compare(model, path) == []
        assert roundtrip.verify(model, path, x).ok
    finally:
        for file in tmp_path.iterdir():
            file.unlink()
