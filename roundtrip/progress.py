"""Showing on a terminal that long work goes on, and how far it is."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.1
_DISPLAY = "roundtrip progress"
# One display at a time, however many threads work.
_terminal = threading.Lock()


@dataclass(eq=False)
class _Task:
    verb: str
    total: int | None
    done: int = 0

    def advance(self, count: int) -> None:
        self.done += count


_tasks: list[_Task] = []


@contextmanager
def progress(verb: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function to report finished parts of `total` to. The innermost work is the one shown."""
    task, finished, display = _Task(verb, total), threading.Event(), None
    _tasks.append(task)
    if sys.stderr is not None and sys.stderr.isatty() and _terminal.acquire(False):
        display = threading.Thread(target=_show, name=_DISPLAY, args=(finished,), daemon=True)
        display.start()
    try:
        yield task.advance
    finally:
        _tasks.remove(task)
        if display:
            finished.set()
            display.join()
            _terminal.release()


def is_alone() -> bool:
    """Whether no other thread runs, apart from the one that shows progress."""
    return sum(thread.name != _DISPLAY for thread in threading.enumerate()) == 1


def _show(finished: threading.Event) -> None:
    """By hand: importing rich draws a random number, which tracing would take for the model's."""
    started, width = time.monotonic(), 0
    while not finished.wait(_REFRESH_SECONDS if width else _QUIET_SECONDS):
        for task in _tasks[-1:]:
            share = f" {task.done / task.total:.0%}" if task.total else ""
            line = f"{task.verb}{share} ({time.monotonic() - started:.0f} s)"
            print(f"\r{line:{(width := max(width, len(line)))}}", end="", file=sys.stderr, flush=True)
    if width:
        print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)
