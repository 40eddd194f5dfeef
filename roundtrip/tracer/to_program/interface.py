"""The graph's inputs and outputs, as tracing has found them."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

import sympy

from roundtrip.errors import ExportError
from roundtrip.ir.graph import Struct, Tree, leaves
from roundtrip.ir.program import Interface, TensorSpec
from roundtrip.ir.tape import Var
from roundtrip.onnx.opaque_nodes import is_opaque
from roundtrip.tracer.inputs import Inputs, axis_name, named_leaves
from roundtrip.tracer.symbolic_sizes import Specialisation, SymbolicSizes


class NotDynamic(ExportError):
    """An axis that the user has asked to be dynamic has been specialised."""


def settled_inputs(
    inputs: Inputs, sizes: SymbolicSizes, reads_sizes: bool, expected: Container[tuple[int, int]]
) -> tuple[list[TensorSpec], list[str]]:
    """The inputs with axes fixed or named, and a sentence on each specialisation that is not `expected`."""
    specs: list[TensorSpec] = []
    specialised: dict[str, list[str]] = defaultdict(list)
    names: dict[sympy.Symbol, str] = {}
    taken = {dim for spec in inputs.specs for dim in spec.shape or () if isinstance(dim, str)}
    stretched = {sizes.simplify(axis): why for axis, why in sizes.stretched.items()}
    for position, (spec, dims) in enumerate(zip(inputs.specs, inputs.dims()[0])):
        shape, enforced = list(spec.shape or ()), set(spec.enforced)
        for axis, dim in enumerate(dims):
            size = sizes.simplify(dim)
            if not isinstance(size, int):
                if why := stretched.get(size):
                    allowed = f"axis {axis} of `{spec.name}` can only be {sizes.hint(size)} or 1"
                    if (position, axis) in inputs.promised:
                        raise _not_dynamic(spec, axis, sizes.hint(size), why)
                    specialised[why.reason].append(allowed)
                name = shape[axis] or names.get(size) or axis_name(spec.name, axis, taken)
                shape[axis] = name = names.get(size, name) if dim in sizes.tied else name
                enforced |= {axis} if dim in sizes.tied else set()
                taken.add(names.setdefault(size, str(name)))
                continue
            # An axis that had to equal a specialised one is specialised for the same reason.
            why = (
                sizes.specialised.get(dim) or next(iter(sizes.specialised.values()), None)
                if dim is not size
                else None
            )
            if why and (position, axis) in inputs.promised:
                raise _not_dynamic(spec, axis, size, why)
            if why and not why.by_layer and (position, axis) not in expected:
                specialised[why.reason].append(f"axis {axis} of `{spec.name}` is fixed at {size}")
            if not why.by_layer if why else reads_sizes and (position, axis) not in inputs.decided:
                enforced.add(axis)
            shape[axis] = size
        specs.append(replace(spec, shape=tuple(shape), enforced=tuple(sorted(enforced))))
    notices = [f"{_some(axes)}: {reason}" for reason, axes in specialised.items()]
    for condition, where in sizes.assumed.items():
        named = condition.xreplace({symbol: sympy.Symbol(name) for symbol, name in names.items()})
        notices.append(f"the file holds only where {named}, as in the example: {where} branches on that")
    return specs, notices


def _not_dynamic(spec: TensorSpec, axis: int, size: int, why: Specialisation) -> NotDynamic:
    return NotDynamic(
        f"cannot keep axis {axis} of `{spec.name}` dynamic: {why.reason}.\n"
        f"Fix it at {size} in `shapes`, or make that code work at any size."
    )


def _some(items: list[str]) -> str:
    return ", ".join(items if len(items) < 5 else [*items[:3], f"and so are {len(items) - 3} more"])


def output_specs(
    result: Tree, inputs: list[Var], specs: list[TensorSpec], known: Interface
) -> list[TensorSpec]:
    """`known` is from the file that the model was loaded from. Its outputs' names are kept."""
    names: dict[sympy.Symbol, int | str | None] = {}
    for value, spec in zip(inputs, specs):
        for dim, name in zip(value.shape or (), spec.shape or ()):
            names.setdefault(dim, name)
    found = named_leaves(result, "" if isinstance(result, dict | Struct) else "output", Var, "present")
    outputs = [
        TensorSpec(
            name,
            value.dtype,
            tuple(d if type(d) is int else names.get(d) for d in value.shape or ()),
            wrappers=value.wrappers if is_opaque(value.wrappers) else (),
        )
        for name, value in found
    ]
    if len(known.outputs) != len(outputs):
        return outputs
    input_axes = {dim for spec in leaves(known.inputs, TensorSpec) for dim in spec.shape or ()}
    return [keep_names(new, old, input_axes) for new, old in zip(outputs, known.outputs)]


def keep_names(new: TensorSpec, old: TensorSpec, input_axes: set[int | str | None]) -> TensorSpec:
    def name(dim: int | str | None, was: int | str | None) -> int | str | None:
        is_open = dim is None or (type(dim) is str and was not in input_axes)
        return was if is_open and type(was) is str else dim

    shape = new.shape
    if shape is not None and old.shape is not None and len(shape) == len(old.shape):
        shape = tuple(map(name, shape, old.shape))
    wrappers = new.wrappers if is_opaque(new.wrappers + old.wrappers) else old.wrappers
    return replace(new, name=old.name, shape=shape, wrappers=wrappers, keys=_kept_keys(new, old))


def _kept_keys(new: TensorSpec, old: TensorSpec) -> tuple[int | str, ...]:
    """A map's keys stay until an edit shows that the output is no longer a matrix with a column for each."""
    if is_opaque(new.wrappers):
        return old.keys
    columns = (new.shape or ())[1:]
    fits = len(columns) == 1 and (type(columns[0]) is not int or columns[0] == len(old.keys))
    return old.keys if fits and new.dtype.is_floating_point else ()
