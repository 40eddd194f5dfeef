"""Random sequences of edits on drawn models."""

import copy
import re
from functools import partial

import pytest
import torch
from hypothesis import assume, event, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from torch import nn

import roundtrip
from roundtrip import edit
from roundtrip.api.verify.samples import made_up_run
from roundtrip.errors import EditError
from roundtrip.testing import models
from roundtrip.tracer.containers import tensors_in
from tests.edit import zoo
from tests.edit.judging import assert_same_outputs, assert_sound, attempt, unchanged, zeroed
from tests.edit.networks import network

WEIGHTED = [nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.LSTM, nn.GRU, nn.Embedding]
COMMON = [*WEIGHTED, nn.BatchNorm2d, nn.LayerNorm, nn.MultiheadAttention, nn.ReLU, nn.MaxPool2d, nn.Flatten]
NEWCOMERS = st.sampled_from([nn.Identity, nn.Tanh, nn.Dropout, partial(nn.SiLU, inplace=True)])

pytestmark = pytest.mark.filterwarnings("ignore:axis .* is fixed")


def loaded(case):
    return roundtrip.load(roundtrip.to_onnx(case.model, case.inputs, **case.options))


def is_deterministic(case):
    """Fractional pooling is random in eval mode too, so there is nothing to compare it with."""
    return not any(
        isinstance(m, nn.FractionalMaxPool2d | nn.FractionalMaxPool3d) for m in case.model.modules()
    )


networks = st.randoms(use_true_random=True).map(network)
drawn_models = (
    models(dtypes=[torch.float32]).filter(is_deterministic).map(loaded)
    | models(COMMON, dtypes=[torch.float32]).map(loaded)
    | networks.map(lambda case: roundtrip.load(zoo.torch_file(*case)))
    | st.builds(lambda *key: zoo.get(*key)[0], st.sampled_from([*zoo.MODELS]), st.sampled_from(zoo.ORIGINS))
)


class Editing(RuleBasedStateMachine):
    @initialize(model=drawn_models)
    def start(self, model):
        torch.manual_seed(0)
        report = roundtrip.verify(model, roundtrip.to_onnx(model))
        # onnxruntime has no kernels for some of what is drawn.
        assume("NOT_IMPLEMENTED : Could not find an implementation" not in (report.problem or ""))
        assert report.ok, report
        self.model = model

    def path(self, data, kinds=(nn.Module,)):
        paths = [path for path, m in self.model.named_modules() if path and isinstance(m, tuple(kinds))]
        return data.draw(st.sampled_from(paths or ["nowhere"]))

    def apply(self, change, *args, keeps_outputs=False, **options):
        old = copy.deepcopy(self.model)
        account = attempt(self.model, lambda model: change(model, *args, **options))
        event(f"{change.__name__}: {'made' if account else 'refused'}")
        if account:
            assert_sound(self.model, x := made_up_run(self.model)[0])
            if keeps_outputs:
                assert_same_outputs(self.model, old, x)

    @rule(size=st.integers(1, 9))
    def replace_head(self, size):
        self.apply(edit.replace_head, size)

    @rule(data=st.data(), count=st.integers(1, 2))
    def drop(self, data, count):
        self.apply(edit.drop, [self.path(data) for _ in range(count)])

    @rule(data=st.data(), kind=NEWCOMERS, side=st.sampled_from(["before", "after"]))
    def insert(self, data, kind, side):
        self.apply(edit.insert, kind(), keeps_outputs=kind is nn.Identity, **{side: self.path(data)})

    @rule(data=st.data(), kind=NEWCOMERS)
    def replace(self, data, kind):
        self.apply(edit.replace, self.path(data), kind())

    @rule(data=st.data(), side=st.sampled_from(["start", "end"]))
    def cut(self, data, side):
        self.apply(edit.cut, **{side: self.path(data)})

    @rule(data=st.data())
    def tap(self, data):
        self.apply(edit.tap, self.path(data))

    @rule(data=st.data(), change=st.sampled_from([edit.freeze, edit.unfreeze]))
    def freeze(self, data, change):
        self.apply(change, up_to=self.path(data), keeps_outputs=True)

    @rule(data=st.data(), size=st.integers(1, 20))
    def resize(self, data, size):
        self.apply(edit.resize, self.path(data, WEIGHTED), size)

    @rule(ratio=st.sampled_from([0.2, 0.5, 0.9]))
    def prune(self, ratio):
        with unchanged(self.model):
            attempt(self.model, lambda model: edit.prune(model, ratio, dry_run=True))
        self.apply(edit.prune, ratio)

    @rule(batch=st.sampled_from([1, 3, "batch"]))
    def set_shapes(self, batch):
        inputs = tensors_in(made_up_run(self.model)[0])
        self.apply(edit.set_shapes, [(batch, *x.shape[1:])[: x.ndim] for x in inputs])

    @rule(change=st.sampled_from([edit.fuse, edit.unfuse]))
    def fuse(self, change):
        self.apply(change, keeps_outputs=True)

    @rule(data=st.data())
    def assign(self, data):
        if (path := self.path(data, [nn.Linear, nn.Conv2d])) != "nowhere":
            self.model.set_submodule(path, copy.deepcopy(self.model.get_submodule(path)))


TestEditing = Editing.TestCase
TestEditing.settings = settings(stateful_step_count=8, max_examples=max(settings().max_examples, 40))


@settings(max_examples=max(settings().max_examples, 60))
@given(case=networks, data=st.data())
def test_shrinking_equals_zeroing_and_growing_changes_nothing(case, data):
    old, x = case
    edit.prune(model := copy.deepcopy(old), data.draw(st.floats(0.2, 0.7)), example=x)
    assert_same_outputs(model, zeroed(old, model), x)
    path = data.draw(st.sampled_from([path for path, m in old.named_modules() if type(m) is nn.Conv2d]))
    size = data.draw(st.integers(1, 2 * (width := old.get_submodule(path).out_channels)))
    try:
        edit.resize(model := copy.deepcopy(old), path, size, example=x)
    except EditError as error:
        # What a refusal suggests has to work.
        if not (suggestion := re.search(r"Try (\d+)", str(error))):
            assert f"has to stay at {width}" in str(error)
            return
        edit.resize(model, path, size := int(suggestion[1]), example=x)
    assert model.get_submodule(path).out_channels == size
    assert_same_outputs(model, old if size > width else zeroed(old, model), x)
