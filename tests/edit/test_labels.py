"""What the metadata says of the classes stays true, or goes."""

import json

import pytest
import torch
from torch import nn

import roundtrip
from roundtrip import edit
from tests.edit.judging import refused

OLD, NEW = ["ant", "bee", "cat"], ["owl", "élan"]
NOTATIONS = [
    ("names", lambda names: repr(dict(enumerate(names)))),
    ("classes", lambda names: json.dumps(names, ensure_ascii=False)),
    ("id2label", lambda names: json.dumps(dict(enumerate(names)), ensure_ascii=False)),
    ("label2id", lambda names: json.dumps({name: at for at, name in enumerate(names)}, ensure_ascii=False)),
    ("labels", ",".join),
    ("categories", lambda names: "\n".join(names) + "\n"),
    ("config", lambda names: json.dumps({"num_labels": len(names), "labels": names}, ensure_ascii=False)),
]


def classifier(count=3, **metadata):
    proto = roundtrip.to_onnx(nn.Sequential(nn.Linear(4, count)), torch.randn(2, 4), metadata=metadata)
    return roundtrip.load(proto)


def metadata(model):
    return dict(roundtrip.interface(model).metadata)


@pytest.mark.parametrize(("key", "write"), NOTATIONS)
def test_names_follow_in_their_own_notation(key, write):
    model = classifier(**{key: write(OLD)})
    assert f"metadata: `{key}` rewritten" in edit.replace_head(model, keep=[2, 0]).notes
    assert metadata(model) == {key: write(["cat", "ant"])}
    edit.replace_head(model, labels=NEW)
    assert metadata(roundtrip.load(roundtrip.to_onnx(model))) == {key: write(NEW)}


def test_what_cannot_be_kept_true_goes_and_the_rest_stays():
    others = {
        "mean": "[0.4, 0.5, 0.6]",
        "channels": "3",
        "model_class": "Net",
        "classifier": "trained on insects",
        "about": "a, b, c",
        "input_names": '["r", "g", "b"]',
    }
    model = classifier(names=json.dumps(OLD), nc="3", thresholds="[0.1, 0.2, 0.3]", **others)
    edit.replace_head(model, 4, dry_run=True)
    edit.resize(model, "0", keep=[1, 2])
    assert metadata(model) == {"names": '["bee", "cat"]', "nc": "2", "thresholds": "[0.2, 0.3]", **others}
    account = str(edit.replace_head(model, 5, keep=[0]))
    assert metadata(model) == {"nc": "5", **others}
    assert "`names` removed" in account and "`thresholds` removed" in account


def test_labels_are_added_where_there_were_none():
    model = classifier()
    edit.replace_head(model, nn.Sequential(nn.Linear(4, 2)), labels=NEW)
    assert json.loads(metadata(model)["labels"]) == NEW


@pytest.mark.parametrize(
    ("labels", "match"), [(NEW, "2 labels for 3"), ("abc", "a list"), ([1, 2, 3], "a list")]
)
def test_labels_have_to_fit(labels, match):
    with refused(model := classifier(), match):
        edit.replace_head(model, 3, labels=labels)


def test_an_alphabet_lies_between_a_blank_and_a_space():
    model = classifier(6, character="a\n1\n,\n2")
    with refused(model, "Begin `keep` with 0"):
        edit.replace_head(model, keep=[2, 4])
    with refused(model, "Begin `labels`"):
        edit.replace_head(model, labels=["1", "2"])
    edit.replace_head(model, keep=[0, 4, 2, 3, 5])
    assert metadata(model) == {"character": "2\n1\n,"}
    edit.replace_head(model, keep=[0, 4, 1])
    assert metadata(model) == {"character": " \n2"}
    edit.replace_head(model, labels=["blank", "x", "y", "z", " "])
    assert metadata(model) == {"character": "x\ny\nz"}
