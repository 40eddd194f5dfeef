"""Exports a function or module, and has onnxruntime agree with torch."""

import contextlib
import warnings
from unittest import mock

import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import roundtrip
from roundtrip.exporters.lower import DEFAULT_OPSET, engine

# The newest opset that onnxruntime loads.
NEWEST = 28


class NoRule(Exception):
    """A call went to torch's exporter."""


def drawn(*opsets):
    """Run a test with a few drawn cases at each opset. It takes `data` and `opset`."""
    share = settings(max_examples=max(settings().max_examples // 3, 1))
    return lambda test: pytest.mark.parametrize("opset", opsets)(share(given(data=st.data())(test)))


def pick(data, *choices):
    return data.draw(st.sampled_from(choices))


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def refuse(op, step, arguments, reason):
    raise NoRule(f"{step.target}: {reason}")


def export(model, *inputs, opset=DEFAULT_OPSET, free=True, fallback=False, shapes=None):
    """With `free`, every axis is free that can be."""

    shapes = shapes if free else [tuple(x.shape) for x in tensors(inputs)]
    rules_only = contextlib.nullcontext() if fallback else mock.patch.object(engine, "export_alone", refuse)
    with rules_only, warnings.catch_warnings(action="ignore", category=roundtrip.RoundtripWarning):
        proto = roundtrip.to_onnx(model, inputs, shapes=shapes, opset=opset)
    onnx.checker.check_model(proto, full_check=True)
    return proto


def session(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def run(file, *inputs):
    """`file` is a proto or a session."""
    runner = session(file) if isinstance(file, onnx.ModelProto) else file
    feed = {spec.name: x.detach().numpy() for spec, x in zip(runner.get_inputs(), tensors(inputs))}
    return [torch.as_tensor(output) for output in runner.run(None, feed)]


def agree(file, model, inputs, tolerance=2e-5):
    results = tree_leaves(model(*[x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]))
    expected = [torch.as_tensor(x, dtype=torch.float64 if type(x) is float else None) for x in results]
    torch.testing.assert_close(run(file, *inputs), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(model, *inputs, also=(), tolerance=2e-5, **options):
    """`also` holds inputs of other sizes for the same file. Returns the file's operators."""
    proto = export(model, *inputs, **options)
    for example in (inputs, *also):
        agree(proto, model, example if isinstance(example, tuple) else (example,), tolerance)
    return [node.op_type for node in proto.graph.node]
