"""What loading infers of a node's results, against the results themselves.

A size that is wrongly taken for another is read from the wrong tensor, and no one-node model shows that.
"""

import copy

from onnx import helper, numpy_helper

from roundtrip.importers.frontend.prepare import prepare
from roundtrip.onnx import io


def assert_inferred_types_hold(model, feeds, results):
    tensors = [name for name, value in feeds.items() if hasattr(value, "dtype")]
    for dynamic, constant in [(tensors, []), (tensors[:1], tensors[1:]), ([], tensors[1:])]:
        with io.read(_varied(model, feeds, dynamic, constant)) as file:
            graph = prepare(file)
        sizes = {}
        given = [(value, feeds[value.name]) for value in graph.inputs]
        for value, array in [*given, *zip(graph.outputs, results, strict=True)]:
            if value.type.wrappers or not hasattr(array, "dtype"):
                continue
            assert value.code in (0, helper.np_dtype_to_tensor_dtype(array.dtype))
            if value.known_shape is not None:
                pairs = zip(value.known_shape, array.shape, strict=True)
                found = tuple(
                    sizes.setdefault(size, real) if type(size) is str else size for size, real in pairs
                )
                assert found == array.shape, f"{value.name} is taken for {value.known_shape}, where {sizes}"


def _varied(model, feeds, dynamic, constant):
    model = copy.deepcopy(model)
    for value in list(model.graph.input):
        if value.name in constant:
            model.graph.initializer.append(numpy_helper.from_array(feeds[value.name], value.name))
            model.graph.input.remove(value)
        for size in value.type.tensor_type.shape.dim if value.name in dynamic else ():
            size.dim_param = "dynamic"
    return model
