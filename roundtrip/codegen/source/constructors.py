"""The classes of a standalone model. What differs among a class's instances becomes its parameters."""

from __future__ import annotations

import builtins
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from roundtrip.codegen.describe import describe
from roundtrip.codegen.expressions import tree_source
from roundtrip.codegen.source.tensors import TensorSources
from roundtrip.codegen.source.tidy import Code
from roundtrip.codegen.source.wrapping import WIDTH, Expression, Make, Omitted, Unlabelled, lines_of
from roundtrip.codegen.statements import indent
from roundtrip.ir import layers
from roundtrip.ir.encoding import same
from roundtrip.ir.graph import Attr, Struct, Tree
from roundtrip.ir.members import is_list
from roundtrip.ir.names import RESERVED, identifier, is_identifier
from roundtrip.ir.program import ModuleSpec

# What a standalone file defines beside its classes.
OWN_NAMES = RESERVED | {"Fused", "Path", "load", "load_file", "with_members", "Tensor", "Any", "np"}
OWN_NAMES |= {"FixedSizes", "require_size", "OrderedDict", "hook_calls", "member_at", "load_constant"}
OWN_NAMES |= {"Model", "model", "name", "sizes", "tensor"}
# These layers turn one number into a tuple by themselves.
_SPREAD = re.compile(
    r"Conv.*\.(kernel_size|stride|(output_)?padding|dilation)|(Layer|RMS)Norm\.normalized_shape"
)
# People pass this many of a layer's first settings by position, if they have no default.
_BY_POSITION = 2
_SIZES = re.compile(r"(in_channels|in_features) (out_channels|out_features)\b")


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
    def __init__(self, root: ModuleSpec, code: dict[ModuleSpec, Code], tensors: TensorSources) -> None:
        self._code, self._tensors = code, tensors
        # Shared modules and tied weights are made once, under their first path.
        self.owners: dict[int, tuple[ModuleSpec, str]] = {}
        # The empty parameters that are made frozen. Each quantised layer has one.
        self.frozen: set[int] = set()
        self._classes: dict[Any, _Class] = {}
        self._class_of: dict[ModuleSpec, _Class] = {}
        self._fresh: dict[str, ModuleSpec] = {}
        self._taken = {*OWN_NAMES, *dir(builtins)}
        # A container that several modules hold is written once, for the first.
        self._root, self._holders = (
            root,
            {id(x): s for _, s in list(root.walk())[::-1] for x in s.plain.values()},
        )
        self._claim(root)
        self._group(root)
        self.names = {cls.name for cls in self._classes.values()}

    def sources(self, finish: Callable[[str], list[str]]) -> list[list[str]]:
        """The classes, and `Model`. `finish` gives the last lines that make the model, by its variable."""
        own = self._class_of.get(self._root)
        in_order = [self._classes[key] for key in sorted(self._classes, key=lambda key: key[-1])]
        sources = [self._class_source(cls, finish("self") if cls is own else []) for cls in in_order]
        if own is None:
            body = [*lines_of(self._expression(self._root), "model = "), *finish("model"), "return model"]
            return [*sources, ["def Model():", *indent(body)]]
        return sources if own.name == "Model" else [*sources, [f"Model = {own.name}"]]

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
        if spec in self._code:
            own, methods = self._code[spec]
            members = None if is_list(spec) else tuple(self._owned(spec))
            key = (own, spec.layer, tuple(methods), members, height)
            if key not in self._classes:
                wanted = own + "Module" * (own in OWN_NAMES)
                is_model = spec is self._root and own == "Model"
                self._taken.add(name := "Model" if is_model else identifier(wanted, self._taken))
                self._classes[key] = _Class(name, spec.layer, methods)
            self._class_of[spec] = self._classes[key]
            self._classes[key].specs[spec] = len(self._classes[key].specs)
        return height

    def _class_source(self, cls: _Class, last_lines: list[str]) -> list[str]:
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
            if all(name in self._fresh_spec(spec).tensors() and name in spec.tensors() for spec in cls.specs):
                body.append(f"delattr(self, {tree_source(name)})")  # As in `with_members`.
            setter = Make("setattr(", ((None, "self"), (None, tree_source(name)), (None, value)))
            body += lines_of(value, f"self.{name} = ") if plain else lines_of(setter)
        body += last_lines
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
            made = self._tensors.source(item)
            if persistent is None:
                return made
            return Make("nn.Buffer(", ((None, made), *(() if persistent else (("persistent", "False"),))))
        if cls := self._class_of.get(item):
            at = cls.specs[item]
            bare = _SIZES.match(" ".join(cls.parameters))
            keys = [Unlabelled(name) if bare and name in bare.groups() else name for name in cls.parameters]
            return Make(f"{cls.name}(", tuple((key, cls.parameters[key][at]) for key in keys))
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
                (Unlabelled(name) if name in bare else name, Omitted(value) if is_default else value)
            )
        return tuple(arguments)

    def _fresh_spec(self, spec: ModuleSpec) -> ModuleSpec:
        """What its base's constructor makes."""
        key = repr((spec.layer, spec.settings))
        if key not in self._fresh:
            made = layers.construct(layers.LAYERS[spec.layer], spec.settings, lambda _: nn.Identity())
            self._fresh[key] = describe(made).root
        return self._fresh[key]

    def _members(self, spec: ModuleSpec) -> dict[str, Expression]:
        """What a module has, beyond what its base's constructor gives it."""
        fresh, owned = self._fresh_spec(spec), self._owned(spec)
        given = {item.path for item in spec.settings.values() if type(item) is Attr}
        given |= set(spec.children) if is_list(spec) or _is_table(spec) else set()
        members: dict[str, Expression] = {name: "None" for name in fresh.tensors() if name not in owned}
        for name, item in owned.items():
            if name in spec.children:
                has = name in given or (name in fresh.children and _alike(fresh.children[name], item))
            else:
                has = name in fresh.parameters | fresh.buffers and _slot(fresh, name) == _slot(spec, name)
            if not has:
                is_buffer = name in spec.buffers
                if item is None and name in spec.tensors():
                    item = spec.tensors()[name]  # A tie: the root replaces it.
                members[name] = self._expression(item, name not in spec.non_persistent if is_buffer else None)
                if name in spec.parameters and item is not None:
                    is_frozen = isinstance(item, nn.Parameter) and not item.requires_grad and not item.numel()
                    self.frozen.update([id(item)] * is_frozen)
                    flag = [("requires_grad", "False")] * is_frozen
                    members[name] = Make("nn.Parameter(", ((None, members[name]), *flag))
        # Below the root, a value that is written into `forward` would only look as if it could be changed.
        plain = {
            name: _literal(item)
            for name, item in spec.plain.items()
            if spec is self._root or spec.reads.get(name, True)
            if not isinstance(item, list | dict | Struct) or self._holders[id(item)] is spec
        }
        return members | {name: tree_source(item) for name, item in spec.attributes.items()} | plain


def _is_table(spec: ModuleSpec) -> bool:
    """Whether it is a stock container that takes its children by name."""
    is_named = spec.layer == "ModuleDict" or (spec.layer == "Sequential" and not is_list(spec))
    return is_named and spec.class_spec is None


def _table(items: dict[str, Expression]) -> Make:
    return Make("{", tuple((f"{tree_source(name)}: ", value) for name, value in items.items()), "}")


def _literal(tree: Tree) -> Expression:
    """A long one can be broken into lines."""
    if len(text := tree_source(tree)) < WIDTH // 2:
        return text
    if type(tree) is Struct and tree.kind == "output":
        return Make("Output(", ((None, _literal(tree.fields)),))
    if type(tree) is dict:
        return _table({key: _literal(item) for key, item in tree.items()})
    if type(tree) in (list, tuple) and len(tree) > 1:
        return Make(text[0], tuple((None, _literal(item)) for item in tree), text[-1])
    return text


def _class_name(layer: str) -> str:
    special = {"Fused": "Fused", "NonDynamicallyQuantizableLinear": f"nn.modules.linear.{layer}"}
    return special.get(layer, f"nn.{layer}")


def _slot(spec: ModuleSpec, name: str) -> Any:
    """What `load_state_dict` cannot change of a tensor."""
    tensor = spec.tensors().get(name)
    return None if tensor is None else (tensor.shape, name in spec.parameters, name in spec.non_persistent)


def _is_default(item: Any, default: Any) -> bool:
    return type(default) in (bool, int, float, str, type(None)) and same(item, default)


def _alike(fresh: ModuleSpec | None, child: ModuleSpec | None) -> bool:
    if fresh is None or child is None:
        return fresh is child
    kinds = [
        (
            s.layer,
            s.settings,
            s.attributes,
            s.class_spec,
            list(s.children),
            {n: _slot(s, n) for n in s.tensors()},
        )
        for s in (fresh, child)
    ]
    return kinds[0] == kinds[1] and all(map(_alike, fresh.children.values(), child.children.values()))
