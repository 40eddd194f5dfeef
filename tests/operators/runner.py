"""Run one ONNX node through its rule, and judge the result by onnxruntime or onnx.reference."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from roundtrip.importers.binding import bind
from tests.operators.inferred import assert_inferred_types_hold

NEWEST = onnx.defs.onnx_opset_version()
NEWEST_IN_RUNTIME = 28
# For comparing results of each precision: relative and absolute.
TOLERANCES = {
    "float16": (4e-3, 4e-3),
    "bfloat16": (3e-2, 3e-2),
    "float32": (1e-4, 1e-5),
    "float64": (1e-6, 1e-7),
}


def revisions(operator, oldest=7):
    """An opset for each revision of a standard operator that is in force from `oldest` on."""
    opsets = [opset for opset in range(oldest, NEWEST + 1) if onnx.defs.has(operator, opset)]
    schemas = [onnx.defs.get_schema(operator, opset) for opset in opsets]
    return sorted({max(schema.since_version, oldest) for schema in schemas if not schema.deprecated})


def to_torch(value):
    if value is None or isinstance(value, list):
        return value and [to_torch(item) for item in value]
    array = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    dtype = to_torch_dtype(ir.DataType.from_numpy(array.dtype))
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.frombuffer(bytearray(array.tobytes()), dtype=dtype).reshape(array.shape)


def to_numpy(value):
    if value is None or isinstance(value, list):
        return value and [to_numpy(item) for item in value]
    raw = value.detach().cpu().clone(memory_format=torch.contiguous_format).reshape(-1)
    dtype = from_torch_dtype(value.dtype).numpy()
    return (
        raw.view(torch.uint8).numpy().view(dtype).reshape(value.shape)
        if len(raw)
        else np.empty(value.shape, dtype)
    )


def make_node(operator, inputs, outputs=1, domain="", **attributes):
    """A node for these inputs. An input or attribute that is None is omitted."""
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    while names and not names[-1]:
        names.pop()
    return helper.make_node(operator, names, [f"y{i}" for i in range(outputs)], domain=domain, **attributes)


def make_model(node, inputs, opset):
    """A model of one node, and its feeds. `inputs` has an entry for each of the node's, None if omitted."""
    feeds = {name: value for name, value in zip(node.input, inputs) if name}
    declared = [helper.make_value_info(name, _type_of(value)) for name, value in feeds.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = [
        helper.make_opsetid(domain, version) for domain, version in ({"": 21} | {node.domain: opset}).items()
    ]
    graph = helper.make_graph([node], "one", declared, results)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def bind_node(node, opset):
    attributes = {
        attribute.name: _plain(helper.get_attribute_value(attribute)) for attribute in node.attribute
    }
    return bind(node.domain, node.op_type, opset, attributes, len(node.output))


def run_rule(node, inputs, opset):
    tensors = [to_torch(value) for value in inputs[: len(node.input)]]
    results = bind_node(node, opset)(*tensors)
    assert_same([to_numpy(tensor) for tensor in tensors], list(inputs[: len(tensors)]), 0, 0)
    return [to_numpy(result) for name, result in zip(node.output, results) if name]


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run_reference(model, feeds):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def run_judge(model, feeds):
    """onnxruntime's answer, or onnx.reference's where it has no kernel or cannot be fed the type."""
    foreign = any(getattr(value, "dtype", np.dtype(bool)).isbuiltin != 1 for value in feeds.values())
    if foreign or model.opset_import[0].version > NEWEST_IN_RUNTIME:
        return run_reference(model, feeds)
    try:
        return run_onnxruntime(model, feeds)
    except NoKernel:
        return run_reference(model, feeds)


def check(
    operator, inputs, opset, *, outputs=1, domain="", judge=run_judge, rtol=None, atol=None, **attributes
):
    """Assert that the rule agrees with the judge on these numpy inputs, and leaves them unchanged."""
    node = make_node(operator, inputs, outputs, domain, **attributes)
    results, expected = run_rule(node, inputs, opset), judge(*make_model(node, inputs, opset))
    assert_same(results, expected, rtol, atol)
    assert_inferred_types_hold(*make_model(node, inputs, opset), expected)


def assert_same(actual, expected, rtol=None, atol=None):
    """The same nesting, shapes and types; equal integers and close floats."""
    if expected is None:
        assert actual is None
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for ours, theirs in zip(actual, expected):
            assert_same(ours, theirs, rtol, atol)
    else:
        expected = np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
            f"{actual.dtype}{actual.shape} should be {expected.dtype}{expected.shape}"
        )
        if "float" not in expected.dtype.name:
            np.testing.assert_array_equal(actual, expected)
            return
        usual_rtol, usual_atol = TOLERANCES.get(expected.dtype.name, (0, 0))
        rtol, atol = usual_rtol if rtol is None else rtol, usual_atol if atol is None else atol
        np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol)


def _type_of(value):
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _plain(value):
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return to_torch(value)
    return value.decode() if isinstance(value, bytes) else value
