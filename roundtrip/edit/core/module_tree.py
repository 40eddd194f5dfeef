"""Finding, adding and removing modules and tensors in a model's tree."""

from collections.abc import Container
from typing import Any

from torch import nn

from roundtrip.ir.names import identifier

Slot = tuple[nn.Module, str]


def slots_in(model: nn.Module) -> dict[nn.Module, list[Slot]]:
    """For each module, the modules that hold it and its name in each."""
    found: dict[nn.Module, list[Slot]] = {}
    for holder in model.modules():
        for name, child in holder._modules.items():
            if child is not None:
                found.setdefault(child, []).append((holder, name))
    return found


def tensor_slots(model: nn.Module, ids: Container[int]) -> list[tuple[nn.Module, dict[str, Any], str]]:
    """Each module that holds one of these tensors, the dict that it is in, and its key there."""
    stores = [(m, store) for m in model.modules() for store in (m._parameters, m._buffers, vars(m))]
    return [(m, store, name) for m, store in stores for name, item in store.items() if id(item) in ids]


def modules_without(model: nn.Module, left_out: set[nn.Module]) -> set[nn.Module]:
    """The modules that the model would still hold."""
    return {module for _, module in model.named_modules(memo=set(left_out))}


def is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential | nn.ModuleList)


def remove(holder: nn.Module, gone: set[str]) -> None:
    """Remove these children. A list is renumbered, as it is with `del`."""
    _arrange(holder, [(name, child) for name, child in holder._modules.items() if name not in gone])


def put_beside(slot: Slot, module: nn.Module, name: str | None, *, after: bool) -> None:
    holder, neighbour = slot
    children = list(holder._modules.items())
    name = name or identifier(type(module).__name__.lower(), dir(holder))
    children.insert(list(holder._modules).index(neighbour) + after, (name, module))
    _arrange(holder, children)


def put_at_end(holder: nn.Module, module: nn.Module, name: str, *, after: bool) -> None:
    children = list(holder._modules.items())
    _arrange(holder, [*children, (name, module)] if after else [(name, module), *children])


def _arrange(holder: nn.Module, children: list[tuple[str, nn.Module | None]]) -> None:
    numbered = is_list(holder) and all(name.isdigit() for name in holder._modules)
    holder._modules.clear()
    holder._modules.update(
        (str(at) if numbered else name, child) for at, (name, child) in enumerate(children)
    )
