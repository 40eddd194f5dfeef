"""`roundtrip edit`, with onnxruntime as the judge of what it writes."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.cli.test_commands import run
from tests.edit.files import Pool, classifier, encoder, every_tensor, exported, ran, sentences

X = torch.linspace(0, 1, 216).view(2, 3, 6, 6)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edited(proto, options, inputs):
    onnx.save(proto, "m.onnx")
    run("edit m.onnx out.onnx", options)
    return ran(onnx.load("out.onnx"), inputs)


def test_pictures_in_and_the_softmax_replaced():
    _, proto = classifier()
    pictures = torch.randint(256, (3, 6, 6, 3), dtype=torch.uint8)
    x = (pictures.permute(0, 3, 1, 2) / 255 - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5
    found = edited(
        proto, "--end /Div --pixels --mean 0.1,0.2,0.3 --std 0.5 --append sigmoid", {"image": pictures}
    )
    torch.testing.assert_close(
        found, {"scores": every_tensor(proto, {"image": x})["/Div_output_0"].sigmoid()}
    )


def test_tap_insert_and_another_file():
    model, proto = classifier()
    second = nn.Linear(5, 2)
    onnx.save(exported(second, {"p": model(X)}, ["q"], {0: "n"}), "second.onnx")
    inner = every_tensor(proto, {"image": X})
    found = edited(proto, "--tap /Add --insert /Div=torch.nn:Tanh --append second.onnx", {"image": X})
    expected = {
        "scores": second(inner["/Div_output_0"].tanh().softmax(-1)),
        "/Add_output_0": inner["/Add_output_0"],
    }
    torch.testing.assert_close(found, expected)


def test_prepend_with_an_example():
    model, proto = classifier()
    np.save("x.npy", X.numpy())
    found = edited(proto, "--prepend torch.nn:Tanh --inputs x.npy", {"image": X})
    torch.testing.assert_close(found["scores"], model(X.tanh()))


def test_bind_and_pool():
    (model, proto), inputs = encoder(), sentences(3, 4)
    expected = Pool()(model(**inputs), inputs["attention_mask"])
    del inputs["token_type_ids"]
    found = edited(proto, "--bind token_type_ids=0 --append mean-pooling", inputs)
    torch.testing.assert_close(found["last_hidden_state"], expected)


@pytest.mark.parametrize("labels", ["owl,cat,dog", "labels.txt"])
def test_kept_classes_with_labels(labels):
    model, proto = classifier()
    Path("labels.txt").write_text("owl\ncat\ndog\n")
    scores = model(X)[:, [4, 0, 1]]
    found = edited(proto, f"--keep 4,0-1 --labels {labels}", {"image": X})
    torch.testing.assert_close(found["scores"], scores / scores.sum(1, keepdim=True))
    assert {e.key: e.value for e in onnx.load("out.onnx").metadata_props}["labels"] == '["owl", "cat", "dog"]'


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--keep 3-1", "no number or range"),
        ("--labels none.txt", "cannot read"),
        ("--bind 3", "needs the input's name"),
        ("--bind image=high", "is not a value"),
        ("--append softmaks", "is none of"),
        ("--mean 0.5 --head 2", "needs --pixels"),
        ("--pixels --std one", "numbers with commas"),
    ],
)
def test_slips(options, reason):
    onnx.save(classifier()[1], "m.onnx")
    assert reason in " ".join(run("edit m.onnx out.onnx", options, status=2).output.replace("│", "").split())


def test_a_smaller_copy_for_shipping():
    model, proto = classifier()
    np.save("batch.npy", X.numpy())
    found = edited(proto, "--precision int8 --calibration batch.npy", {"image": X})["scores"]
    assert "QuantizeLinear" in {node.op_type for node in onnx.load("out.onnx").graph.node}
    torch.testing.assert_close(found, model(X), rtol=0, atol=0.01)
