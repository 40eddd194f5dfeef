"""torch's private names stand in one file. `load` does without them, and `save` says which is missing."""

import re
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import roundtrip

ROOT = Path(__file__).parents[2]
WITHOUT = """
import sys, torch, roundtrip
from roundtrip import _torch

# torch itself needs them, so they are hidden only from whoever looks them up by name.
def hidden(path):
    raise AttributeError(path)

_torch.resolve_name = hidden
print(roundtrip.load(sys.argv[1])(torch.ones(3, 2))[0].shape)
try:
    roundtrip.to_onnx(torch.nn.ReLU(), torch.ones(2))
except roundtrip.RoundtripError as error:
    print(error)
"""


def test_no_other_file_uses_one():
    private = re.compile(r"(?<![\w\"`.])(torch|nn|F)(\.\w+)*\._(?!_)\w|from torch\S* import .*\b_[a-z]")
    sources = [
        path for folder in ("roundtrip", "importers", "exporters") for path in (ROOT / folder).rglob("*.py")
    ]
    assert [path.name for path in sources if private.search(path.read_text())] == ["_torch.py"]


def test_without_them_load_works_and_save_names_the_cause(tmp_path):
    roundtrip.save(nn.GRU(2, 4), tmp_path / "m.onnx", torch.ones(3, 2), shapes=[(3, 2)])
    command = [sys.executable, "-c", WITHOUT, tmp_path / "m.onnx"]
    shape, error = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert shape == "torch.Size([3, 4])"
    assert re.match(
        r"roundtrip needs `torch\.\S+` for this, which torch \S+ lacks\. Your model is not", error
    )
