"""How a loaded model keeps its `Interface`, and holds callers to the sizes that are baked into it."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from roundtrip.ir.calls import hooked_forms, size_rules
from roundtrip.ir.graph import map_tree
from roundtrip.ir.program import Interface, ModuleSpec, TensorSpec, join
from roundtrip.nn.calls import HookedMethod, hook_calls, is_own_hook
from roundtrip.nn.checks import FixedSizes, InputNames
from roundtrip.nn.scripting import InputChecks
from roundtrip.nn.state_keys import match_fusing

_ATTRIBUTE = "_roundtrip_interface"


def interface_of(model: nn.Module) -> Interface | None:
    """If the model has been converted with `.half()` or the like, so are the inputs that matched it."""
    interface, before = vars(model).get(_ATTRIBUTE, (None, None))
    if interface is None or before is None or (now := _precision(model) or before) == before:
        return interface  # type: ignore[no-any-return]

    def converted(leaf: Any) -> Any:
        return replace(leaf, dtype=now) if type(leaf) is TensorSpec and leaf.dtype == before else leaf

    calls = tuple(replace(call, inputs=map_tree(converted, call.inputs)) for call in interface.calls)
    return replace(interface, inputs=map_tree(converted, interface.inputs), calls=calls)  # type: ignore[no-any-return]


def attach(model: nn.Module, interface: Interface | None) -> None:
    """Give a model its interface, in place of any that it has."""
    vars(model)[_ATTRIBUTE] = interface, _precision(model)
    for key, hook in list(model._forward_pre_hooks.items()):
        if is_own_hook(hook):
            del model._forward_pre_hooks[key], model._forward_pre_hooks_with_kwargs[key]
    for key, hook in list(model._forward_hooks.items()):
        if is_own_hook(hook):
            del model._forward_hooks[key], model._forward_hooks_with_kwargs[key]
    for name in [name for name, item in vars(model).items() if isinstance(item, HookedMethod)]:
        del vars(model)[name]
    if all(
        getattr(hook, "hook", hook) is not match_fusing for hook in model._load_state_dict_pre_hooks.values()
    ):
        model.register_load_state_dict_pre_hook(match_fusing)
    if interface is None:
        return
    names = {spec.name: name for name, spec in interface.inputs.items() if type(spec) is TensorSpec}
    aliases = {alias: name for alias, name in names.items() if alias not in interface.inputs}
    # The user's own class, which an edit may have kept, takes a cache object by itself.
    hooked = hooked_forms(interface) if interface.calls or hasattr(type(model), "_recipe") else {}
    rules = [] if "forward" in hooked else size_rules(interface.inputs)
    if aliases or rules:
        checks = InputChecks(InputNames(aliases), FixedSizes(rules), len(interface.inputs))
        model.register_forward_pre_hook(checks.check_inputs, with_kwargs=True)
    for method, forms in hooked.items():
        hook_calls(model, method, forms)


def tensors_by_path(root: ModuleSpec) -> dict[str, torch.Tensor]:
    """A layer has the same path here whether or not it is wrapped in `Fused`."""
    found: dict[str, torch.Tensor] = {}
    paths = {root: ""}
    for _, spec in root.walk():
        found |= {join(paths[spec], name): tensor for name, tensor in spec.tensors().items()}
        for name, child in spec.children.items():
            if child is not None:
                is_wrapped = spec.layer == "Fused" and name == "layer"
                paths.setdefault(child, paths[spec] if is_wrapped else join(paths[spec], name))
    return found


def _precision(model: nn.Module) -> torch.dtype | None:
    return next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), None)
