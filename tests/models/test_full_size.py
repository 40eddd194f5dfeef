"""Well-known models at full size come back identical in a process that cannot import their classes."""

import filecmp
import subprocess
import sys

import onnx
import pytest
import torch

import roundtrip
from tests.models import stranger
from tests.models.zoo import FULL_SIZE

QUICK = ("resnet18", "tagger")


@pytest.mark.filterwarnings("ignore:axis .* is fixed")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in FULL_SIZE]
)
def test_identical_without_the_source(name, tmp_path):
    family = FULL_SIZE[name]
    model, examples = family.model(), [family.inputs(2, 0), family.inputs(3, 1), family.inputs(1, 0)]
    file, inputs, found, again = (
        tmp_path / name for name in ("m.onnx", "inputs.pt", "found.pt", "again.onnx")
    )
    roundtrip.save(model, file, examples[0])
    torch.save(examples, inputs)
    subprocess.run([sys.executable, stranger.__file__, file, inputs, found, again], check=True)

    expected, back = stranger.findings(model, examples), torch.load(found)
    torch.testing.assert_close(back.pop("numbers"), expected.pop("numbers"), rtol=0, atol=0)
    assert back == expected
    assert filecmp.cmp(file, again, shallow=False)

    onnx.checker.check_model(file, full_check=True)
    assert {entry.domain for entry in onnx.load(file).opset_import} == {""}
    assert sys.prefix.encode() not in file.read_bytes()
    for example in examples:
        assert roundtrip.verify(model, file, example, tolerance=1e-4).ok
