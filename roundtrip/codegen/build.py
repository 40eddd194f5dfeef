"""From a Program to a model."""

from typing import Any

import torch
from torch import nn

from roundtrip._torch import gather_weights
from roundtrip.codegen import classes
from roundtrip.ir import layers, members
from roundtrip.ir.interface import attach
from roundtrip.ir.plain_data import as_object
from roundtrip.ir.program import ModuleSpec, Program


def build(program: Program) -> nn.Module:
    """A model in eval mode. It takes the Program's tensors as they are, without copying them."""
    model = ModuleBuilder().module(program.root)
    attach(model, program.interface)
    return model


class ModuleBuilder:
    """Makes each module, tied weight and class once."""

    def __init__(self) -> None:
        self.modules: dict[ModuleSpec, nn.Module] = {}
        self._parameters: dict[int, nn.Parameter] = {}
        self._blanks: dict[Any, tuple[dict[str, Any], list[str]]] = {}
        self._objects: dict[int, Any] = {}
        self._classes: dict[str, type[nn.Module]] = {}

    def module(self, spec: ModuleSpec) -> nn.Module:
        if spec not in self.modules:
            members.check_names(spec)
            children = {name: child and self.module(child) for name, child in spec.children.items()}
            module = self._blank(spec, children)
            self.fill(module, spec, children)
            vars(module)["training"] = False
            for path in spec.class_spec.keep_train if spec.class_spec else ():
                vars(module.get_submodule(path))["training"] = True
            self.modules[spec] = module
        return self.modules[spec]

    def _blank(self, spec: ModuleSpec, children: dict[str, Any]) -> nn.Module:
        """Copying a layer of the same settings is ten times as fast as its constructor."""
        cls = self.class_of(spec)
        # Other constructors may look into their children.
        if spec.settings and children and spec.layer != "Fused":
            # The generated class would refuse the settings that its `forward` has as literals.
            module = layers.construct(layers.LAYERS[spec.layer], spec.settings, children.__getitem__)
            module.__class__ = cls
            return module
        if (key := (spec.layer, repr(spec.settings))) not in self._blanks:
            state = vars(layers.construct(layers.LAYERS[spec.layer], spec.settings, children.__getitem__))
            containers = [name for name, item in state.items() if isinstance(item, dict | set | list)]
            self._blanks[key] = state, containers
        module, (state, containers) = cls.__new__(cls), self._blanks[key]
        own = vars(module)
        own |= state
        for name in containers:
            own[name] = state[name].copy() if state[name] else type(state[name])()
        return module

    def class_of(self, spec: ModuleSpec) -> type[nn.Module]:
        if spec.class_spec is None:
            return layers.LAYERS[spec.layer]
        recipe = classes.recipe_for(spec)
        key = repr((id(recipe.class_spec), recipe.layer, recipe.lists, recipe.constants, recipe.attributes))
        if key not in self._classes:
            self._classes[key] = classes.generate(recipe)
        return self._classes[key]

    def fill(self, module: nn.Module, spec: ModuleSpec, children: dict[str, Any]) -> None:
        """Give a module the spec's children, tensors and attributes, in place of those that it has."""
        state = vars(module)
        # A constructor's `self.norm = None` would hide a child of that name. A function stays:
        # a copied TransformerDecoderLayer has `F.relu` beside its child `activation`, and runs that.
        for name in (*children, *spec.parameters, *spec.buffers):
            if name in state and not callable(state[name]):
                del state[name]
        state |= spec.attributes | spec.constants
        for name, tree in spec.plain.items():
            if id(tree) not in self._objects:
                self._objects[id(tree)] = as_object(tree, frozen=name in spec.reads)
            state[name] = self._objects[id(tree)]
        state["_modules"] = children
        state["_parameters"] = {name: self._parameter(item) for name, item in spec.parameters.items()}
        state["_buffers"] = dict(spec.buffers)
        state["_non_persistent_buffers_set"] = set(spec.non_persistent)
        if isinstance(module, nn.RNNBase):
            gather_weights(module)

    def _parameter(self, tensor: torch.Tensor | None) -> nn.Parameter | None:
        if tensor is None or isinstance(tensor, nn.Parameter):
            return tensor
        if id(tensor) not in self._parameters:
            trains = tensor.is_floating_point() or tensor.is_complex()
            self._parameters[id(tensor)] = nn.Parameter(tensor, trains)
        return self._parameters[id(tensor)]
