"""Mixtures of experts that loop over the experts that were hit."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip.errors import ExportError
from roundtrip.testing import assert_roundtrip


class Mixture(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.combine, self.router = combine, nn.Linear(4, 3)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Dropout()) for _ in range(3))

    def forward(self, x):
        routed = F.one_hot(self.router(x).argmax(1), 3).T
        return self.combine(self.experts, x, routed, routed.sum(1) > 0)


def in_place(experts, x, routed, is_hit):
    total = torch.zeros_like(x)
    for index in is_hit.nonzero():
        (rows,) = torch.where(routed[index[0]])
        total.index_add_(0, rows, experts[index](x[rows]))
    return total


def with_new_values(experts, x, routed, is_hit):
    """A round does something even if it has no rows."""
    total, hits = x, is_hit.nonzero(as_tuple=True)[0].tolist()
    for index in hits:
        total = total * 2 + experts[index](x)
    return total


def augmented(experts, x, routed, is_hit):
    total = x.clone()
    for index in torch.where(is_hit)[0]:
        total += experts[index](x)
    return total


@pytest.mark.parametrize(
    "combine", [in_place, *(pytest.param(f, marks=pytest.mark.slow) for f in (with_new_values, augmented))]
)
def test_only_the_experts_that_were_hit_run(combine):
    torch.manual_seed(0)
    assert_roundtrip(Mixture(combine), torch.randn(2, 4), others=[torch.randn(1, 4), torch.randn(20, 4) * 9])


def collecting(experts, x, routed, is_hit):
    rows = []
    for index in is_hit.nonzero():
        rows.append(experts[index](x))
    return sum(rows)


def stopping(experts, x, routed, is_hit):
    for index in is_hit.nonzero():
        return experts[index](x)


def counting(experts, x, routed, is_hit):
    for count, index in enumerate(is_hit.nonzero()):
        x = experts[index](x) * count
    return x


@pytest.mark.parametrize("combine", [collecting, stopping, counting])
def test_a_loop_that_depends_on_how_many_were_hit_is_refused(combine):
    with pytest.raises(ExportError, match=r"a mask selects|depends on a tensor's values"):
        roundtrip.to_onnx(Mixture(combine), torch.randn(2, 4), check=False)
