import argparse
import copy
import dataclasses
import inspect
import math
import pickle
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip.errors import CallError

X = torch.randn(3, 4)


@dataclasses.dataclass
class Settings:
    width: int = 4
    stages: list = dataclasses.field(default_factory=lambda: [1, 2])
    checkpoint: str = "/home/ann/runs/best.pt"


class Head(nn.Module):
    gain = 0.5

    def __init__(self, config):
        super().__init__()
        self.config, self.linear = config, nn.Linear(4, 4)
        self.tau, self.rate, self.floor, self.rounds, self.act = 2.0, 0.25, 0.125, 2, F.relu
        self.order, self.calls = [3, 2, 1, 0], 0

    def forward(self, x):
        self.calls += 1
        for _ in range(self.rounds):
            x = self.act(self.linear(x * 2.0)) / self.tau
        x = F.dropout(x, self.rate, self.training) * self.gain
        return (x.clamp(min=self.floor) if self.floor < 1 else x)[:, self.order].view(-1, self.config.width)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = Settings()
        self.first, self.second = Head(self.config), Head(self.config)
        self.labels, self.name, self.size = [f"class {n}" for n in range(40)], "tiny", np.int64(7)
        self.args = argparse.Namespace(
            lr=0.1, data_dir="images", hf_token="abc", pad_token="<pad>", log=print
        )

    def forward(self, x):
        return self.second(self.first(x))


@pytest.fixture(scope="module")
def saved():
    model = Classifier().eval()
    return model, roundtrip.to_onnx(model, X).SerializeToString()


def test_plain_attributes_come_back(saved):
    model, data = saved
    back = roundtrip.load(data)
    assert (back.labels, back.name, back.size) == (model.labels, "tiny", 7)
    assert (back.first.tau, back.first.gain, back.first.order) == (2.0, 0.5, [3, 2, 1, 0])
    assert back.config.to_dict() == {"width": 4, "stages": [1, 2]} and back.second.config.width == 4
    assert back.args == {"lr": 0.1, "pad_token": "<pad>"} and not hasattr(back.first, "calls")
    assert roundtrip.compare(model, back) == []
    for same in (back, copy.deepcopy(back), pickle.loads(pickle.dumps(back))):
        assert roundtrip.to_onnx(same).SerializeToString() == data


def test_a_float_that_goes_straight_into_calls_can_be_set(saved, tmp_path):
    model, back = copy.deepcopy(saved[0]), roundtrip.load(saved[1])
    assert "/ self.tau" in inspect.getsource(back.first.forward)
    back.first.tau = 3
    assert "first: tau is 2.0 against 3.0" in roundtrip.compare(model, back)
    standalone = runpy.run_path(str(roundtrip.to_source(back, tmp_path)))["load"]()
    others = [back, roundtrip.load(roundtrip.to_onnx(back)), standalone]
    model.first.tau, results = 3.0, []
    for each in (model, *others):
        each.second.gain, each.second.rate = 4.0, 0.5
        torch.manual_seed(0)
        results.append(each.train()(X))
    assert all(torch.equal(results[0], result) for result in results)
    assert standalone.labels == model.labels and standalone.config.width == 4


def test_other_changes_to_what_forward_read_raise(saved):
    head = pickle.loads(pickle.dumps(roundtrip.load(saved[1]))).first
    for name, value in {
        "floor": 2.0,
        "rounds": 3,
        "act": F.gelu,
        "order": [0],
        "config": None,
        "tau": X,
    }.items():
        with pytest.raises(CallError, match=f"`{name}` cannot be set(?s:.*)original model"):
            setattr(head, name, value)
    for change in (head.order.reverse, head.config.stages.clear, lambda: setattr(head.config, "width", 2)):
        with pytest.raises(CallError, match="read-only"):
            change()
    head.rounds, head.order, head.config.width = 2, [3, 2, 1, 0], 4


def test_what_forward_did_not_read_can_be_changed(saved):
    back = roundtrip.load(saved[1])
    back.labels.append("owl")
    back.name, back.note = "renamed", "new"
    again = roundtrip.load(roundtrip.to_onnx(back))
    assert (again.labels[-1], again.name, again.note) == ("owl", "renamed", "new")


class Scaled(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.tau, self.use = 2.0, use

    def forward(self, x):
        return self.use(x * self.tau, self)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Scaled(lambda x, _: x)

    def forward(self, x):
        return self.inner(x) + self.inner.tau


@pytest.mark.parametrize(
    "use",
    [
        lambda x, m: x + 1 / m.tau,
        lambda x, m: x + math.sqrt(m.tau),
        lambda x, m: x + max(m.tau, 1.0),
        lambda x, m: x + torch.from_numpy(np.full(1, m.tau, "float32")),
        lambda x, m: x + (m.training and math.exp(m.tau)),
        lambda x, m: F.interpolate(x[None], scale_factor=m.tau),
    ],
)
def test_a_float_that_is_also_used_in_another_way_is_fixed(use):
    back = roundtrip.load(roundtrip.to_onnx(Scaled(use), X, check=False))
    with pytest.raises(CallError, match="`tau` cannot be set"):
        back.tau = 0.5


def test_a_float_that_another_module_read_is_fixed():
    with pytest.raises(CallError, match="`tau` cannot be set"):
        roundtrip.load(roundtrip.to_onnx(Outer(), X)).inner.tau = 0.5


def test_paths_secrets_and_data_sets_stay_out():
    model = Scaled(lambda x, _: x)
    model.kept = {"labels": ["hot dog/frankfurter", "/", "N/A"], "token": 5, "author": "Ann"}
    model.a, model.b, model.c = "/data/ann/x", ["C:\\Users\\ann"], "made from runs in /home/ann/x"
    model.d, model.e, model.f = "hf_" + "Ab1" * 10, "https://ann:x@example.com", "ann/train.csv"
    model.name_or_path, model.api_key, model._note, model.rows = "ann", "ann", "ann", [0] * 10**6
    back = roundtrip.load(roundtrip.to_onnx(model, X))
    assert {name for name in vars(model) if name not in vars(back)} == {
        *"abcdef",
        "name_or_path",
        "api_key",
        "_note",
        "rows",
        "use",
    }
    assert back.kept == model.kept


@pytest.mark.slow
def test_a_transformers_config_is_data_that_peft_can_use(tmp_path):
    import peft
    import transformers

    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    config.name_or_path, ids = str(tmp_path), torch.ones(2, 3, dtype=torch.long)
    data = roundtrip.to_onnx(transformers.BertForSequenceClassification(config), ids).SerializeToString()
    back = roundtrip.load(data)
    assert (back.config.id2label, back.config.num_labels) == (config.id2label, 2)
    assert back.bert.config is back.config and str(tmp_path) not in repr(vars(back))
    assert roundtrip.to_onnx(back).SerializeToString() == data
    adapted = peft.get_peft_model(back, peft.LoraConfig())
    adapted.train()(ids).logits.sum().backward()
    adapted.save_pretrained(tmp_path)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.strength, None


@pytest.mark.parametrize(
    "use", [lambda x, m: Reverse.apply(x, m.tau), lambda x, m: x / m.tau - 1 if x.sum() > 0 else x + m.tau]
)
def test_a_float_is_followed_into_a_backward_and_both_sides_of_a_branch(use):
    model = Scaled(use)
    back = roundtrip.load(roundtrip.to_onnx(model, X))
    model.tau = back.tau = 0.75
    for x in (X.abs().requires_grad_(), (-X.abs()).requires_grad_()):
        assert torch.equal(back(x), model(x))
        assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (model, back)))
