"""Taking turns at changing the models in a folder."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_threads = threading.Lock()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock is on the folder itself, so it leaves no file behind, and ends with a killed process."""
    with ExitStack() as stack:
        if not _lock_between_processes(folder, stack):
            stack.enter_context(_threads)
        yield


def _lock_between_processes(folder: Path, stack: ExitStack) -> bool:
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):  # Some file systems have no locks.
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Closing would not release it if another thread has forked meanwhile.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            return True
    return False
