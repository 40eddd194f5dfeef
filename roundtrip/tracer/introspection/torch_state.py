"""The thread state of torch that tracing reads and restores, and a `ShapeEnv` for symbolic sizes."""

import logging
import threading
from collections.abc import Callable
from functools import cached_property
from types import FunctionType, SimpleNamespace
from typing import Any, Literal

import sympy
import torch

from roundtrip import _torch
from roundtrip._torch import ShapeEnv, SymNode, ValueRanges, int_oo

_torch.require_all()

without_modes = _torch.DisableTorchFunction
_FAKE_KEY = _torch.TorchDispatchModeKey.FAKE
is_grad_enabled = torch.is_grad_enabled
DATA_DEPENDENT_ERRORS = (
    _torch.GuardOnDataDependentSymNode,
    _torch.DataDependentOutputException,
    _torch.DynamicOutputShapeException,
)
OPERATOR_TYPES = (_torch.OpOverload, _torch.OpOverloadPacket)


class Environment(ShapeEnv):
    """Passes each guard to `decide`, so that torch itself never specialises a size."""

    def __init__(self, decide: Callable[[SymNode], Any]) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False)
        self._decide = decide

    def evaluate_sym_node(self, sym_node: SymNode, *args: Any, **kwargs: Any) -> Any:
        answer = self._decide(sym_node)
        return super().evaluate_sym_node(sym_node, *args, **kwargs) if answer is None else answer

    # In these two, torch would import most of its compiler to find the user's line for its log.
    def _get_stack_summary(self, is_debug: bool = False, framework_loc: str | None = None) -> Any:
        return super()._get_stack_summary(is_debug, framework_loc or "roundtrip")

    def _log_create_unbacked_symbol(self, *args: Any, **kwargs: Any) -> None:
        pass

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
    def _mode(self) -> Any:
        return _torch.FakeTensorMode(shape_env=self)

    def faking(self, function: Callable[[], Any]) -> Any:
        """Call a function whose new tensors are fake."""
        # Kernels are expected to fail here at times, so keep their tracebacks out of the log.
        _silenced.add(threading.get_ident())
        logging.getLogger(_torch.FakeTensor.__module__).addFilter(_is_not_silenced)
        try:
            with self._mode, _torch.enable_python_dispatcher(), self.ignore_fresh_unbacked_symbols():
                return function()
        finally:
            _silenced.discard(threading.get_ident())


_silenced: set[int] = set()


def _is_not_silenced(record: logging.LogRecord) -> bool:
    return record.thread not in _silenced


def thread_state_restorer() -> Callable[[], None]:
    """A function that puts back this thread's grad mode, autocast state and stacks of modes."""
    grad, forward_grad, nesting = torch.is_grad_enabled(), _torch.is_fwd_grad_enabled(), autocast_depth()
    function_modes, dispatch_modes = _torch.len_torch_function_stack(), _torch.len_torch_dispatch_stack()
    hooks, fake = saved_tensor_hooks(), _torch.get_dispatch_mode(_FAKE_KEY)
    dtypes = {device: torch.get_autocast_dtype(device) for device in ("cpu", "cuda")}

    def restore() -> None:
        _silenced.discard(threading.get_ident())
        while _torch.len_torch_function_stack() > function_modes:
            _torch.pop_torch_function_stack()
        if fake is None:
            _torch.unset_dispatch_mode(_FAKE_KEY)
        while (depth := _torch.len_torch_dispatch_stack()) > dispatch_modes:
            # torch 2.9's pop uses the mode after freeing it, if the stack had the last reference.
            _held = _torch.get_dispatch_stack_at(depth - 1)
            _torch.pop_torch_dispatch_stack(None)
        while saved_tensor_hooks() not in (hooks, None):
            _torch.pop_saved_tensors_default_hooks()
        while autocast_depth() > nesting:
            torch.autocast_decrement_nesting()
        for device, dtype in dtypes.items():
            torch.set_autocast_dtype(device, dtype)
        with without_modes():
            _torch.set_grad_enabled(grad)
        _torch.set_fwd_grad_enabled(forward_grad)

    return restore


def redispatch(function: Any, args: Any, kwargs: Any) -> Any:
    """Run the body of one of torch's Python functions, with the modes on for the calls that it makes."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, (), args, kwargs)
    # Older releases lack that, so a copy of the function is told that nothing overrides it.
    never = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}
    package = SimpleNamespace(**vars(torch) | {"overrides": SimpleNamespace(**never)})
    names = function.__globals__ | never | {"torch": package}
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy(*args, **kwargs)


def saved_tensor_hooks() -> Any:
    """The innermost pair of `saved_tensors_hooks`, which non-reentrant checkpointing works through."""
    return _torch.top_saved_tensors_default_hooks(True)


def storage_id(tensor: torch.Tensor) -> int:
    """The same number for tensors that share memory, for as long as that lives."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def storageless(cls: type, shape: list[int], dtype: torch.dtype) -> Any:
    return _torch.make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.layout == b.layout == torch.strided and _torch.is_alias_of(a, b)


def in_custom_function() -> bool:
    """Whether an `autograd.Function` is running its `forward`, which switches forward gradients off."""
    return not _torch.is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def autocast_dtype(device: str = "cpu") -> torch.dtype | Literal[False]:
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return is_on and torch.get_autocast_dtype(device)
