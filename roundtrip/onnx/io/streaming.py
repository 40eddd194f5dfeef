"""Moving tensors to and from stored bytes a block at a time, so that no weight is ever held twice."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from roundtrip.onnx.dtypes import to_numpy
from roundtrip.onnx.io.prefault import Pages
from roundtrip.onnx.io.storage import Storage
from roundtrip.progress import progress

_DIRECT_BYTES = 8 << 20
# A block that is rearranged should have enough rows to fill cache lines, and still fit in the cache.
_REARRANGED_ROWS, _FEWEST_BYTES, _MOST_BYTES = 64, 256 << 10, 1 << 20
_CACHE_LINE_BYTES = 64
# Handing a thread less than this at a time costs more than it saves.
_BATCH_BYTES = 2 << 20
_MAX_THREADS = 4

Array = TypeVar("Array", torch.Tensor, NDArray[Any])


@dataclass
class Transfer:
    """`target`, in row-major order, is to get the bytes that start at `offset`."""

    storage: Storage
    offset: int
    target: torch.Tensor


def stream(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in row-major order."""
    tensor = tensor.detach()
    for block in _split(tensor, _DIRECT_BYTES) if _is_direct(tensor) else _rearranged_blocks(tensor):
        # Gathering a scattered block in its own order first halves the time that transposing it takes.
        dense = block if block.is_contiguous() else block.clone().contiguous()
        yield to_numpy(dense).ravel().view(np.uint8).data


def fill(transfers: Sequence[Transfer]) -> None:
    batches, pages = list(_batches(transfers)), Pages()

    def move(batch: list[Transfer]) -> int:
        return sum([_move(piece, pages) for piece in batch])

    # A device's current stream belongs to the calling thread.
    on_cpu = all(transfer.target.is_cpu for transfer in transfers)
    threads = min(torch.get_num_threads(), _MAX_THREADS, len(batches) // 2) if on_cpu else 1
    with progress("Reading", sum(item.target.nbytes for item in transfers)) as advance, ExitStack() as stack:
        mapped = stack.enter_context(ThreadPoolExecutor(threads)).map if threads > 1 else map
        for count in mapped(move, batches):
            advance(count)


def _batches(transfers: Sequence[Transfer]) -> Iterator[list[Transfer]]:
    batch, size = [], 0
    for transfer in transfers:
        offset, target = transfer.offset, transfer.target
        # Each part of a rearranged tensor touches all of its pages, so one thread takes it whole.
        for piece in _split(target, _DIRECT_BYTES) if _is_direct(target) else [target]:
            batch.append(Transfer(transfer.storage, offset, piece))
            offset, size = offset + piece.nbytes, size + piece.nbytes
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    yield batch


def _move(piece: Transfer, pages: Pages) -> int:
    target, offset = piece.target, piece.offset
    staged = target if target.is_cpu else torch.empty(target.shape, dtype=target.dtype, device="cpu")
    pages.claim(staged)
    # Through numpy, because each of our threads would start torch's own threads as well.
    array = to_numpy(staged)
    for block in [array] if array.flags.c_contiguous else _rearranged_blocks(array):
        buffer = block if block.flags.c_contiguous else np.empty(block.shape, block.dtype)
        piece.storage.read_into(buffer.ravel().view(np.uint8).data, offset)
        if buffer is not block:
            block[...] = _staggered(buffer) if buffer.ndim == 2 else buffer
        offset += block.nbytes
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


def _is_direct(tensor: torch.Tensor) -> bool:
    """Whether it moves without our rearranging it. Another device does that itself."""
    return not tensor.is_cpu or tensor.is_contiguous()


def _rearranged_blocks(array: Array) -> Iterator[Array]:
    limit = _REARRANGED_ROWS * array.nbytes // len(array)
    return _split(array, min(max(limit, _FEWEST_BYTES), _MOST_BYTES))


def _split(array: Array, limit: int) -> Iterator[Array]:
    """Views of at most `limit` bytes that cover an array in row-major order."""
    if array.nbytes <= limit:
        yield array
    elif rows := limit // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in array:
            yield from _split(row, limit)
