"""Random sequences of edits on drawn models."""

import copy

import pytest
import torch
from hypothesis import assume, event, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from torch import nn

import roundtrip
from roundtrip import edit
from roundtrip.observing import sample_inputs
from roundtrip.testing import models
from tests.edit import zoo
from tests.edit.judging import assert_same_outputs, assert_sound, attempt, unchanged, zeroed

WEIGHTED = [nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.LSTM, nn.GRU, nn.Embedding]
# With these, no norm mixes one channel with another.
UNMIXED = [*WEIGHTED, nn.BatchNorm1d, nn.BatchNorm2d, nn.PReLU, nn.GLU, nn.Tanh, nn.MaxPool2d, nn.Flatten]
NEWCOMERS = st.sampled_from([nn.Identity, nn.Tanh, nn.Dropout, nn.SiLU])

pytestmark = pytest.mark.filterwarnings("ignore:axis .* is fixed")


def loaded(case):
    return roundtrip.load(roundtrip.to_onnx(case.model, case.inputs, **case.options))


drawn_models = (
    models(dtypes=[torch.float32]).map(loaded)
    | models([*UNMIXED, nn.LayerNorm, nn.MultiheadAttention], dtypes=[torch.float32]).map(loaded)
    | st.builds(lambda *key: zoo.get(*key)[0], st.sampled_from([*zoo.MODELS]), st.sampled_from(zoo.ORIGINS))
)


class Editing(RuleBasedStateMachine):
    @initialize(model=drawn_models)
    def start(self, model):
        torch.manual_seed(0)
        self.model = model

    def path(self, data, kinds=(nn.Module,)):
        paths = [path for path, m in self.model.named_modules() if path and isinstance(m, tuple(kinds))]
        return data.draw(st.sampled_from(paths or ["nowhere"]))

    def apply(self, change, *args, keeps_outputs=False, **options):
        old = copy.deepcopy(self.model)
        account = attempt(self.model, lambda model: change(model, *args, **options))
        event(f"{change.__name__}: {'made' if account else 'refused'}")
        if account:
            assert_sound(self.model, x := sample_inputs(self.model))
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
        inputs = roundtrip.observing.tensors_in(sample_inputs(self.model))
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


@settings(max_examples=max(settings().max_examples, 40))
@given(case=models(UNMIXED, dtypes=[torch.float32]), ratio=st.sampled_from([0.3, 0.6]))
def test_pruning_a_drawn_model_equals_zeroing(case, ratio):
    old = zoo.varied(loaded(case))
    account = edit.prune(model := copy.deepcopy(old), ratio)
    assume(account.changes)
    assert_same_outputs(model, zeroed(old, model), dict(enumerate(case.inputs)))
