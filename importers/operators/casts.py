"""Element types, and conversion between them."""

import math

import torch
from onnx import TensorProto
from torch import Tensor

from roundtrip.errors import UnsupportedError
from roundtrip.importers.operators.common import expect, whole
from roundtrip.importers.registry import imports
from roundtrip.onnx.dtypes import TORCH_DTYPES

_UNSIGNED_ZERO = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Halfway from the largest float8_e4m3fn to the next step.
_E4M3_OVERFLOW = 464
# From which mantissa in [0.5, 1) on each mode rounds to the higher power of two.
_ROUNDS_UP_FROM = {"up": math.nextafter(0.5, 1), "nearest": 0.75, "down": 1.0}


def torch_dtype(code: int) -> torch.dtype:
    """The torch type for one of ONNX's data types."""
    if code not in TensorProto.DataType.values():
        raise UnsupportedError(f"{code} is not one of ONNX's data types.")
    if code not in TORCH_DTYPES:
        raise UnsupportedError(
            f"torch cannot compute with tensors of type {TensorProto.DataType.Name(code)}."
        )
    return TORCH_DTYPES[code]


def convert(x: Tensor, dtype: torch.dtype, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`x.to(dtype)`, with ONNX's treatment of what does not fit an 8-bit float."""
    if dtype == torch.float8_e8m0fnu:
        expect("round_mode", round_mode, _ROUNDS_UP_FROM)
    if x.dtype == dtype:
        return x
    return _to_float8(x, dtype, saturate, round_mode) if is_float8(dtype) else x.to(dtype)


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


@whole
def _to_float8(x: Tensor, dtype: torch.dtype, saturate: int, round_mode: str) -> Tensor:
    if dtype == torch.float8_e8m0fnu:
        return _to_power_of_two(x.double(), saturate, round_mode)
    if saturate:
        largest = torch.finfo(dtype).max
        x = x.float().clamp(-largest, largest)
    elif dtype == torch.float8_e4m3fn:
        # torch always saturates this type.
        x = x.float().masked_fill(x.float().abs() > _E4M3_OVERFLOW, math.nan)
    return x.to(dtype)


def _to_power_of_two(x: Tensor, saturate: int, round_mode: str) -> Tensor:
    limits = torch.finfo(torch.float8_e8m0fnu)
    held = x.abs().clamp(limits.tiny, limits.max)
    mantissa, exponent = torch.frexp(held)
    biased = exponent + 126 + (mantissa >= _ROUNDS_UP_FROM[round_mode])
    lost = x.isnan() if saturate else held != x.abs()
    return biased.masked_fill(lost, 255).to(torch.uint8).view(torch.float8_e8m0fnu)


@imports("Cast", since=24)
def cast(x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    return convert(x, torch_dtype(to), saturate, round_mode)


@imports("CastLike", since=24)
def cast_like(x: Tensor, like: Tensor, *, saturate: int, round_mode: str) -> Tensor:
    return convert(x, like.dtype, saturate, round_mode)


@imports("Cast", since=6)
def cast_before_24(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    return _convert_before_24(x, torch_dtype(to), saturate)


@imports("CastLike", since=15)
def cast_like_before_24(x: Tensor, like: Tensor, *, saturate: int = 1) -> Tensor:
    return _convert_before_24(x, like.dtype, saturate)


def _convert_before_24(x: Tensor, dtype: torch.dtype, saturate: int) -> Tensor:
    if dtype in _UNSIGNED_ZERO:
        # Infinities became NaN, even when saturating.
        x = x.float().masked_fill(x.double().isinf(), math.nan)
    return convert(x, dtype, saturate)


@imports("BitCast", since=26)
@whole
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = torch_dtype(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise UnsupportedError(f"BitCast needs types of one width, but has {x.dtype} and {dtype}.")
    return x.view(dtype)
