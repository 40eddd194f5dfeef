"""A bound method as a model of its own, with only the modules and weights that it reads."""

import inspect
from dataclasses import replace
from typing import Any

from torch import nn

from roundtrip.ir.layers import LISTS
from roundtrip.ir.members import is_method_name
from roundtrip.ir.program import ModuleSpec, Program
from roundtrip.nn.calls import HookedMethod


def owner_of(model: Any) -> tuple[nn.Module, str] | None:
    """For a module's method: the module, and the method's name there, which a decorator may have hidden."""
    method = model.__wrapped__ if isinstance(model, HookedMethod) else model
    if not (inspect.ismethod(method) and isinstance(owner := method.__self__, nn.Module)):
        return None
    names = (n for cls in type(owner).__mro__ for n, item in vars(cls).items() if item is method.__func__)
    name = next((name for name in names if getattr(owner, name) == model), "")
    # A call of `forward` itself leaves out the module's hooks.
    is_whole_call = name == "forward" and not (owner._forward_hooks or owner._forward_pre_hooks)
    return (owner, name) if is_whole_call or is_method_name(name) else None


def keep_only(program: Program, method: str) -> None:
    """Make the method the model's `forward`, and remove what that does not reach."""
    root = program.root
    assert program.interface is not None
    if root.class_spec and (own := root.class_spec.methods.get(method)):
        root.class_spec = replace(
            root.class_spec, graphs=own.graphs, defaults=own.defaults, methods={}, inherits_forward=True
        )
        root.plain |= {n: x for n, x in (root.settings | root.attributes).items() if n in root.reads}
        root.layer, root.settings, root.attributes = "Module", {}, {}
    calls = tuple(replace(call, method="forward") for call in program.interface.calls)
    program.interface = replace(program.interface, calls=calls)
    used: set[tuple[ModuleSpec, str]] = set()
    _mark_call(root, used, set())
    for spec in [spec for _, spec in root.walk()]:
        # A stock layer needs all its weights, and a list keeps its indices.
        if spec.layer in LISTS or (spec.layer != "Module" and not spec.children):
            spec.children = {
                name: kid if (spec, name) in used else None for name, kid in spec.children.items()
            }
        elif spec.layer in ("Module", "ModuleDict"):
            for members in (spec.children, spec.parameters, spec.buffers, spec.constants):
                for name in [name for name in members if (spec, name) not in used]:
                    del members[name]
            spec.non_persistent &= spec.buffers.keys()
    for _, spec in root.walk():
        if code := spec.class_spec:
            kept = [
                tuple(p for p in paths if spec.find(p) is not None)
                for paths in (code.keep_eval, code.keep_train)
            ]
            spec.class_spec = replace(code, keep_eval=kept[0], keep_train=kept[1])


def _mark_call(spec: ModuleSpec, used: set[tuple[ModuleSpec, str]], called: set[ModuleSpec]) -> None:
    if spec in called:
        return
    called.add(spec)
    code = spec.class_spec
    paths = replace(code, keep_eval=(), keep_train=()).paths if code else []
    for path in paths if code and code.graphs else [*paths, *spec.children, *spec.tensors()]:
        found: Any = spec
        for name in path.split("."):
            used.add((found, name))
            found = found.find(name)
        if isinstance(found, ModuleSpec):
            _mark_call(found, used, called)
