"""`fuse` and `unfuse`: grouping layers with their activations, and ungrouping them."""

from collections.abc import Callable
from typing import Any

from torch import nn

from roundtrip.edit.core.account import Account
from roundtrip.edit.core.draft import editing
from roundtrip.edit.core.regrouping import regroup
from roundtrip.ir import fusion
from roundtrip.ir.program import Program


def fuse(model: nn.Module, *, example: Any = None, dry_run: bool = False) -> Account:
    """Wrap each layer and the activation that alone reads it in `roundtrip.nn.Fused`.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    >>> account = roundtrip.edit.fuse(model, example=torch.randn(3, 4))
    >>> model[0].activation
    ReLU()
    """
    return _regroup(model, fusion.fuse, example, dry_run)


def unfuse(model: nn.Module, *, example: Any = None, dry_run: bool = False) -> Account:
    """Take each `roundtrip.nn.Fused` apart. Its layer gets its place.

    >>> model = nn.Sequential(roundtrip.nn.Fused(nn.Linear(4, 8), nn.ReLU()), nn.Identity())
    >>> account = roundtrip.edit.unfuse(model, example=torch.randn(3, 4))
    >>> model[1]
    ReLU()
    """
    return _regroup(model, fusion.unfuse, example, dry_run)


def _regroup(model: nn.Module, change: Callable[[Program], None], example: Any, dry_run: bool) -> Account:
    with editing(model, change.__name__, example, dry_run) as draft:
        draft.covers_all_calls = True
        regroup(draft, change)
        draft.finish()
    return draft.account
