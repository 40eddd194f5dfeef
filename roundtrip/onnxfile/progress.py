"""A progress bar for long reads and writes."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from roundtrip.printing import progress_console

_QUIET_SECONDS = 1.0
# One bar at a time, however many threads read and write.
_terminal = threading.Lock()


@contextmanager
def progress(verb: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to report finished bytes to. A bar appears on a terminal, once the work takes long."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda count: None
        return
    started, done = time.monotonic(), 0
    show: Callable[[int], None] | None = None

    def advance(count: int) -> None:
        nonlocal done, show
        done += count
        if show:
            show(done)
        elif time.monotonic() - started >= _QUIET_SECONDS and _terminal.acquire(False):
            stack.callback(_terminal.release)
            show = stack.enter_context(_bar(verb, done, total_bytes))

    with ExitStack() as stack:
        yield advance


@contextmanager
def _bar(verb: str, done: int, total: int) -> Iterator[Callable[[int], None]]:
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = verb, BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=progress_console(), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(verb, total=total, completed=done)
        yield lambda done: bar.update(task, completed=done)
