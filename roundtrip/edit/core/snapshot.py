"""A model's state before an edit: for undoing the edit, and for telling what it changed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from roundtrip.ir.interface import interface_of

# Hook handles refer to these dicts, so they are restored in place.
_CONTAINERS: tuple[str, ...] = (
    "_modules",
    "_parameters",
    "_buffers",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)
_CONTAINERS += ("_forward_hooks", "_forward_hooks_with_kwargs", "_load_state_dict_pre_hooks")


@dataclass
class ModuleState:
    cls: type[nn.Module]
    attributes: dict[str, Any]
    contents: dict[str, dict[Any, Any]]


def shapes_by_key(model: nn.Module) -> dict[tuple[str, str], torch.Size]:
    return {
        (path, name): tensor.shape
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and not nn.parameter.is_lazy(tensor)
    }


def trainable(modules: Iterable[nn.Module]) -> dict[nn.Parameter, bool]:
    """Each parameter of these modules themselves, and its `requires_grad`."""
    return {x: x.requires_grad for module in modules for x in module._parameters.values() if x is not None}


class Snapshot:
    """It copies no tensor: edits replace tensors, and never write into them."""

    def __init__(self, model: nn.Module) -> None:
        self.paths = {module: path for path, module in model.named_modules()}
        self.states = {
            module: ModuleState(
                type(module), dict(vars(module)), {name: dict(vars(module)[name]) for name in _CONTAINERS}
            )
            for module in self.paths
        }
        self.trains = trainable(self.paths)
        self.shapes = shapes_by_key(model)
        self.interface = interface_of(model)
        self._random = torch.get_rng_state()

    def restore(self) -> None:
        for module, state in self.states.items():
            module.__class__ = state.cls
            vars(module).clear()
            vars(module).update(state.attributes)
            for name, items in state.contents.items():
                vars(module)[name].clear()
                vars(module)[name].update(items)
        for parameter, trains in self.trains.items():
            parameter.requires_grad = trains
        torch.set_rng_state(self._random)
