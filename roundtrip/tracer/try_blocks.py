"""Torch calls inside a `try`, where the model takes another path whenever the call fails."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import torch

from roundtrip.ir.graph import Tree, leaves
from roundtrip.ir.tape import Var
from roundtrip.tracer.introspection.bytecode import caught_in, is_caught
from roundtrip.tracer.introspection.frames import own_frame
from roundtrip.tracer.shapes import KernelError, Meta

if TYPE_CHECKING:
    from roundtrip.tracer.tracer import Tracer

_ERRORS = ("RuntimeError", "IndexError", "ValueError", "AssertionError", "LinAlgError", "_LinAlgError")
# Whether these fail depends on their arguments' values.
_PARTIAL = re.compile(
    r"linalg\.(inv|solve|chol)|\.(inverse|cholesky|embedding|gather|index_select|one_hot|multinomial|nll_loss"
    r"|cross_entropy|binary_cross_entropy|take)$"
)
_REASON = "catches an error that depends on it"
_RESHAPES = re.compile(r"\.(view|reshape|unflatten|view_as|reshape_as)$")


def infer_or_raise(tracer: Tracer, name: str, function: Any, args: Tree, kwargs: Tree) -> Tree:
    """The call's result shapes, or the error that torch would raise."""
    sizes = tracer.sizes
    settled, equal, stretched = len(sizes.settled), len(sizes.equal), len(sizes.stretched)
    try:
        shapes = tracer.result_types.infer(name, function, args, kwargs, lambda: tracer.need(name))
        if name == "Tensor.view" and is_caught(*_ERRORS):
            _check_strides(tracer, args[0], shapes)
    except KernelError as error:
        if is_caught(*_ERRORS):
            dims = [dim for value in leaves((args, kwargs), Var) for dim in value.shape or ()]
            tracer.specialise(dims, _REASON)
        raise error.as_torch_raises_it() from error.__cause__
    # The call works only where these sizes are equal, or divide.
    needs = [*list(sizes.settled.items())[settled:], *list(sizes.equal.items())[equal:]]
    needs += [(axis, 1) for axis in list(sizes.stretched)[stretched:]]
    if _RESHAPES.search(name) and type(shapes) is Meta:
        needs += [(dim, 1) for dim in shapes.shape if type(dim) is not int and not dim.is_polynomial()]
    if needs and is_caught(*_ERRORS):
        tracer.specialise(leaves(needs, object), _REASON)
    if _may_fail_on_values(tracer, name, args, kwargs):
        raise tracer.refusal(
            f"it catches an error of `{name}`, which depends on a tensor's values",
            "Make the call safe with `clamp` or `torch.where`, and drop the `try`.",
        )
    return shapes


def _check_strides(tracer: Tracer, x: Var, result: Meta) -> None:
    layout = tracer.history.layout(x)
    if layout.is_contiguous() or result.dtype != x.dtype:
        return
    try:
        layout.view([tracer.sizes.hint(dim) or 2 for dim in result.shape])
    except RuntimeError as error:
        raise KernelError(f"`Tensor.view` fails: {error}") from error


def _may_fail_on_values(tracer: Tracer, name: str, args: Tree, kwargs: Tree) -> bool:
    """A `try` further out than the calling line is there for other errors, such as a lack of memory."""
    is_lookup = name == "Tensor.__getitem__" and any(
        x.shape is not None and x.dtype == torch.int64 for x in leaves(args[1:], Var)
    )
    if not (is_lookup or _PARTIAL.search(name)):
        return False
    is_tried = not caught_in(own_frame()).isdisjoint((*_ERRORS, "Exception", "BaseException"))
    return is_tried and any(map(tracer.history.varies, leaves((args[is_lookup:], kwargs), Var)))
