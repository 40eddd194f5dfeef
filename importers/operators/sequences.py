"""Sequences, which are lists of tensors, and optionals, which are a value or None."""

from typing import Any

import torch
from torch import Tensor

from roundtrip.errors import CallError
from roundtrip.importers.registry import imports


@imports("SequenceEmpty")
def empty(*, dtype: int | None) -> list[Tensor]:
    # A list has no element type to set.
    return []


@imports("SequenceConstruct")
def construct(*tensors: Tensor) -> list[Tensor]:
    return list(tensors)


@imports("SequenceAt")
def item_at(sequence: list[Tensor], position: int) -> Tensor:
    return sequence[position]


@imports("SequenceLength")
def length(sequence: list[Tensor]) -> Tensor:
    return torch.tensor(len(sequence))


@imports("SequenceInsert")
def insert(sequence: list[Tensor], tensor: Tensor, position: int | None) -> list[Tensor]:
    return [*sequence, tensor] if position is None else [*sequence[:position], tensor, *sequence[position:]]


@imports("SequenceErase")
def erase(sequence: list[Tensor], position: int | None) -> list[Tensor]:
    kept = list(sequence)
    del kept[-1 if position is None else position]
    return kept


@imports("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None, *, axis: int, keepdims: int) -> list[Tensor]:
    if split is not None and split.ndim:
        return list(x.split(split.tolist(), axis))
    if split is None and not keepdims:
        return list(x.unbind(axis))
    # torch cuts an empty axis into one part, and ONNX into none.
    return list(x.split(1 if split is None else split.item(), axis)) if x.shape[axis] else []


@imports("ConcatFromSequence")
def join(sequence: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)


@imports("Optional")
def optional(value: Any, *, type: Any) -> Any:
    # None has no element type to set.
    return value


@imports("OptionalHasElement")
def has_element(value: Any) -> Tensor:
    return torch.tensor(value is not None)


@imports("OptionalGetElement")
def element(value: Any) -> Any:
    if value is None:
        raise CallError("the model reads an optional value that is None. Pass a value for it.")
    return value
