"""From a model to a Program, without running it."""

from collections.abc import Callable

from torch import nn

from roundtrip.program import layers
from roundtrip.program.classes import recipe_of
from roundtrip.program.interface import interface_of
from roundtrip.program.scope import Blueprint, Program, Scope


def describe(model: nn.Module, scopes: dict[nn.Module, Scope] | None = None) -> Program:
    """The model's tree, with its own tensors. `scopes` is filled with each module's scope.

    A generated class brings the forms that it was made from, which miss later changes to its lists.
    Other custom classes have no forms. `exporters.capture` traces the forms of both as they are now.
    """
    scopes = {} if scopes is None else scopes

    def visit(module: nn.Module) -> Scope:
        if module not in scopes:
            scopes[module] = _scope(module, visit)
        return scopes[module]

    return Program(visit(model), interface_of(model))


def _scope(module: nn.Module, visit: Callable[[nn.Module], Scope]) -> Scope:
    cls = type(module)
    scope = Scope(
        layers.stock_base(cls),
        children={name: None if child is None else visit(child) for name, child in module._modules.items()},
        parameters=dict(module._parameters),
        buffers=dict(module._buffers),
        non_persistent=module._non_persistent_buffers_set & set(module._buffers),
    )
    try:
        scope.settings, scope.attributes = layers.read_settings(module, scope.layer)
    except layers.NotStock:
        scope.layer = "Module"
    if recipe := recipe_of(cls):
        scope.blueprint = recipe.blueprint
        scope.constants = {name: getattr(module, name) for name in recipe.constants}
    elif cls is not layers.LAYERS[scope.layer]:
        scope.blueprint = Blueprint(cls.__name__)
    return scope
