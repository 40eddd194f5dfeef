import itertools
import random
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import roundtrip
from roundtrip.api.picture.boxes import Box
from roundtrip.api.picture.flow import BoxBuilder
from roundtrip.api.picture.layout import lay_out
from roundtrip.codegen.describe import describe


class Residual(nn.Module):
    def __init__(self, hidden=8):
        super().__init__()
        self.up = roundtrip.nn.Fused(nn.Linear(4, hidden), nn.GELU())
        self.down = nn.Linear(hidden, 4)

    def forward(self, x, scale):
        return x + self.down(self.up(x)).view(x.shape) * scale


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Residual(), Residual(), Residual(), Residual(6)])
        self.head = nn.Sequential(nn.Linear(4, 2), nn.ReLU())

    def forward(self, x, scale):
        for block in self.blocks:
            x = block(x, scale)
        return self.head(x)


EXAMPLE = torch.ones(3, 4), torch.ones(3, 4)


@pytest.fixture
def loaded():
    return roundtrip.load(roundtrip.to_onnx(Tower(), shapes=[("batch", 4)] * 2), device="meta")


def texts(picture):
    root = ElementTree.fromstring(picture._repr_svg_())
    return ["".join(text.itertext()).strip() for text in root.findall(".//{*}text")]


def test_shapes_fused_layers_and_repeats(loaded):
    shown = texts(roundtrip.picture(loaded))
    assert shown == texts(roundtrip.picture(Tower(), EXAMPLE))
    assert "blocks.0 … blocks.2 Residual \N{MULTIPLICATION SIGN}3 (batch, 4)" in shown
    assert "blocks.3 Residual (batch, 4)" in shown
    at = shown.index("up Linear 4→8")
    assert shown[at + 1 : at + 3] == ["(batch, 8)", "GELU"]


def test_lines_follow_data_and_not_sizes(loaded):
    root = BoxBuilder(describe(loaded), roundtrip.summary(loaded).rows, None).root()
    block = next(box for box in root.inside if box.name == "blocks.3")
    assert {box.name or box.title: {s.name or s.title for s in box.sources} for box in block.inside} == {
        "x": set(),
        "scale": set(),
        "up": {"x"},
        "down": {"up"},
        "mul, add": {"down", "scale", "x"},
        "": {"mul, add"},
    }


def test_depth_closes_modules(loaded):
    assert not any(text.startswith("up ") for text in texts(roundtrip.picture(loaded, depth=1)))


def test_edits_since_loading_show(loaded):
    del loaded.blocks[0]
    assert any(text.startswith("blocks.0 … blocks.1 ") for text in texts(roundtrip.picture(loaded)))


def test_what_needs_an_example():
    assert "Linear 4→2" in texts(roundtrip.picture(nn.Linear(4, 2)))
    assert "1 ReLU" in texts(roundtrip.picture(Tower().head))
    with pytest.raises(roundtrip.RoundtripError, match="Pass an example"):
        roundtrip.picture(Tower())


def test_names_stay_text(tmp_path):
    model = nn.Sequential()
    model.add_module('</text><script>"&\0\x1b名', nn.Linear(4, 2))
    roundtrip.picture(model, EXAMPLE[0]).save(tmp_path / "m.svg")
    root = ElementTree.parse(tmp_path / "m.svg").getroot()
    assert not root.findall(".//{*}script")
    assert '</text><script>"&\\x00\\x1b名' in "".join(root.itertext())


@pytest.mark.parametrize("seed", range(10))
def test_nothing_overlaps_and_lines_span_one_row(seed):
    rng, boxes = random.Random(seed), []
    for _ in range(25):
        boxes.append(Box("layer", sources=rng.sample(boxes, min(len(boxes), rng.randrange(4)))))
    layout = lay_out(boxes, {box: (rng.randrange(20, 200), rng.randrange(20, 90)) for box in boxes})
    for row, below in itertools.pairwise([*layout.rows, []]):
        edges = [edge for slot in row for edge in (slot.x - slot.width / 2, slot.x + slot.width / 2)]
        assert edges == sorted(edges) and edges[0] > -1e-6 and edges[-1] <= layout.width
        assert all(lower in below and lower.top > s.top + s.height for s in row for lower in s.below)


def test_a_module_around_one_layer_gets_no_frame():
    shown = texts(roundtrip.picture(nn.Sequential(nn.Sequential(nn.Linear(4, 2)), nn.ReLU())))
    assert shown[1:] == ["0.0 Linear 4→2", "1 ReLU"]
