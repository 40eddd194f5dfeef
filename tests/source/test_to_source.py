"""Generated source passes ruff, and is the same model in a process that has no roundtrip."""

import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import roundtrip
from roundtrip.codegen.source.bundling import Bundle
from roundtrip.codegen.source.constructors import OWN_NAMES
from roundtrip.codegen.source.standalone import import_block
from roundtrip.importers.registry import RULES
from tests.real_files import FILES
from tests.source.cases import CASES
from tests.source.standalone import results_of


def run_alone(models, root):
    """For each name: the model's own results, and those of its source."""
    expected = {}
    for name, (model, calls) in models:
        roundtrip.to_source(model, root / name)
        torch.save((calls, model.state_dict()), root / name / "inputs.pt")
        expected[name] = results_of(model, calls)
    script = Path(__file__).with_name("standalone.py")
    subprocess.run([sys.executable, script, *expected], cwd=root, check=True)
    return {name: (own, torch.load(root / name / "results.pt")) for name, own in expected.items()}


def assert_same(own, alone):
    assert not isinstance(alone, str), alone
    for each in alone:
        assert (each["modules"], each["trains"]) == (own["modules"], own["trains"])
        for part in ("outputs", "state"):
            torch.testing.assert_close(each[part], own[part], rtol=0, atol=0, check_stride=True)


def assert_passes_ruff(folder):
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--extend-select", "I,W,UP"]
    checked = subprocess.run([*command, "--target-version=py311", folder], capture_output=True, text=True)
    assert not checked.returncode, checked.stdout


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    torch.manual_seed(0)
    return root, run_alone(((name, make()) for name, make in CASES.items()), root)


@pytest.mark.parametrize("name", CASES)
def test_the_source_is_the_same_model(written, name):
    root, results = written
    assert_same(*results[name])
    assert_passes_ruff(root / name)
    source = (root / name / "model.py").read_text(encoding="utf-8")
    assert not re.search("(import|from) onnx", source) or name == "their_operators_with_no_torch_spelling"


def test_every_operators_rule_can_be_brought_along(tmp_path):
    bundle = Bundle(OWN_NAMES, {"Callable"}, {})
    ours = [rule.function for rules in RULES.values() for rule in rules.values()]
    names = [bundle.add(rule) for rule in ours if not rule.__module__.startswith("test")]
    parts = [
        import_block(bundle.imports),
        "class Callable: ...",
        *bundle.definitions,
        f"ALL = [{', '.join(names)}]",
    ]
    (tmp_path / "rules.py").write_text("\n\n\n".join(parts) + "\n", encoding="utf-8")
    assert "roundtrip" not in parts[0]
    assert all(map(callable, runpy.run_path(tmp_path / "rules.py")["ALL"]))
    assert_passes_ruff(tmp_path)


@pytest.mark.download
@pytest.mark.parametrize("name", FILES)
def test_the_source_of_a_real_file(name, tmp_path):
    case = roundtrip.load(FILES[name].path()), [tuple(FILES[name].inputs(size).values()) for size in (0, 1)]
    assert_same(*run_alone([(name, case)], tmp_path)[name])
    assert_passes_ruff(tmp_path)


def test_long_constants_have_a_file_of_their_own(written):
    folder = written[0] / "our_constants"
    # The two blocks' equal tables are stored once.
    names = set(load_file(folder / "constants.safetensors"))
    assert names >= {"0.long", "1.long", "0.same"} and "1.same" not in names
    assert all(".layer." in name for name in load_file(folder / "weights.safetensors"))
    assert "[[0.1], [-math.inf], [0.33333334]]" in (folder / "model.py").read_text()


def test_what_differs_between_blocks_becomes_a_parameter(tmp_path):
    class Stage(nn.Module):
        def __init__(self, width, stride):
            super().__init__()
            self.conv = nn.Conv2d(4, width, 3, stride, 1)

        def forward(self, x):
            return F.interpolate(self.conv(x), scale_factor=2.0)

    path = roundtrip.to_source(nn.Sequential(Stage(4, 1), Stage(8, 2)), tmp_path, torch.randn(1, 4, 6, 6))
    lines = [line.strip() for line in path.read_text().splitlines()]
    assert "self.conv = nn.Conv2d(4, out_channels, kernel_size=3, stride=stride, padding=1)" in lines
    assert "return F.interpolate(self.conv(x), scale_factor=2.0)" in lines
    assert "model = nn.Sequential(Stage(out_channels=4, stride=1), Stage(out_channels=8, stride=2))" in lines


def test_names_that_python_reads_alike_stay_apart(tmp_path):
    class Both(nn.ModuleDict):
        def forward(self, x):
            return self["fi"](x) - self["\N{LATIN SMALL LIGATURE FI}"](x)

    model, x = (
        Both({name: nn.Linear(2, 2) for name in ("fi", "\N{LATIN SMALL LIGATURE FI}")}),
        torch.randn(3, 2),
    )
    assert torch.equal(runpy.run_path(roundtrip.to_source(model, tmp_path, x))["load"]()(x), model(x))


def test_changes_to_a_loaded_model_are_in_its_source(tmp_path):
    model, [inputs, _] = CASES["their_transformer"]()
    del model.parts.blocks[0]
    model.head = nn.Sequential(nn.Linear(8, 3), nn.Softmax(-1))
    alone = runpy.run_path(roundtrip.to_source(model, tmp_path))["load"]()
    assert torch.equal(alone(*inputs), model(*inputs))


def test_a_long_forward_keeps_few_values_alive():
    class Long(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleDict({f"step{at}x": nn.Linear(2, 2) for at in range(30)})

        def forward(self, x):
            for layer in self.layers.values():
                y = layer(x)
                x = y.sin() * y
            return x

    model = roundtrip.load(roundtrip.to_onnx(Long(), torch.randn(3, 2)))
    assert model.forward.__code__.co_nlocals <= 4, inspect.getsource(model.forward)


def test_a_failure_leaves_the_folder_as_it_was(tmp_path):
    model, _ = CASES["their_one_hot_embedding"]()
    before = roundtrip.to_source(model, tmp_path).read_text()
    with pytest.raises(roundtrip.RoundtripError, match="meta"):
        roundtrip.to_source(model.to("meta"), tmp_path)
    with pytest.raises(roundtrip.RoundtripError, match="cannot write"):
        roundtrip.to_source(CASES["their_one_hot_embedding"]()[0], tmp_path / "model.py")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.py", "weights.safetensors"]
    assert (tmp_path / "model.py").read_text() == before
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_a_frozen_norm_keeps_its_statistics(tmp_path):
    original, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(3, 4)
    model = roundtrip.load(roundtrip.to_onnx(original, x))
    roundtrip.edit.freeze(model, "1")
    assert torch.equal(runpy.run_path(roundtrip.to_source(model, tmp_path))["load"]().train()(x), original(x))
