"""Replacing a file atomically, and locking a folder against other saves."""

import os
import secrets
import shutil
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO


@dataclass
class StagedFile:
    """A hidden file that is to become `model`, or its external data."""

    model: Path
    path: Path
    file: IO[bytes]

    def finish(self) -> None:
        if not self.file.closed and self.model.exists():
            # The old model must not go before the new one is on the disk.
            self.file.flush()
            os.fsync(self.file.fileno())
        self.file.close()

    def publish(self, path: Path) -> None:
        self.finish()
        os.replace(self.path, path)

    def publish_copy(self, path: Path) -> None:
        """A hard link would not do: onnx refuses data that has two names."""
        self.finish()
        with staged_beside(self.model) as copy, self.path.open("rb") as source:
            shutil.copyfileobj(source, copy.file)
            copy.publish(path)


@contextmanager
def staged_beside(model: Path) -> Iterator[StagedFile]:
    """The staged file has the permissions of the model that it replaces, and is removed unless published."""
    path = model.with_name(f".{model.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        with path.open("xb") as file:
            # Some file systems have no permissions, and only root can give a file away.
            with suppress(OSError):
                shutil.copymode(model, path)
                if hasattr(os, "chown"):
                    old = model.stat()
                    os.chown(path, -1, old.st_gid)
                    os.chown(path, old.st_uid, -1)
            yield StagedFile(model, path, file)
    finally:
        path.unlink(missing_ok=True)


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
            # If an interrupt keeps the stack from unwinding, the lock still goes when the stack is freed.
            stack.callback(weakref.finalize(stack, os.close, descriptor))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Closing would not release it if another thread has forked meanwhile.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            return True
    return False
