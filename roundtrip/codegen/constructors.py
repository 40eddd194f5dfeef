"""The classes of a standalone model. What differs among a class's instances becomes its parameters."""

from __future__ import annotations

import builtins
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from roundtrip.codegen.classes import recipe_for
from roundtrip.codegen.describe import describe
from roundtrip.codegen.expressions import tree_source
from roundtrip.codegen.statements import indent
from roundtrip.ir import layers
from roundtrip.ir.encoding import same
from roundtrip.ir.graph import Attr, Struct, Tree
from roundtrip.ir.members import is_list
from roundtrip.ir.names import RESERVED, identifier, is_identifier
from roundtrip.ir.program import ModuleSpec

_WIDTH = 100
# What a standalone file defines beside its classes.
OWN_NAMES = RESERVED | {"Fused", "Path", "load", "load_file", "with_members", "Tensor", "Any", "np"}
OWN_NAMES |= {"FixedSizes", "OPERATORS", "OrderedDict", "hook_calls", "member_at", "replace"}
OWN_NAMES |= {"model", "name", "sizes", "tensor"}
# These layers turn one number into a tuple by themselves.
_SPREAD = re.compile(
    r"Conv.*\.(kernel_size|stride|(output_)?padding|dilation)|(Layer|RMS)Norm\.normalized_shape"
)
# People pass this many of a layer's first settings by position, if they have no default.
_BY_POSITION = 2


class _Default(str):
    """A setting's default value. It is left out, unless the class's other instances differ in it."""


class _Unlabelled(str):
    """A keyword that is passed by position. It still names the parameter that stands for its value."""


@dataclass(frozen=True)
class Make:
    """A call, or brackets, with each argument under its keyword, or under None if it goes by position."""

    opening: str
    arguments: tuple[tuple[str | None, Expression], ...] = ()
    closing: str = ")"


Expression = Make | str


@dataclass
class _Class:
    name: str
    layer: str
    methods: list[str]
    # Each instance, and its number.
    specs: dict[ModuleSpec, int] = field(default_factory=dict)
    # Each parameter of `__init__`, and what each instance passes for it.
    parameters: dict[str, list[Expression]] = field(default_factory=dict)


class Constructors:
    def __init__(self, root: ModuleSpec) -> None:
        # Shared modules and tied weights are made once, under their first path.
        self.owners: dict[int, tuple[ModuleSpec, str]] = {}
        self._classes: dict[Any, _Class] = {}
        self._class_of: dict[ModuleSpec, _Class] = {}
        self._fresh: dict[str, ModuleSpec] = {}
        self._taken = {*OWN_NAMES, *dir(builtins)}
        self._methods: dict[str, list[str]] = {}
        # A container that several modules hold is written once, for the first.
        self._root, self._holders = (
            root,
            {id(x): s for _, s in list(root.walk())[::-1] for x in s.plain.values()},
        )
        self._claim(root)
        self._group(root)
        in_order = [self._classes[key] for key in sorted(self._classes, key=lambda key: key[-1])]
        self.names = {cls.name for cls in in_order}
        self.sources = [self._class_source(cls) for cls in in_order]
        self.root = self._expression(root)

    def _claim(self, spec: ModuleSpec) -> None:
        for name, item in (spec.tensors() | spec.children).items():
            if item is not None and id(item) not in self.owners:
                self.owners[id(item)] = spec, name
                if isinstance(item, ModuleSpec):
                    self._claim(item)

    def _owned(self, spec: ModuleSpec) -> dict[str, Any]:
        items = spec.parameters | spec.buffers | spec.constants | spec.children
        return {
            name: item if self.owners.get(id(item)) == (spec, name) else None for name, item in items.items()
        }

    def _group(self, spec: ModuleSpec) -> int:
        """Sort modules into classes. Returns the height, which keeps a class from holding itself."""
        below = [self._group(item) for item in self._owned(spec).values() if isinstance(item, ModuleSpec)]
        height = 1 + max(below, default=0)
        if spec.class_spec is not None:
            recipe = recipe_for(spec)
            if (methods := self._methods.get(recipe.text)) is None:
                methods = self._methods[recipe.text] = recipe.methods()
                recipe.parse(methods)
            members = None if is_list(spec) else tuple(self._owned(spec))
            key = (spec.class_spec.name, spec.layer, tuple(methods), members, height)
            if key not in self._classes:
                wanted = spec.class_spec.name + "Module" * (spec.class_spec.name in OWN_NAMES)
                self._taken.add(name := identifier(wanted, self._taken))
                self._classes[key] = _Class(name, spec.layer, methods)
            self._class_of[spec] = self._classes[key]
            self._classes[key].specs[spec] = len(self._classes[key].specs)
        return height

    def _class_source(self, cls: _Class) -> list[str]:
        bases = [Make("super().__init__(", self._base_arguments(spec)) for spec in cls.specs]
        if cls.layer in layers.LISTS and len({len(base.arguments) for base in bases}) > 1:
            cls.parameters["modules"] = [Make("[", base.arguments, "]") for base in bases]
            body = ["super().__init__(*modules)"]
        else:
            body = lines_of(self._merge(cls, "settings", bases))
        members = [self._members(spec) for spec in cls.specs]
        for name in dict.fromkeys(name for found in members for name in found):
            value = self._merge(cls, name, [found.get(name, "None") for found in members])
            plain = is_identifier(name)
            setter = Make("setattr(", ((None, "self"), (None, tree_source(name)), (None, value)))
            body += lines_of(value, f"self.{name} = ") if plain else lines_of(setter)
        header = lines_of(Make("def __init__(", tuple((None, p) for p in ("self", *cls.parameters)), "):"))
        inherited = body == ["super().__init__()"] and cls.methods
        lines = cls.methods[1:] if inherited else [*header, *indent(body), *cls.methods]
        return [f"class {cls.name}({_class_name(cls.layer)}):", *indent(lines)]

    def _merge(self, cls: _Class, hint: str, values: list[Any]) -> Expression:
        first = values[0]
        if all(value == first for value in values):
            return first  # type: ignore[no-any-return]
        kinds = {isinstance(v, Make) and (v.opening, v.closing, *(k for k, _ in v.arguments)) for v in values}
        if len(kinds) == 1 and isinstance(first, Make):
            merged = []
            for at, (key, _) in enumerate(first.arguments):
                inner = key if key and key.isidentifier() and key != "layer" else hint
                merged.append((key, self._merge(cls, inner, [value.arguments[at][1] for value in values])))
            return Make(first.opening, tuple(merged), first.closing)
        # Equal settings share a parameter. Equal modules must stay two objects.
        is_plain = all(isinstance(value, str) for value in values)
        name = next((n for n, passed in cls.parameters.items() if is_plain and passed == values), None)
        name = name or identifier(str(hint), {*cls.parameters, *self._taken})
        cls.parameters[name] = [str(value) if isinstance(value, str) else value for value in values]
        return name

    def _expression(self, item: Any, persistent: bool | None = None) -> Expression:
        if item is None:
            return "None"
        if isinstance(item, torch.Tensor):
            return _tensor(item, persistent)
        if cls := self._class_of.get(item):
            at = cls.specs[item]
            return Make(f"{cls.name}(", tuple((name, passed[at]) for name, passed in cls.parameters.items()))
        made = Make(f"{_class_name(item.layer)}(", self._base_arguments(item))
        if not (members := self._members(item)):
            return made
        return Make("with_members(", ((None, made), (None, _table(members))))

    def _base_arguments(self, spec: ModuleSpec) -> tuple[tuple[str | None, Expression], ...]:
        owned = self._owned(spec)
        if is_list(spec):
            items = tuple((None, self._expression(owned[name])) for name in spec.children)
            if len(items) > 2 and len(set(items)) == 1:
                repeated = Make("[", items[:1], f" for _ in range({len(items)})]")
                return ((None if spec.layer == "ModuleList" else "*", repeated),)
            return ((None, Make("[", items, "]")),) if spec.layer == "ModuleList" else items
        if _is_table(spec):
            table = _table({name: self._expression(owned[name]) for name in spec.children})
            return ((None, Make("OrderedDict(", ((None, table),)) if spec.layer == "Sequential" else table),)
        declared = layers.parameters_of(spec.layer)
        leading = [name for name, item in declared.items() if item.default is item.empty][:_BY_POSITION]
        in_order = list(spec.settings)[: len(leading)] == leading == list(declared)[: len(leading)]
        bare = leading if in_order else []
        arguments = []
        for name, item in spec.settings.items():
            if type(item) is tuple and len(set(item)) == 1 and _SPREAD.fullmatch(f"{spec.layer}.{name}"):
                item = item[0] if spec.layer.startswith("Conv") or len(item) == 1 else item
            value = self._expression(owned[item.path]) if type(item) is Attr else tree_source(item)
            is_default = name in declared and _is_default(item, declared[name].default)
            if name in ("kdim", "vdim") and item == spec.settings["embed_dim"]:
                value, is_default = "None", True
            arguments.append(
                (_Unlabelled(name) if name in bare else name, _Default(value) if is_default else value)
            )
        return tuple(arguments)

    def _members(self, spec: ModuleSpec) -> dict[str, Expression]:
        """What a module has, beyond what its base's constructor gives it."""
        key = repr((spec.layer, spec.settings))
        if key not in self._fresh:
            made = layers.construct(layers.LAYERS[spec.layer], spec.settings, lambda _: nn.Identity())
            self._fresh[key] = describe(made).root
        fresh, owned = self._fresh[key], self._owned(spec)
        given = {item.path for item in spec.settings.values() if type(item) is Attr}
        given |= set(spec.children) if is_list(spec) or _is_table(spec) else set()
        members: dict[str, Expression] = {name: "None" for name in fresh.tensors() if name not in owned}
        for name, item in owned.items():
            if name in spec.children:
                has = name in given or (name in fresh.children and _alike(fresh.children[name], item))
            else:
                has = name in fresh.tensors() or (item is None and name in fresh.parameters | fresh.buffers)
            if not has:
                is_buffer = name in spec.buffers
                if item is None and name in spec.tensors():
                    item = spec.tensors()[name]  # A tie: `load` replaces it.
                if name in spec.parameters and type(item) is torch.Tensor:
                    item = nn.Parameter(item, False)
                members[name] = self._expression(item, name not in spec.non_persistent if is_buffer else None)
        # Below the root, a value that is written into `forward` would only look as if it could be changed.
        plain = {
            name: _literal(item)
            for name, item in spec.plain.items()
            if spec is self._root or spec.reads.get(name, True)
            if not isinstance(item, list | dict | Struct) or self._holders[id(item)] is spec
        }
        return members | {name: tree_source(item) for name, item in spec.attributes.items()} | plain


def lines_of(expression: Expression, before: str = "", after: str = "", room: int = _WIDTH - 8) -> list[str]:
    """On one line if that fits, else with the arguments on one of their own, and else one argument a line."""
    text = f"{before}{_flat(expression)}{after}"
    if isinstance(expression, str) or len(text) <= room:
        return [text]
    comma = "" if expression.closing.startswith(" for") else ","
    inner = [
        line for key, item in _given(expression) for line in lines_of(item, _label(key), comma, room - 4)
    ]
    if comma and expression.closing[0] == ")" and len(inner) == len(_given(expression)) > 1:
        together = " ".join(inner).removesuffix(",")
        inner = [together] if len(together) <= room - 4 else inner
    closing = (
        [f"    {expression.closing[1:-1]}", f"]{after}"] if not comma else [f"{expression.closing}{after}"]
    )
    return [f"{before}{expression.opening}", *indent(inner), *closing]


def _flat(expression: Expression) -> str:
    if isinstance(expression, str):
        return expression
    inner = ", ".join(f"{_label(key)}{_flat(item)}" for key, item in _given(expression))
    return f"{expression.opening}{inner}{expression.closing}"


def _given(call: Make) -> list[tuple[str | None, Expression]]:
    return [(key, item) for key, item in call.arguments if type(item) is not _Default]


def _is_table(spec: ModuleSpec) -> bool:
    """Whether it is a stock container that takes its children by name."""
    is_named = spec.layer == "ModuleDict" or (spec.layer == "Sequential" and not is_list(spec))
    return is_named and spec.class_spec is None


def _table(items: dict[str, Expression]) -> Make:
    return Make("{", tuple((f"{tree_source(name)}: ", value) for name, value in items.items()), "}")


def _literal(tree: Tree) -> Expression:
    """A long one can be broken into lines."""
    if len(text := tree_source(tree)) < _WIDTH // 2:
        return text
    if type(tree) is Struct and tree.kind == "output":
        return Make("Output(", ((None, _literal(tree.fields)),))
    if type(tree) is dict:
        return _table({key: _literal(item) for key, item in tree.items()})
    if type(tree) in (list, tuple) and len(tree) > 1:
        return Make(text[0], tuple((None, _literal(item)) for item in tree), text[-1])
    return text


def _label(key: str | None) -> str:
    return "" if key is None or type(key) is _Unlabelled else f"{key}=" if key.isidentifier() else key


def _class_name(layer: str) -> str:
    special = {"Fused": "Fused", "NonDynamicallyQuantizableLinear": f"nn.modules.linear.{layer}"}
    return special.get(layer, f"nn.{layer}")


def _tensor(tensor: torch.Tensor, persistent: bool | None) -> Expression:
    """An empty tensor of its shape. `load` brings the values, and the precision."""
    sizes: list[tuple[str | None, Expression]] = [(None, str(size)) for size in tensor.shape or [()]]
    exact = not (tensor.is_floating_point() or isinstance(tensor, nn.Parameter))
    empty = Make("torch.empty(", (*sizes, *[("dtype", str(tensor.dtype))] * exact))
    if persistent is not None:
        return Make("nn.Buffer(", ((None, empty), *(() if persistent else (("persistent", "False"),))))
    return Make("nn.Parameter(", ((None, empty),)) if isinstance(tensor, nn.Parameter) else empty


def _is_default(item: Any, default: Any) -> bool:
    return type(default) in (bool, int, float, str, type(None)) and same(item, default)


def _alike(fresh: ModuleSpec | None, child: ModuleSpec | None) -> bool:
    if fresh is None or child is None:
        return fresh is child
    kinds = [
        (s.layer, s.settings, s.attributes, s.class_spec, list(s.children), list(s.tensors()))
        for s in (fresh, child)
    ]
    return kinds[0] == kinds[1] and all(map(_alike, fresh.children.values(), child.children.values()))
