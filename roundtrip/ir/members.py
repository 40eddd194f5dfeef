"""Checks that a module's member names are safe, and that each path in its code leads to a member.

Generated code spells a path as `self.a.b`. Python gives a class's own attribute first, so a path through
such a name would leave the model. Modules are only ever called, perhaps by a submodule that is given them.
"""

from collections import Counter
from functools import cache

from roundtrip.ir.functions import CALL_MODULE
from roundtrip.ir.graph import Attr, Ref, blocks_of, leaves, walk
from roundtrip.ir.layers import LAYERS, LISTS, MODULE_STATE
from roundtrip.ir.names import RESERVED, is_identifier
from roundtrip.ir.program import ModuleSpec, join

_RESERVED = MODULE_STATE | {"forward", "_recipe", "_roundtrip_interface", "_flat_weights_names"}


def check_names(spec: ModuleSpec) -> None:
    """Raises `ValueError` if a member would take the place of something that the module needs."""
    inherited = _inherited(spec.layer)
    own = [*spec.parameters, *spec.buffers, *spec.constants, *spec.attributes, *spec.plain]
    own += spec.class_spec.methods if spec.class_spec else ()
    # A child is held apart from the class's attributes, and a container runs it under any name.
    wrong = [name for name in own if name in inherited]
    names = [*spec.children, *own]
    for name in (*wrong, *names):
        if wrong or name in _RESERVED or not name or "." in name or name[:2] == name[-2:] == "__":
            raise ValueError(f"{name!r:.60} cannot be the name of a module's attribute")
    if len(set(names)) < len(names):
        raise ValueError(f"{Counter(names).most_common(1)[0][0]!r:.60} names two of a module's attributes")

    for name, places in spec.reads.items():
        if not is_free(spec, name):
            raise ValueError(f"{name!r:.60} cannot be the name of a plain attribute")
        if places and type((spec.settings | spec.attributes | spec.plain).get(name)) is not float:
            raise ValueError(f"its code reads {name!r:.60}, which is no float")


def is_free(spec: ModuleSpec, name: str) -> bool:
    """Whether a plain attribute may have this name."""
    return (
        is_identifier(name)
        and name not in _RESERVED
        and name not in _inherited(spec.layer)
        and not name.startswith("_roundtrip")
        and not any(name in home for home in (spec.children, spec.parameters, spec.buffers, spec.constants))
    )


def is_method_name(name: str) -> bool:
    """Whether a class can have a further method of this name, and still be a module."""
    return is_identifier(name) and name not in _RESERVED | RESERVED | _inherited("Module")


def resolve_paths(spec: ModuleSpec) -> dict[str, int]:
    """Follow each path of a custom module. Returns the length of each list on the way, by its path."""
    class_spec = spec.class_spec
    assert class_spec is not None
    lists: dict[str, int] = {}
    for path in class_spec.paths:
        found: object = spec
        above = ""
        for name in path.split(".") if path else ():
            if not isinstance(owner := found, ModuleSpec) or not name or (found := owner.find(name)) is None:
                raise ValueError(f"`{class_spec.name}` uses {path!r:.60}, which it does not have")
            if name in _inherited(owner.layer):
                raise ValueError(
                    f"`{class_spec.name}` uses {path!r:.60}, but every such module has a {name!r}"
                )
            if above not in lists and is_list(owner):
                lists[above] = len(owner.children)
            above = join(above, name)
        if path in (class_spec.tensor_paths if isinstance(found, ModuleSpec) else class_spec.module_paths):
            wanted = "tensor" if isinstance(found, ModuleSpec) else "module"
            raise ValueError(f"`{class_spec.name}` uses {path!r:.60} as a {wanted}, which it is not")
    seen: set[tuple[ModuleSpec, str]] = set()
    for callee, keyword, path in class_spec.keyword_paths:
        if isinstance(spec.find(path), ModuleSpec) and not _only_calls(spec.find(callee), keyword, seen):
            raise ValueError(f"`{class_spec.name}` passes on {path!r:.60} as a tensor, which it is not")
    return lists


def _only_calls(spec: object, parameter: str, seen: set[tuple[ModuleSpec, str]]) -> bool:
    """Whether its `forward` only calls an argument, or passes it to a submodule of which that holds."""
    if not isinstance(spec, ModuleSpec) or not spec.class_spec or not spec.class_spec.graphs:
        return False
    if (spec, parameter) in seen:
        return True
    seen.add((spec, parameter))
    for graph in spec.class_spec.graphs:
        if type(ref := graph.inputs.get(parameter)) is not Ref:
            if leaves(ref, Ref):
                return False
            continue
        values = [graph.output]
        for node in walk(graph.nodes):
            onward = [name for name, item in node.kwargs.items() if item is ref]
            callee = spec.find(node.target.path) if onward and type(node.target) is Attr else None
            if not all(_only_calls(callee, name, seen) for name in onward):
                return False
            is_called = node.target == CALL_MODULE and node.args[0] is ref
            values += [node.args[is_called:], [item for item in node.kwargs.values() if item is not ref]]
            values += [block.output for block in blocks_of(node)]
        if ref in leaves(values, Ref):
            return False
    return True


def is_list(spec: ModuleSpec) -> bool:
    return spec.layer in LISTS and all(name == str(index) for index, name in enumerate(spec.children))


@cache
def _inherited(layer: str) -> frozenset[str]:
    return frozenset(dir(LAYERS[layer]))
