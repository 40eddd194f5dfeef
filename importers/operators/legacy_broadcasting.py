"""Rules for opsets before 7, where only the second operand was broadcast, and only on request."""

from typing import Any

from torch import Tensor

from roundtrip.importers.operators import elementwise, matmul  # noqa: F401 - their rules are reused
from roundtrip.importers.registry import RULES, imports


def _import_with_broadcast_attributes(operator: str) -> None:
    modern = RULES["", operator][7].function

    @imports(operator)
    def rule(a: Tensor, b: Tensor, *, broadcast: int, axis: int | None) -> Any:
        if broadcast and axis is not None:
            b = b[..., *[None] * (a.ndim - axis % a.ndim - b.ndim)]
        return modern(a, b)


for _operator in ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater"):
    _import_with_broadcast_attributes(_operator)


@imports("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor, *, alpha: float, beta: float, transA: int, transB: int, broadcast: int
) -> Tensor:
    # Without `broadcast`, C has the result's shape already.
    return matmul.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
