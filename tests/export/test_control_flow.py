"""torch's own control flow, as a user writes it."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan

import roundtrip
from tests.export.judge import agrees, export

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 2), nn.Sequential(nn.Linear(4, 2), nn.Tanh())

    def forward(self, x):
        def inner(x):
            return torch.cond(x.size(0) > 2, lambda x: self.left(x), lambda x: -self.left(x), (x,))

        return torch.cond(x.sum() > 0, inner, lambda x: self.right(x), (x,))


class Settle(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        def step(count, state):
            return count + 1, self.layer(state).tanh() + x

        return torch.while_loop(lambda count, state: count < x.size(0) - 1, step, (torch.tensor(0), x * 2))


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        def step(state, row):
            state = (self.layer(row) + state).sigmoid()
            return state, state * row

        return scan(step, x.new_zeros(4), x, reverse=True)


@pytest.fixture(autouse=True)
def eager():
    """torch would compile each body before it runs it."""
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        yield


@pytest.mark.parametrize(("kind", "operator"), [(Gate, "If"), (Settle, "Loop"), (Recurrence, "Scan")])
def test_control_flow_stays_control_flow_both_ways(kind, operator):
    model = kind().eval()
    examples = [torch.rand(3, 4), -torch.rand(5, 4), torch.rand(1, 4), torch.rand(6, 4)]
    assert agrees(model, examples, since=11)[20].count(operator) == 1
    proto = export(model, examples[0])
    back = roundtrip.load(proto)
    for x in examples:
        torch.testing.assert_close(back(x), model(x), rtol=0, atol=0)
    assert roundtrip.to_onnx(back) == proto


def test_a_python_branch_between_ranks_is_refused_with_its_line_and_the_rewrite():
    def function(x):
        return x if x.sum() > 0 else x[0]

    with pytest.raises(
        roundtrip.RoundtripError, match=r"(?s)test_control_flow.py:\d+.*x.sum\(\).*torch.cond"
    ):
        export(function, torch.randn(3))
