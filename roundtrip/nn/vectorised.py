"""`torch.vmap` in the flat form that a saved model calls."""

from collections.abc import Callable, Sequence

import torch
from torch.overrides import handle_torch_function, has_torch_function


def vmap(
    body: Callable[..., Sequence[torch.Tensor]],
    inputs: Sequence[torch.Tensor],
    in_dims: Sequence[int],
    out_dims: Sequence[int],
    chunk_size: int | None = None,
) -> tuple[torch.Tensor, ...]:
    """Map a function over one axis of each input with `torch.vmap`. It is saved as Scan.

    >>> roundtrip.nn.functional.vmap(lambda row: (row.sum(),), [torch.ones(2, 3)], [0], [0])
    (tensor([3., 3.]),)
    """
    if has_torch_function(tuple(inputs)):
        return handle_torch_function(vmap, inputs, body, inputs, in_dims, out_dims, chunk_size)
    mapped = torch.vmap(lambda *rows: tuple(body(*rows)), (*in_dims,), (*out_dims,), chunk_size=chunk_size)
    return tuple(mapped(*inputs))
