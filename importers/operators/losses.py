"""Losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.operators.options import as_type, expect
from roundtrip.importers.registry import imports


@imports("NegativeLogLikelihoodLoss")
def nll_loss(
    x: Tensor, labels: Tensor, weight: Tensor | None = None, *, ignore_index: int | None, reduction: str
) -> Tensor:
    return F.nll_loss(x, as_type(labels, torch.int64), weight, **_settings(ignore_index, reduction))


@imports("SoftmaxCrossEntropyLoss")
def cross_entropy(
    x: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None,
    reduction: str,
    outputs: int,
) -> Tensor | tuple[Tensor, Tensor]:
    if outputs == 1:
        return F.cross_entropy(x, as_type(labels, torch.int64), weight, **_settings(ignore_index, reduction))
    logs = torch.log_softmax(x, 1)
    return nll_loss(logs, labels, weight, ignore_index=ignore_index, reduction=reduction), logs


def _settings(ignore_index: int | None, reduction: str) -> dict[str, Any]:
    expect("reduction", reduction, ("none", "sum", "mean"))
    return {"reduction": reduction} | ({} if ignore_index is None else {"ignore_index": ignore_index})
