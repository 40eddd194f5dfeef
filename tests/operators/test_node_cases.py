"""ONNX's own test cases for each operator, through `load`, and through `save` again."""

import contextlib
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import roundtrip
from tests.operators.runner import assert_same, run_onnxruntime, run_reference, to_numpy, to_torch

NO_TORCH_TYPE = {
    getattr(TensorProto, name)
    for name in ("STRING", "INT4", "UINT4", "INT2", "UINT2", "FLOAT4E2M1", "FLOAT6E2M3", "FLOAT6E3M2")
}
OTHER_DOMAINS = {"ai.onnx.ml", "ai.onnx.preview.training"}
# These expect the very numbers that numpy's generator draws.
RANDOM = ("test_bernoulli", "test_training_dropout")


def element_type(kind):
    name = kind.WhichOneof("value")
    return (
        kind.tensor_type.elem_type if name == "tensor_type" else element_type(getattr(kind, name).elem_type)
    )


def is_in_scope(case):
    graph = case.model.graph
    types = {element_type(value.type) for value in [*graph.input, *graph.output]}
    foreign = any(node.domain in OTHER_DOMAINS or node.op_type == "ImageDecoder" for node in graph.node)
    return not foreign and not types & NO_TORCH_TYPE


def is_random(case):
    return case.name.startswith(RANDOM) and "zero_ratio" not in case.name


def arrays(values):
    unpacked = [numpy_helper.to_array(value) if isinstance(value, TensorProto) else value for value in values]
    return [np.asarray(value) if isinstance(value, np.generic) else value for value in unpacked]


def assert_expected(case, results, expected):
    if is_random(case):
        assert [(item.dtype, item.shape) for item in results] == [
            (item.dtype, item.shape) for item in expected
        ]
        return
    for result, wanted in zip(results, expected, strict=True):
        # ONNX's own runner allows bfloat16 this much.
        coarse = str(getattr(wanted, "dtype", "")) == "bfloat16"
        assert_same(result, wanted, max(case.rtol, 2**-6 * coarse), case.atol)


with warnings.catch_warnings(action="ignore"):
    CASES = collect_testcases()
each_case = pytest.mark.parametrize("case", list(filter(is_in_scope, CASES)), ids=lambda case: case.name)


@each_case
def test_loaded_case_gives_the_expected_outputs(case):
    model = roundtrip.load(case.model)
    for inputs, expected in case.data_sets:
        with torch.no_grad():
            results = model(*map(to_torch, inputs))
        results = results if isinstance(results, tuple) else (results,)
        assert_expected(case, [to_numpy(result) for result in results], arrays(expected))


def assert_runs(judge, model, case):
    for inputs, expected in case.data_sets:
        feeds = dict(zip([value.name for value in model.graph.input], arrays(inputs), strict=True))
        results = arrays(judge(model, feeds))
        if is_random(case):
            assert_expected(case, results, arrays(expected))
        else:
            assert_same(results, arrays(expected))


def judge_of(case):
    """The first runtime that gets the case's own model right."""
    for judge in (run_onnxruntime, run_reference):
        with contextlib.suppress(Exception):
            assert_runs(judge, case.model, case)
            return judge
    return None


@pytest.mark.slow
@each_case
def test_loaded_case_saves_again(case):
    saved = roundtrip.to_onnx(roundtrip.load(case.model))
    onnx.checker.check_model(saved, full_check=True)
    if judge := judge_of(case):
        assert_runs(judge, saved, case)
