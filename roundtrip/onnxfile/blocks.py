"""Moving tensors to and from stored bytes a block at a time, so that no weight is ever held twice."""

import ctypes
import mmap
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from roundtrip.onnxfile.dtypes import to_numpy
from roundtrip.onnxfile.progress import progress
from roundtrip.onnxfile.storage import Storage

_DIRECT_BYTES = 16 << 20
# A block that is rearranged should have enough rows to fill cache lines, and still fit in the cache.
_REARRANGED_ROWS, _FEWEST_BYTES, _MOST_BYTES = 128, 256 << 10, 2 << 20
_HUGE_PAGE_BYTES = 2 << 20
_THREADED_BYTES = 8 << 20
_MAX_THREADS = 4


@dataclass
class Transfer:
    """`target`, in row-major order, is to get the bytes that start at `offset`."""

    storage: Storage
    offset: int
    target: torch.Tensor


def stream(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in row-major order."""
    for block in _blocks(tensor.detach()):
        # Gathering a scattered block in its own order first halves the time that transposing it takes.
        dense = block if block.is_contiguous() else block.clone().contiguous()
        yield to_numpy(dense).ravel().view(np.uint8).data


def fill(transfers: Sequence[Transfer]) -> None:
    pieces = []
    for transfer in transfers:
        _ask_for_huge_pages(transfer.target)
        offset = transfer.offset
        for block in _blocks(transfer.target):
            pieces.append(Transfer(transfer.storage, offset, block))
            offset += block.nbytes
    total = sum(piece.target.nbytes for piece in pieces)
    threads = min(torch.get_num_threads(), _MAX_THREADS)
    # A device's current stream belongs to the calling thread.
    if total < _THREADED_BYTES or not all(piece.target.is_cpu for piece in pieces):
        threads = 1
    with progress("Reading", total) as advance, ThreadPoolExecutor(threads) as pool:
        for count in pool.map(_move, pieces) if threads > 1 else map(_move, pieces):
            advance(count)


def _move(piece: Transfer) -> int:
    target = piece.target
    staged = target if target.is_cpu else torch.empty(target.shape, dtype=target.dtype, device="cpu")
    # Through numpy, because each of our threads would start torch's own threads as well.
    array = to_numpy(staged)
    buffer = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
    piece.storage.read_into(buffer.ravel().view(np.uint8).data, piece.offset)
    if buffer is not array:
        array[...] = buffer
    if staged is not target:
        target.copy_(staged)
    return target.nbytes


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if not tensor.is_cpu or tensor.is_contiguous():
        return _split(tensor, _DIRECT_BYTES)
    limit = _REARRANGED_ROWS * tensor.nbytes // len(tensor)
    return _split(tensor, min(max(limit, _FEWEST_BYTES), _MOST_BYTES))


def _split(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """Views of at most `limit` bytes that cover a tensor in row-major order."""
    if tensor.nbytes <= limit:
        yield tensor
    elif rows := limit // (tensor.nbytes // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _split(row, limit)


def _ask_for_huge_pages(tensor: torch.Tensor) -> None:
    """Faulting in small pages takes a third of a read's time. numpy gives this advice too; torch does not."""
    if tensor.is_cpu and tensor.nbytes > _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
