"""How a loaded model keeps the `backward` of an `autograd.Function`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from roundtrip.errors import CallError


def with_backward(
    backward: Callable[..., Sequence[torch.Tensor | None]] | None,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    saved: Sequence[torch.Tensor] = (),
    kept: Sequence[Any] = (),
    dirty: Sequence[int] = (),
    non_differentiable: Sequence[int] = (),
    autocast: str | None = None,
) -> tuple[torch.Tensor, ...]:
    """The outputs, with `backward(*their gradients, *saved, *kept)` as the gradients of the inputs.

    `saved` goes through `save_for_backward`, and `kept` is held as it is. `dirty` has the positions of the
    outputs that are inputs changed in place. `autocast` is a type of device on which `backward` runs
    under this call's autocast state. If `backward` is None, the backward pass raises.

    >>> x = torch.tensor([0.4, 1.7], requires_grad=True)
    >>> (y,) = roundtrip.nn.functional.with_backward(lambda gradient: (gradient,), [x], [x.detach().round()])
    >>> y.tolist(), torch.autograd.grad(y.sum(), x)
    ([0.0, 2.0], (tensor([1., 1.]),))
    """
    if has_torch_function(tuple(outputs)):
        marks: dict[str, Any] = {
            "dirty": dirty,
            "non_differentiable": non_differentiable,
            "autocast": autocast,
        }
        return handle_torch_function(with_backward, outputs, backward, inputs, outputs, saved, kept, **marks)
    if not torch.is_grad_enabled():
        return tuple(outputs)
    if backward and autocast and torch.is_autocast_enabled(autocast):
        backward = torch.autocast(autocast, torch.get_autocast_dtype(autocast))(backward)
    # Autograd does not look inside a tuple, so only `inputs` get an edge.
    parts = backward, outputs, saved, kept, dirty, non_differentiable
    return WithBackward.apply(parts, *inputs)  # type: ignore[no-any-return]


class WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.function, outputs, saved, ctx.kept, dirty, non_differentiable = parts
        results = [x if at in dirty else x.detach() for at, x in enumerate(outputs)]
        ctx.mark_dirty(*[results[at] for at in dirty])
        ctx.mark_non_differentiable(*[results[at] for at in non_differentiable])
        # A second derivative flows through a saved output, so that has to be the tensor that is returned.
        returned = {id(old): new for old, new in zip(outputs, results)} | {id(x): x for x in inputs}
        ctx.save_for_backward(*[returned.get(id(x), x) for x in saved])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if ctx.function is None:
            raise CallError(
                "the model has an `autograd.Function` whose `backward` fails, or could not be saved. "
                "Saving the original without `training=False` tells which."
            )
        return None, *ctx.function(*gradients, *ctx.saved_tensors, *ctx.kept)
