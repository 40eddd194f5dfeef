import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import roundtrip

WRAPPERS = {
    "compile": lambda module: torch.compile(module, backend="eager"),
    "data parallel": nn.DataParallel,
    "checkpoint": checkpoint_wrapper,
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        return x + self.norm(self.linear(x))


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapped_model_saves_as_the_plain_one(name):
    wrap = WRAPPERS[name]
    plain = roundtrip.to_onnx(nn.Sequential(Block(), Block()), shapes=[("batch", 4)])
    model = roundtrip.load(plain)
    assert roundtrip.to_onnx(wrap(model)) == plain
    model[1] = inner = wrap(model[1])
    assert roundtrip.to_onnx(model) == roundtrip.to_onnx(wrap(copy.copy(model))) == plain
    assert model[1] is inner
    assert roundtrip.verify(model, plain).ok


def test_a_model_that_is_compiled_in_place_is_not_run_compiled():
    model, x = Block(), torch.randn(3, 4)
    plain = roundtrip.to_onnx(model, x)
    model.compile(backend=lambda *_: pytest.fail("it was compiled"))
    assert roundtrip.to_onnx(model, x) == plain and roundtrip.verify(model, plain, x)
    assert model._compiled_call_impl is not None
