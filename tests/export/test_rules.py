"""Every rule for a tensor call, at each opset where its nodes change, on drawn sizes and values."""

import math
import re
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from roundtrip.errors import ExportError
from roundtrip.exporters.capture import capture
from roundtrip.exporters.lower import DEFAULT_OPSET, engine, lower
from roundtrip.exporters.lower.registry import RULES
from roundtrip.program.graph import leaves
from roundtrip.program.scope import TensorSpec
from tests.export.calls import EXAMPLE, FAMILIES, arguments
from tests.export.judge import NEWEST, agree, refuse, session

CASES = [line.strip() for text in FAMILIES.values() for line in text.strip().splitlines()]


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def forms(captured):
    """The graph at each opset where a node, or the version of its operator, changes."""
    interface = captured.program.interface
    found, lowest = {}, None
    for opset in range(NEWEST, 6, -1):
        try:
            lowered = lower(captured.tape, leaves(interface.inputs, TensorSpec), list(interface.outputs), opset)
        except ExportError as error:
            assert lowest and lowest <= DEFAULT_OPSET and f"that works is {lowest}." in str(error), error
            break
        for stored in lowered.proto.graph.initializer:
            if stored.name in lowered.tensors:
                stored.raw_data = lowered.tensors[stored.name].numpy().tobytes()
        nodes, lowest = lowered.proto.graph.node, opset
        versions = [(node.op_type, onnx.defs.get_schema(node.op_type, opset).since_version) for node in nodes]
        found[tuple(versions)] = lowered.proto
    return list(found.values())


@pytest.mark.parametrize("free", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_agrees_with_onnxruntime(case, free):
    example = arguments(*EXAMPLE, seed=0)
    names = sorted(set(re.findall(r"(?<![\w.\"])[a-z](?![\w(\"])", case)) & set(example))
    function = eval(f"lambda {', '.join(names)}: ({case},)", {"torch": torch, "math": math, "put": put, "at": np.s_})
    labels = dict(zip(EXAMPLE, ("rows", "columns"))) if free else {}
    shapes = [[labels.get(size, size) for size in example[name].shape] for name in names]
    captured = capture(function, [tuple(example[name] for name in names)], shapes)
    with mock.patch.object(engine, "export_alone", refuse):
        protos = forms(captured)
    for proto in protos:
        onnx.checker.check_model(proto, full_check=True)
    runners = [session(proto) for proto in protos]

    @given(st.tuples(st.integers(1, 6), st.integers(1, 6)) if free else st.just(EXAMPLE), st.integers(0, 999))
    def check(sizes, seed):
        drawn = arguments(*sizes, seed)
        for runner in runners:
            agree(runner, function, [drawn[name] for name in names], tolerance=1e-4)

    check()


def test_every_rule_has_a_case():
    words = set(re.findall(r"[a-zA-Z_]\w*", " ".join(CASES)))
    families = {*FAMILIES, "subscripts"}
    names = {}
    for target, rule in RULES.items():
        function = getattr(rule.function, "func", rule.function)
        if function.__module__.rpartition(".")[2] in families:
            names.setdefault(rule.function, []).append(target)

    def is_called(target):
        name = target.rpartition(".")[2]
        return target.startswith("operator.") or name in words or f"{name}_" in words

    assert [targets for targets in names.values() if not any(map(is_called, targets))] == []
