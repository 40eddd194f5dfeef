"""Huge pages for fresh tensors, since faulting in small ones is up to half of a large read."""

import ctypes
import mmap
import time
from collections.abc import Iterable

import torch

_HUGE_BYTES = 2 << 20
# About twice what the same bytes cost in small pages.
_SLOW_SECONDS = 0.001


def ask_for_huge_pages(tensors: Iterable[torch.Tensor]) -> None:
    """The tensors' values are to be overwritten.

    A virtual machine hands idle huge pages back to its host, and getting one again costs several times more
    than small pages do. So one page of each tensor is timed, and the first slow one ends the asking.
    """
    for tensor in tensors if hasattr(mmap, "MADV_HUGEPAGE") else ():
        if not tensor.is_cpu or tensor.nbytes < _HUGE_BYTES:
            continue
        storage = tensor.untyped_storage()
        skip = -storage.data_ptr() % _HUGE_BYTES
        start, length = storage.data_ptr() + skip, tensor.nbytes - skip
        # Only a tensor that has its storage to itself is certain to be overwritten there.
        if storage.nbytes() != tensor.nbytes or length < _HUGE_BYTES:
            continue
        _advise(start, _HUGE_BYTES)
        began = time.thread_time()
        ctypes.memset(start, 0, 1)
        if time.thread_time() - began > _SLOW_SECONDS:
            return
        _advise(start, length)


def _advise(start: int, length: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
