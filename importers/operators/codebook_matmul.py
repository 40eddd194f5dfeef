"""onnxruntime's products with weights that are stored as 4-bit codes or 8-bit floats."""

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.operators.casts import convert
from roundtrip.importers.operators.common import MICROSOFT, as_type, expect
from roundtrip.importers.operators.quantisation import check_block_size, spread, unpack
from roundtrip.importers.registry import imports


def _signed(*magnitudes: float) -> tuple[float, ...]:
    return *magnitudes, *(-item for item in magnitudes)


# What each 4-bit code stands for: in the E2M1 format, and in bitsandbytes' FP4 and NF4.
_E2M1 = _signed(0, 0.5, 1, 1.5, 2, 3, 4, 6)
_FP4 = _signed(0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)


def _looked_up(codes: Tensor, book: tuple[float, ...]) -> Tensor:
    return torch.tensor(book, dtype=torch.float32, device=codes.device)[codes.int()]


def float4_values(packed: Tensor) -> Tensor:
    return _looked_up(unpack(packed, 4), _E2M1)


def bnb4_weight(
    packed: Tensor, scales: Tensor, *, K: int, N: int, block_size: int, quant_type: int
) -> Tensor:
    """The (N, K) matrix that MatMulBnb4 stores. Its blocks run on across the rows."""
    expect("quant_type", quant_type, (0, 1))
    check_block_size(block_size, least=1)
    codes = unpack(packed.reshape(-1, 1), 4).flip(1).flatten()[: N * K]
    values = _looked_up(codes, _NF4 if quant_type else _FP4)
    return as_type(values * spread(scales.flatten(), values, 0, block_size), scales.dtype).reshape(N, K)


@imports("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,  # It only chooses among onnxruntime's kernels.
    transB: int = 1,
) -> Tensor:
    weight = bnb4_weight(packed, scales, K=K, N=N, block_size=block_size, quant_type=quant_type)
    return F.linear(x, weight) if transB else x @ weight


def float4_weight(packed: Tensor, scales: Tensor, overall: Tensor, block_size: int = 16) -> Tensor:
    check_block_size(block_size, least=1)
    values = float4_values(packed)
    return (
        values * spread(scales.view(torch.float8_e4m3fn).float(), values, 1, block_size) * overall.reshape(())
    )


@imports("MatMulBlockQuantizedFp4Weight", domain=MICROSOFT)
def matmul_float4(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    overall: Tensor,
    x_scale: Tensor | None = None,  # The operator is defined to ignore it.
    bias: Tensor | None = None,
    *,
    block_size: int = 16,
) -> Tensor:
    return F.linear(x, as_type(float4_weight(packed, scales, overall, block_size), x.dtype), bias)


def float8_weight(stored: Tensor, scales: Tensor, block_size: int = 128) -> Tensor:
    check_block_size(block_size, least=1)
    return stored.float() * spread(scales, stored, 1, block_size)


@imports("MatMulBlockQuantizedFp8Weight", domain=MICROSOFT)
def matmul_float8(
    x: Tensor,
    stored: Tensor,
    scales: Tensor,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    block_size: int = 128,
) -> Tensor:
    weight = as_type(float8_weight(stored, scales, block_size), x.dtype)
    if x_scale is not None:
        unit = x_scale.reshape(())
        x = as_type(convert(x.float() / unit, torch.float8_e4m3fn, 1).float() * unit, x.dtype)
    return F.linear(x, weight, bias)
