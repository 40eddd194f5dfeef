"""Every private part of torch that capture stands on."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops import utils as higher_order
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import FloorDiv, Max, Min, TruncToInt
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

__all__ = ["FakeTensor", "FloorDiv", "Max", "Min", "SymNode", "TruncToInt", "pytree"]

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
without_modes = torch._C.DisableTorchFunction
COND, WHILE_LOOP, SCAN = cond_op, while_loop_op, scan_op
CONTROL_FLOW_COMPILER = higher_order, "_hop_compile_and_call"
OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


class Environment(ShapeEnv):
    """Lets `decide` answer each question about the example's sizes, and so learns nothing from them."""

    def __init__(self, decide: Callable[[SymNode], Any]) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False)
        self._decide = decide

    def evaluate_sym_node(self, sym_node: SymNode, *args: Any, **kwargs: Any) -> Any:
        answer = self._decide(sym_node)
        return super().evaluate_sym_node(sym_node, *args, **kwargs) if answer is None else answer

    def declare(self, symbol: sympy.Symbol, hint: int) -> None:
        self.backed_var_to_val[symbol] = sympy.Integer(hint)
        self.var_to_range[symbol] = ValueRanges(1 if symbol.is_positive else -int_oo, int_oo)

    def unknown_size(self) -> torch.SymInt:
        with self.ignore_fresh_unbacked_symbols():
            size: torch.SymInt = self.create_unbacked_symint()
        self.var_to_range[size.node.expr] = ValueRanges(0, int_oo)
        return size

    def proves(self, condition: Any) -> bool | None:
        answer = self._maybe_evaluate_static(condition)
        return None if answer is None else bool(answer)

    @cached_property
    def _mode(self) -> FakeTensorMode:
        return FakeTensorMode(shape_env=self)

    @contextmanager
    def faking(self) -> Iterator[None]:
        # A kernel that fails is an answer here, and no cause for a traceback in the log.
        log, thread = logging.getLogger(FakeTensor.__module__), threading.get_ident()
        log.addFilter(from_others := lambda record: record.thread != thread)
        try:
            with self._mode, enable_python_dispatcher(), self.ignore_fresh_unbacked_symbols():
                yield
        finally:
            log.removeFilter(from_others)


def storageless(cls: type, shape: list[int], dtype: torch.dtype) -> Any:
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")  # type: ignore[arg-type]


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.layout == b.layout == torch.strided and torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def in_custom_function() -> bool:
    """Whether an `autograd.Function` is running its `forward`, which switches forward gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def autocast_dtype() -> torch.dtype | Literal[False]:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
