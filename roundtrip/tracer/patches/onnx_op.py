"""Capturing `onnx_op`, whose results' types come from ONNX's inference or from running its rule."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import onnx
import sympy
import torch

from roundtrip.errors import RoundtripError
from roundtrip.ir.graph import Tree, leaves, map_tree
from roundtrip.ir.tape import Dim, Var
from roundtrip.nn.functional import onnx_op
from roundtrip.onnx.builder import NodeBuilder
from roundtrip.onnx.graph import Value
from roundtrip.onnx.inference import InvalidNode
from roundtrip.onnx.numbers import Number
from roundtrip.onnx.schemas import TooOld
from roundtrip.tracer.patches.microsoft_results import microsoft_results
from roundtrip.tracer.shapes.inference import ResultTypes
from roundtrip.tracer.shapes.registry import KernelError, Meta, floor_div, shapes
from roundtrip.tracer.tracer import EXTENSIONS, Tracer
from roundtrip.tracer.unknown_sizes import either, record, unknown_size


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
    if operator == "Optional" and not domain and not any(arguments):
        raise tracer.refusal("it makes an empty optional", "Such a model can only be run.")
    keywords: dict[str, Any] = {"opset": opset}
    keywords |= (
        ({"domain": domain} if domain else {}) | ({"outputs": outputs} if outputs > 1 else {}) | attributes
    )
    args, node = (operator, *arguments), (operator, arguments, opset, outputs, attributes)
    inferred = None if domain else _by_onnx(tracer, *node)
    failures = [KernelError(f"the rank of the result of {operator} depends on the values of its inputs")]
    results: list[Var] | None = None
    if domain == "com.microsoft":
        results = microsoft_results(tracer, operator, arguments, attributes)[:outputs]
    if not results:
        results = None if inferred and _is_complete(inferred) else _by_rule(tracer, args, keywords, failures)
    if results is None and inferred:
        results = [_as_traced(tracer, operator, arguments, attributes, value) for value in inferred]
    if results is None:
        results = _by_count(tracer, *node) if not domain else _by_rule_at_a_guess(tracer, args, keywords)
    if results is None and domain:
        results = _by_sample(tracer, args, keywords)
    results = results or _by_rule(tracer, args, keywords, failures, may_specialise=True)
    if results is None:
        # Other sizes are tried after this, unlike after a refusal.
        raise failures[-1]
    return record(tracer, "onnx_op", args, keywords, results, single=outputs == 1)


EXTENSIONS[onnx_op] = _capture
shapes("as_packed")(lambda shaper, x, dtype: Meta(x.dtype, x.shape, base=0))
shapes("precise_log_softmax")(lambda shaper, x, dim: Meta(x.dtype, x.shape))


def _by_onnx(
    tracer: Tracer, operator: str, arguments: Tree, opset: int, outputs: int, attributes: Tree
) -> list[Value] | None:
    """The results of the same node in a scratch graph, if ONNX finds their ranks."""
    op = NodeBuilder(opset)

    def lowered(leaf: Any) -> Any:
        if type(leaf) is not Var:
            return leaf
        if leaf.shape is None:
            return Number(op, Value.of(leaf.dtype, (1,)))
        shape = tuple(map(tracer.sizes.simplify, leaf.shape))
        return Value.of(leaf.dtype, shape if shape or not leaf.wrappers else None, leaf.wrappers)

    def fixed(item: Any) -> Any:
        return torch.zeros(item.shape or (), dtype=item.dtype) if type(item) is Var else item

    try:
        settings = {name: fixed(item) for name, item in attributes.items()}
        found = op.multi(operator, outputs, *map_tree(lowered, arguments), **settings)
    except (TooOld, InvalidNode, KeyError, TypeError):
        return None
    return found if all(x.known_shape is not None or x.wrappers for x in found) else None


def _is_complete(values: Sequence[Value]) -> bool:
    return all(x.wrappers or not any(isinstance(dim, sympy.Dummy) for dim in x.shape) for x in values)


def _by_rule(
    tracer: Tracer, args: Tree, keywords: Tree, failures: list[KernelError], may_specialise: bool = False
) -> list[Var] | None:
    """The types from running the rule on fake tensors, unless that specialises a size."""
    if any(value.wrappers for value in leaves(args, Var)):
        return None
    sizes = tracer.sizes
    before = dict(sizes.settled), dict(sizes.specialised), dict(sizes.equal)
    try:
        found = tracer.result_types.infer("onnx_op", onnx_op, args, keywords, tracer.need)
    except KernelError as error:
        failures.append(error)
        return None
    if len(sizes.specialised) > len(before[1]) and not may_specialise:
        sizes.settled, sizes.specialised, sizes.equal = before
        return None
    metas = found if type(found) is tuple else (found,)
    return [Var(meta.dtype, tuple(map(sizes.simplify, meta.shape))) for meta in metas]


def _by_rule_at_a_guess(tracer: Tracer, args: Tree, keywords: Tree) -> list[Var] | None:
    """The same, with the sizes that depend on data treated as dynamic axes, so kernels can guard on them."""
    values = leaves(args, Var)
    dims = [dim for value in values for dim in value.shape or () if tracer.sizes.hint(dim) is None]
    if not dims or any(value.wrappers for value in values):
        return None
    sizes = tracer.sizes.fork(
        {symbol: 64 for dim in dims for symbol in dim.free_symbols} | tracer.sizes.hints
    )
    try:
        found = ResultTypes(sizes).infer("onnx_op", onnx_op, args, keywords, tracer.need)
    except KernelError:
        return None
    metas = found if type(found) is tuple else (found,)
    is_general = not sizes.specialised and all(
        sizes.hint(dim) is not None for meta in metas for dim in meta.shape
    )
    return [Var(meta.dtype, meta.shape) for meta in metas] if is_general else None


def _by_count(
    tracer: Tracer, operator: str, arguments: Tree, opset: int, outputs: int, attributes: Tree
) -> list[Var] | None:
    """The dtypes and ranks alone. They depend on how many axes or sizes a tensor lists, not on which."""
    if operator == "MaxUnpool":  # ONNX infers nothing once it is given the shape.
        return [_of_unknown_sizes(tracer, arguments[0])]
    if not onnx.defs.has(operator, opset):
        return None
    names = dict(enumerate(item.name for item in onnx.defs.get_schema(operator, opset).inputs))

    def general(index: int, item: Any) -> Any:
        if type(item) is not Var or item.shape is None or item.wrappers:
            return item
        shape = tuple(map(tracer.sizes.simplify, item.shape))
        is_list = index > 0 and len(shape) == 1 and type(shape[0]) is int
        if item.dtype in (torch.int64, torch.int32) and (is_list or not shape):
            return list(range(*shape)) if names.get(index) == "axes" else [1] * shape[0] if shape else 1
        return Var(item.dtype, tuple(unknown_size(tracer) for _ in shape))

    found = _by_onnx(
        tracer, operator, tuple(starmap(general, enumerate(arguments))), opset, outputs, attributes
    )
    return [_of_unknown_sizes(tracer, x) for x in found] if found else None


def _by_sample(tracer: Tracer, args: Tree, keywords: Tree) -> list[Var] | None:
    """The dtypes and ranks from running the rule on ones. Its sizes might be different for other data."""

    def sample(leaf: Any) -> Any:
        if type(leaf) is not Var or leaf.tensor is not None:
            return leaf.tensor.cpu() if type(leaf) is Var and leaf.tensor is not None else leaf
        if leaf.shape is None:
            return tracer.sizes.hint(leaf.expr) or 1
        return torch.ones([tracer.sizes.hint(dim) or 1 for dim in leaf.shape], dtype=leaf.dtype)

    given, settings = map_tree(sample, (args, keywords))
    try:
        with torch.no_grad():
            found = onnx_op(*given, **settings)
    except (RuntimeError, ValueError, IndexError, RoundtripError):
        return None
    return [_of_unknown_sizes(tracer, x) for x in (found if type(found) is tuple else (found,))]


def _of_unknown_sizes(tracer: Tracer, x: torch.Tensor | Value | Var) -> Var:
    return Var(x.dtype, tuple(unknown_size(tracer) for _ in x.shape or ()))


def _resized(arguments: Tree, attributes: Tree, inferred: list[Dim]) -> list[Dim]:
    """ONNX's inference does not multiply a symbolic size, nor pass on one that is asked for."""
    x, *rest = arguments
    # The scales were an attribute at first, then the second input, and are now the third.
    scales = [attributes.get("scales"), *rest[:2]][-1]
    sizes = rest[2] if rest[2:] else None
    if type(sizes) is list and len(sizes) == len(inferred):
        return [getattr(size, "expr", size) for size in sizes]
    cropped = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if cropped or type(scales) is not list or len(scales) != len(inferred):
        return inferred
    # With any other scale, the size depends on how a runtime rounds the product.
    ratios = [float(scale).as_integer_ratio() for scale in scales]
    return [
        floor_div(size * up, down) if down <= 1024 else other
        for size, (up, down), other in zip(x.shape, ratios, inferred)
    ]


def _as_traced(tracer: Tracer, operator: str, arguments: Tree, attributes: Tree, value: Value) -> Var:
    if operator == "SequenceInsert":
        items = either(tracer, arguments[0], arguments[1])
        # An input that is declared to hold scalars is not a new sequence, which has no rank yet.
        declared = any(x.wrappers and x.shape == () for x in tracer.inputs) and arguments[0].shape == ()
        if items is None or (declared and items.shape):
            raise tracer.refusal(
                "a sequence holds tensors of different ranks", "Such a model can only be run."
            )
        value.declare(items.shape)
    shape: list[Dim] = list(value.known_shape or ())
    if operator in ("Resize", "Upsample") and not attributes.keys() & {"keep_aspect_ratio_policy", "axes"}:
        shape = _resized(arguments, attributes, shape)
    # The items of a sequence need not be of one size.
    varies = bool(value.wrappers) or any(item.wrappers for item in leaves(arguments, Var))
    unknown = sympy.Basic if varies else sympy.Dummy
    dims = tuple(unknown_size(tracer) if isinstance(dim, unknown) else dim for dim in shape)
    return Var(value.dtype, dims, wrappers=value.wrappers)
