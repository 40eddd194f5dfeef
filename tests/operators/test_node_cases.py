"""ONNX's own test cases for each operator, through `load`, and through `save` again."""

import contextlib
import inspect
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
# This case counts what `ceil_mode` makes a window overhang as padding. Neither onnxruntime nor torch does.
OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# These expect numpy's rounding error, 2e-7, where the result is 0.
NOISE = ["test_dft_inverse", "test_dft_inverse_opset19"]
# These come back as torch's GELU and attention. Their kernels round in other places than the spelt-out nodes,
# by more than the case's 0.1% of a small result, and are held to the usual tolerance of their type.
WITHIN_ROUNDING = [
    "test_attention_4d_causal_fp16_expanded",
    "test_geglu_approximate_none_expanded",
    "test_geglu_expanded",
    "test_geglu_float16_expanded",
]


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


def test_no_case_is_left_out_by_accident():
    assert sum(map(is_in_scope, CASES)) >= 2100


@each_case
def test_loaded_case_gives_the_expected_outputs(case):
    model = roundtrip.load(case.model)
    for inputs, expected in case.data_sets:
        with torch.no_grad():
            results = model(*map(to_torch, inputs))
        results = results if isinstance(results, tuple) else (results,)
        results = [to_numpy(result) for result in results]
        if case.name == OVERHANG:
            feeds = dict(zip([value.name for value in case.model.graph.input], inputs, strict=True))
            assert_same(results, run_onnxruntime(case.model, feeds))
        elif case.name in NOISE + WITHIN_ROUNDING:
            assert_same(results, arrays(expected))
        else:
            assert_expected(case, results, arrays(expected))


@pytest.mark.parametrize("name", [OVERHANG, *NOISE])
def test_onnxruntime_misses_a_faulty_case_too(name):
    (case,) = [case for case in CASES if case.name == name]
    inputs, expected = case.data_sets[0]
    results = run_onnxruntime(case.model, {case.model.graph.input[i].name: x for i, x in enumerate(inputs)})
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_expected(case, results, expected)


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


# Why `save` refuses these.
NOT_SAVED = {
    "test_identity_sequence": "rank of `x` is not known",
    "test_sequence_insert_at_back": "rank of `sequence` is not known",
    "test_sequence_insert_at_front": "rank of `sequence` is not known",
    "test_if_opt": "empty optional",
    "test_loop13_seq": "different ranks",
    "test_loop16_seq_none": "different ranks",
    "test_scan_sum": "lowest opset that works is 9",
}


@pytest.mark.slow
@each_case
def test_loaded_case_saves_again(case):
    if case.name in NOT_SAVED:
        with pytest.raises(roundtrip.RoundtripError, match=NOT_SAVED[case.name]):
            roundtrip.to_onnx(roundtrip.load(case.model))
        return
    saved = roundtrip.to_onnx(roundtrip.load(case.model))
    onnx.checker.check_model(saved, full_check=True)
    if judge := judge_of(case):
        assert_runs(judge, saved, case)


def has_plain_tensors(case):
    values = [*case.model.graph.input, *case.model.graph.output]
    usual = (TensorProto.FLOAT, TensorProto.INT64, TensorProto.INT32, TensorProto.UINT8, TensorProto.BOOL)
    return all(value.type.tensor_type.elem_type in usual for value in values)


def first_of_each_kind():
    """A case for each operator and choice of modes."""
    found = {}
    for case in CASES:
        [node, *others] = case.model.graph.node
        if not others and is_in_scope(case) and has_plain_tensors(case) and not is_random(case):
            found.setdefault((node.op_type, *(item.s for item in node.attribute if item.s)), case)
    return [case for case in found.values() if case.name not in NOT_SAVED]


@pytest.mark.slow
@pytest.mark.parametrize("case", first_of_each_kind(), ids=lambda case: case.name)
def test_a_call_of_a_rule_is_right_or_refused_at_other_opsets(case):
    model = roundtrip.load(case.model)
    if "onnx_op" not in inspect.getsource(model.forward) or judge_of(case) is not run_onnxruntime:
        return
    for opset in (11, 13, 18):
        try:
            saved = roundtrip.to_onnx(model, opset=opset, check=False)
        except roundtrip.RoundtripError as error:
            refusal = str(error)
        else:
            onnx.checker.check_model(saved, full_check=True)
            assert_runs(run_onnxruntime, saved, case)
            continue
        assert "The lowest opset that works" in refusal
