"""Moving tensors to and from stored bytes a block at a time, so that no weight is ever held twice."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from roundtrip.onnxfile.dtypes import to_numpy
from roundtrip.onnxfile.pages import ask_for_huge_pages
from roundtrip.onnxfile.progress import progress
from roundtrip.onnxfile.storage import Storage

_DIRECT_BYTES = 16 << 20
# A block that is rearranged should have enough rows to fill cache lines, and still fit in the cache.
_REARRANGED_ROWS, _FEWEST_BYTES, _MOST_BYTES = 64, 256 << 10, 1 << 20
_CACHE_LINE_BYTES = 64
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
    if not transfers:
        return
    ask_for_huge_pages(transfer.target for transfer in transfers)
    pieces = []
    for transfer in transfers:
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
        array[...] = _staggered(buffer) if buffer.ndim == 2 else buffer
    if staged is not target:
        target.copy_(staged)
    return target.nbytes


def _staggered(matrix: NDArray[Any]) -> NDArray[Any]:
    """Rows of a round length compete for the same cache sets, and transpose several times slower."""
    rows, columns = matrix.shape
    if columns * matrix.itemsize % (8 * _CACHE_LINE_BYTES):
        return matrix
    spaced = np.empty((rows, columns + _CACHE_LINE_BYTES // matrix.itemsize), matrix.dtype)[:, :columns]
    spaced[...] = matrix
    return spaced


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
