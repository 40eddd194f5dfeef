"""The elementwise calls of einx, which compiles each one for the sizes that it is given."""

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from roundtrip.tracer.run import EXTRA_PATCHES
from roundtrip.tracer.tracer import Tracer
from roundtrip.tracer.undo import redirect

_BINARY = (
    "add subtract multiply divide less less_equal greater greater_equal not_equal logical_and logical_or"
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(torch, name) for name in _BINARY.split()} | {
    "equal": torch.eq,
    "where": torch.where,
}
# Names, axes of 1 and a bare ellipsis. Groups and brackets are left to the library.
_AXIS = re.compile(r"[A-Za-z_]\w*|1|\.\.\.")


def _elementwise(
    original: Callable[..., Any], name: str, description: str, /, *args: Any, **kwargs: Any
) -> Any:
    left, arrow, right = description.partition("->")
    terms = [text.split() for text in left.split(",")]
    output = right.split() if arrow else max(terms, key=len)
    is_plain = all(_AXIS.fullmatch(axis) for term in (*terms, output) for axis in term)
    if is_plain and not kwargs and len(args) == len(terms) == (3 if name == "where" else 2):
        # How many axes the ellipsis stands for.
        spans = {getattr(x, "ndim", 0) - len(term) + 1 for x, term in zip(args, terms) if "..." in term} or {
            0
        }
        output, *terms = (_spelt_out(term, max(spans)) for term in (output, *terms))
        if len(spans) == 1 and all(map(partial(_fits, output), args, terms)):
            like = next(x for x in args if isinstance(x, torch.Tensor))
            tensors = [
                x if isinstance(x, torch.Tensor) else torch.asarray(x, device=like.device) for x in args
            ]
            return _FUNCTIONS[name](*map(partial(_aligned, output), tensors, terms))
    return original(description, *args, **kwargs)


def _spelt_out(term: list[str], span: int) -> list[str]:
    return [part for axis in term for part in ([f".{n}" for n in range(span)] if axis == "..." else [axis])]


def _fits(output: list[str], x: Any, term: list[str]) -> bool:
    rank = x.ndim if isinstance(x, torch.Tensor) else 0 if isinstance(x, int | float) else None
    return rank == len(term) == len(set(term)) and all(
        axis != "1" and output.count(axis) == 1 for axis in term
    )


def _aligned(output: list[str], x: torch.Tensor, term: list[str]) -> torch.Tensor:
    """With its axes in the output's order, and one of size 1 for each that it lacks."""
    order = [term.index(axis) for axis in output if axis in term]
    x = x if order == sorted(order) else x.permute(order)
    return (
        x if len(term) == len(output) else x[tuple(slice(None) if axis in term else None for axis in output)]
    )


def _without_compiling(tracer: Tracer) -> None:
    home = sys.modules.get("einx")
    for name in _FUNCTIONS if home else ():
        if original := getattr(home, name, None):
            redirect(home, name, partial(_elementwise, original, name))


EXTRA_PATCHES.append(_without_compiling)
