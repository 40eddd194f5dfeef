"""The package, as it is once installed."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import roundtrip

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]
SOURCES = [
    (package, ROOT / folder, path)
    for package, folder in FOLDERS.items()
    for path in (ROOT / folder).rglob("*.py")
]
SCRIPT = """
import sys
import torch
import exporters, importers, roundtrip

assert roundtrip.__file__.startswith(sys.argv[1]), roundtrip.__file__
assert exporters.OWNER == importers.OWNER == "the user"
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
roundtrip.save(model, "m.onnx", torch.randn(2, 4))
assert roundtrip.compare(model, roundtrip.load("m.onnx")) == []
torch.onnx.export(model, (torch.randn(2, 4),), "other.onnx", dynamo=False)
"""


def test_every_subpackage_is_listed():
    found = {".".join([package, *path.parent.relative_to(folder).parts]) for package, folder, path in SOURCES}
    assert found == set(PROJECT["tool"]["setuptools"]["packages"])


def test_every_import_is_declared_with_a_lower_bound():
    def normal(name):
        return name.lower().replace("_", "-")

    extras = PROJECT["project"]["optional-dependencies"]
    optional = [item for extra in ("cpu", "gpu", "hub", "view", "testing") for item in extras[extra]]
    declared = [*PROJECT["project"]["dependencies"], *optional]
    names = {normal(re.fullmatch(r"([\w-]+)>=[\d.]+", requirement)[1]) for requirement in declared}
    modules = {
        name.partition(".")[0]
        for *_, path in SOURCES
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in ([node.module] if isinstance(node, ast.ImportFrom) else [x.name for x in node.names])
    }
    providers = packages_distributions()
    outside = modules - sys.stdlib_module_names - {"roundtrip"}
    assert [
        module for module in outside if names.isdisjoint(map(normal, providers.get(module, [module])))
    ] == []


def test_the_version_is_stated_alike():
    assert roundtrip.__version__ == PROJECT["project"]["version"]


@pytest.mark.download
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_beside_the_users_own_importers_and_exporters(tmp_path, origin):
    def run(*command, cwd=tmp_path):
        environment = os.environ | {"PYTHONPATH": str(site)}
        subprocess.run(list(map(str, command)), cwd=cwd, env=environment, check=True)

    site, copy, pip = tmp_path / "site", tmp_path / "copy", [sys.executable, "-m", "pip", "--quiet"]
    requirement = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "*venv"))
        run(*pip, "wheel", "--no-deps", copy)
        (requirement,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", site, requirement)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "roundtrip", "onnx_roundtrip"}
    assert (site / "roundtrip" / "py.typed").exists()
    for name in ("importers", "exporters"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("OWNER = 'the user'")
    run(sys.executable, "-c", SCRIPT, site)
    run(site / "bin" / "roundtrip", "check", "other.onnx")
