"""Small files made with onnx's own helpers."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from roundtrip.onnx.dtypes import ONNX_DTYPES, to_numpy
from roundtrip.onnx.io import read


def value(name, shape=None):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def model_of(nodes=(), initializers=(), inputs=(), outputs=(), sparse=(), functions=()):
    graph = helper.make_graph(nodes, "g", inputs, outputs, initializers, sparse_initializer=sparse)
    opsets = [helper.make_opsetid("", 21)] + [helper.make_opsetid("local", 1)] * bool(functions)
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)


def weight(name, *shape, seed=0):
    return numpy_helper.from_array(np.random.default_rng(seed).standard_normal(shape, np.float32), name)


def affine(seed=0):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Add", ["h", "b"], ["y"])]
    weights = [weight("w", 40, 30, seed=seed), weight("b", 30, seed=seed)]
    return model_of(nodes, weights, [value("x", ["n", 40])], [value("y", ["n", 30])])


def skeleton_of(tensors):
    """A model that returns each tensor."""
    empty = [TensorProto(name=k, dims=t.shape, data_type=ONNX_DTYPES[t.dtype]) for k, t in tensors.items()]
    nodes = [helper.make_node("Identity", [t.name], [f"{t.name}.out"]) for t in empty]
    outputs = [helper.make_tensor_value_info(f"{t.name}.out", t.data_type, t.dims) for t in empty]
    return model_of(nodes, empty, outputs=outputs)


def weights_in(source):
    with read(source) as file:
        stored = file.proto.graph.initializer
        return {proto.name: tensor for proto, tensor in zip(stored, file.tensors(stored))}


def assert_holds(source, model):
    found = weights_in(source)
    assert list(found) == [tensor.name for tensor in model.graph.initializer]
    for tensor in model.graph.initializer:
        expected, array = numpy_helper.to_array(tensor), to_numpy(found[tensor.name])
        assert array.shape == expected.shape
        assert array.tobytes() == expected.astype(array.dtype).tobytes()
