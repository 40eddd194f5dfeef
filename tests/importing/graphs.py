"""Small models written in ONNX's text syntax, and onnxruntime as their judge."""

import numpy as np
import onnx
import onnxruntime
import torch

import roundtrip


def parse(text, opset=18, **weights):
    """A model from the text of its graph and functions. `weights` become initializers."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>\n{text}'
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    return model


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def run_onnxruntime(model, *inputs):
    runtime = session(model)
    feeds = {
        item.name: _converted(value, torch.Tensor.numpy) for item, value in zip(runtime.get_inputs(), inputs)
    }
    return tuple(_converted(result, torch.from_numpy) for result in runtime.run(None, feeds))


def run(model, *inputs):
    results = model(*inputs)
    return results if isinstance(results, tuple) else (results,)


def assert_agrees(proto, model, *inputs):
    torch.testing.assert_close(run(model, *inputs), run_onnxruntime(proto, *inputs), rtol=1e-4, atol=1e-5)


def loaded(proto, *examples):
    """The loaded model, which has to agree with onnxruntime on each example."""
    model = roundtrip.load(proto)
    for inputs in examples:
        assert_agrees(proto, model, *inputs)
    return model


def saved_again(model, original, *examples):
    """The file that a loaded model is saved as. It has to agree with the original and come back identical."""
    proto = roundtrip.to_onnx(model)
    onnx.checker.check_model(proto, full_check=True)
    back = roundtrip.load(proto)
    assert roundtrip.compare(back, model) == []
    assert [item.name for item in proto.graph.output] == [item.name for item in original.graph.output]
    for inputs in examples:
        torch.testing.assert_close(
            run_onnxruntime(proto, *inputs), run_onnxruntime(original, *inputs), rtol=1e-4, atol=1e-5
        )
        torch.testing.assert_close(run(back, *inputs), run(model, *inputs), rtol=0, atol=0)
    return proto


def operators(graph):
    inner = [item.g for node in graph.node for item in node.attribute if item.HasField("g")]
    return [node.op_type for node in graph.node] + [name for body in inner for name in operators(body)]


def _converted(value, convert):
    return (
        [convert(item) for item in value]
        if isinstance(value, list)
        else value
        if value is None
        else convert(value)
    )
