"""Every family comes back identical, agrees with onnxruntime at a new size, and has the documented axes."""

import re
from pathlib import Path

import pytest

from tests.models.more_libraries import SWEEP
from tests.models.sweep import check

QUICK = ("torchvision/squeezenet1_1", "transformers/bert", "transformers/gpt2", "transformers/llama")


def documented():
    """The first column of each family's row in the manual."""
    found = {}
    for section in (Path(__file__).parents[2] / "docs/models.md").read_text().split("\n## ")[1:]:
        library = section.partition(":")[0]
        for axes, names in re.findall(r"^\| ([a-z ]+) \| (`.*) \|$", section, re.MULTILINE):
            found |= {f"{library}/{name}": axes for name in re.findall(r"`([\w-]+)`", names)}
    return found


AXES = documented()


def test_the_manual_lists_every_family():
    assert AXES.keys() == SWEEP.keys()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in AXES]
)
def test_family(name):
    pytest.importorskip(name.partition("/")[0])
    assert check(name) == AXES[name]
