"""Layers at several sizes, for the judge."""

import torch
from hypothesis import assume
from hypothesis import strategies as st

from tests.export import judge


def ints(data, low, high, count):
    return data.draw(st.tuples(*[st.integers(low, high)] * count))


def images(data, axes, channels=2, low=1, high=9):
    """One tensor, whose sizes are then fixed, or three of different sizes, the last as small as can be."""
    first = torch.randn(2, channels, *ints(data, max(low, 2), high, axes))
    if data.draw(st.booleans()):
        return [first]
    return [
        first,
        torch.randn(3, channels, *ints(data, low, high + 3, axes)),
        torch.randn(1, channels, *[low] * axes),
    ]


def perturbed(module):
    """With no two weights alike, so that a swap shows."""
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 4)
    return module.eval()


def runnable(model, examples):
    """The examples that torch itself has a result for. The case is dropped unless the first is one."""
    accepted = []
    for example in examples:
        try:
            if all(x.numel() for x in judge.tensors(model(example))):
                accepted.append(example)
        except (RuntimeError, ValueError):
            pass
        assume(accepted)
    return accepted
