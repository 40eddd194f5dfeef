"""Reading a tensor's bytes from memory, from the model's file or from an external data file."""

import io
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from roundtrip.errors import FileError
from roundtrip.onnx.io.wire_format import Buffer


@dataclass
class InMemory:
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    @contextmanager
    def mapped(self) -> Iterator[Buffer]:
        yield self.data

    def read_into(self, target: memoryview, offset: int) -> None:
        target[:] = memoryview(self.data)[offset : offset + len(target)]


@dataclass
class OpenFile:
    """A file that stays open, so that a save over its path cannot mix two models."""

    file: IO[bytes] | io.FileIO
    size: int
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def mapped(self) -> Iterator[Buffer]:
        with mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data

    def read_into(self, target: memoryview, offset: int) -> None:
        while target:
            count = self._read_some(target, offset)
            if not count:
                raise FileError(f"{self.file.name!r} became shorter while it was being read. Load it again.")
            target, offset = target[count:], offset + count

    def _read_some(self, target: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.file.fileno(), [target], offset)
        with self._lock, io.FileIO(self.file.fileno(), closefd=False) as file:  # Windows
            file.seek(offset)
            return file.readinto(target) or 0


@dataclass
class DataFile:
    """External data. It is opened for each read, because a model can have thousands of such files."""

    path: Path
    status: os.stat_result

    @property
    def size(self) -> int:
        return self.status.st_size

    def read_into(self, target: memoryview, offset: int) -> None:
        with io.FileIO(self.path) as file:
            check_unchanged(self.path, self.status, os.fstat(file.fileno()))
            OpenFile(file, self.size).read_into(target, offset)


def check_unchanged(path: Path, before: os.stat_result, now: os.stat_result) -> None:
    # A new file can get the inode of one that was deleted.
    if not os.path.samestat(before, now) or before.st_mtime_ns != now.st_mtime_ns:
        raise FileError(f"{str(path)!r} was replaced while it was being read. Load it again.")


Storage = InMemory | OpenFile | DataFile
