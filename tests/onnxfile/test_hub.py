import onnx
import pytest

from roundtrip.errors import FileError
from roundtrip.onnx.io import read, write
from tests.onnxfile.models import affine, assert_holds, skeleton_of, weights_in

MAIN, OLD = "a" * 40, "b" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An offline cache with two revisions. Their data is in the store that repositories share."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repo = tmp_path / "models--owner--repo"
    for seed, (ref, commit) in enumerate([("main", MAIN), ("refs/pr/1", OLD)]):
        snapshot, shared = repo / "snapshots" / commit / "onnx", tmp_path / "blobs" / commit[:2]
        for folder in (snapshot, shared, repo / "blobs", (repo / "refs" / ref).parent):
            folder.mkdir(parents=True, exist_ok=True)
        (repo / "refs" / ref).write_text(commit)
        onnx.save(affine(seed), shared / "m.onnx", save_as_external_data=True, location="m.data")
        (shared / "m.onnx").rename(repo / f"blobs/model{seed}")
        (repo / f"blobs/data{seed}").symlink_to(shared / "m.data")
        (snapshot / "m.onnx").symlink_to(f"../../../blobs/model{seed}")
        (snapshot / "m.data").symlink_to(f"../../../blobs/data{seed}")
    return repo


@pytest.mark.parametrize(
    ("revision", "seed"), [("", 0), ("@main", 0), (f"@{OLD}", 1), ("@refs/pr/1", 1), ("@refs%2Fpr%2F1", 1)]
)
def test_revisions_offline_with_external_data(cache, revision, seed):
    assert_holds(f"hf://owner/repo{revision}/onnx/m.onnx", affine(seed))


@pytest.mark.parametrize("kind", ["models", "datasets", "spaces"])
def test_each_kind_of_repository(cache, kind):
    moved = cache.rename(cache.with_name(f"{kind}--owner--repo"))
    assert_holds(f"hf://{kind}/owner/repo/onnx/m.onnx", affine(0))
    assert_holds(f"hf://{kind}/owner/repo@refs/pr/1/onnx/m.onnx", affine(1))
    assert_holds(moved / "snapshots" / MAIN / "onnx/m.onnx", affine(0))


def test_a_path_into_the_cache(cache):
    assert_holds(cache / "snapshots" / MAIN / "onnx/m.onnx", affine())


def test_saving_into_the_cache_leaves_shared_files_alone(cache):
    before, tensors = (cache / "blobs/model0").read_bytes(), weights_in(affine(5))
    write(skeleton_of(tensors), tensors, cache / "snapshots" / MAIN / "onnx/m.onnx")
    assert_holds(cache / "snapshots" / MAIN / "onnx/m.onnx", affine(5))
    assert (cache / "blobs/model0").read_bytes() == before


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://owner/repo", "a hub address is"),
        ("hf://datasets/owner/m.onnx", "a hub address is"),
        ("https://hf.co/spaces/o/r/blob/main/m.onnx", "as hf://spaces/o/r@main/m.onnx.$"),
        ("hf://owner/repo/no.onnx", "not be fetched"),
        ("https://huggingface.co/o/r/resolve/main/a/m.onnx?download=true", "as hf://o/r@main/a/m.onnx.$"),
    ],
)
def test_bad_addresses(cache, address, cause):
    with pytest.raises(FileError, match=cause):
        weights_in(address)


@pytest.mark.download
def test_a_real_file():
    with read("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx") as file:
        assert [value.name for value in file.proto.graph.output] == ["last_hidden_state"]
