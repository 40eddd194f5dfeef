"""Getting the memory behind fresh tensors at once, since faulting it in is over half of a large read."""

import ctypes
import mmap
import time
from functools import cache
from typing import Any

import torch

_HUGE_BYTES = 2 << 20
_FEWEST_BYTES = 64 << 10
# About twice what the same bytes cost in small pages.
_SLOW_SECONDS = 0.001
# Linux's advice to fault a range in as if it were written, which changes no value.
_POPULATE_WRITE = 23


class Pages:
    """A virtual machine hands idle huge pages back to its host, and getting one again costs several times
    more than small pages do. So one page of each tensor is timed, and the first slow one ends the asking.
    """

    def __init__(self) -> None:
        self._huge = True

    def claim(self, tensor: torch.Tensor) -> None:
        if not hasattr(mmap, "MADV_HUGEPAGE") or tensor.nbytes < _FEWEST_BYTES:
            return
        start, length = tensor.data_ptr(), tensor.nbytes
        if not tensor.is_contiguous():
            start, length = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        skip = -start % _HUGE_BYTES
        if self._huge and length - skip >= _HUGE_BYTES:
            _advise(start + skip, _HUGE_BYTES, mmap.MADV_HUGEPAGE)
            began = time.thread_time()
            _advise(start + skip, 1, _POPULATE_WRITE)
            if time.thread_time() - began > _SLOW_SECONDS:
                self._huge = False
            else:
                _advise(start + skip, length - skip, mmap.MADV_HUGEPAGE)
        _advise(start, length, _POPULATE_WRITE)


def _advise(start: int, length: int, advice: int) -> None:
    before = start % mmap.PAGESIZE
    _madvise()(ctypes.c_void_p(start - before), ctypes.c_size_t(length + before), advice)


@cache
def _madvise() -> Any:
    return ctypes.CDLL(None).madvise
