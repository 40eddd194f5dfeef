"""Telling one weight from another that merely equals it."""

import re
from typing import Any

import torch

from roundtrip.ir.program import ModuleSpec


def memory(tensor: torch.Tensor) -> Any:
    """Equal for two views of the same numbers in the same order."""
    strides = tensor.is_contiguous() or tuple(
        step for step, size in zip(tensor.stride(), tensor.shape) if size > 1
    )
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, strides, tensor.dtype


def identity(layer: ModuleSpec) -> Any:
    """Equal for one layer found at two of its calls."""
    held = (tensor for name, tensor in layer.tensors().items() if name != "num_batches_tracked")
    return layer.layer, repr((layer.settings, layer.class_spec)), tuple(map(memory, held))


def is_uniform(tensor: torch.Tensor) -> bool:
    """Whether all elements are equal, as in a weight that was never trained."""
    first = tensor[(slice(1),) * tensor.ndim]
    corner = tensor[(slice(3),) * tensor.ndim]
    return not tensor.is_meta and bool((corner == first).all() and (tensor == first).all())


def is_numbered(name: str) -> bool:
    """Whether an exporter made this name up."""
    return bool(re.fullmatch(r"onnx::.*|val_\d+|\d*|.*_output_\d+|.*:\d+", name, re.DOTALL))
