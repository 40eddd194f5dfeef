"""Long work shows on a terminal, and nowhere else."""

import io
import sys
import threading
import time

import pytest
import torch
from torch import nn

import roundtrip
from roundtrip import progress
from roundtrip.onnx.io.storage import InMemory


@pytest.fixture
def screen(monkeypatch):
    """Call it to put a terminal in place of standard error, which pytest resets after fixtures."""
    shown = io.StringIO()
    shown.isatty = lambda: True
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    return lambda: monkeypatch.setattr(sys, "stderr", shown) or shown


def wait_for(word, shown):
    deadline = time.monotonic() + 30
    while word not in shown.getvalue():
        assert time.monotonic() < deadline, f"{word} was never shown"
        time.sleep(0.01)


def test_a_save_shows_its_tracing_and_its_writing(screen):
    shown, threads = screen(), threading.active_count()

    def slow(x):
        wait_for("Saving", shown)
        return x + 1

    class SlowFile(io.BytesIO):
        def write(self, data):
            wait_for("Writing", shown)
            return super().write(data)

    roundtrip.save(slow, SlowFile(), shapes=[(2,)])
    assert "%" in shown.getvalue() and threading.active_count() == threads


def test_a_load_shows_its_reading(screen, monkeypatch):
    proto, read_into = roundtrip.to_onnx(nn.Linear(32, 32), torch.ones(2, 32)), InMemory.read_into
    shown = screen()
    monkeypatch.setattr(InMemory, "read_into", lambda *args: wait_for("Reading", shown) or read_into(*args))
    roundtrip.load(proto)
    assert "Reading" in shown.getvalue()


def test_nothing_is_shown_elsewhere(screen):
    shown = screen()
    shown.isatty = lambda: False
    with progress.progress("Working"):
        time.sleep(0.3)
    assert shown.getvalue() == ""
