"""Showing on a terminal that long work goes on, and how far it is."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.1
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
        display = threading.Thread(target=_show, args=(finished,), daemon=True)
        display.start()
    try:
        yield task.advance
    finally:
        _tasks.remove(task)
        if display:
            finished.set()
            display.join()
            _terminal.release()


def _show(finished: threading.Event) -> None:
    if finished.wait(_QUIET_SECONDS):
        return
    from rich import progress as bars
    from rich.console import Console

    words = bars.TextColumn("{task.description}", markup=False)
    columns = words, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn()
    console = Console(stderr=True)
    with bars.Progress(
        *columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False
    ) as bar:
        bar.add_task("")
        [row] = bar.tasks
        while not finished.wait(_REFRESH_SECONDS):
            for task in _tasks[-1:]:
                row.description, row.total, row.completed = task.verb, task.total, task.done
            bar.refresh()
