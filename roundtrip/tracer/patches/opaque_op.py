"""Capturing `opaque_op`, whose results have the types that its file gave them."""

from typing import Any

import torch

from roundtrip.ir.tape import Dim, Var
from roundtrip.nn.functional import opaque_op
from roundtrip.tracer.tracer import EXTENSIONS, Tracer
from roundtrip.tracer.unknown_sizes import record, unknown_size

_DTYPES = {str(x).removeprefix("torch."): x for x in vars(torch).values() if isinstance(x, torch.dtype)}


def _capture(tracer: Tracer, operator: str, /, *inputs: Any, **node: Any) -> Any:
    arguments, is_as_loaded = tracer.tree(inputs), True
    for position, (value, taken) in enumerate(zip(arguments, node["takes"], strict=True)):
        if taken is None or type(value) is not Var:
            continue
        dtype, sizes = taken
        shape = tuple(map(tracer.sizes.simplify, value.shape or ()))
        if value.dtype != _DTYPES[dtype] or (sizes is not None and len(sizes) != len(shape)):
            raise tracer.refusal(
                f"input {position} of the opaque {operator} node {node['name']!r} has another dtype or rank "
                "than in its file, so nothing says what its results are",
                f"Keep that input {dtype} and of its rank, or cut the node off.",
            )
        is_as_loaded &= all(old is None or old == new for old, new in zip(sizes or (), shape))

    def dim(size: Any) -> Dim:
        # The file's sizes are for the inputs that it gave the node.
        if size is None or not is_as_loaded:
            return unknown_size(tracer)
        return size if type(size) is int else arguments[size[0]].shape[size[1]]

    # An omitted output has a place among the results too.
    types = [item or ("uint8", ()) for item in node["gives"]]
    results = [Var(_DTYPES[name], tuple(map(dim, shape)), wrappers=(*rest,)) for name, shape, *rest in types]
    return record(tracer, "opaque_op", (operator, *arguments), node, results, single=len(results) == 1)


EXTENSIONS[opaque_op] = _capture
