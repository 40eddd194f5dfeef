import json
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
import typer
from onnx import helper
from torch import nn
from typer.testing import CliRunner

import roundtrip
from roundtrip.cli import app
from roundtrip.cli.options import parse_shape
from tests.onnxfile.models import affine

COMMANDS = list(typer.main.get_command(app).commands)
SCRIPT = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, classes)

    def forward(self, ids):
        return self.head(self.embed(ids).mean(1))

instance = Net()

if __name__ == "__main__":
    raise SystemExit("this trains for a week")
"""


def run(*arguments, status=0):
    result = CliRunner().invoke(app, [word for argument in arguments for word in str(argument).split()])
    assert result.exit_code == status, result.output
    assert "Traceback" not in result.output
    return result


def run_json(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout)


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "200")
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    roundtrip.save(model, "m.onnx", torch.ones(3, 4), input_names=["features"], metadata={"labels": "a,b"})
    onnx.save(affine(), "other.onnx")
    Path("script.py").write_text(SCRIPT)
    return model


def test_help_has_examples_and_does_not_import_torch(pytestconfig):
    script = f"""
import sys
from roundtrip.cli import app
for command in {[[], *([name] for name in COMMANDS)]}:
    app([*command, "--help"], standalone_mode=False)
assert not {{"torch", "onnx", "numpy"}} & set(sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath, text=True)
    assert output.count("Example: roundtrip") > len(COMMANDS)
    assert run("--version").stdout.strip() == roundtrip.__version__


def test_inspect(monkeypatch):
    monkeypatch.setattr("roundtrip.onnx.io.streaming._move", None)  # No weight may be read.
    facts = run_json("inspect m.onnx")
    assert facts["inputs"] == [{"name": "features", "type": "float32", "shape": ["batch", 4]}]
    assert facts["metadata"] == {"labels": "a,b"}
    assert [(row["path"], row["parameters"]) for row in facts["layers"][:2]] == [("", 130), ("0", 40)]
    text = run("inspect other.onnx").stdout
    assert all(part in text for part in ("ai.onnx 21", "x: float32 (n, 40)", "Linear", "1,230 parameters"))


def test_inspect_shows_the_signature_before_it_imports_torch_or_numpy(pytestconfig):
    script = "import sys; sys.modules.update(torch=None, numpy=None); from roundtrip.cli import app; app()"
    command = [sys.executable, "-c", script, "inspect", Path("other.onnx").absolute()]
    text = subprocess.run(command, cwd=pytestconfig.rootpath, text=True, capture_output=True).stdout
    assert "x: float32 (n, 40)" in text and "1 MatMul" in text


@pytest.mark.slow
def test_onnx_gets_the_classes_that_were_made_before_its_import(pytestconfig):
    script = """
from roundtrip.onnx.messages import ModelProto
early = ModelProto().graph
import copy, onnx, pickle
assert onnx.ModelProto is ModelProto and type(early) is onnx.GraphProto
assert pickle.loads(pickle.dumps(early)) == copy.deepcopy(early)
"""
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)


def test_inspect_refuses_a_damaged_file():
    damaged = affine()
    damaged.graph.initializer[0].dims[0] += 1
    onnx.save(damaged, "damaged.onnx")
    assert "disagree with its data" in run("inspect damaged.onnx", status=2).stderr


def test_inspect_shows_what_it_can_of_an_unsupported_file_as_text():
    strange = affine()
    strange.producer_name = "[red]\x1b[2J\n"
    strange.graph.node[1].domain = "acme"
    strange.opset_import.append(helper.make_opsetid("acme", 1))
    onnx.save(strange, "strange.onnx")
    text = run("inspect strange.onnx").stdout
    assert "[red]\\x1b[2J" in text and "1 acme.Add" in text and "The layers cannot be shown" in text


@pytest.mark.parametrize("file", ["m.onnx", "other.onnx"])
def test_check(file):
    steps = run_json("check", file)["steps"]
    assert [(step["step"], step["ok"]) for step in steps] == [
        ("import", True),
        ("export", True),
        ("reload", True),
    ]


def test_check_takes_an_npz():
    np.savez("named.npz", features=np.ones((5, 4)))
    np.savez("ordered.npz", np.ones((5, 4), np.float32))
    np.savez("wrong.npz", image=np.ones(3))
    np.savez("objects.npz", features=np.array([{}]))
    assert run("check m.onnx --inputs named.npz").stdout == run("check m.onnx --inputs ordered.npz").stdout
    assert "takes ['features']" in run("check m.onnx --inputs wrong.npz", status=2).stderr
    np.save("one.npy", np.ones((5, 4)))
    run("check m.onnx --inputs one.npy")
    roundtrip.save(nn.Embedding(3, 2), "ids.onnx", torch.ones(2, dtype=torch.long))
    np.save("halves.npy", [0.5, 1])
    assert "cannot hold" in run("check ids.onnx --inputs halves.npy", status=2).stderr
    for file in ("objects.npz", "script.py"):
        assert "not an .npz" in run("check m.onnx --inputs", file, status=2).stderr


def test_check_names_the_layer_that_diverges(monkeypatch):
    def faulty_load(file):
        loaded = load(file)
        loaded[2].bias.data += 1
        return loaded

    load = roundtrip.load
    monkeypatch.setitem(vars(roundtrip), "load", faulty_load)
    assert "The first layer that diverges is `2`" in run("check m.onnx", status=1).stdout
    assert run_json("check m.onnx", status=1)["steps"][0]["first_divergence"] == "2"


def test_check_does_not_pass_or_fail_what_it_cannot_compare():
    noisy = affine()
    noisy.graph.node[1].CopyFrom(helper.make_node("RandomNormalLike", ["h"], ["y"]))
    onnx.save(noisy, "noisy.onnx")
    result = run_json("check noisy.onnx", status=2)
    assert [step["ok"] for step in result["steps"]] == [None, None, True] and result["ok"] is False
    assert "UNKNOWN" in run("check noisy.onnx", status=2).stdout


def test_diff(model):
    assert run_json("diff m.onnx m.onnx") == {"identical": True, "differences": []}
    model[0].bias.data += 1
    roundtrip.save(
        model, "tuned.onnx", torch.ones(3, 4), input_names=["features"], metadata={"labels": "a,b"}
    )
    assert run("diff m.onnx tuned.onnx", status=1).stdout == "0.bias: values differ, by up to 1\n"
    roundtrip.save(model, "fixed.onnx", shapes=[(1, 4)], opset=12, input_names=["features"])
    found = run_json("diff tuned.onnx fixed.onnx", status=1)["differences"]
    assert [line.partition(":")[0] for line in found] == ["(opsets)", "(inputs)", "(outputs)", "(metadata)"]


@pytest.mark.parametrize("weights", ["w.safetensors", "plain.pt", "training.pt", "wrapped.pt"])
def test_export_with_weights(weights):
    exec(SCRIPT, namespace := {"__name__": "script"})
    original = namespace["Net"](5)
    safetensors.torch.save_file(original.state_dict(), "w.safetensors")
    torch.save(original.state_dict(), "plain.pt")
    torch.save({"epoch": 3, "model": original.state_dict(), "optimizer": {}}, "training.pt")
    torch.save({"state_dict": nn.DataParallel(original).state_dict()}, "wrapped.pt")
    options = "--arg classes=5 --shape ids=batch,7 --dtype int64 --opset 13 --output-name logits"
    run("export script.py:Net out.onnx --weights", weights, options)
    session, ids = onnxruntime.InferenceSession("out.onnx"), torch.randint(9, (2, 7))
    assert (session.get_inputs()[0].shape, onnx.load("out.onnx").opset_import[0].version) == (
        ["batch", 7],
        13,
    )
    torch.testing.assert_close(torch.tensor(session.run(["logits"], {"ids": ids.numpy()})[0]), original(ids))


def test_checkpoints_that_are_unsafe_or_ambiguous():
    layer, options = nn.Linear(4, 2), "--arg in_features=4 --arg out_features=2 --shape 1,4"
    torch.save(layer, "whole.pt")
    torch.save({"model": layer.state_dict(), "ema": layer.state_dict()}, "two.pt")
    for file, cause in [("whole.pt", "would have to be unpickled"), ("two.pt", "['model', 'ema']")]:
        assert cause in run("export torch.nn:Linear out.onnx --weights", file, options, status=2).stderr


def test_a_script_from_windows_that_parses_its_arguments():
    text = (
        f"import argparse\nargparse.ArgumentParser().parse_args()\n{SCRIPT}\nclass Zoo:\n    net = Net  # é\n"
    )
    Path("train.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    run("export train.py:Zoo.net out.onnx --shape 1,3 --dtype int64")
    Path("exits.py").write_text("raise SystemExit")
    assert "exits.py exits" in run("export exits.py:Net out.onnx --shape 1", status=2).stderr


def test_export_from_a_package_or_an_instance():
    run("export torch.nn:Linear out.onnx --arg in_features=4 --arg out_features=2 --shape 1x4")
    assert roundtrip.load("out.onnx").out_features == 2
    np.savez("ids.npz", ids=np.ones((2, 3), np.int64))
    run("export script.py:instance out.onnx --inputs ids.npz")
    assert type(roundtrip.load("out.onnx")).__name__ == "Net"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("inspect none.onnx", "No such file"),
        ("check script.py", "text, not a binary ONNX model"),
        ("export script.py out.onnx --shape 1", "script.py:name"),
        ("export script.py:Nett out.onnx --shape 1", "does not define 'Nett'"),
        ("export no_such_package:Net out.onnx --shape 1", "No module named"),
        ("export torch.nn:Linear out.onnx --shape 1,4", "in_features"),
        ("export builtins:object out.onnx --shape 1", "not a torch.nn.Module"),
        ("export script.py:Net out.onnx --shape 1,-3", "not a shape"),
        ("export script.py:Net out.onnx --shape a=1 --shape 2", "name each input"),
        ("export script.py:Net out.onnx --shape 1,3 --dtype Tensor", "not a dtype"),
        ("export script.py:Net out.onnx --shape 1,3 --weights m.onnx", "cannot use the weights"),
        ("export script.py:Net out.onnx", "--shape batch"),
        ("export script.py:Net script.py --shape 1,3", "not an .onnx file"),
        ("export none.py:Net out.onnx --shape 1,3", "no script none.py"),
        ("edit m.onnx out.onnx --opset 5 --dry-run", "opset 5"),
        ("edit m.onnx out.onnx", "nothing to do"),
        ("edit m.onnx out.onnx --drop nowhere", "nowhere"),
        ("view m.onnx -o m.png", ".svg"),
    ],
)
def test_errors_are_plain(arguments, cause):
    assert cause in run(arguments, status=2).stderr
    assert not Path("out.onnx").exists()


def test_debug_lets_the_traceback_through():
    assert isinstance(run("--debug inspect none.onnx", status=1).exception, roundtrip.RoundtripError)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("batch,3,?,-1", ("batch", 3, None, None)),
        ("(1, 3,)", (1, 3)),
        ("[n, 3]", ("n", 3)),
        ("1x3x8", (1, 3, 8)),
        ("batchx3x8", ("batch", 3, 8)),
        ("max_length", ("max_length",)),
        ("", ()),
    ],
)
def test_shapes_as_people_type_them(text, shape):
    assert parse_shape(text) == shape


def shapes_in(file):
    session = onnxruntime.InferenceSession(file)
    return [value.shape for value in (*session.get_inputs(), *session.get_outputs())]


@pytest.mark.parametrize(
    ("options", "shapes", "parameters"),
    [
        ("--head 5", [["batch", 4], ["batch", 5]], 157),
        ("--drop 2 --drop 3", [["batch", 4], ["batch", 2]], 58),
        ("--start 2 --end 3", [["batch", 8], ["batch", 8]], 72),
        ("--end 0 --end 4", [["batch", 4], ["batch", 8], ["batch", 2]], 130),
        ("--prune 0.5 --shape features=1,4 --opset 11", [[1, 4], [1, 2]], 50),
    ],
)
def test_edit(options, shapes, parameters):
    run("edit m.onnx out.onnx", options)
    assert shapes_in("out.onnx") == shapes
    assert sum(weight.numel() for weight in roundtrip.load("out.onnx").parameters()) == parameters


def test_a_dry_run_writes_nothing():
    result = run_json("edit m.onnx out.onnx --head 5 --dry-run")
    assert result["edits"][0]["changes"] == ["4: out_features 2 -> 5"]
    assert result["output"] is None and not Path("out.onnx").exists()


def test_source():
    run("source m.onnx code")
    assert {"model.py", "weights.safetensors"} <= {path.name for path in Path("code").iterdir()}
    assert "--force" in run("source m.onnx code", status=2).stderr
    run("source m.onnx code --force")


def test_view_writes_a_picture():
    run("view other.onnx -o m.svg")
    assert "Linear 40→30" in Path("m.svg").read_text(encoding="utf-8")


def test_view_serves_the_model_alone_on_loopback(monkeypatch):
    netron = pytest.importorskip("netron")
    Path("link.onnx").symlink_to("m.onnx")
    start, addresses = netron.start, []

    def visit():
        ((host, port),) = addresses
        assert host == "127.0.0.1"
        fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        try:
            assert fetch(f"http://{host}:{port}/data/link.onnx").read() == Path("m.onnx").read_bytes()
            with pytest.raises(urllib.error.HTTPError):
                fetch(f"http://{host}:{port}/data/script.py")
        finally:
            netron.stop()

    monkeypatch.setattr(netron, "start", lambda *a, **k: addresses.append(start(*a, **k)) or addresses[0])
    monkeypatch.setattr(netron, "wait", visit)
    assert "http://127.0.0.1:" in run("view link.onnx --no-browser").stdout
