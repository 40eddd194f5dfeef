"""Regions of a `forward` that follow the model from one device to another."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def autocast(dtype: torch.dtype | None) -> Iterator[None]:
    """Autocast to `dtype`, or switch autocast off, on the CPU and the accelerator alike."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    with ExitStack() as stack:
        for device in ["cpu", accelerator.type] if accelerator else ["cpu"]:
            stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        yield
