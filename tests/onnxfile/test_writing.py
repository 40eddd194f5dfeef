import errno
import io
import itertools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, numpy_helper

from roundtrip.errors import FileError
from roundtrip.onnx.dtypes import ONNX_DTYPES, PACKED_DTYPES, to_numpy
from roundtrip.onnx.io import assemble, atomic, read, streaming, write, writer
from tests.onnxfile.models import model_of, skeleton_of, weights_in


def version(number):
    return {name: torch.full((40, size), float(number)) for name, size in [("a", 70), ("b", 1), ("c", 90)]}


def save(tensors, destination, external_data=False):
    write(skeleton_of(tensors), tensors, destination, external_data)


def version_at(path):
    """Which version onnx itself finds there, whole."""
    arrays = [numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
    (number,) = {number for array in arrays for number in array.flat}
    return number


@pytest.fixture(params=[1, 2], ids=["one file", "external data"])
def file_count(request, monkeypatch):
    if request.param == 2:
        monkeypatch.setattr(writer, "MAX_PROTOBUF_BYTES", 5000)
    return request.param


def test_bytes_are_what_protobuf_would_write(monkeypatch):
    for name in ("_DIRECT_BYTES", "_FEWEST_BYTES", "_MOST_BYTES"):
        monkeypatch.setattr(streaming, name, 200)
    cube = torch.rand(5, 9, 13) * 9
    tensors = {str(dtype): cube.to(dtype).permute(2, 0, 1) for dtype in ONNX_DTYPES}
    tensors |= {"whole": cube, "scalar": cube[1, 1, 1], "empty": cube[:, :0], "strided": cube[::2, 1, ::3]}
    tensors |= {"column": cube[:, 0, 0], "one": cube[:1, 0, 0], "repeated": cube[0, 0].expand(7, 13)}
    tensors |= {"conjugate": torch.randn(4, dtype=torch.cfloat).conj(), "trained": torch.nn.Parameter(cube)}
    skeleton = skeleton_of(tensors)
    skeleton.graph.initializer[0].doc_string = "a field after the data"
    expected = onnx.load_from_string(skeleton.SerializeToString())
    for stored, tensor in zip(expected.graph.initializer, tensors.values()):
        stored.raw_data = numpy_helper.from_array(to_numpy(tensor)).raw_data
    write(skeleton, tensors, buffer := io.BytesIO())
    assert (
        buffer.getvalue() == expected.SerializeToString() == assemble(skeleton, tensors).SerializeToString()
    )
    assert not skeleton.graph.initializer[0].HasField("raw_data")
    assert cube.untyped_storage().resizable()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(300, 517), (256, 256), (2, 700), (700, 2), (1, 600), (600, 1)])
def test_transposing_keeps_every_bit(dtype, shape, monkeypatch):
    monkeypatch.setattr(streaming, "_FEWEST_BYTES", 1000)
    noise = torch.randint(256, (shape[0], shape[1] * dtype.itemsize), dtype=torch.uint8)
    with torch.autocast("cpu"):
        save({"w": noise.view(dtype).T}, buffer := io.BytesIO())
        with read(buffer.getvalue()) as file:
            (back,) = file.tensors(file.proto.graph.initializer, permutations={0: (1, 0)})
    stored = onnx.load_from_string(buffer.getvalue()).graph.initializer[0]
    assert stored.raw_data == to_numpy(noise.view(dtype)).T.tobytes()
    assert to_numpy(back).tobytes() == noise.numpy().tobytes()


@pytest.mark.parametrize("code", PACKED_DTYPES, ids=TensorProto.DataType.Name)
def test_narrow_types_are_packed(code):
    skeleton = model_of(initializers=[TensorProto(name="w", dims=[5], data_type=code)])
    tensor = torch.tensor([0, 1, 1, 0, 1]).to(PACKED_DTYPES[code][1])
    stored = assemble(skeleton, {"w": tensor}).graph.initializer[0]
    assert numpy_helper.to_array(stored).astype(int).tolist() == [0, 1, 1, 0, 1]
    with pytest.raises(FileError, match="cannot hold"):
        assemble(skeleton, {"w": torch.full([5], 96).to(tensor.dtype)})


def test_files_are_valid_and_deterministic(tmp_path, file_count):
    path = tmp_path / "模 型.onnx"
    contents = []
    for number in (1, 2, 1, 1):
        save(version(number), path)
        contents.append({file.name: file.read_bytes() for file in tmp_path.iterdir()})
        assert len(contents[-1]) == file_count
    assert contents[0] == contents[2] == contents[3] != contents[1]
    onnx.checker.check_model(path, full_check=True)
    outputs = onnxruntime.InferenceSession(path).run(None, {})
    assert [output.tolist() for output in outputs] == [tensor.tolist() for tensor in version(1).values()]


def test_only_our_own_data_is_removed(tmp_path, monkeypatch):
    onnx.save(assemble(skeleton_of(version(0)), version(0)), tmp_path / "m.onnx", save_as_external_data=True)
    theirs = set(tmp_path.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(writer, "MAX_PROTOBUF_BYTES", 5000)
        save(version(1), tmp_path / "m.onnx")
        (tmp_path / "m.onnx").rename(tmp_path / "kept.onnx")
        save(version(2), tmp_path / "m.onnx")
    save(version(3), tmp_path / "m.onnx")
    assert version_at(tmp_path / "kept.onnx") == 1
    assert theirs < set(tmp_path.iterdir()) and len(set(tmp_path.iterdir()) - theirs) == 2


def test_a_copy_beside_the_model_keeps_its_data(tmp_path, file_count):
    save(version(1), tmp_path / "m.onnx")
    (tmp_path / "m.onnx.bak").write_bytes((tmp_path / "m.onnx").read_bytes())
    save(version(2), tmp_path / "m.onnx")
    assert (version_at(tmp_path / "m.onnx.bak"), version_at(tmp_path / "m.onnx")) == (1, 2)


def test_saving_over_the_source(tmp_path, file_count):
    save(version(1), tmp_path / "m.onnx")
    loaded = weights_in(tmp_path / "m.onnx")
    save({name: tensor + 1 for name, tensor in loaded.items()}, tmp_path / "m.onnx")
    assert version_at(tmp_path / "m.onnx") == 2
    assert all((tensor == 1).all() for tensor in loaded.values())


def test_links_and_permissions_are_kept(tmp_path, file_count):
    (tmp_path / "store").mkdir()
    (tmp_path / "link.onnx").symlink_to("store/m.onnx")
    save(version(1), tmp_path / "link.onnx")
    (tmp_path / "store/m.onnx").chmod(0o640)
    save(version(2), tmp_path / "link.onnx")
    assert (tmp_path / "link.onnx").is_symlink()
    assert version_at(tmp_path / "store/m.onnx") == weights_in(tmp_path / "link.onnx")["a"][0, 0] == 2
    assert [file.stat().st_mode & 0o777 for file in (tmp_path / "store").iterdir()] == [0o640] * file_count


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(weights_in, tmp_path / "pipe")
        save(version(1), tmp_path / "pipe")
    assert (reader.result()["c"] == 1).all() and (tmp_path / "pipe").is_fifo()


def test_bad_destinations(tmp_path, monkeypatch):
    (closed := io.BytesIO()).close()
    causes = {tmp_path: "directory", tmp_path / "no/m.onnx": "No such", io.StringIO(): "wb", 3: "int"}
    causes |= {"hf://a/b/c.onnx": "hub", closed: "closed", f"{tmp_path}/new/": "folder", "": "folder"}
    for destination, cause in causes.items():
        with pytest.raises(FileError, match=cause):
            save(version(1), destination)
    with pytest.raises(FileError, match="meta device"):
        save({"w": torch.ones(3, device="meta")}, tmp_path / "m.onnx")
    monkeypatch.setattr(writer, "MAX_PROTOBUF_BYTES", 5000)
    with pytest.raises(FileError, match="Save it to a path"):
        save(version(1), io.BytesIO())
    assert not list(tmp_path.iterdir())


def test_a_read_only_model_is_not_replaced(tmp_path, monkeypatch):
    save(version(1), tmp_path / "m.onnx")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write to anything.
    with pytest.raises(FileError, match="read-only"):
        save(version(2), tmp_path / "m.onnx")


def test_running_out_of_room_leaves_the_old_model(tmp_path, file_count):
    resource = pytest.importorskip("resource")
    save(version(1), tmp_path / "m.onnx")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (0, 100, 15_000, 25_000):
        with pytest.raises(FileError, match=os.strerror(errno.EFBIG)):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
            try:
                save(version(2), tmp_path / "m.onnx")
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert (version_at(tmp_path / "m.onnx"), len(list(tmp_path.iterdir()))) == (1, file_count)


def save_until(line, stop, *arguments):
    """Save version 2, and call `stop` when the writer has run that many distinct lines."""
    seen = set()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (writer.__file__, atomic.__file__):
            return None
        seen.add((frame.f_code, frame.f_lineno, frame.f_back.f_lineno, frame.f_back.f_back.f_lineno))
        if len(seen) > line:
            stop()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        save(version(2), *arguments)
    finally:
        sys.settrace(before)


def interrupted(line, *arguments):
    try:
        save_until(line, lambda: signal.raise_signal(signal.SIGINT), *arguments)
    except KeyboardInterrupt:
        return True
    return False


def killed(line, *arguments):
    if not (child := os.fork()):
        try:
            save_until(line, lambda: signal.raise_signal(signal.SIGKILL), *arguments)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("stopped", [interrupted, pytest.param(killed, marks=pytest.mark.slow)])
@pytest.mark.parametrize("data", [False, True, "m.onnx_data"])
def test_a_save_stopped_at_any_line_leaves_a_whole_model(tmp_path, data, stopped, monkeypatch, request):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    found = []
    for line in itertools.count():
        save(version(1), tmp_path / "m.onnx", data)
        was_stopped = stopped(line, tmp_path / "m.onnx", data)
        found.append(version_at(tmp_path / "m.onnx"))
        if not was_stopped:
            break
    assert len(found) > 50 and set(found[:-1]) == {1, 2}


def test_readers_and_writers_of_one_path_see_whole_models(tmp_path):
    def work(number):
        save(version(number), tmp_path / "m.onnx")
        return torch.cat(list(weights_in(tmp_path / "m.onnx").values()), 1).unique().numel()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(24))) == {1}


@pytest.mark.cuda
def test_a_gpu_is_read_into_and_written_from(tmp_path):
    tensor = torch.randn(3000, 2000, device="cuda")
    save({"w": tensor.T}, tmp_path / "m.onnx")
    with read(tmp_path / "m.onnx") as file:
        assert torch.equal(file.tensors(file.proto.graph.initializer, "cuda", {0: (1, 0)})[0], tensor)
