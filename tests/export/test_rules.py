"""Every rule, at each opset where its nodes change, on drawn sizes and values."""

import math
import re
from functools import cache
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._higher_order_ops.scan import scan
from torch.utils._pytree import tree_map_only

import roundtrip
from roundtrip.errors import ExportError
from roundtrip.exporters.lower import complex_tensors
from roundtrip.exporters.lower.builder import Builder
from roundtrip.exporters.lower.registry import RULES, ExportRule
from roundtrip.exporters.pipeline import DEFAULT_OPSET
from roundtrip.nn.functional import global_random, onnx_op, precise_log_softmax
from roundtrip.tracer import capture
from tests.export.calls import EXAMPLE, FAMILIES, HELPERS, LABELS, arguments
from tests.export.judge import agree, distinct_files, export, lowered, session

CASES = {
    f"{family}-{number}": line.strip()
    for family, text in FAMILIES.items()
    for number, line in enumerate(text.strip().splitlines())
}
NAMES = {"torch": torch, "F": torch.nn.functional, "ops": torchvision.ops, "math": math, "at": np.s_}
NAMES |= {"global_random": global_random}
NAMES |= {"scan": scan, "onnx_op": onnx_op, "precise_log_softmax": precise_log_softmax, **HELPERS}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def returning_tensors(function):
    """A fixed size is a plain Python number, which is no output of a graph until it is in a tensor."""

    def tensor(number):
        return torch.tensor(number, dtype=torch.float64 if type(number) is float else None)

    return lambda *inputs: tree_map_only((int, float), tensor, function(*inputs))


@cache
def prepared(case, dynamic):
    """The function that a line spells, the letters that it takes, and its trace."""
    case = re.sub(r"\bz\b", "torch.complex(x, y)", case)
    example = arguments(*EXAMPLE, seed=0)
    names = sorted(set(re.findall(r"(?<![\w.\"])[a-z](?![\w(\"=])", case)) & set(example))
    labels = LABELS if dynamic else {}
    shapes = [[labels.get(size, size) for size in example[name].shape] for name in names]
    function = eval(f"lambda {', '.join(names)}: ({case},)", NAMES)
    function = function if dynamic else returning_tensors(function)
    return function, names, capture(function, [tuple(example[name] for name in names)], shapes)


@pytest.mark.parametrize(
    "dynamic", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["dynamic", "fixed"]
)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_agrees_with_onnxruntime(case, dynamic):
    function, names, captured = prepared(case, dynamic)
    protos = distinct_files(captured, since=DEFAULT_OPSET)
    runners = {opset: session(proto) for opset, proto in protos.items()}

    @settings(max_examples=settings().max_examples * 2 // 3)
    @given(
        st.tuples(st.integers(1, 6), st.integers(1, 6)) if dynamic else st.just(EXAMPLE), st.integers(0, 999)
    )
    def check(sizes, seed):
        drawn = arguments(*sizes, seed)
        agree(runners, function, [drawn[name] for name in names], tolerance=1e-4)

    check()


@pytest.mark.parametrize("rows", ["rows", 7])
def test_a_returned_size_is_an_output(rows):
    x = torch.ones(7, 3)
    proto = export(lambda x: (x.size(0) + 1, -x), x, shapes=[(rows, 3)])
    assert onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x.numpy()})[0] == 8
    assert roundtrip.load(proto)(x)[0] == 8


def test_every_rule_has_a_case():
    """A rule counts when lowering a case runs it to its end."""
    used, apply = set(), ExportRule.__call__

    def noting(function):
        def noted(*args, **kwargs):
            result = function(*args, **kwargs)
            used.add(args[0].function if function is apply else function)
            return result

        return noted

    substitutes = {operator: noting(function) for operator, function in Builder.substitutes.items()}
    with (
        mock.patch.object(ExportRule, "__call__", noting(apply)),
        mock.patch.dict(Builder.substitutes, substitutes),
    ):
        for case in CASES.values():
            *_, captured = prepared(case, True)
            for opset in (DEFAULT_OPSET, 11, 9, 7):
                try:
                    lowered(captured, opset)
                except ExportError:
                    break
    # A subclass has its own way of calling, and other tests register rules of their own.
    rules = [
        (name, rule.function)
        for name, rule in [*RULES.items(), *complex_tensors._RULES.items()]
        if rule.is_built_in
    ]
    used |= {rule.function for name, rule in RULES.items() if type(rule) is not ExportRule and name in NAMES}
    # It needs a later opset than these cases have. Its own are in importing/test_saving_again.py.
    used.add(RULES["as_packed"].function)
    # It cannot be run. Its cases are in importing/test_opaque.py.
    used.add(RULES["opaque_op"].function)
    missing = {
        function: name for name, function in [*rules, *Builder.substitutes.items()] if function not in used
    }
    assert sorted(missing.values()) == []
