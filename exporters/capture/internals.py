"""Every private part of torch that capture stands on."""

import logging
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

import sympy
import torch
import torch.utils.checkpoint
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops import utils as higher_order
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.functions import FloorDiv, Max, Min, TruncToInt
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

__all__ = ["FakeTensor", "FloorDiv", "Max", "Min", "SymNode", "TorchDispatchMode", "TruncToInt", "pytree"]

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
without_modes = torch._C.DisableTorchFunction
dispatch_keys_kept = torch._C._PreserveDispatchKeyGuard
_FAKE_KEY = torch._C._TorchDispatchModeKey.FAKE
is_grad_enabled = torch.is_grad_enabled
COND, WHILE_LOOP, SCAN = cond_op, while_loop_op, scan_op
# Older versions call `torch.compile` in each operator.
CONTROL_FLOW_COMPILER = (
    (higher_order, "_hop_compile_and_call") if hasattr(higher_order, "_hop_compile_and_call") else None
)
DATA_DEPENDENT_ERRORS = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)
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
        hints = self.backed_var_to_val if hasattr(self, "backed_var_to_val") else self.var_to_val
        hints[symbol] = sympy.Integer(hint)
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

    def faking(self, function: Callable[[], Any]) -> Any:
        """Call a function whose new tensors are fake."""
        # A kernel that fails is an answer here, and no cause for a traceback in the log.
        _silenced.add(threading.get_ident())
        logging.getLogger(FakeTensor.__module__).addFilter(_is_not_silenced)
        try:
            with self._mode, enable_python_dispatcher(), self.ignore_fresh_unbacked_symbols():
                return function()
        finally:
            _silenced.discard(threading.get_ident())


_silenced: set[int] = set()


def _is_not_silenced(record: logging.LogRecord) -> bool:
    return record.thread not in _silenced


def thread_state_restorer() -> Callable[[], None]:
    """A function that puts back this thread's grad mode, autocast state and stacks of modes."""
    grad, forward_grad, nesting = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled(), autocast_depth()
    function_modes, dispatch_modes = (
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
    )
    hooks, fake = saved_tensor_hooks(), torch._C._get_dispatch_mode(_FAKE_KEY)
    dtypes = {device: torch.get_autocast_dtype(device) for device in ("cpu", "cuda")}

    def restore() -> None:
        _silenced.discard(threading.get_ident())
        while torch._C._len_torch_function_stack() > function_modes:
            torch._C._pop_torch_function_stack()
        if fake is None:
            torch._C._unset_dispatch_mode(_FAKE_KEY)
        while torch._C._len_torch_dispatch_stack() > dispatch_modes:
            torch._C._pop_torch_dispatch_stack(None)
        while saved_tensor_hooks() not in (hooks, None):
            torch._C._autograd._pop_saved_tensors_default_hooks()
        while autocast_depth() > nesting:
            torch.autocast_decrement_nesting()
        for device, dtype in dtypes.items():
            torch.set_autocast_dtype(device, dtype)
        with without_modes():
            torch._C._set_grad_enabled(grad)
        torch._C._set_fwd_grad_enabled(forward_grad)

    return restore


def saved_tensor_hooks() -> Any:
    """The innermost pair of `saved_tensors_hooks`, which non-reentrant checkpointing works through."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def checkpoint_generator_name() -> str:
    """The function in `torch.utils.checkpoint` that sets up a non-reentrant region."""
    name = "_checkpoint_without_reentrant_generator"
    return f"{name}_impl" if hasattr(torch.utils.checkpoint, f"{name}_impl") else name


def storage_id(tensor: torch.Tensor) -> int:
    """The same number for tensors that share memory, for as long as that lives."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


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


def autocast_dtype(device: str = "cpu") -> torch.dtype | Literal[False]:
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return is_on and torch.get_autocast_dtype(device)
