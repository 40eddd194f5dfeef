"""In inference, `nn.TransformerEncoder` drops the padded positions and returns zeros there."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from roundtrip import _torch
from roundtrip.tracer.run import EXTRA_PATCHES
from roundtrip.tracer.tracer import Tracer
from roundtrip.tracer.undo import redirect


def may_drop_padding(encoder: Any, src: torch.Tensor, mask: Any, padding: Any) -> bool:
    """torch's conditions for its nested-tensor path, other than on gradients and the mask's values."""
    is_allowed = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    is_suited = src.dim() == 3 and padding is not None and mask is None
    return is_allowed and is_suited and not encoder.layers[0].training and not torch.is_autocast_enabled()


def _forward(
    tracer: Tracer,
    original: Callable[..., torch.Tensor],
    encoder: nn.TransformerEncoder,
    src: torch.Tensor,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: bool | None = None,
) -> torch.Tensor:
    padding = src_key_padding_mask
    drops = may_drop_padding(encoder, src, mask, padding)
    tracer.reads_grad_mode |= drops
    if not drops or (
        torch.is_grad_enabled() and any(p.requires_grad for p in encoder.layers[0].parameters())
    ):
        return original(encoder, src, mask, padding, is_causal)
    is_marked = padding if padding.dtype == torch.bool else padding != 0
    dropped = is_marked.long().cumsum(1) > 0
    if getattr(encoder, "mask_check", True):
        # With a gap in any row, torch takes its usual path.
        dropped = dropped & (dropped == is_marked).all()
    padding = padding | dropped if padding is is_marked else padding.masked_fill(dropped, -torch.inf)
    # The zeros go in before the last norm.
    norm, children = encoder.norm, dict(encoder._modules)
    encoder._modules.update({"norm": None} if norm else {})
    try:
        output = original(encoder, src, mask, padding, is_causal).masked_fill(dropped.unsqueeze(-1), 0)
    finally:
        encoder._modules.update(children)
    return output if norm is None else norm(output)


def _as_in_inference(tracer: Tracer) -> None:
    replacement = partial(_forward, tracer, nn.TransformerEncoder.forward)
    redirect(nn.TransformerEncoder, "forward", replacement)


EXTRA_PATCHES.append(_as_in_inference)
# torch 2.9 reads the mask's values even while tracing, to choose a path that a proxy never takes.
EXTRA_PATCHES.append(lambda tracer: redirect(*_torch.mask_check(), lambda source, mask: False))
