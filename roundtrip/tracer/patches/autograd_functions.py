"""Tracing an `autograd.Function`: its `forward` in place, and its `backward` in a `with_backward` call."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, Function, FunctionCtx
from torch.overrides import handle_torch_function, has_torch_function

from roundtrip import _torch
from roundtrip.ir.graph import Tree
from roundtrip.ir.tape import root_of
from roundtrip.nn.backward import with_backward
from roundtrip.tracer.backward_tracer import BackwardTracer, record_backward, trace_backward
from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.introspection.frames import last_own_line, raised_on_purpose
from roundtrip.tracer.run import EXTRA_PATCHES
from roundtrip.tracer.shapes import KernelError
from roundtrip.tracer.tracer import EXTENSIONS, Refusal, Tracer
from roundtrip.tracer.undo import redirect


class _Context(FunctionCtx):
    """The `ctx` that traced code gets. torch's own shows its saved tensors only in a real backward pass."""

    to_save = dirty_tensors = non_differentiable = tuple[Any, ...]()
    materialize_grads = True
    output_grad_dtypes = None
    needs_input_grad: tuple[bool, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)

    saved_variables = saved_tensors


@dataclass
class _Application:
    """One call of `apply`, once its `forward` has run."""

    function: Any
    context: _Context
    args: tuple[Any, ...]
    outputs: list[Any]


class _Interceptor:
    """Code often binds `apply` early, so no patch of it would be seen. But each call first makes a `ctx`."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._patched: set[type] = set()
        # The `ctx` and the caller's grad mode, from when that is made until `forward` starts.
        self._starting: tuple[Any, bool] | None = None
        redirect(BackwardCFunction, "__init__", self._start)

    def _start(self, ctx: Any) -> None:
        tracer, function = self.tracer, ctx._forward_cls
        if not (tracer.frames and has_torch_function((None,))) or tracer.frame.call.stock:
            return
        self._starting = ctx, torch_state.is_grad_enabled()
        if function not in self._patched:
            self._patched.add(function)
            redirect(function, "forward", partial(self._forward, function.forward))
            if function.setup_context is not Function.setup_context:
                redirect(function, "setup_context", partial(_setup_context, function.setup_context))

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._starting is None:
            return forward(*args, **kwargs)
        (ctx, grad), self._starting = self._starting, None
        tracer, function, context = self.tracer, ctx._forward_cls, _Context()
        takes_context = bool(args) and args[0] is ctx
        args = args[takes_context:]
        # Which inputs are trained is up to each caller, and autograd drops gradients that it does not need.
        context.needs_input_grad = tuple(map(_is_differentiable, args))
        # The tracer tells by this flag that a function was not intercepted. `apply` restores it.
        _torch.set_fwd_grad_enabled(True)
        was_inside, tracer.is_in_function = tracer.is_in_function, True
        try:
            result = forward(*[context][:takes_context], *args, **kwargs)
            if not takes_context:
                function.setup_context(context, args, result)
        finally:
            tracer.is_in_function = was_inside
        outputs = list(result) if isinstance(result, tuple) else [result]
        for at, x in enumerate(outputs):
            if isinstance(x, torch.Tensor) and _is_among(x, args) and not _is_dirty(tracer, x, context):
                outputs[at] = x.view_as(x)  # Autograd does the same.
                if _is_among(x, context.non_differentiable):
                    context.non_differentiable = (*context.non_differentiable, outputs[at])
        if any(map(_is_differentiable, args)) and any(map(_is_differentiable, outputs)):
            with torch.set_grad_enabled(grad):
                # This hands it to the tracer, which is off while it handles a call.
                call = _Application(function, context, args, outputs)
                outputs = handle_torch_function(_attach, (), call)  # type: ignore[call-arg]
        # Proxies take no part in the real graph.
        ctx.mark_non_differentiable(*(x for x in outputs if isinstance(x, torch.Tensor)))
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _setup_context(original: Callable[..., Any], ctx: Any, *args: Any) -> None:
    # torch calls it with its own `ctx` after it has already run with ours.
    if isinstance(ctx, _Context) or not has_torch_function((None,)):
        original(ctx, *args)


def _is_differentiable(item: Any) -> bool:
    with torch_state.without_modes():
        return isinstance(item, torch.Tensor) and (item.is_floating_point() or item.is_complex())


def _is_among(item: Any, items: Sequence[Any]) -> bool:
    return any(item is other for other in items)


def _is_dirty(tracer: Tracer, output: torch.Tensor, context: _Context) -> bool:
    """An in-place call gives a new proxy for the tensor that it writes."""
    return any(root_of(tracer.value(output)) is root_of(tracer.value(x)) for x in context.dirty_tensors)


def _attach(tracer: Tracer, call: _Application) -> list[Any]:
    tensors = [x for x in call.outputs if isinstance(x, torch.Tensor)]
    marks: dict[str, Any] = {
        "dirty": [at for at, x in enumerate(tensors) if _is_dirty(tracer, x, call.context)],
        "non_differentiable": [
            at for at, x in enumerate(tensors) if _is_among(x, call.context.non_differentiable)
        ],
    }
    marks["autocast"] = _follows_autocast(call)
    inputs = list(filter(_is_differentiable, call.args))
    results = iter(record_backward(tracer, _backward_of(tracer, call), inputs, tensors, marks))
    return [next(results) if isinstance(x, torch.Tensor) else x for x in call.outputs]


def _follows_autocast(call: _Application) -> str | None:
    """The type of device on which `custom_bwd` would repeat an autocast that only a caller opens."""
    forward = _settings_of(call.function.forward, torch.amp.custom_fwd)
    device = _settings_of(call.function.backward, torch.amp.custom_bwd).get("device_type")
    follows = device and forward and forward["cast_inputs"] is None and not torch_state.autocast_dtype(device)
    return device if follows else None


def _settings_of(function: Any, decorator: Callable[..., Any]) -> dict[str, Any]:
    """The variables that the decorator has left in its wrapper, if the function has that one."""
    while function is not None:
        if getattr(function, "__code__", ...) in decorator.__code__.co_consts:
            return dict(inspect.getclosurevars(function).nonlocals)
        function = getattr(function, "__wrapped__", None)
    return {}


def _backward_of(tracer: Tracer, call: _Application) -> BackwardTracer | None:
    """None if it raises, as the loaded model's then does."""
    history, floats = tracer.history, call.context.needs_input_grad
    # Some functions refuse to give a gradient for an input that is not trained in this model.
    choices = (
        floats
        if inputs_do is None
        else tuple(
            x and history.requires_grad(tracer.value(arg), inputs_do) for x, arg in zip(floats, call.args)
        )
        for inputs_do in (None, True, False)
    )
    for needs in filter(any, choices):
        try:
            reachable = [call.function, dict(vars(call.context))]
            return trace_backward(tracer, partial(_prepare, call, needs), reachable)
        except Exception as error:
            if isinstance(error, Refusal):
                obstacle, line = error.obstacle, error.line
            elif raised_on_purpose(error) and not isinstance(error, KernelError):
                continue
            else:
                obstacle, line = f"it fails when traced. {error}".rstrip("."), last_own_line(error)
            if torch_state.is_grad_enabled():
                tracer.untrainable(f"in the `backward` of `{call.function.__name__}`, {obstacle}", line)
            break
    return None


def _prepare(call: _Application, needs: tuple[bool, ...], inner: BackwardTracer) -> Callable[[], Any]:
    tracer, context, function = inner.outer, _Context(), call.function
    gradients = [
        inner.gradient(tracer.value(x)) if isinstance(x, torch.Tensor) else None for x in call.outputs
    ]
    for at, x in enumerate(call.outputs):
        has_gradient = _is_differentiable(x) and not _is_among(x, call.context.non_differentiable)
        if not (has_gradient or call.context.materialize_grads):
            gradients[at] = None
    for name, item in vars(call.context).items():
        setattr(context, name, inner.receive(item, is_saved=name == "to_save"))
    context.needs_input_grad = needs
    backward = function.backward if function.vjp is Function.vjp else function.vjp
    if _follows_autocast(call):
        backward = _settings_of(backward, torch.amp.custom_bwd)["bwd"]
    given = [gradients] if getattr(function, "boxed_grads_call", False) else gradients

    def run() -> tuple[Any, ...]:
        result = backward(context, *given)
        found = result if isinstance(result, tuple) else (result,)
        if len(found) < len(call.args):
            raise RuntimeError("it returns too few gradients")
        return tuple(gradient for gradient, arg in zip(found, call.args) if _is_differentiable(arg))

    return run


def _with_backward(
    tracer: Tracer, backward: Any, inputs: Any, outputs: Any, saved: Any, kept: Any, **marks: Any
) -> Tree:
    """The call as a loaded model makes it."""
    if backward is None:
        return record_backward(tracer, None, inputs, outputs, marks)
    inner = BackwardTracer(tracer)
    gradients = [inner.gradient(tracer.value(x)) for x in outputs]
    given = *gradients, *inner.receive(saved, is_saved=True), *inner.receive(kept)
    inner.run(lambda: tuple(backward(*given)))
    return record_backward(tracer, inner, inputs, outputs, marks)


EXTENSIONS.update({_attach: _attach, with_backward: _with_backward})
EXTRA_PATCHES.append(_Interceptor)
