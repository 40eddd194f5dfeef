"""A file and a pickle that release 0.1.1 wrote, with what the originals did. None is ever regenerated."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip

FILE = Path(__file__).parent / "released" / "0.1.1.onnx"
X = torch.linspace(-2, 2, 12).view(3, 4).sin()


@pytest.mark.parametrize("is_changed", [False, True], ids=["this torch", "other defaults"])
def test_it_loads_whole_and_equal(is_changed, monkeypatch):
    if is_changed:
        # The original spelt out a slope of 0.01, which that release left out of the record.
        monkeypatch.setattr(F.leaky_relu, "__defaults__", (0.2, False))
        monkeypatch.setattr(nn.LeakyReLU.__init__, "__defaults__", (0.2, False))
    model, expected = roundtrip.load(FILE), json.loads(FILE.with_suffix(".json").read_text())
    assert [type(layer) for layer in model.blocks[1]] == [nn.Linear, nn.BatchNorm1d, nn.LeakyReLU]
    torch.testing.assert_close(model(X), torch.tensor(expected["eval"]))
    assert roundtrip.compare(model, roundtrip.load(roundtrip.to_onnx(model))) == []
    torch.testing.assert_close(model.train()(X), torch.tensor(expected["train"]), atol=1e-4, rtol=1e-4)


def test_a_pickle_of_loaded_models_opens():
    stored = torch.load(FILE.with_suffix(".pt"), weights_only=False)
    assert roundtrip.compare(stored["own"], roundtrip.load(FILE)) == []
    foreign = stored["foreign"]
    torch.testing.assert_close(foreign(X), stored["foreign_output"])
    for model in (stored["own"], foreign):
        assert roundtrip.interface(model).inputs[0].shape[1] == 4
        assert torch.equal(roundtrip.load(roundtrip.to_onnx(model))(X), model(X))
