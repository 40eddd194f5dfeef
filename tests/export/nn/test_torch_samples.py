"""torch's own samples for its layers and their functions: each agrees with onnxruntime, or is refused."""

import copy

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_unflatten

import roundtrip
from tests.export import judge

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# These have no rule of ours. They go to torch's exporter, which may refuse them.
UNRULED = ("ctc", "fractional", "multilabelmargin", "linearcrossentropy")
RANDOM = ("dropout", "rrelu", "fractional")
FUNCTIONS = [info for info in op_db if info.name.startswith("nn.functional.")]
LAYERS = [info for info in module_db if info.module_cls.__module__.startswith("torch.nn.")]


def among(name, words):
    return any(word in name.lower().replace("_", "") for word in words)


def check(name, function, args, kwargs):
    items, outline = tree_flatten((args, kwargs))
    places = [at for at, item in enumerate(items) if isinstance(item, torch.Tensor)]
    inputs = [items[at].detach().clone() for at in places]

    def call(*tensors):
        given = dict(zip(places, tensors))
        args, kwargs = tree_unflatten([given.get(at, item) for at, item in enumerate(items)], outline)
        return judge.tensors(function(*args, **kwargs))

    # onnxruntime's kernels for layers do not take empty tensors.
    if not all(x.numel() for x in inputs + call(*copy.deepcopy(inputs))):
        return
    try:
        proto = judge.export(call, *inputs, free=False, fallback=among(name, UNRULED))
    except roundtrip.RoundtripError:
        assert among(name, UNRULED)
    else:
        judge.agree(proto, call, inputs, tolerance=2e-4)


def some(samples, most=25):
    samples = list(samples)
    return samples[:: len(samples) // most + 1]


@pytest.mark.parametrize(
    "info", [i for i in FUNCTIONS if not among(i.name, RANDOM)], ids=lambda i: i.full_name
)
def test_function(info):
    dtype = torch.float32 if info.supports_dtype(torch.float32, "cpu") else torch.int64
    for sample in some(info.sample_inputs("cpu", dtype)):
        if not sample.kwargs.get("dropout_p"):
            check(info.name, info.op, (sample.input, *sample.args), sample.kwargs)


@pytest.mark.parametrize("info", LAYERS, ids=lambda info: info.name)
def test_layer(info):
    for sample in some(info.module_inputs_func(info, "cpu", torch.float32, False, False)):
        layer = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).eval()
        check(info.name, layer, sample.forward_input.args, sample.forward_input.kwargs)
