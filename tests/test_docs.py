"""Every Python block of the manual, and every example in a docstring, runs."""

import doctest
import importlib
import re
import runpy
from pathlib import Path

import pytest
import torch

import roundtrip

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SOURCES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts)
    .removeprefix("roundtrip.")
    .removesuffix(".__init__")
    for folder in ("roundtrip", "importers", "exporters")
    for file in sorted((ROOT / folder).rglob("*.py"))
    if ">>> " in file.read_text()
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, online):
    """A block that needs the network is fenced as `python download`."""
    text = PAGES[page].read_text()
    for found in re.finditer(r"^```python( download)?\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if online or not found[1]:
            yield "\n" * text.count("\n", 0, found.start(2)) + found[2]


@pytest.mark.parametrize(
    ("page", "online"),
    [(page, False) for page in PAGES if any(blocks(page, False))]
    + [
        pytest.param(page, True, marks=pytest.mark.download)
        for page in PAGES
        if "```python download" in PAGES[page].read_text()
    ],
)
@pytest.mark.filterwarnings("ignore:axis .* is fixed")
def test_page(page, online):
    namespace = {"__name__": "__main__"}
    for block in blocks(page, online):
        exec(compile(block, PAGES[page], "exec"), namespace)


@pytest.mark.parametrize("name", SOURCES)
def test_docstrings(name):
    names = {"torch": torch, "nn": torch.nn, "roundtrip": roundtrip, "edit": roundtrip.edit}
    module = importlib.import_module(f"roundtrip.{name}")
    result = doctest.testmod(
        module, extraglobs=names, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", re.sub(r"(?s)```.*?```", "", PAGES[page].read_text())
    )
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_the_readmes_first_command(capsys):
    runpy.run_path(ROOT / "examples" / "round_trip.py")
    printed = capsys.readouterr().out
    assert "original: []" in printed
    assert "new size: True" in printed
