"""Files that format 1's first version wrote, with what their original models did.

Nothing in `frozen/` is ever regenerated: if a test here fails, the reader has broken somebody's old file.
"""

import json
import re
from hashlib import sha256
from pathlib import Path

import onnx
import pytest
import torch

import roundtrip
from roundtrip.errors import CallError
from roundtrip.ir.interface import interface_of
from roundtrip.ir.signatures import TABLE
from roundtrip.onnx.record.compression import unpack
from roundtrip.onnx.record.digest import RECORD_KEY
from tests.format.describing import behaviour, structure

FROZEN = Path(__file__).parent / "frozen"
FILES = sorted(FROZEN.glob("*.onnx"))


def wave(*shape):
    return torch.arange(float(torch.Size(shape).numel())).mul(0.7).sin().view(shape)


# The calls that each file's expected results are for. The first is the one that it was saved with.
EXAMPLES = {
    "layers": [wave(2, 2, 3, 3), wave(3, 2, 3, 3)],
    "tensors": [wave(2, 2), wave(1, 2)],
    "forms": [
        {"x": wave(2, 2), "extra": {"bias": wave(2, 1)}},
        {"x": wave(3, 2), "extra": {"bias": wave(3, 1)}},
    ],
    "literals": [wave(2, 4), wave(3, 4)],
    "control": [wave(3), -wave(4)],
    "imported": [([wave(2), wave(2) + 1], torch.tensor(2)), ([wave(2)], torch.tensor(3))],
    "eval_only": [wave(2, 2), wave(1, 2)],
    "empty": [wave(2, 2)],
    "compressed": [wave(2, 2), wave(1, 2)],
}


def expected_of(path):
    return json.loads(path.with_suffix(".json").read_text())


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_it_loads_as_it_was_saved(path):
    model, expected = roundtrip.load(path), expected_of(path)
    assert json.loads(json.dumps(structure(model))) == expected["structure"]
    assert interface_of(model).metadata == expected["metadata"]
    for mode, training in [("eval", False), ("train", True)]:
        for example, wanted in zip(EXAMPLES[path.stem], expected.get(mode, [])):
            found = behaviour(model, example, training)
            assert found.pop("outline") == wanted.pop("outline")
            torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_it_saves_again(path):
    model = roundtrip.load(path)
    assert roundtrip.compare(model, roundtrip.load(roundtrip.to_onnx(model))) == []


def test_what_was_refused_is_still_refused():
    with pytest.raises(CallError, match="train mode"):
        roundtrip.load(FROZEN / "eval_only.onnx").train()(wave(2, 2))
    with pytest.raises(CallError, match="not saved"):
        roundtrip.load(FROZEN / "forms.onnx").idle(wave(2, 2))


# These trust indices or packed pointers in their arguments, so a file could write anywhere in memory.
UNCHECKED = re.compile(
    r"torch\.(sparse_\w+_tensor|fbgemm_\w+|quantized_\w+_cell|mkldnn_\w+|empty_quantized)"
    r"|Tensor\.(c?col_|c?row_)?indices"
)


def test_the_tables_never_lose_a_name():
    names = (FROZEN / "names.txt").read_text().split()
    lost = [name for name in names if name not in TABLE and f"nn.{name}" not in TABLE]
    assert lost == [name for name in names if UNCHECKED.fullmatch(name)]


def test_the_files_use_every_key_and_tag():
    seen = set()

    def note(data):
        if isinstance(data, dict):
            seen.update(data)
        elif isinstance(data, list):
            seen.update(item for item in data[:2] if isinstance(item, str))
        for item in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
            note(item)

    for path in FILES:
        text = next(entry.value for entry in onnx.load(path).metadata_props if entry.key == RECORD_KEY)
        note([json.loads(text), unpack(text)])
    assert set(PARTS.split()) - seen == set()


PARTS = """
    zlib parameter requires_grad permute strides view count empty layer settings attributes blueprint children
    parameters buffers non_persistent constants forms defaults keep_eval inherits_forward enforced wrappers
    ref attr tuple list dict slice ... float complex torch device namedtuple output block tensor
    assign cond loop onnx_op require sequence
"""


def test_nothing_has_been_regenerated():
    everything = b"".join(path.read_bytes().replace(b"\r\n", b"\n") for path in sorted(FROZEN.iterdir()))
    assert (
        sha256(everything).hexdigest() == "332187424efaa08d160d5b604d6f092cce7d322b36886f9ed52edd21aa43bf72"
    )
