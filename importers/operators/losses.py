"""Losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.operators.common import as_type, expect
from roundtrip.importers.registry import imports
from roundtrip.nn.softmax import precise_log_softmax


@imports("NegativeLogLikelihoodLoss")
def nll_loss(
    x: Tensor, labels: Tensor, weight: Tensor | None = None, *, ignore_index: int | None, reduction: str
) -> Tensor:
    expect("reduction", reduction, ("none", "sum", "mean"))
    ignored = -100 if ignore_index is None else ignore_index
    # As in the specification, the classes' weights have no gradient.
    weight = None if weight is None else weight.detach()
    return F.nll_loss(x, as_type(labels, torch.int64), weight, ignore_index=ignored, reduction=reduction)


@imports("SoftmaxCrossEntropyLoss")
def cross_entropy(
    x: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None,
    reduction: str,
) -> tuple[Tensor, Tensor]:
    logs = precise_log_softmax(x, 1)
    return nll_loss(logs, labels, weight, ignore_index=ignore_index, reduction=reduction), logs
