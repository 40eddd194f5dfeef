"""From a model to a Program, without running it."""

from collections.abc import Callable

from torch import nn

from roundtrip.codegen.attributes import with_present_values
from roundtrip.codegen.classes import recipe_of
from roundtrip.ir import fusion, layers
from roundtrip.ir.interface import interface_of
from roundtrip.ir.program import ClassSpec, ModuleSpec, Program, join


def describe(model: nn.Module, specs: dict[nn.Module, ModuleSpec] | None = None) -> Program:
    """The model's tree, with its own tensors. `specs` is filled with each module's spec.

    A generated class brings the graphs that it was made from, which miss later changes to its lists.
    Other custom classes have no graphs. `tracer.capture` traces both as they are now.
    """
    specs = {} if specs is None else specs

    def visit(module: nn.Module) -> ModuleSpec:
        if module not in specs:
            specs[module] = _module_spec(module, visit)
        return specs[module]

    return Program(visit(model), interface_of(model))


def keys_if_regrouped(model: nn.Module) -> list[tuple[str, str]]:
    """For each parameter: the keys that fusing and unfusing would give it, each with its present key."""
    own, found = {id(tensor): key for key, tensor in model.named_parameters()}, []
    for change in (fusion.fuse, fusion.unfuse):
        change(program := describe(model))
        for path, spec in program.root.walk():
            found += [(join(path, name), own[id(x)]) for name, x in spec.tensors().items() if id(x) in own]
    return found


def _module_spec(module: nn.Module, visit: Callable[[nn.Module], ModuleSpec]) -> ModuleSpec:
    cls = type(module)
    spec = ModuleSpec(
        layers.stock_base(cls),
        children={name: None if child is None else visit(child) for name, child in module._modules.items()},
        parameters=dict(module._parameters),
        buffers=dict(module._buffers),
        non_persistent=module._non_persistent_buffers_set & set(module._buffers),
    )
    try:
        spec.settings, spec.attributes = layers.read_settings(module, spec.layer)
    except layers.NotStock:
        spec.layer = "Module"
    if recipe := recipe_of(cls):
        spec.class_spec = with_present_values(recipe.class_spec, recipe.attributes, module)
        spec.constants = {name: getattr(module, name) for name in recipe.constants}
    elif cls is not layers.LAYERS[spec.layer]:
        spec.class_spec = ClassSpec(cls.__name__)
    return spec
