"""How a loaded model keeps its `Interface`, and holds callers to the sizes that are baked into it."""

from typing import Any

from torch import nn

from roundtrip.nn.checks import FixedSizes
from roundtrip.program.graph import Struct, Tree
from roundtrip.program.scope import Interface, TensorSpec

_ATTRIBUTE = "_roundtrip_interface"


def interface_of(model: object) -> Interface | None:
    return getattr(model, "__dict__", {}).get(_ATTRIBUTE)


def attach(model: nn.Module, interface: Interface | None) -> None:
    """Give a model its interface, in place of any that it has."""
    vars(model)[_ATTRIBUTE] = interface
    for key, hook in list(model._forward_pre_hooks.items()):
        if isinstance(hook, FixedSizes):
            del model._forward_pre_hooks[key], model._forward_pre_hooks_with_kwargs[key]
    if interface and (rules := fixed_sizes(interface)):
        model.register_forward_pre_hook(FixedSizes(rules), with_kwargs=True)


def fixed_sizes(interface: Interface) -> list[Any]:
    """The rules for `FixedSizes`."""
    return [
        (position, name, keys, axis, spec.shape[axis])
        for position, (name, tree) in enumerate(interface.inputs.items())
        for keys, spec in _specs(tree, ())
        for axis in spec.enforced
        if spec.shape
    ]


def _specs(tree: Tree, keys: tuple[Any, ...]) -> list[tuple[tuple[Any, ...], TensorSpec]]:
    if isinstance(tree, Struct):
        tree = list(tree.fields.values()) if tree.kind == "namedtuple" else tree.fields
    if isinstance(tree, dict | tuple | list):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return [found for key, item in items for found in _specs(item, (*keys, key))]
    return [(keys, tree)] if isinstance(tree, TensorSpec) else []
