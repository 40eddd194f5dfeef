"""The plain attributes of a generated class: setting one takes effect, or raises.

A class spec has their values as literals. Where a float went straight into calls, the generated code reads
the attribute in its place. All else that `forward` read is fixed.
"""

import math
import numbers
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from torch import nn

from roundtrip.errors import CallError
from roundtrip.ir import layers
from roundtrip.ir.encoding import decode_class_spec, encode, encode_class_spec
from roundtrip.ir.graph import Attr, Tree, leaves, map_tree
from roundtrip.ir.members import is_free
from roundtrip.ir.plain_data import PlainData
from roundtrip.ir.program import ClassSpec, ModuleSpec, Reads


def float_literals(class_spec: ClassSpec) -> list[float]:
    return leaves(encode_class_spec(class_spec), float)


def reading_attributes(class_spec: ClassSpec, reads: Reads) -> ClassSpec:
    """The class spec to generate code from."""
    return _replaced(class_spec, {at: Attr(name) for name, places in reads.items() for at in places or ()})


def with_present_values(class_spec: ClassSpec, reads: Reads, module: nn.Module) -> ClassSpec:
    values = {at: vars(module).get(name) for name, places in reads.items() for at in places or ()}
    old = float_literals(class_spec) if values else []
    return _replaced(
        class_spec, {at: new for at, new in values.items() if type(new) is float and new != old[at]}
    )


def _replaced(class_spec: ClassSpec, literals: dict[int, Tree]) -> ClassSpec:
    if not literals:
        return class_spec
    counter = count()

    def replaced(leaf: Any) -> Any:
        return encode(literals.get(next(counter), leaf)) if type(leaf) is float else leaf

    return decode_class_spec(map_tree(replaced, encode_class_spec(class_spec)))


def own_attributes(module: nn.Module, spec: ModuleSpec) -> dict[str, Any]:
    """What a custom module holds beside its members and its stock base's settings."""
    if type(module) is layers.LAYERS[spec.layer]:
        return {}
    # diffusers keeps its config behind a property.
    extra = ["config"] if isinstance(getattr(type(module), "config", None), property) else []
    stock, state = layers.stock_attributes(spec.layer, spec.settings), vars(module)
    names = [*(name for name in (*state, *extra) if name[:1] != "_"), *spec.reads]
    return {
        name: item
        for name in names
        if is_free(spec, name)
        and name not in stock
        and (item := state[name] if name in state else getattr(module, name, spec)) is not spec
    }


def describe_attributes(specs: Mapping[nn.Module, ModuleSpec]) -> None:
    """Add to what `describe` gave the attributes as they are now."""
    data = PlainData()
    for module, spec in specs.items():
        spec.reads = fixed_by_class(module)
        spec.plain = data.of(own_attributes(module, spec))


def fixed_by_class(module: nn.Module) -> Reads:
    """The `reads` of its generated class or base class, if it has one."""
    recipe = getattr(type(module), "_recipe", None)
    return dict(getattr(recipe, "attributes", {}))


def attribute_setter(base: type[nn.Module], reads: Reads) -> Callable[[nn.Module, str, Any], None]:
    def set_attribute(module: nn.Module, name: str, value: Any) -> None:
        if name not in reads:
            base.__setattr__(module, name, value)
        elif reads[name] and isinstance(value, numbers.Real) and math.isfinite(value):
            vars(module)[name] = float(value)
        elif name not in vars(module) or not _is_same(vars(module)[name], value):
            why = "it has to be a finite number" if reads[name] else "its value is written into `forward`"
            raise CallError(
                f"`{name}` cannot be set to {value!r:.60} on this `{type(module).__name__}`: {why}. "
                "Set it on the original model, before the edit or the save, or make it a buffer there."
            )

    return set_attribute


def _is_same(old: Any, new: Any) -> bool:
    is_literal = isinstance(new, int | float | str | tuple | list | dict)
    return old is new or (is_literal and repr(old) == repr(new))
