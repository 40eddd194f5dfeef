"""Definitions that are copied into a standalone file, each only if the file uses it."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file


def load_constant(name: str) -> torch.Tensor:
    """A tensor that is not in `state_dict()`, and is too long to write out."""
    return load_file(Path(__file__).with_name("constants.safetensors"))[name].clone()


def require_size(x: torch.Tensor, axis: int, size: int) -> None:
    if x.ndim > axis and x.size(axis) != size:
        raise ValueError(f"got shape {list(x.shape)}, but axis {axis} is fixed at {size}")


def with_members(module: Any, members: dict[str, Any]) -> Any:
    for name, member in members.items():
        if isinstance(member, torch.Tensor) and hasattr(module, name):
            delattr(module, name)  # torch puts no buffer in a parameter's place.
        setattr(module, name, member)
    return module


def member_at(model: Any, path: str) -> Any:
    for name in path.split(".") if path else ():
        model = model._modules[name] if name in model._modules else getattr(model, name)
    return model
