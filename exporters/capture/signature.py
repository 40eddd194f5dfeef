"""The graph's inputs and outputs, as tracing has found them."""

from collections.abc import Sequence
from dataclasses import replace

import sympy

from roundtrip.errors import ExportError
from roundtrip.exporters.capture.inputs import Inputs, axis_name, named_leaves
from roundtrip.exporters.capture.sizes import Sizes
from roundtrip.exporters.tape import Value
from roundtrip.program.graph import Struct, Tree
from roundtrip.program.scope import TensorSpec


def settled_inputs(inputs: Inputs, sizes: Sizes, reads_sizes: bool) -> tuple[list[TensorSpec], list[str]]:
    """The inputs with their axes pinned or named, and a sentence on each pin that is news."""
    specs, news = [], []
    names: dict[sympy.Symbol, str] = {}
    taken = {dim for spec in inputs.specs for dim in spec.shape or () if isinstance(dim, str)}
    for position, (spec, dims) in enumerate(zip(inputs.specs, inputs.dims()[0])):
        shape, enforced = list(spec.shape or ()), set(spec.enforced)
        for axis, dim in enumerate(dims):
            size = sizes.simplify(dim)
            if not isinstance(size, int):
                name = shape[axis] or names.get(size) or axis_name(spec.name, axis, taken)
                shape[axis] = name = names.get(size, name) if dim in sizes.tied else name
                enforced |= {axis} if dim in sizes.tied else set()
                taken.add(names.setdefault(size, str(name)))
                continue
            # An axis that had to equal a pinned one is pinned for the same reason.
            pin = sizes.pins.get(dim) or next(iter(sizes.pins.values()), None) if dim is not size else None
            if pin and (position, axis) in inputs.promised:
                raise ExportError(
                    f"cannot keep axis {axis} of `{spec.name}` free: {pin.reason}.\n"
                    f"Fix it at {size} in `shapes`, or make that code work at any size."
                )
            if pin and not pin.by_layer:
                news.append(f"axis {axis} of `{spec.name}` is fixed at {size}: {pin.reason}")
            if not pin.by_layer if pin else reads_sizes and (position, axis) not in inputs.decided:
                enforced.add(axis)
            shape[axis] = size
        specs.append(replace(spec, shape=tuple(shape), enforced=tuple(sorted(enforced))))
    return specs, news


def output_specs(
    result: Tree, inputs: list[Value], specs: list[TensorSpec], known: Sequence[TensorSpec]
) -> list[TensorSpec]:
    """`known` are the outputs of the file that the model was loaded from. Their names are kept."""
    names: dict[sympy.Symbol, int | str | None] = {}
    for value, spec in zip(inputs, specs):
        for dim, name in zip(value.shape or (), spec.shape or ()):
            names.setdefault(dim, name)
    found = named_leaves(result, "" if isinstance(result, dict | Struct) else "output", Value)
    outputs = [
        TensorSpec(name, value.dtype, tuple(d if type(d) is int else names.get(d) for d in value.shape or ()))
        for name, value in found
    ]
    if len(known) != len(outputs):
        return outputs
    return [_keep_names(new, old) for new, old in zip(outputs, known)]


def _keep_names(new: TensorSpec, old: TensorSpec) -> TensorSpec:
    shape = new.shape
    if shape is not None and old.shape is not None and len(shape) == len(old.shape):
        shape = tuple(was if dim is None and type(was) is str else dim for dim, was in zip(shape, old.shape))
    return replace(new, name=old.name, shape=shape, wrappers=old.wrappers)
