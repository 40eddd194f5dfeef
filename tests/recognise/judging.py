"""Files made by other tools, and onnxruntime's verdict on what we load from them."""

import io
import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import torch

import roundtrip


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_agrees(loaded, feeds, expected):
    with torch.no_grad():
        outputs = loaded(*map(torch.from_numpy, feeds.values()))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for output, wanted in zip(outputs, expected, strict=True):
        assert (output.shape, output.numpy().dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(output.numpy(), wanted, rtol=2e-4, atol=2e-5)


def load_and_check(model, *inputs, **options):
    """Load a file, and check it against onnxruntime."""
    feeds = {item.name: x.numpy() for item, x in zip(model.graph.input, inputs, strict=True)}
    loaded = roundtrip.load(model, **options)
    assert_agrees(loaded, feeds, run_onnxruntime(model, feeds))
    return loaded


def exported(module, *inputs, dynamo=False, **options):
    """The file that torch writes."""
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(module.eval(), inputs, verbose=False, **options).model_proto
        file = io.BytesIO()
        torch.onnx.export(module.eval(), inputs, file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def without_names(model):
    """The same file with numbers for names, as some converters write it."""
    graph, names = model.graph, {"": ""}
    for item in (*graph.input, *graph.initializer, *graph.output, *graph.value_info):
        item.name = names.setdefault(item.name, f"t{len(names)}")
        item.ClearField("metadata_props")
    for node in graph.node:
        node.name = ""
        node.ClearField("metadata_props")
        for field in (node.input, node.output):
            field[:] = [names.setdefault(name, f"t{len(names)}") for name in field]
    return model


def perturbed(module):
    """With no two weights alike, and statistics that do something."""
    with torch.no_grad():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) * 0.1)
    return module.eval()


def kinds(module):
    return Counter(type(item).__name__ for item in module.modules())
