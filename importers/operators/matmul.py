"""Products of matrices, and determinants."""

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.operators.unsigned import wrapping
from roundtrip.importers.registry import imports


@imports("MatMul")
@wrapping
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@imports("Gemm", since=7)
@wrapping
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    a = a.transpose(-1, -2) if transA and a.ndim > 1 else a
    c = c if beta else None
    if c is not None and alpha == beta == 1 and a.ndim == 2:
        return F.linear(a, b, c) if transB and c.ndim == 1 else torch.addmm(c, a, b.t() if transB else b)
    result = _scaled(F.linear(a, b) if transB else a @ b, alpha)
    result = result if c is None else result + _scaled(c, beta)
    return result if a.dtype.is_floating_point else result.to(a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else factor * (x if x.dtype.is_floating_point else x.double())


@imports("Einsum")
@wrapping
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    result = torch.einsum(equation.replace(" ", ""), *inputs)
    return result if inputs[0].dtype.is_floating_point else result.to(inputs[0].dtype)


@imports("Det")
def determinant(x: Tensor) -> Tensor:
    return torch.det(x.float()).to(x.dtype) if x.dtype.itemsize < 4 else torch.det(x)
