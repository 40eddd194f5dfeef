import gzip
import io
import itertools
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from roundtrip.errors import FileError, UnsupportedError
from roundtrip.onnx.dtypes import HOLDING_DTYPES, ONNX_DTYPES, from_numpy, to_numpy
from roundtrip.onnx.io import read, streaming, wire_format
from tests.onnxfile.models import affine, assert_holds, model_of, value, weight, weights_in


def save_external(model, path, **options):
    copy = onnx.load_from_string(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, size_threshold=0, **options)


def test_every_onnx_type_but_string_has_a_dtype():
    assert set(TensorProto.DataType.values()) - set(HOLDING_DTYPES) == {0, TensorProto.STRING}


@pytest.mark.parametrize("dtype", ONNX_DTYPES, ids=str)
def test_numpy_conversion_keeps_values(dtype):
    tensor = torch.tensor([[1.0, 2.0, 4.0], [8.0, 1.0, 1.0]]).to(dtype)
    for view in (tensor, tensor.T, tensor[0, 0], tensor[:0]):
        array = to_numpy(view)
        assert array.astype(np.complex64).tolist() == view.to(torch.complex64).tolist()
        assert (from_numpy(array).dtype, from_numpy(array).tolist()) == (dtype, view.tolist())
    assert from_numpy(to_numpy(tensor)[0, :1][::-1]).tolist() == [1]


@pytest.mark.parametrize("code", HOLDING_DTYPES, ids=TensorProto.DataType.Name)
def test_every_type_and_storage_reads_as_onnx_does(code, tmp_path):
    dtype, rng = helper.tensor_dtype_to_np_dtype(code), np.random.default_rng(0)
    tensors = []
    for shape in [(), (0, 3), (3,), (71, 67)]:
        array = np.asarray(rng.uniform(-8, 8, shape)).astype(np.int8 if "int" in dtype.name else np.float32)
        array = np.asarray(abs(array) if "u" in dtype.name else array).astype(dtype)
        tensors += [numpy_helper.from_array(array, f"raw{shape}")]
        tensors += [helper.make_tensor(f"typed{shape}", code, shape, array.ravel())]
    model = model_of(initializers=tensors)
    assert_holds(model.SerializeToString(), model)
    save_external(model, tmp_path / "m.onnx", location="data")
    assert_holds(tmp_path / "m.onnx", model)


def test_any_byte_but_zero_is_true():
    stored = TensorProto(name="b", dims=[3000], data_type=TensorProto.BOOL, raw_data=b"\0\1\7" * 1000)
    assert weights_in(model_of(initializers=[stored]))["b"].view(torch.uint8).tolist() == [0, 1, 1] * 1000


def test_strings_are_refused_only_when_read():
    with read(model_of(initializers=[helper.make_tensor("s", TensorProto.STRING, [1], [b"a"])])) as file:
        for device in ("cpu", "meta"):
            with pytest.raises(UnsupportedError, match="strings"):
                file.tensor(file.proto.graph.initializer[0], device)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_tensors_become_dense(indices):
    values = numpy_helper.from_array(np.array([7, 9], np.uint16), "s")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    with read(model_of(sparse=[sparse])) as file:
        assert file.tensor(file.proto.graph.sparse_initializer[0]).tolist() == [[0, 7, 0], [0, 0, 9]]


def test_big_tensors_leave_the_skeleton_wherever_they_are():
    def constant(name, seed):
        return helper.make_node("Constant", [], [name], value=weight("", 2000, seed=seed))

    branches = {
        "then_branch": helper.make_graph([constant("a", 1)], "then", [], [value("a")]),
        "else_branch": helper.make_graph([], "else", [], [value("b")], [weight("b", 2000, seed=2)]),
    }
    function = helper.make_function(
        "local", "F", [], ["c"], [constant("c", 3)], [helper.make_opsetid("", 21)]
    )
    nodes = [helper.make_node("If", ["x"], ["y"], **branches)]
    with read(model_of(nodes, inputs=[value("x")], functions=[function])) as file:
        assert file.proto.ByteSize() < 1000
        otherwise, then = (attribute.g for attribute in file.proto.graph.node[0].attribute)
        in_function = file.proto.functions[0].node[0].attribute[0].t
        found = file.tensors([then.node[0].attribute[0].t, otherwise.initializer[0], in_function])
    for seed, tensor in enumerate(found, 1):
        assert to_numpy(tensor).tobytes() == weight("", 2000, seed=seed).raw_data


def test_marks_survive_shape_inference_and_onnx_ir():
    import onnx_ir

    with read(affine()) as file:
        inferred = onnx.shape_inference.infer_shapes(file.proto, strict_mode=True)
        stored = onnx_ir.to_proto(onnx_ir.from_proto(inferred)).graph.initializer
        assert [to_numpy(t).tobytes() for t in file.tensors(stored)] == [
            t.raw_data for t in affine().graph.initializer
        ]


def test_fields_in_pieces_merge_as_protobuf_merges_them():
    first, second = (helper.make_tensor("w", TensorProto.FLOAT, [400], [fill] * 400) for fill in (1, 2))
    first.dims[:], second.dims[:] = [800], []
    replaced = weight("v", 400).SerializeToString() + TensorProto(raw_data=bytes(1600)).SerializeToString()
    data = model_of().SerializeToString()
    for tensor in (first.SerializeToString() + second.SerializeToString(), replaced):
        chunk = wire_format.header(wire_format.INITIALIZER, len(tensor)) + tensor
        data += wire_format.header(wire_format.GRAPH, len(chunk)) + chunk
    assert_holds(data, onnx.load_from_string(data))


@pytest.mark.parametrize("threads", [1, 3])
def test_permutations_in_blocks(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    for name in ("_DIRECT_BYTES", "_FEWEST_BYTES", "_MOST_BYTES", "_BATCH_BYTES"):
        monkeypatch.setattr(streaming, name, 500)
    orders = dict(enumerate(itertools.permutations(range(3))))
    with read(model_of(initializers=[weight("w", 5, 17, 11)])) as file, torch.inference_mode():
        results = file.tensors([file.proto.graph.initializer[0]] * 6, permutations=orders)
    for index, axes in orders.items():
        assert results[index].is_contiguous()
        assert np.array_equal(results[index], numpy_helper.to_array(weight("w", 5, 17, 11)).transpose(axes))


def test_tensors_own_their_memory():
    for tensor in weights_in(affine()).values():
        assert tensor.untyped_storage().resizable()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_meta_needs_no_data(tmp_path):
    onnx.save(affine(), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    (tmp_path / "data").unlink()
    with read(tmp_path / "m.onnx") as file:
        w, b = file.tensors(file.proto.graph.initializer, "meta", {0: (1, 0)})
    assert (w.is_meta, w.shape, b.is_meta, b.shape) == (True, (30, 40), True, (30,))


def test_a_proto_is_left_as_it_was():
    model = affine()
    assert_holds(model, affine())
    assert model == affine()


def test_streams(tmp_path):
    model, data = affine(), affine().SerializeToString()
    (tmp_path / "plain").write_bytes(data)
    (tmp_path / "after").write_bytes(b"prefix" + data)
    (tmp_path / "zipped").write_bytes(gzip.compress(data))
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    with (
        open(tmp_path / "plain", "rb") as plain,
        open(tmp_path / "after", "rb") as after,
        gzip.open(tmp_path / "zipped") as zipped,
        open(reader, "rb") as pipe,
    ):
        after.read(6)
        for source in (plain, after, zipped, pipe, io.BytesIO(data), bytearray(data), memoryview(data)):
            assert_holds(source, model)
        assert not plain.closed


def test_reading_without_preadv(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "preadv", raising=False)
    onnx.save(affine(), tmp_path / "m.onnx")
    assert_holds(tmp_path / "m.onnx", affine())


def test_bare_names_other_scripts_and_a_read_only_folder(tmp_path, monkeypatch):
    folder = tmp_path / "мои 模型"
    folder.mkdir()
    save_external(affine(), folder / "a b é.onnx", location="веса 1")
    folder.chmod(0o555)
    monkeypatch.chdir(folder)
    assert_holds("a b é.onnx", affine())
    with open("a b é.onnx", "rb") as file:
        assert_holds(file, affine())
    folder.chmod(0o755)


def test_a_link_finds_the_data_beside_its_target(tmp_path):
    (tmp_path / "store").mkdir()
    save_external(affine(), tmp_path / "store/m.onnx", location="data")
    (tmp_path / "latest.onnx").symlink_to("store/m.onnx")
    assert_holds(tmp_path / "latest.onnx", affine())


def test_thousands_of_external_files_with_few_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    model = model_of(initializers=[weight(f"w{index}", 300, seed=index) for index in range(2000)])
    save_external(model, tmp_path / "m.onnx", all_tensors_to_one_file=False)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        assert_holds(tmp_path / "m.onnx", model)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_file_cut_while_open_is_refused(tmp_path):
    onnx.save(affine(), tmp_path / "m.onnx")
    with read(tmp_path / "m.onnx") as file:
        os.truncate(tmp_path / "m.onnx", 500)
        with pytest.raises(FileError, match="shorter"):
            file.tensors(file.proto.graph.initializer)


def test_nodes_out_of_order_are_sorted():
    model = affine()
    model.graph.node.reverse()
    with read(model) as file:
        assert file.proto.graph.node == affine().graph.node


def test_documentation_may_be_in_any_encoding():
    model = affine()
    model.graph.node[0].doc_string = "ABCD"
    assert_holds(model.SerializeToString().replace(b"ABCD", "模型".encode("gbk")), model)


MEMORY_SCRIPT = """
import re, sys, torch
from roundtrip.onnx.io import read, write
from tests.onnxfile.models import skeleton_of

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

def extra(work):
    open("/proc/self/clear_refs", "w").write("5")
    before = peak()
    work()
    return peak() - before

def load():
    with read(sys.argv[1]) as file:
        file.tensors(file.proto.graph.initializer, permutations={0: (1, 0)})

torch.set_num_threads(4)
tensors = {"w": torch.ones(5120, 4096).T}
print(extra(lambda: write(skeleton_of(tensors), tensors, sys.argv[1])), extra(load), "onnx_ir" in sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_transposed_weight_is_never_held_twice(tmp_path, pytestconfig):
    command = [sys.executable, "-c", MEMORY_SCRIPT, tmp_path / "m.onnx"]
    saving, loading, imported = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True).split()
    assert int(saving) < 30 << 20
    assert int(loading) < 1.15 * (tmp_path / "m.onnx").stat().st_size
    assert imported == "False"
