"""Imports run downward only, in the shape that the package has once it is installed."""

import ast
import graphlib
import itertools
import pkgutil
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import roundtrip

ROOT = Path(__file__).parents[2]
# From the top. Packages on one line do not import each other. The loose modules are below them all.
LAYERS = [
    {"cli", "testing"},
    {"api"},
    {"edit", "program"},
    {"importers", "exporters"},
    {"tracer"},
    {"onnx"},
    {"codegen"},
    {"ir"},
    {"nn"},
]
# grimp finds a package by importing its name, so it runs where that is the installed copy.
SCRIPT = """
import grimp
graph = grimp.build_graph("roundtrip", exclude_type_checking_imports=True, cache_dir=None)
print({module: graph.find_modules_directly_imported_by(module) for module in graph.modules})
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name, place in [("roundtrip", "."), ("importers", "roundtrip"), ("exporters", "roundtrip")]:
        shutil.copytree(ROOT / name, site / place / name, ignore=shutil.ignore_patterns("__pycache__"))
    return site


@pytest.fixture(scope="module")
def imports(installed):
    printed = subprocess.run([sys.executable, "-c", SCRIPT], cwd=installed, capture_output=True, check=True)
    found = ast.literal_eval(printed.stdout.decode())
    assert "roundtrip.importers.pipeline" in found["roundtrip.api.load"]
    return found


def test_no_import_runs_upward_or_sideways(imports):
    depths = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
    wrong = []
    for importer, modules in imports.items():
        # The root only names the public functions, and imports each on first use.
        for module in modules - {"roundtrip"} if importer != "roundtrip" else ():
            upper, lower = importer.split(".")[1], module.split(".")[1]
            is_loose = lower not in depths
            if upper != lower and not is_loose and depths.get(upper, len(LAYERS)) >= depths[lower]:
                wrong.append((importer, module))
    assert wrong == []


@pytest.mark.parametrize("depth", [3, None], ids=["subpackages", "modules"])
def test_no_import_runs_in_a_circle(imports, depth):
    packages = {module.rpartition(".")[0] for module in imports}

    def group(module):
        return ".".join(module.split(".")[:depth])

    sorter = graphlib.TopologicalSorter()
    for importer, modules in imports.items():
        for upper, lower in ((group(importer), group(module)) for module in modules):
            if upper != lower and (depth is None or {upper, lower} <= packages):
                sorter.add(upper, lower)
    sorter.prepare()


def test_every_package_has_a_layer(installed):
    folders = {path.name for path in (installed / "roundtrip").iterdir() if (path / "__init__.py").exists()}
    assert folders <= set().union(*LAYERS)


def test_no_two_public_classes_share_a_name(installed):
    trees = [ast.parse(path.read_bytes()) for path in installed.rglob("*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_a_checkout_has_no_package_inside_itself():
    modules = [
        m.name for m in itertools.islice(pkgutil.walk_packages(roundtrip.__path__, "roundtrip."), 1000)
    ]
    assert len(modules) < 1000
    assert "roundtrip.cli.__main__" in modules
    for name in ("roundtrip.roundtrip", "roundtrip.tests"):
        with pytest.raises(ModuleNotFoundError):
            __import__(name)
    # This would exit if it ran the command.
    __import__("roundtrip.cli.__main__")
