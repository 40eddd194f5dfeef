"""LogSoftmax to the precision that ONNX's conformance cases ask for."""

import torch
from torch.overrides import wrap_torch_function


@wrap_torch_function(lambda x, dim: (x,))
def precise_log_softmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Like `torch.log_softmax`, which rounds the logarithm of a probability near 1 to zero.

    >>> from roundtrip.nn.functional import precise_log_softmax
    >>> precise_log_softmax(torch.tensor([0.0, -20.0]), 0)
    tensor([-2.0612e-09, -2.0000e+01])
    """
    if not x.numel():
        return x.clone()
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    largest, place = wide.max(dim, keepdim=True)
    shifted = wide - largest
    others = shifted.exp().scatter(dim, place, 0).sum(dim, keepdim=True)
    return (shifted - others.log1p()).to(x.dtype)
