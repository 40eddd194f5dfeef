"""Damaged copies of a file give what protobuf and onnx make of them, or a refusal."""

import os
import random

import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from roundtrip.errors import RoundtripError
from roundtrip.onnx.dtypes import to_numpy
from roundtrip.onnx.io import read, wire_format
from roundtrip.onnx.io.utf8_names import escape_text
from tests.onnxfile.models import model_of, value


def mutate(data, rng, skip=b""):
    """Damage a few places, other than those that hold the byte `skip`."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = next(at for at in iter(lambda: rng.randrange(len(data)), None) if data[at] not in skip)
        other, length = rng.randrange(len(data)), rng.randrange(1, 12)
        change = rng.choice([0, 0, 0, 1, 1, 1, 2, 3, 4])
        if change == 0:
            data[at] ^= 1 << rng.randrange(8)
        elif change == 1:
            data[at] = rng.randrange(256)
        elif change == 2:
            data[at : at + length] = data[other : other + length]
        elif change == 3:
            data[at:at] = rng.randbytes(length)
        else:
            del data[at : at + length]
    return bytes(data)


def original():
    def big(name):
        return helper.make_tensor(name, TensorProto.FLOAT, [20, 15], b"\x3f" * 1200, raw=True)

    typed = helper.make_tensor("typed", TensorProto.FLOAT, [20, 15], numpy_helper.to_array(big("")))
    small = [helper.make_tensor(f"s{code}", code, [2, 2], [0, 1, 1, 0]) for code in (7, 9, 10, 22)]
    constant = helper.make_node("Constant", [], ["c"], value=big(""))
    body = helper.make_graph([constant], "body", [], [value("c")], [big("inner")])
    nodes = [helper.make_node("If", ["x"], ["y"], then_branch=body)]
    function = helper.make_function("local", "F", [], ["c"], [constant], [])
    return model_of(nodes, [big("w"), typed, *small], [value("x")], [value("y")], functions=[function])


def tensors_of(message):
    if isinstance(message, TensorProto):
        yield message
        return
    for field, held in message.ListFields():
        if field.message_type:
            for item in held if field.is_repeated else [held]:
                yield from tensors_of(item)


def agrees_with_onnx(data):
    try:
        with read(data) as file:
            protos = list(tensors_of(file.proto))
            found = [to_numpy(tensor) for tensor in file.tensors(protos)]
    except RoundtripError:
        return False
    reference = onnx.load_from_string(data)
    escape_text(reference)
    for array, ours, theirs in zip(found, protos, tensors_of(reference), strict=True):
        expected = numpy_helper.to_array(theirs)
        if theirs.data_type == TensorProto.BOOL:
            expected = expected.view("uint8") != 0
        assert (array.shape, array.tobytes()) == (expected.shape, expected.astype(array.dtype).tobytes())
        ours.CopyFrom(theirs)
    assert file.proto == reference
    return True


@pytest.mark.parametrize(
    "count", [2000, pytest.param(int(os.environ.get("EXAMPLES", 100_000)), marks=pytest.mark.slow)]
)
def test_the_skim_agrees_with_protobuf_or_refuses(count):
    data = original().SerializeToString()
    assert agrees_with_onnx(data) and len(wire_format.skim(data)) < 1000
    loaded = sum(agrees_with_onnx(mutate(data, random.Random(seed), b"\x3f")) for seed in range(count))
    assert count / 50 < loaded < count
