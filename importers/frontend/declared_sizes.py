"""Finding the constants that depend on a declared size which `prepare` has left dynamic."""

import math
from collections.abc import Iterator
from typing import Any

from roundtrip.importers.frontend import shape_arithmetic
from roundtrip.importers.frontend.constants import constant
from roundtrip.onnx.graph import Graph, Node, Value
from roundtrip.onnx.types import Type

_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Where", "Min", "Max", "Clip", "Mod"})
_TO_THE_END = 2**31 - 1
# Smaller numbers are common in formulas, crops and kernels, whatever the size.
_LARGEST_COMMON = 3


def specialise_dependent(graph: Graph, declared: list[Type]) -> None:
    """Give the inputs their declared batch or image size again, if a constant may have come from it."""
    stated = [
        (axis, size, dim)
        for value, kind in zip(graph.inputs, declared)
        for axis, (size, dim) in enumerate(zip(value.known_shape or (), kind.shape or ()))
        if type(size) is not int
    ]
    relaxed = {size: (axis, dim) for axis, size, dim in stated if type(dim) is int}
    dynamic = {size for _, size, dim in stated if type(dim) is not int}
    if not relaxed:
        return
    # The numbers that an exporter may have folded into constants, for the batch (True) and for other axes.
    sizes = {kind: [dim for axis, dim in relaxed.values() if (axis == 0) == kind] for kind in (True, False)}
    sizes[False] += [math.prod(sizes[False])] if sizes[False] else []
    found: set[bool] = set()
    for node in graph.all_nodes():
        for axis, size in _dependent_axes(node):
            if size not in dynamic:
                found.add((relaxed[size][0] if size in relaxed else axis) == 0)
        if node.op_type in _ARITHMETIC:
            numbers = [abs(n) for value in node.inputs for n in _scalars(value) if n]
            found |= {kind for kind, dims in sizes.items() if any(_is_among(n, dims) for n in numbers)}
    fixed = {size: dim for size, (axis, dim) in relaxed.items() if (axis == 0) in found}
    for value in graph.inputs if fixed else ():
        value.type = value.type.map_sizes(lambda size: fixed.get(size, size))


def _is_among(number: float, sizes: list[int]) -> bool:
    return any(
        math.isclose(candidate, size, rel_tol=1e-6)
        for size in sizes
        for candidate in (number, 1 / number)
        if size > _LARGEST_COMMON
    )


def _scalars(value: Value | None) -> list[float]:
    tensor = constant(value)
    is_small = tensor is not None and tensor.numel() <= 4 and not (tensor.is_meta or tensor.is_complex())
    return tensor.flatten().tolist() if tensor is not None and is_small else []


def _entries(node: Node, index: int, attribute: str = "") -> list[Any]:
    """The sizes in an input, or else in an attribute, with None for each that is computed at run time."""
    value = node.inputs[index] if node.inputs[index:] else None
    if value is None or value.numbers is None:
        return list(node.attributes.get(attribute) or ())
    return [item if type(item) is int else None for item in shape_arithmetic.as_list(value.numbers)]


def _dependent_axes(node: Node) -> Iterator[tuple[int, Any]]:
    """The dynamic axes, with their sizes, along which a node has something constant."""
    name, x = node.operation.standard, node.inputs[0] if node.inputs else None
    if name in _ARITHMETIC or name == "Concat":
        yield from _axes_along_constants(node)
    if x is None or not (shape := x.known_shape) or all(type(size) is int for size in shape):
        return
    axes: list[int] = []
    if name == "Resize":
        listed = node.attributes.get("axes") or range(len(shape))
        axes = [axis for axis, size in zip(listed, _entries(node, 3)) if size is not None]
    elif name == "Reshape":
        literals = [size for size in _entries(node, 1)[1:] if size is not None and size > 0]
        if math.prod(size for size in shape if type(size) is int) % math.prod(literals):
            axes = list(range(1, len(shape)))
    elif name == "Expand":
        pairs = zip(range(len(shape) - 1, -1, -1), _entries(node, 1)[::-1])
        axes = [axis for axis, size in pairs if size is not None and size > 1]
    elif name == "Slice":
        bounds = list(zip(_entries(node, 1, "starts"), _entries(node, 2, "ends")))
        for axis, (start, end) in zip(_entries(node, 3, "axes") or range(len(bounds)), bounds):
            is_far = [at is not None and _LARGEST_COMMON < abs(at) < _TO_THE_END for at in (start, end)]
            if axis is not None and (any(is_far) or (end is not None and 0 < end < _TO_THE_END)):
                axes.append(axis)
    elif name == "Gather" and constant(node.inputs[1]) is not None:
        axis = node.attributes["axis"]
        axes = [axis] if axis % len(shape) == 0 or _entries(node, 1) not in ([0], [-1]) else []
    elif name == "Split" and any(_entries(node, 1, "split")):
        axes = [node.attributes["axis"]]
    elif name in ("AveragePool", "MaxPool") and not any(node.attributes.get("pads") or ()):
        # Global and adaptive pooling are written with a kernel that follows from the size.
        kernel = node.attributes.get("kernel_shape") or ()
        axes = [axis for axis, size in enumerate(kernel, 2) if size > _LARGEST_COMMON]
    elif name == "ReduceSum" and any(_is_scaling(reader) for reader in node.outputs[0].readers()):
        axes = [axis for axis in _entries(node, 1, "axes") or range(len(shape)) if axis is not None]
    for axis in axes:
        if -len(shape) <= axis < len(shape) and type(shape[axis]) is not int:
            yield axis % len(shape), shape[axis]


def _is_scaling(node: Node) -> bool:
    return node.op_type in ("Mul", "Div") and any(len(_scalars(value)) == 1 for value in node.inputs)


def _axes_along_constants(node: Node) -> Iterator[tuple[int, Any]]:
    """A grid, a mask or a position table has the size of the axis that it lies along."""
    given = [value for value in node.inputs if value and value.known_shape]
    for table in (value.known_shape or () for value in given if value.constant is not None):
        for shape in (value.known_shape or () for value in given if value.constant is None):
            for axis in range(-min(len(table), len(shape)), 0):
                is_joint = node.op_type == "Concat" and (node.attributes["axis"] - axis) % len(shape) == 0
                is_spread = table[axis] == 1 and node.op_type != "Concat"
                if type(shape[axis]) is not int and not (is_joint or is_spread):
                    yield axis % len(shape), shape[axis]
