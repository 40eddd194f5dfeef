"""Element types of under 8 bits, which torch holds in a byte each."""

import torch
from torch.overrides import wrap_torch_function


@wrap_torch_function(lambda x, dtype: (x,))
def as_packed(x: torch.Tensor, dtype: str) -> torch.Tensor:
    """The same tensor, to be saved as one of ONNX's types of under 8 bits. Its values have to fit that type.

    >>> from roundtrip.nn.functional import as_packed
    >>> as_packed(torch.tensor([-8, 7], dtype=torch.int8), "int4")
    tensor([-8,  7], dtype=torch.int8)
    """
    return x.view_as(x)
