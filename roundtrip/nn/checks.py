"""How a loaded model refuses a call that it was not saved for."""

import dataclasses
from typing import Any

import torch
from torch import nn
from torch.overrides import wrap_torch_function

from roundtrip.errors import CallError


@wrap_torch_function(lambda condition: (condition,))
def require(condition: bool | torch.Tensor) -> None:
    """A condition on sizes or buffers that held when the model was saved."""
    if not condition:
        raise CallError(
            "the model was not saved for inputs of this size, or for these values of its buffers."
        )


def require_length(found: int, length: int) -> None:
    """It takes a number and not the list, which TorchScript could not pass."""
    if found != length:
        raise CallError(
            f"this list has {found} modules, but `forward` calls {length}, each in its own way. "
            "Use `roundtrip.edit.drop` and `roundtrip.edit.insert`, which rewrite `forward` too."
        )


def unsaved_call(module: nn.Module, saved: str) -> CallError:
    mode = "train" if module.training else "eval"
    return CallError(
        f"this call of `{type(module).__name__}`, in {mode} mode, was not saved. What was saved: {saved}. "
        "Call it in that way, or save the original again with an example that makes this call."
    )


def fields_of(value: Any) -> Any:
    """A dataclass as a dict, and anything else as it is."""
    if isinstance(value, dict) or not dataclasses.is_dataclass(value):
        return value
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def matches(value: Any, pattern: Any) -> bool:
    """Whether an argument has the saved nesting and literals. `...` stands for any tensor or size."""
    if pattern is ...:
        return value is not None
    if isinstance(pattern, tuple):
        return (
            isinstance(value, tuple | list)
            and len(value) == len(pattern)
            and all(map(matches, value, pattern))
        )
    if isinstance(pattern, dict):
        found = fields_of(value)
        keys = set(found) if isinstance(found, dict) else None
        return keys == set(pattern) and all(matches(found[key], pattern[key]) for key in pattern)
    return not isinstance(value, torch.Tensor) and bool(
        value == pattern or (value != value and pattern != pattern)
    )


class FixedSizes:
    """A forward pre-hook that refuses other sizes on the axes whose size is baked into `forward`."""

    def __init__(self, rules: list[tuple[int, str, tuple[Any, ...], int, int | str]]) -> None:
        # The argument's position and name, the keys down to the tensor, the axis, and its size or its name.
        self.rules = rules

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named: dict[str, int] = {}
        for position, name, keys, axis, size in self.rules:
            value = args[position] if position < len(args) else kwargs.get(name)
            for key in keys:
                value = None if value is None else fields_of(value)[key]
            if not isinstance(value, torch.Tensor) or value.ndim <= axis:
                continue
            if isinstance(size, str) and named.setdefault(size, value.shape[axis]) != value.shape[axis]:
                raise CallError(
                    f"`{name}` has shape {tuple(value.shape)}, but axis {axis} has to be {named[size]}."
                )
            if isinstance(size, int) and value.shape[axis] != size:
                raise CallError(
                    f"`{name}` has shape {tuple(value.shape)}, but the model was saved with axis {axis} "
                    f"fixed at {size}. Save the original with it dynamic, or use `roundtrip.edit.set_shapes`."
                )


class InputNames:
    """A forward pre-hook that takes inputs by their names in the file, where `forward` has others."""

    def __init__(self, parameters: dict[str, str]) -> None:
        self.parameters = parameters

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args, {self.parameters.get(name, name): value for name, value in kwargs.items()}
