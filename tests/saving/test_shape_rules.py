"""The shapes on the tape are those that torch gives, whether a rule or a fake kernel found them."""

import pytest
import sympy
import torch
import torch.nn.functional as F

from roundtrip.testing import assert_roundtrip
from roundtrip.tracer import capture
from roundtrip.tracer.symbolic_sizes import axis_symbol


def halves(x):
    left, right = x.chunk(2, 1)
    return left, right


CALLS = {
    "stack": lambda x: torch.stack([x, x * 2], -2),
    "repeat": lambda x: x.repeat(2, 1, 3, 1),
    "pad": lambda x: F.pad(x, (1, 2, -1, x.shape[0])),
    "unbind": lambda x: x.unbind(-1),
    "split": lambda x: x.split(3, -1),
    "chunk": halves,
    "slices": lambda x: (x[:, 1:-1:2], x[-2:, None, ..., :9], x[:, : x.shape[0]]),
    "reshape": lambda x: (x.reshape(-1, 2), x.flatten(0, 1), x.view(x.shape[0], -1, 1)),
    "pool": lambda x: F.max_pool1d(x.mT, 3, 2, 1, ceil_mode=True),
    "resize": lambda x: F.interpolate(x.mT, scale_factor=1.5),
    "norm": lambda x: F.group_norm(x.mT, 2, torch.ones(4)),
    "products": lambda x: (x @ x.mT, x.sum(1, keepdim=True) > x, x.long().cumsum(0) / 2),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("example", [(2, 5, 4), (1, 6, 4)])
def test_shapes_hold_at_other_sizes(name, example):
    tape = capture(CALLS[name], [torch.ones(example)], [("batch", "length", 4)]).tape
    for sizes in (example, (3, 8, 4), (1, 3, 4)):
        given = {axis_symbol(0, axis): size for axis, size in enumerate(sizes)}
        found = [(x.dtype, [int(sympy.sympify(dim).subs(given)) for dim in x.shape]) for x in tape.outputs]
        result = CALLS[name](torch.ones(sizes))
        assert found == [(x.dtype, list(x.shape)) for x in (result if type(result) is tuple else [result])]


def test_a_split_at_indices_is_clamped_to_a_shorter_axis():
    def parts(x):
        return [part.sum(1) * part.size(1) for part in (*x.hsplit([2, 4]), *x.tensor_split(3, 1))]

    assert_roundtrip(parts, torch.randn(2, 7), others=[torch.randn(2, 3), torch.randn(3, 1)])
