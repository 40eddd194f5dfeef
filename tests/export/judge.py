"""Exports a function or module, and has onnxruntime agree with torch."""

import contextlib
import re
import warnings
from unittest import mock

import onnx
import onnxruntime
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

import roundtrip
from roundtrip.exporters.lower import engine
from roundtrip.exporters.pipeline import DEFAULT_OPSET, lower
from roundtrip.ir.graph import leaves
from roundtrip.ir.program import TensorSpec
from roundtrip.onnx.io import assemble
from roundtrip.tracer import capture

# The newest opset that onnxruntime loads.
NEWEST = 28
# onnxruntime has no kernels for these operators' newest versions, which only take more types.
_NOT_RUN_SINCE_22 = "Random|Multinomial|RoiAlign|MaxRoiPool"
_ROUNDING = {torch.float16: 4e-3, torch.bfloat16: 3e-2}


class NoRule(Exception):
    """A call went to torch's exporter."""


def drawn(test):
    """Run a test on drawn cases. It takes `data`."""
    return settings(max_examples=settings().max_examples * 2 // 3)(given(data=st.data())(test))


def pick(data, *choices):
    return data.draw(st.sampled_from(choices))


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def rules_only():
    def refuse(op, step, arguments, reason):
        raise NoRule(f"{step.target}: {reason}")

    return mock.patch.object(engine, "export_alone", refuse)


def export(model, *inputs, opset=DEFAULT_OPSET, fallback=False, **options):
    """The file from the public `to_onnx`. By default every axis is dynamic that can be."""
    rules = contextlib.nullcontext() if fallback else rules_only()
    with rules, warnings.catch_warnings(action="ignore", category=roundtrip.RoundtripWarning):
        proto = roundtrip.to_onnx(model, inputs, opset=opset, **options)
    onnx.checker.check_model(proto, full_check=True)
    return proto


def lowered(captured, opset):
    interface = captured.program.interface
    with rules_only():
        made = lower(captured.tape, leaves(interface.inputs, TensorSpec), list(interface.outputs), opset)
    weights = {name: x.detach() for name, x in made.tensors.items()}
    weights |= {name: weights[name].permute(order) for name, order in made.permutations.items()}
    return assemble(made.proto, weights)


def distinct_files(captured, since):
    """The graph at each opset where its nodes change, or the version of one of their operators.

    Every opset from `since` on has to work. The first one that does not has to name the last that did.
    """
    found = {}
    for opset in range(NEWEST, 6, -1):
        try:
            proto = lowered(captured, opset)
        except roundtrip.RoundtripError as error:
            assert opset < since and f"that works is {opset + 1}." in str(error), error
            break
        versions = {
            (operator, onnx.defs.get_schema(operator, opset).since_version)
            for operator in set(operators(proto))
        }
        is_run = not any(version == 22 and re.match(_NOT_RUN_SINCE_22, name) for name, version in versions)
        # onnxruntime has no kernel for that revision either.
        if is_run and ("QuantizeLinear", 28) not in versions:
            found[proto.graph.SerializeToString(), frozenset(versions)] = opset, proto
    for _, proto in found.values():
        onnx.checker.check_model(proto, full_check=True)
        assert_clean(proto.graph)
    return dict(found.values())


def operators(proto):
    return [node.op_type for node in proto.graph.node]


def assert_clean(graph):
    """Everything is read, and has a name of its own, a type and a shape."""
    read = {output.name for output in graph.output} | _reads(graph)
    assert [node.name for node in graph.node if read.isdisjoint(node.output)] == []
    assert [tensor.name for tensor in graph.initializer if tensor.name not in read] == []
    assert len({node.name for node in graph.node}) == len(graph.node)
    shaped = {x.name for x in [*graph.value_info, *graph.output] if x.type.tensor_type.HasField("shape")}
    # The rank after a `squeeze()` depends on the symbolic sizes.
    if not any(
        node.op_type == "Squeeze" and len(node.input) + len(node.attribute) == 1 for node in graph.node
    ):
        assert [name for node in graph.node for name in node.output if name not in shaped] == []
    assert [node.name for node in graph.node if "Sequence" in node.op_type] == []


def _reads(graph):
    inner = [_reads(item.g) for node in graph.node for item in node.attribute if item.HasField("g")]
    return {name for node in graph.node for name in node.input}.union(*inner)


def session(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def run(file, *inputs):
    """`file` is a proto or a session."""
    runner = session(file) if isinstance(file, onnx.ModelProto) else file
    feed = {spec.name: x.detach().numpy() for spec, x in zip(runner.get_inputs(), tensors(inputs))}
    return [torch.as_tensor(output) for output in runner.run(None, feed)]


def expected(model, inputs):
    results = tree_leaves(model(*tree_map_only(torch.Tensor, torch.clone, inputs)))
    return [
        torch.as_tensor(x, dtype=torch.float64 if type(x) is float else None).detach()
        for x in results
        if x is not None
    ]


def assert_same(found, wanted, tolerance=2e-5, label=""):
    for at, (a, b) in enumerate(zip(found, wanted, strict=True)):
        limit = max(tolerance, _ROUNDING.get(b.dtype, 0)) if b.is_floating_point() else 0
        if a.dtype != b.dtype or not torch.equal(a, b):
            message = f"{label} output {at}: {{}}".format
            torch.testing.assert_close(a, b, rtol=limit, atol=limit, equal_nan=True, msg=message)


def agree(files, model, inputs, tolerance=2e-5):
    """`files` is a proto or a session, or one for each opset."""
    wanted = expected(model, inputs)
    for opset, file in files.items() if isinstance(files, dict) else [(DEFAULT_OPSET, files)]:
        assert_same(run(file, *inputs), wanted, tolerance, f"opset {opset},")


def agrees(model, examples, since=7, tolerance=2e-5):
    """Check each distinct graph on each example. The axes that differ among the examples are dynamic.

    Returns the operators at each opset.
    """
    calls = [example if isinstance(example, tuple) else (example,) for example in examples]
    shapes = [
        [
            sizes[0] if len(set(sizes)) == 1 else "_".join(["n", *map(str, sizes)])
            for sizes in zip(*[x.shape for x in same_input])
        ]
        for same_input in zip(*map(tensors, calls))
    ]
    protos = distinct_files(capture(model, calls[:1], shapes), since)
    runners = {opset: session(proto) for opset, proto in protos.items()}
    for call in calls:
        agree(runners, model, call, tolerance)
    return {
        opset: operators(protos[max(start for start in protos if start <= opset)])
        for opset in range(min(protos), NEWEST + 1)
    }
