"""From a Program to a model."""

from typing import Any

import torch
from torch import nn

from roundtrip._torch import gather_weights
from roundtrip.program import classes, layers, members
from roundtrip.program.interface import attach
from roundtrip.program.scope import Program, Scope


def build(program: Program) -> nn.Module:
    """A model in eval mode. It takes the Program's tensors as they are, without copying them."""
    model = Builder().module(program.root)
    attach(model, program.interface)
    return model


class Builder:
    """Makes each scope, tied weight and class once."""

    def __init__(self) -> None:
        self.modules: dict[Scope, nn.Module] = {}
        self._parameters: dict[int, nn.Parameter] = {}
        self._blanks: dict[Any, tuple[dict[str, Any], list[str]]] = {}
        self._classes: dict[str, type[nn.Module]] = {}

    def module(self, scope: Scope) -> nn.Module:
        if scope not in self.modules:
            members.check_names(scope)
            children = {name: child and self.module(child) for name, child in scope.children.items()}
            module = self._blank(scope, children)
            self.fill(module, scope, children)
            vars(module)["training"] = False
            for path in scope.blueprint.keep_train if scope.blueprint else ():
                vars(module.get_submodule(path))["training"] = True
            self.modules[scope] = module
        return self.modules[scope]

    def _blank(self, scope: Scope, children: dict[str, Any]) -> nn.Module:
        """Copying a layer of the same settings is ten times as fast as its constructor."""
        cls = self.class_of(scope)
        # Other constructors may look into their children.
        if scope.settings and children and scope.layer != "Fused":
            return layers.construct(cls, scope.settings, children.__getitem__)
        if (key := (scope.layer, repr(scope.settings))) not in self._blanks:
            state = vars(layers.construct(layers.LAYERS[scope.layer], scope.settings, children.__getitem__))
            containers = [name for name, item in state.items() if isinstance(item, dict | set | list)]
            self._blanks[key] = state, containers
        module, (state, containers) = cls.__new__(cls), self._blanks[key]
        own = vars(module)
        own |= state
        for name in containers:
            own[name] = state[name].copy() if state[name] else type(state[name])()
        return module

    def class_of(self, scope: Scope) -> type[nn.Module]:
        if scope.blueprint is None:
            return layers.LAYERS[scope.layer]
        recipe = classes.recipe_for(scope)
        key = repr((id(recipe.blueprint), recipe.layer, recipe.lists, recipe.constants))
        if key not in self._classes:
            self._classes[key] = classes.generate(recipe)
        return self._classes[key]

    def fill(self, module: nn.Module, scope: Scope, children: dict[str, Any]) -> None:
        """Give a module the scope's children, tensors and attributes, in place of those that it has."""
        state = vars(module)
        # A constructor's `self.norm = None` would hide a child of that name. A function stays:
        # a copied TransformerDecoderLayer has `F.relu` beside its child `activation`, and runs that.
        for name in (*children, *scope.parameters, *scope.buffers):
            if name in state and not callable(state[name]):
                del state[name]
        state |= scope.attributes | scope.constants
        state["_modules"] = children
        state["_parameters"] = {name: self._parameter(item) for name, item in scope.parameters.items()}
        state["_buffers"] = dict(scope.buffers)
        state["_non_persistent_buffers_set"] = set(scope.non_persistent)
        if isinstance(module, nn.RNNBase):
            gather_weights(module)

    def _parameter(self, tensor: torch.Tensor | None) -> nn.Parameter | None:
        if tensor is None or isinstance(tensor, nn.Parameter):
            return tensor
        if id(tensor) not in self._parameters:
            trains = tensor.is_floating_point() or tensor.is_complex()
            self._parameters[id(tensor)] = nn.Parameter(tensor, trains)
        return self._parameters[id(tensor)]
