"""Capturing `torch.vmap`: its function is traced on one slice of the inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from roundtrip import _torch
from roundtrip.ir.functions import ASSIGN, RANDOM
from roundtrip.ir.tape import Step, Var, flat_steps, root_of
from roundtrip.nn.vectorised import vmap
from roundtrip.tracer.run import EXTRA_PATCHES
from roundtrip.tracer.tracer import EXTENSIONS, Tracer
from roundtrip.tracer.undo import redirect
from roundtrip.tracer.unknown_sizes import record

Function = Callable[..., Any]


def _vmap(
    tracer: Tracer,
    function: Function,
    inputs: Sequence[Any],
    in_dims: Sequence[int],
    out_dims: Sequence[int],
    chunk_size: int | None = None,
) -> Any:
    mapped = tracer.tree(list(inputs))
    count, *others = (x.shape[axis] for x, axis in zip(mapped, in_dims))
    for other in others:
        if len({tracer.sizes.hint(other), tracer.sizes.hint(count)} - {None}) > 1:
            raise ValueError("vmap is given inputs of different lengths")
        count = tracer.sizes.equate(count, other, tracer.need())
    slices = [Var(x.dtype, x.shape[:axis] + x.shape[axis + 1 :]) for x, axis in zip(mapped, in_dims)]
    body = tracer.body(lambda *given: tuple(function(*given)), slices)
    _check_is_pure(tracer, list(flat_steps(body.steps)))
    results = [
        Var(x.dtype, (*x.shape[:axis], count, *x.shape[axis:])) for x, axis in zip(body.output, out_dims)
    ]
    args = body, mapped, list(in_dims), list(out_dims)
    return record(tracer, "vmap", args, {"chunk_size": chunk_size} if chunk_size else {}, results)


def _check_is_pure(tracer: Tracer, steps: list[Step]) -> None:
    for step in steps:
        if step.target == ASSIGN or (step.writes and root_of(step.writes).step not in steps):
            raise tracer.refusal(
                "a function under `vmap` writes into a tensor from outside", "`clone` it first."
            )
        if "training" in step.kwargs:
            tracer.on_mode_use()
        is_off = step.kwargs.get("training") is False or step.kwargs.get("p") == 0
        if RANDOM.search(step.target) and not is_off:
            raise tracer.refusal(
                "it draws random numbers under `vmap`", "Draw them first, and map over them."
            )


def _flattened(
    function: Function,
    in_dims: Any,
    out_dims: Any,
    randomness: str,
    chunk_size: int | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """torch's `vmap`, whose arguments and results are nested, in terms of ours."""
    given, nesting = _torch.tree_flatten(args)
    axes = _torch.broadcast_to_and_flatten(in_dims, nesting)
    if axes is None or all(axis is None for axis in axes):
        raise ValueError(f"`in_dims={in_dims}` does not fit the arguments of vmap")
    # The body fills these in, since only it sees the results.
    returned: list[Any] = []
    placed: list[int] = []

    def body(*slices: torch.Tensor) -> Any:
        rest = iter(slices)
        arguments = [item if axis is None else next(rest) for item, axis in zip(given, axes)]
        result = function(*_torch.tree_unflatten(arguments, nesting), **kwargs)
        found, structure = _torch.tree_flatten(result)
        is_single = isinstance(result, torch.Tensor) and isinstance(out_dims, tuple)
        places = list(out_dims) if is_single else _torch.broadcast_to_and_flatten(out_dims, structure)
        tensors = [(x, axis) for x, axis in zip(found, places, strict=True) if isinstance(x, torch.Tensor)]
        returned[:] = found, structure, places
        placed[:] = [(axis or 0) % (x.ndim + 1) for x, axis in tensors]
        return [x for x, _ in tensors]

    mapped = [(x, axis) for x, axis in zip(given, axes) if axis is not None]
    inputs, sources = [x for x, _ in mapped], [range(x.ndim)[axis] for x, axis in mapped]
    stacked = iter(vmap(body, inputs, sources, placed, chunk_size))
    found, structure, places = returned
    # A result with no axis is the same for every slice.
    results = [
        item if not isinstance(item, torch.Tensor) else next(stacked)[0] if axis is None else next(stacked)
        for item, axis in zip(found, places)
    ]
    return _torch.tree_unflatten(results, structure)


def as_one_call() -> None:
    """For a real run. A function mode cannot look into the batched tensors that `vmap` makes."""
    original = getattr(*_torch.vmap_entry())

    def run(args: Any, kwargs: Any) -> Any:
        return original(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = tuple(x for x in _torch.tree_leaves(args) if isinstance(x, torch.Tensor))
        return (
            handle_torch_function(run, tensors, args, kwargs)
            if has_torch_function(tensors)
            else run(args, kwargs)
        )

    redirect(*_torch.vmap_entry(), call)


def _while_tracing(original: Function, *args: Any, **kwargs: Any) -> Any:
    """The tracer runs parts of its tape again with itself switched off, and those need the real one."""
    is_traced = has_torch_function(tuple(_torch.tree_leaves(args)))
    return (_flattened if is_traced else original)(*args, **kwargs)


EXTENSIONS[vmap] = _vmap
EXTRA_PATCHES.append(
    lambda tracer: redirect(*_torch.vmap_entry(), partial(_while_tracing, getattr(*_torch.vmap_entry())))
)
