"""The functions that generated code calls beside torch's own. Each is saved as one call."""

import torch
from torch.overrides import wrap_torch_function

from roundtrip.nn.backward import with_backward
from roundtrip.nn.checks import require
from roundtrip.nn.control import cond, for_range, loop, scan
from roundtrip.nn.draws import global_random
from roundtrip.nn.opaque import opaque_op
from roundtrip.nn.operators import onnx_op
from roundtrip.nn.softmax import precise_log_softmax
from roundtrip.nn.vectorised import vmap

__all__ = [
    "as_packed",
    "cond",
    "for_range",
    "global_random",
    "loop",
    "onnx_op",
    "opaque_op",
    "precise_log_softmax",
    "require",
    "scan",
    "vmap",
    "with_backward",
]


@wrap_torch_function(lambda x, dtype: (x,))
def as_packed(x: torch.Tensor, dtype: str) -> torch.Tensor:
    """The same tensor, to be saved as one of ONNX's types of under 8 bits. Its values have to fit that type.

    >>> from roundtrip.nn.functional import as_packed
    >>> as_packed(torch.tensor([-8, 7], dtype=torch.int8), "int4")
    tensor([-8,  7], dtype=torch.int8)
    """
    return x.view_as(x)
