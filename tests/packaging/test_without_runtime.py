"""onnxruntime is an extra."""

import subprocess
import sys

SCRIPT = r"""
import sys

sys.modules["onnxruntime"] = None
import pytest
import torch
from typer.testing import CliRunner

import roundtrip
from roundtrip import *
from roundtrip.cli import app

path, x = sys.argv[1], torch.randn(2, 4)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
save(model, path, x)
assert compare(load(path), model) == []
foreign = to_onnx(model, x)
foreign.ClearField("metadata_props")
back = load(foreign)
edit.replace_head(back, 3)
assert "Linear" in str(summary(back))
save(back, path)
assert "Linear" in CliRunner().invoke(app, ["inspect", path]).output

for needs_it in (lambda: verify(back, path), lambda: testing.assert_roundtrip(model, x)):
    with pytest.raises(RoundtripError, match=r"onnx-roundtrip\[cpu\].*onnx-roundtrip\[gpu\]"):
        needs_it()
result = CliRunner().invoke(app, ["check", path])
assert result.exit_code == 2 and result.output.count("onnx-roundtrip[cpu]") == 1, result.output
"""


def test_only_running_a_file_needs_it(tmp_path, pytestconfig):
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "m.onnx"], cwd=pytestconfig.rootpath, check=True)
