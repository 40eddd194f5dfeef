"""Exports a layer once, and has onnxruntime agree with torch at several sizes."""

import onnx
import onnxruntime
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import roundtrip

# The newest opset that onnxruntime loads.
NEWEST = 28


def drawn(*opsets):
    """Run a test with a few drawn cases at each opset. It takes `data` and `opset`."""
    share = settings(max_examples=max(settings().max_examples // 3, 1))
    return lambda test: pytest.mark.parametrize("opset", opsets)(share(given(data=st.data())(test)))


def pick(data, *choices):
    return data.draw(st.sampled_from(choices))


def ints(data, low, high, count):
    return data.draw(st.tuples(*[st.integers(low, high)] * count))


def images(data, axes, channels=2, low=1, high=9):
    """One tensor, whose sizes are then fixed, or three of different sizes, the last as small as can be."""
    first = torch.randn(2, channels, *ints(data, max(low, 2), high, axes))
    if data.draw(st.booleans()):
        return [first]
    return [
        first,
        torch.randn(3, channels, *ints(data, low, high + 3, axes)),
        torch.randn(1, channels, *[low] * axes),
    ]


def perturbed(module):
    """With no two weights alike, so that a swap shows."""
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 4)
    return module.eval()


def runnable(model, examples):
    """The examples that torch itself accepts. The case is dropped if it refuses the first."""
    accepted = []
    for example in examples:
        try:
            model(*_arguments(example))
        except (RuntimeError, ValueError):
            assume(accepted)
        else:
            accepted.append(example)
    return accepted


def export(model, examples, opset):
    """The axes that differ between the examples are free, and all others fixed."""
    calls = [_arguments(example) for example in examples]
    sizes = [zip(*[tensor.shape for tensor in twins]) for twins in zip(*map(_tensors, calls))]
    shapes = [
        [axis[0] if len(set(axis)) == 1 else "n" + "_".join(map(str, axis)) for axis in shape]
        for shape in sizes
    ]
    proto = roundtrip.to_onnx(model, calls[0], shapes=shapes, opset=opset)
    onnx.checker.check_model(proto, full_check=True)
    return proto


def run(proto, example):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    feed = {spec.name: tensor.detach().numpy() for spec, tensor in zip(proto.graph.input, _tensors(example))}
    return [torch.as_tensor(output) for output in session.run(None, feed)]


def agrees(model, examples, opset, tolerance=2e-5):
    """Returns the operators in the file."""
    proto = export(model, examples, opset)
    for example in examples:
        expected = [tensor.detach() for tensor in _tensors(model(*_arguments(example)))]
        torch.testing.assert_close(
            run(proto, example), expected, rtol=tolerance, atol=tolerance, equal_nan=True
        )
    return [node.op_type for node in proto.graph.node]


def _arguments(example):
    return example if isinstance(example, tuple) else (example,)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
