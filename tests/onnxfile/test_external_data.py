import io
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import roundtrip
from roundtrip.cli import app
from roundtrip.errors import FileError
from roundtrip.onnx.io import assemble, read, write
from tests.onnxfile.models import skeleton_of, weights_in
from tests.onnxfile.test_writing import version, version_at

NAME = "m.onnx_data"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def save(number, path, external_data=NAME):
    write(skeleton_of(version(number)), version(number), path, external_data)


def beside(path):
    return sorted(set(os.listdir(path.parent)) - {path.name})


@pytest.mark.parametrize("external_data", [True, NAME])
def test_a_small_model_with_external_data(path, external_data):
    model, x = nn.Linear(40, 30), torch.randn(2, 40)
    roundtrip.save(model, path, x, external_data=external_data)
    [name] = beside(path)
    assert external_data in (True, name) and path.stat().st_size < model.weight.nbytes
    assert roundtrip.compare(roundtrip.load(path), model) == [] and roundtrip.verify(model, path, x)


def test_the_command_line(path):
    def run(*words):
        result = CliRunner().invoke(app, list(map(str, words)))
        assert result.exit_code == 0, result.output

    layer = ["--arg", "in_features=40", "--arg", "out_features=30", "--shape", "n,40"]
    run("export", "torch.nn:Linear", path, *layer, "--data-name", NAME)
    assert beside(path) == [NAME]
    run("edit", path, path, "--external-data")
    assert [name.endswith(".data") for name in beside(path)] == [True]


def test_each_save_leaves_only_its_own_data(path):
    for number, external_data in enumerate([NAME, NAME, "other", True, NAME, False]):
        save(number, path, external_data)
        assert (version_at(path), len(beside(path))) == (number, bool(external_data))


def test_another_tools_pair_is_replaced_under_its_name(path):
    onnx.save(assemble(skeleton_of(version(0)), version(0)), path, save_as_external_data=True, location=NAME)
    save(1, path)
    assert (version_at(path), beside(path)) == (1, [NAME])


@pytest.mark.parametrize("name", ["", ".", "..", "#", "../w", "a/w", "a\\w", "/w", "C:w", "a\0", "m.onnx", 1])
def test_bad_names(path, name):
    with pytest.raises(FileError, match="name"):
        save(1, path, name)
    assert not os.listdir(path.parent)


def test_other_files_are_not_overwritten(path):
    path.with_name("train.py").write_text("work")
    with pytest.raises(FileError, match="exists, and is not"):
        save(1, path, "train.py")
    save(1, path)
    shutil.copy(path, path.with_name("copy.onnx"))
    with pytest.raises(FileError, match=r"holds the weights of 'copy\.onnx'"):
        save(2, path)
    assert version_at(path) == version_at(path.with_name("copy.onnx")) == 1
    with pytest.raises(FileError, match="needs a folder"):
        save(1, io.BytesIO(), True)


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_reader_that_is_overtaken_never_gets_the_new_data(path, has_begun):
    save(1, path)
    with read(path) as file:
        if has_begun:
            file.find_all_data()
        save(2, path)
        with pytest.raises(FileError, match="replaced while"):
            file.tensors(file.proto.graph.initializer)


@pytest.mark.parametrize("choices", [[True], [NAME], [True, NAME, False, "other"]])
def test_concurrent_saves(path, choices):
    def work(number):
        save(number, path, choices[number % len(choices)])
        try:
            return torch.cat(list(weights_in(path).values()), 1).unique().numel()
        except FileError:
            return 1

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(40))) == {1}
    version_at(path)
    stored = onnx.load(path, load_external_data=False).graph.initializer[0]
    assert beside(path) == [entry.value for entry in stored.external_data if entry.key == "location"]
