"""Generated `nn.Module` classes."""

import ast
import json
import linecache
import math
import operator
import sys
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import nn

from roundtrip.codegen.attributes import attribute_setter, reading_attributes
from roundtrip.codegen.methods import BodyWriter, method_lines
from roundtrip.codegen.statements import body_lines, indent
from roundtrip.codegen.syntax_check import check_methods
from roundtrip.errors import CallError
from roundtrip.ir.encoding import decode_class_spec, dumps, encode_class_spec
from roundtrip.ir.layers import LAYERS
from roundtrip.ir.members import resolve_paths
from roundtrip.ir.program import ClassSpec, ModuleSpec, Reads
from roundtrip.nn import calls, checks, functional, outputs, regions

# What generated code may use beside torch and the standard library.
RUNTIME = {name: getattr(functional, name) for name in functional.__all__} | {
    item.__name__: item
    for item in (
        calls.has_kinds,
        checks.fields_of,
        checks.matches,
        checks.require_length,
        checks.unsaved_call,
        outputs.Output,
        outputs.named_tuple,
        regions.autocast,
    )
}
_GLOBALS = {"__name__": "roundtrip.generated", "torch": torch, "F": F, "math": math, "operator": operator}
_classes: WeakValueDictionary[str, type[nn.Module]] = WeakValueDictionary()


@dataclass(frozen=True)
class Recipe:
    """All that a generated class is made from."""

    class_spec: ClassSpec
    layer: str
    # The length of each list that the class spec reaches into, by path.
    lists: dict[str, int]
    constants: list[str]
    attributes: Reads = field(default_factory=dict)

    @cached_property
    def text(self) -> str:
        return dumps(
            [encode_class_spec(self.class_spec), self.layer, self.lists, self.constants, self.attributes]
        )

    def methods(self, write: BodyWriter = body_lines) -> list[str]:
        base = self.layer if self.class_spec.inherits_forward else "Module"
        return method_lines(
            reading_attributes(self.class_spec, self.attributes), base, self.lists, self.constants, write
        )

    def parse(self, methods: list[str]) -> tuple[str, ast.Module]:
        """The class with those methods as text, and as a tree that has only what a model may contain."""
        source = "\n".join(["class Generated(Base):", *indent(methods or ["pass"]), ""])
        tree = ast.parse(source)
        members = {name for path in self.class_spec.paths for name in path.split(".")} | {*self.constants}
        members |= {name for name, places in self.attributes.items() if places}
        definition: Any = tree.body[0]
        check_methods(
            [*definition.body, *tree.body[1:]],
            members,
            self.class_spec.methods,
            self.class_spec.called_parameters,
        )
        return source, tree


def recipe_for(spec: ModuleSpec) -> Recipe:
    """The recipe of a custom module."""
    assert spec.class_spec is not None
    return Recipe(spec.class_spec, spec.layer, resolve_paths(spec), list(spec.constants), spec.reads)


def recipe_of(cls: type) -> Recipe | None:
    """The recipe of a generated class. Other classes, and subclasses of generated ones, have none."""
    return vars(cls).get("_recipe")


def is_current(module: nn.Module, spec: ModuleSpec) -> bool:
    """Whether the spec that `describe` gave says all that the module does, with no need to trace it."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # `edit.freeze` gives a norm a `train` of its own.
    if vars(module).keys() & {"forward", "train", "eval"} or not all(map(calls.is_own_hook, hooks)):
        return False
    if (recipe := recipe_of(type(module))) is None:
        return spec.class_spec is None
    return all(
        isinstance(items := spec.find(p), ModuleSpec) and len(items.children) == n
        for p, n in recipe.lists.items()
    )


def generate(recipe: Recipe) -> type[nn.Module]:
    name = recipe.class_spec.name
    source, tree = recipe.parse(recipe.methods())
    # Tracebacks and `inspect.getsource` find the code under this name.
    file = f"<roundtrip {sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {**_GLOBALS, **RUNTIME, "Base": LAYERS[recipe.layer]}
    exec(compile(tree, file, "exec"), namespace)
    cls = namespace["Generated"]
    cls.__name__ = cls.__qualname__ = name
    cls._recipe = recipe
    cls.__reduce_ex__ = _reduce
    if recipe.layer != "Module" and "qweight" in recipe.class_spec.paths:
        cls.weight = _Unmergeable()
        if recipe.layer.startswith("Conv"):
            cls.__new__ = _float_layer
    if recipe.attributes:
        cls.__setattr__ = attribute_setter(LAYERS[recipe.layer], recipe.attributes)
    return cls  # type: ignore[no-any-return]


def _float_layer(cls: type, *args: Any, **kwargs: Any) -> Any:
    """peft makes a convolution's adapters by calling its class, and a quantised one has no constructor."""
    return cls.__bases__[0](*args, **kwargs) if args or kwargs else object.__new__(cls)


class _Unmergeable:
    """peft has no hook for a layer that it cannot add to, so it is told when it reads the empty weight."""

    def __get__(self, layer: nn.Module | None, cls: type) -> NoReturn:
        caller = sys._getframe(1)
        is_peft = caller.f_code.co_name == "merge" and caller.f_globals["__name__"].startswith("peft.")
        weight = layer._parameters.get("weight") if is_peft and layer is not None else None
        if weight is not None and not weight.numel():
            raise CallError(
                f"cannot merge an adapter into a {cls.__name__}, whose weights are integers. Save the "
                "adapted model as it is, or load the file with `dequantize=True`, and adapt and merge that."
            )
        raise AttributeError("weight")  # `nn.Module.__getattr__` then finds it.


def _reduce(module: nn.Module, protocol: int) -> Any:
    """Pickle and copy by recipe, since the class cannot be imported by name."""
    recipe = recipe_of(type(module))
    if recipe is None:
        return object.__reduce_ex__(module, protocol)
    _classes[recipe.text] = type(module)
    return blank, (recipe.text,), module.__getstate__()


def blank(recipe: str) -> nn.Module:
    """An instance for pickle to fill. Pickles name this function."""
    cls = _classes.get(recipe)
    if cls is None:
        class_spec, *rest = json.loads(recipe)
        cls = _classes[recipe] = generate(Recipe(decode_class_spec(class_spec), *rest))
    return cls.__new__(cls)
