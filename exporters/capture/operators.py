"""Capturing `onnx_op`, whose results' types come from ONNX's inference or from running its rule."""

from collections.abc import Sequence
from typing import Any

import onnx
import sympy
import torch

from roundtrip.exporters.capture.kernels import KernelError
from roundtrip.exporters.capture.tracer import EXTENSIONS, Tracer
from roundtrip.exporters.capture.unknowns import either, record, unknown_size
from roundtrip.exporters.lower import builder
from roundtrip.exporters.tape import Dim, Value
from roundtrip.nn.functional import onnx_op
from roundtrip.program.graph import Tree, leaves, map_tree


def _capture(
    tracer: Tracer,
    operator: str,
    /,
    *inputs: Any,
    opset: int,
    domain: str = "",
    outputs: int = 1,
    **given: Any,
) -> Any:
    arguments, attributes = tracer.tree(inputs), tracer.tree(given)
    keywords: dict[str, Any] = {"opset": opset}
    keywords |= (
        ({"domain": domain} if domain else {}) | ({"outputs": outputs} if outputs > 1 else {}) | attributes
    )
    inferred = None if domain else _by_onnx(tracer, operator, arguments, opset, outputs, attributes)
    ranked = inferred is not None and all(x.known_shape is not None or x.wrappers for x in inferred)
    results = None
    if not (inferred and ranked and _is_complete(inferred)):
        results = _by_rule(tracer, (operator, *arguments), keywords, may_pin=not ranked)
    if results is None and inferred and ranked:
        results = [_as_traced(tracer, operator, arguments, attributes, value) for value in inferred]
    if results is None:
        results = _by_sample(tracer, (operator, *arguments), keywords)
    return record(tracer, "onnx_op", (operator, *arguments), keywords, results, single=outputs == 1)


EXTENSIONS[onnx_op] = _capture


def _by_onnx(
    tracer: Tracer, operator: str, arguments: Tree, opset: int, outputs: int, attributes: Tree
) -> list[builder.Value] | None:
    """The results of the same node in a scratch graph."""
    op = builder.Builder(opset)

    def lowered(leaf: Any) -> Any:
        if type(leaf) is not Value:
            return leaf
        if leaf.shape is None:
            return builder.Number(op, builder.Value(leaf.dtype, (1,)))
        shape = tuple(map(tracer.sizes.simplify, leaf.shape))
        return builder.Value(leaf.dtype, shape if shape or not leaf.wrappers else None, leaf.wrappers)

    def fixed(item: Any) -> Any:
        return torch.zeros(item.shape or (), dtype=item.dtype) if type(item) is Value else item

    try:
        settings = {name: fixed(item) for name, item in attributes.items()}
        return op.multi(operator, outputs, *map_tree(lowered, arguments), **settings)
    except (builder.TooOld, KeyError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return None


def _is_complete(values: Sequence[builder.Value]) -> bool:
    return all(x.wrappers or not any(isinstance(dim, sympy.Dummy) for dim in x.shape) for x in values)


def _by_rule(tracer: Tracer, args: Tree, keywords: Tree, may_pin: bool) -> list[Value] | None:
    """The types from running the rule on fake tensors, unless that needs a free size as a plain number."""
    if any(value.wrappers for value in leaves(args, Value)):
        return None
    sizes = tracer.sizes
    before = dict(sizes.settled), dict(sizes.pins), dict(sizes.equal)
    try:
        found = tracer.kernels.infer("onnx_op", onnx_op, args, keywords, tracer.need)
    except KernelError:
        return None
    if len(sizes.pins) > len(before[1]) and not may_pin:
        sizes.settled, sizes.pins, sizes.equal = before
        return None
    metas = found if type(found) is tuple else (found,)
    return [Value(meta.dtype, tuple(map(sizes.simplify, meta.shape))) for meta in metas]


def _by_sample(tracer: Tracer, args: Tree, keywords: Tree) -> list[Value]:
    """The dtypes and ranks from running the rule on ones. Its sizes might be different for other data."""

    def sample(leaf: Any) -> Any:
        if type(leaf) is not Value or leaf.tensor is not None:
            return leaf.tensor.cpu() if type(leaf) is Value and leaf.tensor is not None else leaf
        if leaf.shape is None:
            return tracer.sizes.hint(leaf.expr) or 1
        return torch.ones([tracer.sizes.hint(dim) or 1 for dim in leaf.shape], dtype=leaf.dtype)

    given, settings = map_tree(sample, (args, keywords))
    if not settings.get("domain"):
        raise tracer.refusal(
            f"the rank of the result of {args[0]} depends on a tensor's values",
            "Give the file's inputs fixed shapes, so that it can be worked out.",
        )
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        found = onnx_op(*given, **settings)
    tensors = found if type(found) is tuple else (found,)
    return [Value(x.dtype, tuple(unknown_size(tracer) for _ in x.shape)) for x in tensors]


def _as_traced(
    tracer: Tracer, operator: str, arguments: Tree, attributes: Tree, value: builder.Value
) -> Value:
    if operator == "SequenceInsert":
        items = either(tracer, arguments[0], arguments[1])
        if items is None:
            raise tracer.refusal(
                "a sequence holds tensors of different ranks", "Such a model can only be run."
            )
        value.known_shape = items.shape
    shape: list[Dim] = list(value.known_shape or ())
    if (
        operator == "Resize"
        and arguments[3:]
        and type(arguments[3]) is list
        and len(arguments[3]) == len(shape)
    ):
        stretches = not attributes.keys() & {"keep_aspect_ratio_policy", "axes"}
        shape = [getattr(size, "expr", size) for size in arguments[3]] if stretches else shape
    # The items of a sequence need not be of one size.
    varies = bool(value.wrappers) or any(item.wrappers for item in leaves(arguments, Value))
    unknown = sympy.Basic if varies else sympy.Dummy
    dims = tuple(unknown_size(tracer) if isinstance(dim, unknown) else dim for dim in shape)
    return Value(value.dtype, dims, wrappers=value.wrappers)
