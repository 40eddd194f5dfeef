"""How two tensors differ."""

from collections.abc import Iterator

import torch
from torch.nn.parameter import is_lazy

from roundtrip.closeness import largest_difference
from roundtrip.ir.memory_layout import unusual_strides

_BLOCK_ELEMENTS = 1 << 20


def mismatch(path: str, a: torch.Tensor, b: torch.Tensor) -> str | None:
    """A difference in shape, dtype or layout, after which the values cannot be compared."""
    for name, x, y in zip(("shape", "dtype", "layout"), _properties(a), _properties(b)):
        if x != y:
            return f"{path}: {name} is {x} against {y}"
    return None


def differences(path: str, a: torch.Tensor, b: torch.Tensor) -> Iterator[str]:
    if found := mismatch(path, a, b):
        yield found
        return
    if a.requires_grad != b.requires_grad:
        yield f"{path}: requires_grad is {a.requires_grad} against {b.requires_grad}"
    if is_lazy(a):
        return
    if a.layout != torch.strided or a.is_quantized:
        a, b = (x.dequantize() if x.is_quantized else x.to_dense() for x in (a, b))
    if unusual_strides(a) != unusual_strides(b):
        yield f"{path}: strides are {a.stride()} against {b.stride()}"
    if a.is_meta or b.is_meta:
        if a.is_meta != b.is_meta:
            yield f"{path}: has values in only one"
        return
    a, b = (x.detach().resolve_conj().resolve_neg() for x in (a, b.to(a.device)))
    if not torch.equal(_bits(a), _bits(b)):
        yield f"{path}: values differ, {_how_much(a, b)}"


def _properties(tensor: torch.Tensor) -> tuple[object, ...]:
    return "not set yet" if is_lazy(tensor) else tuple(tensor.shape), tensor.dtype, tensor.layout


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    words = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size(), torch.int64)
    return (torch.view_as_real(tensor) if tensor.element_size() > 8 else tensor).view(words)


def _how_much(a: torch.Tensor, b: torch.Tensor) -> str:
    largest = 0.0
    for x, y in zip(*(x.flatten().split(_BLOCK_ELEMENTS) for x in (a, b))):
        if not torch.equal(x != x, y != y):
            return "with NaN in only one"
        largest = max(largest, largest_difference(x, y))
    return f"by up to {largest:.3g}" if largest else "in their bits alone, as 0.0 and -0.0 do"
