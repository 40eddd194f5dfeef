"""Moving tensors to and from stored bytes a block at a time, so that no weight is ever held twice."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from roundtrip.onnxfile.progress import progress
from roundtrip.onnxfile.storage import Storage

# A block that has to be rearranged should stay in the processor's cache meanwhile.
_REARRANGED_BYTES = 1 << 20
_DIRECT_BYTES = 16 << 20
_THREADED_BYTES = 8 << 20
_MAX_THREADS = 4


@dataclass
class Transfer:
    """`target`, in row-major order, is to get the bytes that start at `offset`."""

    storage: Storage
    offset: int
    target: torch.Tensor


def _is_direct(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous()


def _split(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """Views of at most `limit` bytes that cover a tensor in row-major order."""
    if tensor.nbytes <= limit:
        yield tensor
    elif rows := limit // (tensor.nbytes // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _split(row, limit)


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    rearranged = tensor.is_cpu and not tensor.is_contiguous()
    return _split(tensor, _REARRANGED_BYTES if rearranged else _DIRECT_BYTES)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def stream(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in row-major order."""
    if tensor.numel():
        for block in _blocks(tensor.detach()):
            yield _bytes_of(block.resolve_conj().resolve_neg().contiguous().cpu())


def fill(transfers: Sequence[Transfer]) -> None:
    pieces = []
    for transfer in transfers:
        offset = transfer.offset
        for block in _blocks(transfer.target):
            pieces.append(Transfer(transfer.storage, offset, block))
            offset += block.nbytes
    total = sum(piece.target.nbytes for piece in pieces)
    inference = torch.is_inference_mode_enabled()

    def move(piece: Transfer) -> int:
        target = piece.target
        with torch.inference_mode(inference):
            buffer = (
                target if _is_direct(target) else torch.empty(target.shape, dtype=target.dtype, device="cpu")
            )
            piece.storage.read_into(_bytes_of(buffer), piece.offset)
            if buffer is not target:
                target.copy_(buffer)
        return target.nbytes

    threads = min(torch.get_num_threads(), _MAX_THREADS) if total > _THREADED_BYTES else 1
    with progress("Reading", total) as advance, ThreadPoolExecutor(threads) as pool:
        for count in (pool.map if threads > 1 else map)(move, pieces):
            advance(count)
