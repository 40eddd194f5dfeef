"""A file says what wrote it, and `load` says which weights are no longer what was written."""

import json

import pytest
import torch
from onnx import numpy_helper
from torch import nn

import roundtrip
from roundtrip import RoundtripWarning
from roundtrip.ir.interface import interface_of
from roundtrip.onnx.record.digest import PROVENANCE_KEY
from roundtrip.onnx.record.provenance import checksum
from tests.format.test_record import entry


@pytest.fixture
def proto():
    model = nn.Sequential(nn.Conv2d(8, 64, 3), nn.Flatten(), nn.Linear(64, 200))
    return roundtrip.to_onnx(model.to(memory_format=torch.channels_last), shapes=[("batch", 8, 3, 3)])


def change(proto, name, edit):
    tensor = next(tensor for tensor in proto.graph.initializer if tensor.name == name)
    values = numpy_helper.to_array(tensor).copy()
    edit(values)
    tensor.CopyFrom(numpy_helper.from_array(values, name))


def flip_a_bit(values):
    values.reshape(-1).view("uint32")[values.size // 3] ^= 1


def swap_rows(values):
    values[[0, 1]] = values[[1, 0]]


def test_the_versions_are_recorded_and_are_not_the_users_metadata(proto):
    written = json.loads(entry(proto, PROVENANCE_KEY).value)
    assert (written["roundtrip"], written["torch"]) == (roundtrip.__version__, torch.__version__)
    assert interface_of(roundtrip.load(proto)).metadata == {}


@pytest.mark.parametrize("edit", [flip_a_bit, swap_rows])
@pytest.mark.parametrize("name", ["0.weight", "2.weight", "2.bias"])
def test_a_changed_weight_is_named(proto, name, edit):
    change(proto, name, edit)
    with pytest.warns(RoundtripWarning, match=rf"read as they are: `{name}`\.$"):
        model = roundtrip.load(proto)
    roundtrip.load(roundtrip.to_onnx(model))
    roundtrip.load(proto, device="meta")


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"roundtrip": "0.0.1", "checksums": ""}'])
def test_an_entry_that_is_damaged_or_was_copied_by_another_release_says_nothing(proto, text):
    entry(proto, PROVENANCE_KEY).value = text
    assert isinstance(roundtrip.load(proto), nn.Sequential)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex64, torch.int64], ids=str)
def test_the_checksum_follows_the_values_and_not_their_place(dtype):
    whole = torch.randn(3, 9001).to(dtype)
    for part in (whole[1], whole[:, 1::2], whole[0, 0], whole[:0], whole[:1].expand(2, -1)):
        assert checksum(part) == checksum(part.clone(memory_format=torch.contiguous_format))
