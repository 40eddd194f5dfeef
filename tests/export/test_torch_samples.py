"""torch's own samples for its operators and layers: each agrees with onnxruntime, or is a listed refusal.

`SAMPLES` in the environment is how many to take of each operator and dtype. The list is for the default.
"""

import os
import re

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import roundtrip
from tests.export import judge
from tests.export.refusals import REFUSALS, assert_refused_as_listed, matches

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SAMPLES = int(os.environ.get("SAMPLES", 3))
# Their results are random, or uninitialised memory.
UNDEFINED = re.compile(
    r"rand|^normal$|uniform|bernoulli|nomial|dropout|exponential|geometric|cauchy|log_normal|rrelu|empty"
    r"|fractional|jiterator|lowrank"
)
# Of equal elements, torch may name any.
TIED = re.compile(r"^(topk|sort|argsort|kthvalue|median|nanmedian|mode)$")
# Their inputs have to be in order, or all different.
ORDERED = re.compile(
    r"sort|bucketize|embedding_bag|tensor_split|segment_reduce|unpool|index_copy|put$|scatter$"
)


def some(samples):
    samples = list(samples)
    return samples[:: len(samples) // SAMPLES + 1]


def real(tree):
    return tree_map_only(
        torch.Tensor, lambda x: torch.view_as_real(x.resolve_conj()) if x.is_complex() else x, tree
    )


def resized(proto, inputs):
    """Float inputs with every dynamic axis longer."""
    shapes = [
        [dim.dim_value or size + 1 for dim, size in zip(spec.type.tensor_type.shape.dim, x.shape)]
        for spec, x in zip(proto.graph.input, inputs)
    ]
    return [
        x if list(x.shape) == shape else x.flatten()[torch.randint(x.numel(), shape)]
        for x, shape in zip(inputs, shapes)
    ]


def check(name, function, args, kwargs):
    """Returns the error's text if the call is refused."""
    items, structure = tree_flatten((args, kwargs))
    places = [at for at, item in enumerate(items) if isinstance(item, torch.Tensor)]
    inputs = [items[at].detach().clone() for at in places]

    def call(*tensors):
        given = dict(zip(places, tensors))
        args, kwargs = tree_unflatten([given.get(at, item) for at, item in enumerate(items)], structure)
        result = function(*args, **kwargs)
        return real(result[0] if TIED.match(name) and isinstance(result, tuple) else result)

    if (
        any(x.layout != torch.strided or x.is_complex() for x in inputs)
        or name == "as_strided"
        or (name == "argsort" and not inputs[0].is_floating_point())
    ):
        return None
    wanted = judge.expected(call, inputs)
    if any(x.dtype == torch.bfloat16 for x in wanted):
        return None  # onnxruntime cannot hand it to NumPy.
    try:
        proto = judge.export(call, *inputs, fallback=True)
    except roundtrip.RoundtripError as error:
        return str(error)
    try:
        runner = judge.session(proto)
    except NoKernel:
        # Doubles stay doubles, whether or not onnxruntime can compute in them.
        assert torch.float64 in [x.dtype for x in inputs + wanted]
        return None
    judge.assert_same(judge.run(runner, *inputs), wanted, 2e-4)
    if all(x.numel() and not x.isnan().any() for x in inputs) and not ORDERED.search(name):
        others = resized(proto, inputs)
        try:
            wanted = judge.expected(call, others)
        except Exception:
            return None  # torch itself does not take those sizes.
        if "chunk" in name and len(wanted) != len(proto.graph.output):
            return None  # The number of results is fixed.
        judge.assert_same(judge.run(runner, *others), wanted, 2e-4, "resized,")
    return None


OPERATORS = [
    pytest.param(info, dtype, id=f"{info.full_name}-{dtype}")
    for info in op_db
    for dtype in (torch.float32, torch.int64, torch.bool)
    if info.supports_dtype(dtype, "cpu") and not UNDEFINED.search(info.name)
]
LAYERS = [
    info
    for info in module_db
    if info.module_cls.__module__.startswith("torch.nn.") and not UNDEFINED.search(info.name.lower())
]


@pytest.mark.parametrize(("info", "dtype"), OPERATORS)
def test_operator(info, dtype):
    errors = []
    for sample in some(info.sample_inputs("cpu", dtype)):
        drops = sample.args[9] if "multi_head" in info.name else sample.kwargs.get("dropout_p")
        if not drops:
            errors.append(check(info.name, info.op, (sample.input, *sample.args), sample.kwargs))
    assert_refused_as_listed(info.full_name, dtype, [*filter(None, errors)])


@pytest.mark.parametrize("info", LAYERS, ids=lambda info: info.name)
def test_layer(info):
    errors = []
    for sample in some(info.module_inputs_func(info, "cpu", torch.float32, False, False)):
        layer = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).eval()
        errors.append(check(info.name, layer, sample.forward_input.args, sample.forward_input.kwargs))
    assert_refused_as_listed(info.name, torch.float32, [*filter(None, errors)])


def test_every_listed_refusal_is_tested():
    tested = [(info.full_name, dtype) for info, dtype in (case.values for case in OPERATORS)]
    tested += [(info.name, torch.float32) for info in LAYERS]
    entries = " ".join(REFUSALS.values()).split()
    assert [entry for entry in entries if not any(matches(entry, *case) for case in tested)] == []
