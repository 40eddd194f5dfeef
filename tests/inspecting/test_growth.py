"""The work grows in step with the model. It is counted in function calls, which are the same each time."""

import copy
import sys

import pytest
import torch
from torch import nn

import roundtrip


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.linear(x).tanh()


def calls_made(work):
    count = 0

    def note(frame, event, _):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.fixture(scope="module")
def cases():
    def case(depth):
        model, x = nn.Sequential(*(Step() for _ in range(depth))), torch.randn(2, 8)
        file, faulty = roundtrip.to_onnx(model, x), copy.deepcopy(model)
        faulty[1].linear.bias.data += 1
        return {
            "compare with the file": lambda: roundtrip.compare(model, file),
            "compare with a copy": lambda: roundtrip.compare(model, faulty),
            "verify": lambda: roundtrip.verify(faulty, file, x),
            "summary": lambda: roundtrip.summary(model, x),
            "picture": lambda: roundtrip.picture(model, x),
        }

    return case(12), case(120)


@pytest.mark.parametrize(
    "name", ["compare with the file", "compare with a copy", "verify", "summary", "picture"]
)
def test_ten_times_the_layers(cases, name):
    small, large = (case[name] for case in cases)
    small()  # Imports and caches.
    assert calls_made(large) < 12 * calls_made(small)
