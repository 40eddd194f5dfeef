"""transformers' causal masks and sliding-window caches, traced so that they hold at any length."""

import inspect
import sys
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from roundtrip.ir.tape import is_fixed
from roundtrip.tracer.caches import keep_every_position
from roundtrip.tracer.proxy import TracedInt
from roundtrip.tracer.run import EXTRA_PATCHES
from roundtrip.tracer.tracer import Tracer
from roundtrip.tracer.undo import redirect


def _patch(tracer: Tracer) -> None:
    keep_every_position()
    home = sys.modules.get("transformers.masking_utils")
    for name, replacement in {
        "_ignore_causal_mask_sdpa": _skips_mask,
        "prepare_padding_mask": _padded,
    }.items():
        if original := getattr(home, name, None):
            redirect(home, name, partial(replacement, original))
    # Outside a compiler, grouped attention has a shortcut for one token, which would fix that axis.
    attention = sys.modules.get("transformers.integrations.sdpa_attention")
    if hasattr(attention, "is_torchdynamo_compiling"):
        redirect(attention, "is_torchdynamo_compiling", lambda: True)


def _skips_mask(original: Any, *args: Any, **kwargs: Any) -> Any:
    """This shortcut compares lengths with the window's, only to leave out a mask that is always right.

    After a past it also asks whether there is one token, which would put the whole model in a branch twice.
    """
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    is_plain = given.get("padding_mask") is None and given.get("local_attention_size") is None
    lengths = given.get("q_length"), given.get("q_offset")
    branches = all(isinstance(x, TracedInt) and not is_fixed(x.value) for x in lengths)
    return is_plain and not branches and original(*args, **kwargs)


def _padded(original: Any, attention_mask: Any, kv_length: Any, kv_offset: Any, **options: Any) -> Any:
    """A mask is padded if it is shorter than the cache and the tokens. Padding by 0 needs no branch."""
    if attention_mask is not None and not options:
        missing = kv_length + kv_offset - attention_mask.shape[-1]
        # With no cache there are just two lengths, which the tracer holds equal at no cost.
        if isinstance(missing, TracedInt) and len(getattr(missing.value.expr, "free_symbols", ())) > 2:
            padding: Any = 0, torch.sym_max(missing, 0)
            return F.pad(attention_mask, padding)
    return original(attention_mask, kv_length, kv_offset, **options)


EXTRA_PATCHES.append(_patch)
