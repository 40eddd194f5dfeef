"""An edit traces train mode only where that can differ, and keeps it either way."""

import copy
from operator import attrgetter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip import edit
from roundtrip.errors import EditError


class Net(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.first, self.norm, self.dropout = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()
        self.spare, self.step = nn.Identity(), step

    def forward(self, x):
        return self.spare(self.step(self, self.dropout(self.norm(self.first(x)))))


def with_norm_in_eval(self, x):
    was_training = vars(self.norm)["training"]
    self.norm.eval()
    x = self.norm(x)
    self.norm.train(was_training)
    return x


STEPS = {
    "no use": lambda self, x: x * 2,
    "own flag": lambda self, x: F.dropout(x, training=self.training),
    "a stock layer's flag": lambda self, x: x * 2 if self.norm.training else x,
    "by name": lambda self, x: x * (1 + attrgetter("dropout.training")(self)),
    "a flag that is set": with_norm_in_eval,
}


def trained(model, x):
    torch.manual_seed(0)
    return model.train()(x), model.norm.running_mean


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_rewritten_forward_trains_as_before(step):
    model, x = Net(step).eval(), torch.randn(3, 4)
    original = copy.deepcopy(model)
    edit.drop(model, "spare", example=x)
    assert type(model) is not Net and roundtrip.interface(model).outputs
    assert torch.equal(model(x), original(x))
    assert all(map(torch.equal, trained(model, x), trained(original, x)))
    assert "training" not in vars(nn.Module)


def test_stock_layers_alone_need_no_run_in_train_mode(capsys):
    model = Net(lambda self, x: print(vars(self)["training"]) or x).eval()
    edit.drop(model, "spare", example=torch.randn(3, 4))
    assert capsys.readouterr().out.split() == ["False"]


def test_a_layer_that_is_the_whole_model_keeps_its_train_mode():
    model, x = nn.Dropout().eval(), torch.ones(50, 4)
    edit.append(model, nn.ReLU(), example=x)
    assert torch.equal(model(x), x)
    assert set(model.train()(x).unique().tolist()) == {0, 2}


def test_an_edit_that_breaks_only_training_is_refused():
    class OnlyEval(nn.Module):
        def forward(self, x):
            return x[:, :2] if self.training else x

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    with pytest.raises(EditError, match="no longer in train mode"):
        edit.insert(model, OnlyEval(), after="0", example=torch.randn(3, 4))
    assert len(model) == 2
