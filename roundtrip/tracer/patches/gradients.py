"""Tracing of `requires_grad`, grad mode, gradient hooks and checkpointing."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from roundtrip import _torch
from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Body, Checkpoint, flat_steps
from roundtrip.tracer.backward_tracer import BackwardTracer, record_backward, trace_backward
from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.introspection.frames import asking_frame, is_own
from roundtrip.tracer.proxy import TracedTensor
from roundtrip.tracer.run import EXTRA_PATCHES
from roundtrip.tracer.tensor_queries import handles
from roundtrip.tracer.to_program.ownership import is_number
from roundtrip.tracer.traced_model import TracedModel
from roundtrip.tracer.tracer import Refusal, Tracer
from roundtrip.tracer.undo import on_exit, redirect, undoes


@handles("requires_grad grad_fn")
def requires_grad(tracer: Tracer, function: Any, x: torch.Tensor) -> Any:
    if tracer.is_in_function and function.__self__.__name__ == "requires_grad" and is_own(asking_frame()):
        # As with `needs_input_grad`, it has to be ready for any caller.
        return x.is_floating_point() or x.is_complex()
    if type(x) is not TracedTensor or not is_own(asking_frame()):
        return function(x)
    tracer.reads_grad_mode = True
    answer = tracer.history.requires_grad(x.value, tracer.inputs_require_grad)
    if answer:
        # Freezing the loaded model's weights would make it false.
        flag = tracer.numbers.flag("Tensor.requires_grad", x.value)
        tracer.grad_checks.append(tracer.numbers.guard(flag))
    elif tracer.history.requires_grad(x.value, inputs_do=True):
        if tracer.branches_on_inputs_grad and function.__self__.__name__ == "requires_grad":
            flag = tracer.numbers.flag("Tensor.requires_grad", x.value)
            return tracer.numbers.guess("it branches on whether an input requires a gradient", flag)
        tracer.if_inputs_differ = tracer.if_inputs_differ or tracer.make_refusal(
            "it branches on whether an input requires a gradient, which is up to each caller",
            "Test `torch.is_grad_enabled()` or `self.training` instead.",
        )
    if function.__self__.__name__ == "requires_grad":
        return answer
    return object() if answer and x.value.step else None


@handles("register_hook register_post_accumulate_grad_hook")
def gradient_hook(tracer: Tracer, function: Any, x: torch.Tensor, hook: Callable[..., Any]) -> Any:
    if function.__name__ != "register_hook" or not _is_unread(tracer, x):
        tracer.untrainable("it puts a hook on a gradient of a weight, an argument or a result that is in use")
    else:
        _keep_hook(tracer, x, hook)
    return torch.utils.hooks.RemovableHandle(nn.Module()._forward_hooks)


def _is_unread(tracer: Tracer, x: torch.Tensor) -> bool:
    """Whether the running module has just made it, so that all of its gradient will come from later calls."""
    value, steps = tracer.value(x), list(flat_steps(tracer.frame.steps))
    if type(x) is not TracedTensor or value.step not in steps or value.base is not None:
        return False
    later = (step for step in steps[steps.index(value.step) + 1 :] if not is_number(step))
    given: list[Any] = leaves([(step.args, step.kwargs) for step in later], object)
    return not any(item is value or type(item) is Body for item in given)


def _keep_hook(tracer: Tracer, x: Any, hook: Callable[..., Any]) -> None:
    def prepare(inner: BackwardTracer) -> Callable[[], Any]:
        gradient = inner.gradient(x.value)
        return lambda: (gradient if (result := hook(gradient)) is None else result,)

    try:
        inner = trace_backward(tracer, prepare, [hook])
    except Exception as error:
        reason = error.obstacle if isinstance(error, Refusal) else str(error).rstrip(".")
        return tracer.untrainable(f"it puts a hook on a gradient that cannot be traced: {reason}")
    body = inner.as_body()
    if body.output != body.inputs[:1] or any(step.writes for step in flat_steps(body.steps)):
        x.value = record_backward(tracer, inner, [x], [x], {})[0].value


@undoes
def refuse_gradient_hooks(traced: TracedModel) -> None:
    weights = (weight for spec in traced.specs.values() for weight in spec.parameters.values())
    if not any(x is not None and (x._backward_hooks or x._post_accumulate_grad_hooks) for x in weights):
        return
    on_exit(traced.state.restore)
    for name, weight in traced.model.named_parameters():
        if hook := altering_hook(weight):
            code = getattr(hook, "__code__", None)
            raise Refusal(
                f"`{name}`",
                "a hook changes its gradient",
                f"{code.co_filename}:{code.co_firstlineno}" if code else "",
                "Remove the hook and add it again after `load`, or save for inference with `training=False`.",
            )


def altering_hook(weight: torch.Tensor) -> Any:
    """A hook on a weight's gradient that does more than watch it, if there is one."""
    # These run once the gradient is stored, where they can do anything to it and to the weight.
    for hook in (weight._post_accumulate_grad_hooks or {}).values():
        return hook
    # A hook may act only on large gradients, as one that clips them does.
    for hook, fill in product((weight._backward_hooks or {}).values(), (1, -6e4)):
        gradient = torch.full_like(weight, fill)
        try:
            result = hook(gradient)
        except Exception:
            if fill == 1:
                return hook
            continue  # It may assert that they are small.
        if (result is not None and result is not gradient) or gradient._version:
            return hook
    return None


def _watch_grad_mode(tracer: Tracer) -> None:
    def is_grad_enabled() -> bool:
        tracer.reads_grad_mode |= is_own(sys._getframe(2))
        return torch_state.is_grad_enabled()

    redirect(torch, "is_grad_enabled", is_grad_enabled)


def _region(tracer: Tracer, checkpoint: Checkpoint) -> Iterator[None]:
    frame = tracer.frame
    outside, frame.checkpoints = frame.checkpoints, (*frame.checkpoints, checkpoint)
    try:
        yield
    finally:
        frame.checkpoints = outside


def _reentrant(tracer: Tracer, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    for _ in _region(tracer, Checkpoint(True, preserve_rng_state)):
        result = function(*args)
    return result


def _non_reentrant(tracer: Tracer, function: Any, *args: Any, **options: Any) -> Iterator[None]:
    preserve_rng_state = options.get("preserve_rng_state", args[0] if args else True)
    return _region(tracer, Checkpoint(False, bool(preserve_rng_state)))


def _mark_checkpoints(tracer: Tracer) -> None:
    home = torch.utils.checkpoint
    redirect(home.CheckpointFunction, "apply", partial(_reentrant, tracer))
    redirect(home, _torch.checkpoint_generator_name(), partial(_non_reentrant, tracer))


EXTRA_PATCHES.extend([_watch_grad_mode, _mark_checkpoints])
