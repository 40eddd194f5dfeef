import torch
from torch import nn

import roundtrip


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else x[0]


def test_it_finds_the_module_that_does_not_export():
    model = nn.Sequential(nn.Linear(6, 2), nn.Sequential(nn.ReLU(), Branching()), nn.Linear(2, 2))
    found = roundtrip.trace(model, [torch.ones(5, 6), torch.ones(6, 6)])
    assert [path for path, module in found.items() if not module.exports] == ["", "1", "1.1"]
    assert found.culprits == ["1.1"]
    assert "x if x.sum() > 0" in repr(found)
    assert (found["0"].inputs, found["0"].outputs) == ([[(5, 6)], [(6, 6)]], [[(5, 2)], [(6, 2)]])
    assert found["0"].dynamic_axes == [[0]]


def test_it_tells_which_module_an_opset_is_too_old_for():
    assert roundtrip.trace(
        nn.Sequential(nn.Conv2d(1, 1, 1), Positions()), torch.ones(1, 1, 4, 4), opset=7
    ).culprits == ["1"]


class Positions(nn.Module):
    def forward(self, x):
        return x.nonzero()


def test_it_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.BatchNorm1d(3))
    roundtrip.trace(model, torch.randn(4, 3))
    assert model.training
    assert model[0].num_batches_tracked == 0
