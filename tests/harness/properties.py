"""The harness's properties: a strategy for the arguments of each, and a way to draw them from a seed."""

import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase
from onnx import TensorProto, numpy_helper
from torch import nn

import roundtrip
from roundtrip import edit
from roundtrip.errors import EditError, ExportError
from roundtrip.testing import Case, GraphCase, assert_roundtrip, graphs, models, opsets
from roundtrip.testing.differences import run_differences
from roundtrip.testing.reference import Reference
from roundtrip.testing.runtime_gaps import runtime_for
from roundtrip.testing.seeded_run import restoring, run
from tests.edit.judging import zeroed
from tests.harness.surroundings import interrupted, left_alone

FLOAT = [torch.float32]
FUSABLE = [nn.Linear, nn.Linear, nn.Conv2d, nn.BatchNorm1d, nn.LeakyReLU, nn.GELU, nn.ELU]
RESIZABLE = [nn.Linear, nn.Linear, nn.Conv1d, nn.Conv2d, nn.BatchNorm1d, nn.Tanh]
# Lines with these mix channels, as a norm does, so that even a channel of zeros changes the rest.
MIXING = ("mean(", "max(", "norm", "sum", "x.shape", "x.mT", "x.transpose(-1", "attention")


@dataclass
class Property:
    check: Callable
    arguments: st.SearchStrategy

    def holds(self, *arguments):
        # torch warns of many odd settings. An axis that is fixed wrongly shows at the other sizes.
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", roundtrip.RoundtripWarning)
            warnings.filterwarnings("ignore", "axis .* is fixed")
            self.check(*arguments)

    def try_seed(self, seed, shrink=False):
        """False if the seed draws nothing that suits. A failure is raised."""
        passed = []

        @settings(
            deadline=None,
            derandomize=False,
            suppress_health_check=list(HealthCheck),
            database=InMemoryExampleDatabase(),
            phases=[Phase.reuse, Phase.shrink],
        )
        @given(self.arguments)
        def test(arguments):
            self.holds(*arguments)
            passed.append(True)

        try:
            test.hypothesis.fuzz_one_input(random.Random(seed).randbytes(8192))
        except (Exception, pytest.fail.Exception):
            if shrink:
                test()
            raise
        return bool(passed)


def for_all(*strategies):
    return lambda check: Property(check, st.tuples(*strategies))


round_trip = for_all(models(), opsets())(Case.check)
foreign_graph = for_all(graphs())(GraphCase.check)


def saved(case):
    return roundtrip.to_onnx(case.model, case.inputs, **case.options)


def assert_same_results(model, other, inputs):
    differences = Reference(model, inputs).differences(run(other, inputs).tensors)
    assert not differences, differences


@for_all(models(dtypes=FLOAT))
def changed_weights_are_read(case):
    """No rule may have worked a constant out of a weight, or the nodes and the record would part."""
    proto = saved(case)
    for tensor in proto.graph.initializer:
        if tensor.name in case.model.state_dict() and tensor.data_type == TensorProto.FLOAT:
            tensor.raw_data = (numpy_helper.to_array(tensor) * 1.25).tobytes()
    assume(runtime := runtime_for(proto))
    with warnings.catch_warnings():
        # Some models have no weight that this changes.
        warnings.filterwarnings("ignore", "weights in the model have changed")
        model = roundtrip.load(proto)
    assert Reference(model, case.inputs, proto).differences(runtime(case.inputs)) == []


@for_all(models(dtypes=FLOAT), st.integers(0, 99))
def changed_nodes_are_noticed(case, choice):
    proto = saved(case)
    floats = [item for node in proto.graph.node for item in node.attribute if item.type == item.FLOAT]
    assume(floats)
    floats[choice % len(floats)].f += 0.125
    with pytest.warns(roundtrip.RoundtripWarning, match="does not match its graph"):
        roundtrip.load(proto)


@for_all(
    models(), st.sampled_from(["save", "refusal", "dry run", "interrupt"]), st.floats(0, 1), st.booleans()
)
def nothing_is_left_changed(case, use, moment, training):
    model, before = case.model, run(case.model, case.inputs, training=True)
    total = interrupted(lambda: saved(case), None)
    with restoring(model), left_alone(model.train(training)), suppress(ExportError, EditError):
        if use == "dry run":
            edit.prune(model, 0.5, example=case.inputs, dry_run=True)
        elif use == "interrupt":
            interrupted(lambda: saved(case), int(moment * total))
        else:
            roundtrip.to_onnx(model, case.inputs, opset=3 if use == "refusal" else None)
    assert list(run_differences(before, run(model, case.inputs, training=True))) == []


@for_all(models(FUSABLE, dtypes=FLOAT))
def regrouping_changes_nothing(case):
    model = roundtrip.load(saved(case))
    for change in (edit.fuse, edit.unfuse):
        change(model)
        assert_same_results(case.model, model, case.inputs)
    assert_roundtrip(model, case.inputs)


@for_all(models(RESIZABLE, dtypes=FLOAT))
def growing_changes_nothing(case):
    model = roundtrip.load(saved(case))
    layers = [(path, m) for path, m in model.named_modules() if type(m) in (nn.Linear, nn.Conv1d, nn.Conv2d)]
    assume(len(layers) > 1 and not any(call in case.source for call in MIXING))
    path, layer = layers[0]
    try:
        edit.resize(model, path, size := 2 * len(layer.weight))
    except EditError:
        assume(False)
    assert len(model.get_submodule(path).weight) == size
    before, after = ([x.shape for x in run(side, case.inputs).tensors] for side in (case.model, model))
    assume(before == after)
    assert_same_results(case.model, model, case.inputs)


@for_all(models(RESIZABLE, dtypes=FLOAT))
def pruning_equals_zeroing(case):
    assume(not any(call in case.source for call in (*MIXING, "BatchNorm")))
    # The hook of a copy would still write to the original.
    assume("_seen" not in case.source)
    model = roundtrip.load(saved(case))
    try:
        assume(edit.prune(model, 0.5).changes)
    except EditError:
        assume(False)
    assert_same_results(zeroed(case.model, model), model, case.inputs)


PROPERTIES = {name: item for name, item in dict(globals()).items() if isinstance(item, Property)}
