"""The calls that a model was saved with, as its hooks and its generated code tell them apart."""

from typing import Any

import torch

from roundtrip.ir.graph import LITERAL_TYPES, Struct, Tree, keyed_leaves, leaves, map_tree
from roundtrip.ir.program import Interface, SavedCall, TensorSpec
from roundtrip.nn.caches import LAYER
from roundtrip.nn.calls import Form, kinds_of


def all_calls(interface: Interface) -> list[SavedCall]:
    """The graph's call, and then the others."""
    return [SavedCall("forward", interface.inputs), *interface.calls]


def as_pattern(tree: Tree) -> Any:
    """A tree as `matches` takes it."""
    if isinstance(tree, Struct):
        tree = tuple(tree.fields.values()) if tree.kind == "namedtuple" else tree.fields
    if isinstance(tree, dict):
        return {key: as_pattern(item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return tuple(map(as_pattern, tree))
    return map_tree(lambda leaf: leaf if type(leaf) in LITERAL_TYPES else ..., tree)


def kinds_in(tree: Tree) -> str:
    """The text for `has_kinds`, of a tree of `TensorSpec`s or of a tape's values."""
    return kinds_of((len(x.shape), x.dtype) for x in _tensors(tree))


def _tensors(tree: Tree) -> list[Any]:
    if isinstance(tree, Struct):
        tree = tuple(tree.fields.values()) if tree.kind == "namedtuple" else tree.fields
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree, key=str)]
    if isinstance(tree, tuple | list):
        return [x for part in tree for x in _tensors(part)]
    return [] if getattr(tree, "shape", None) is None else [tree]


def size_rules(inputs: dict[str, Tree]) -> list[Any]:
    """The rules for `FixedSizes`."""
    return [
        (position, name, keys, axis, spec.shape[axis])
        for position, (name, tree) in enumerate(inputs.items())
        for keys, spec in keyed_leaves(tree, TensorSpec, by_position=True)
        for axis in spec.enforced
        if spec.shape
    ]


def hooked_forms(interface: Interface) -> dict[str, list[Form]]:
    """The forms of each method that needs `SavedForms`. One `forward` with no cache does without."""
    forms: dict[str, list[Form]] = {}
    calls = all_calls(interface)
    for call in calls:
        forms.setdefault(call.method, []).append(_form(call.inputs))
    cached = {call.method for call in calls if caches_in(call.inputs)}
    # An example's empty cache is saved as None.
    if None in interface.inputs.values() and any(x.name.startswith("present.") for x in interface.outputs):
        cached.add("forward")
    return {
        method: found
        for method, found in forms.items()
        if method in cached or ((method != "forward" or found[1:]) and any(form[2] for form in found))
    }


def _form(inputs: dict[str, Tree]) -> Form:
    # Generated code takes any dtype or device in place of the example's.
    patterns = map_tree(lambda x: ... if type(x) in (torch.dtype, torch.device) else x, as_pattern(inputs))
    caches = {
        name: [[(x.dtype, x.example) for x in leaves(layer, TensorSpec)] for layer in tree]
        for name, tree in inputs.items()
        if is_cache_tree(tree)
    }
    return patterns, {name: kinds_in(tree) for name, tree in inputs.items()}, size_rules(inputs), caches


def is_cache_tree(tree: Tree) -> bool:
    """Whether it is a tuple with the keys and values of each layer."""
    layers = tree if type(tree) is tuple else ()
    return bool(layers) and all(type(layer) is Struct and layer.name == LAYER for layer in layers)


def caches_in(tree: Tree) -> list[Tree]:
    if is_cache_tree(tree):
        return [tree]
    tree = tree.fields if type(tree) is Struct else tree
    parts = tree.values() if type(tree) is dict else tree if type(tree) in (tuple, list) else ()
    return [cache for part in parts for cache in caches_in(part)]
