"""Tests for the exact structure that a formula gives a tensor, and that training never leaves.

Each rejects a trained weight after reading a few numbers. None accepts a usual initial value: random
numbers, a single repeated one, or an identity.
"""

import struct
from collections import Counter
from collections.abc import Sequence
from itertools import islice, pairwise

import torch
from torch import Tensor

Row = Sequence[float]
# How many numbers of a row, and how many rows, stand for all.
_SAMPLE = 64
# A random row this long is never symmetric by chance, however coarsely it is rounded.
_LONG = 16
# At most this many boxes share a cell of a detector's grid.
_MOST_ANCHORS = 12


def _noise(row: Row) -> float:
    """How far rounding may have moved these numbers, which may have been stored in 16 bits."""
    largest = max(map(abs, row))
    if not 0 < largest < 6e4:
        return 0
    is_half = all(struct.unpack("e", struct.pack("e", x))[0] == x for x in row[:8])
    return largest * (4e-3 if is_half else 5e-5)


def _varies(row: Row) -> bool:
    return max(row) - min(row) > 4 * _noise(row)


def is_arithmetic(row: Row) -> bool:
    """Evenly spaced, as by `arange`."""
    step, noise = (row[-1] - row[0]) / max(len(row) - 1, 1), _noise(row)
    return (
        len(row) >= 6
        and all(abs(x - row[0] - at * step) <= noise for at, x in enumerate(row))
        and _varies(row)
    )


def is_geometric(row: Row) -> bool:
    """With one ratio throughout, as the frequencies of a position encoding are."""
    if len(row) < 4 or min(row) <= 0:
        return False
    ratios = [b / a for a, b in pairwise(row[:_LONG])]
    return max(ratios) - min(ratios) <= _noise(row) / max(row) * ratios[0] and _varies(row)


def is_monotonic(row: Row) -> bool:
    is_sorted = list(row) in (sorted(row), sorted(row, reverse=True))
    return len(row) >= _LONG and is_sorted and 2 * len(set(row)) > len(row)


def _is_symmetric(row: Row) -> bool:
    """Even or odd about its middle. Zeros at its ends do not count, nor a periodic window's first number."""
    # A few learnt numbers may be close by chance, and rounding keeps equal ones equal.
    noise = _noise(row) if len(row) >= _LONG else 1e-6 * max(map(abs, row))
    places = list(islice((at for at, x in enumerate(row) if abs(x) > noise), 3))
    if len(places) < 3:
        return False
    core = row[places[0] : len(row) - next(at for at, x in enumerate(reversed(row)) if abs(x) > noise)]
    return any(
        all(abs(a - sign * b) <= 2 * noise for a, b in zip(part, reversed(part)))
        for part in ([core, core[1:]] if len(core) >= _LONG else [core])
        for sign in (1, -1)
    )


def _oscillates(row: Row, noise: float) -> bool:
    """Whether it samples one sinusoid, so that each number's neighbours add up to one multiple of it."""
    middle, sums = row[1:-1], [a + b for a, b in zip(row, row[2:])]
    factor = sum(x * y for x, y in zip(middle, sums)) / (sum(x * x for x in middle) or 1)
    factor = max(-2, min(factor, 2))
    return all(abs(y - factor * x) <= noise for x, y in zip(middle, sums))


def is_window(row: Row) -> bool:
    """A whole window of any kind, or part of a raised cosine."""
    if len(row) < _LONG or not min(row) >= -_noise(row) or 4 * len(set(row)) < len(row):
        return False
    if _is_symmetric(row):
        # A gain that has hardly moved from its first value is symmetric to within rounding too.
        return _varies(row)
    coarse = row[:: len(row) // 8]
    steps, noise = [b - a for a, b in pairwise(coarse)], _noise(row)
    return max(steps) - min(steps) > 16 * noise and _oscillates(steps, noise) and max(row) <= 1


def is_filter_bank(weight: Tensor) -> bool:
    """Whether a convolution's filters are symmetric, as those for blurs, edges, wavelets and bands are."""
    filters = weight.flatten(2).flatten(0, 1)
    if filters.shape[1] >= 2 * _LONG and weight.shape[1] == 1:
        # In a constant-Q bank, a window of odd length is half a sample off its carrier's centre.
        rows = filters[:: -(-len(filters) // _LONG)].tolist()
        designed = 4 * sum(map(_is_symmetric, rows)) >= len(rows)
    else:
        if not _is_symmetric(filters[0].tolist()):
            return False
        rows = [row for row in filters[: _SAMPLE * _SAMPLE].tolist() if any(row)]
        designed = all(map(_is_symmetric, rows))
    is_average = weight.shape[1] == 1 and abs(sum(rows[0]) - 1) < 1e-3
    return designed and (is_average or any(_varies([x for x in row if x] or [0]) for row in rows))


def has_waves(matrix: Tensor) -> bool:
    """Whether each column is a sinusoid: a Fourier or cosine basis with any window, or position codes."""
    sample = matrix[:16, :: -(-matrix.shape[1] // _LONG) | 1].tolist()
    # The first row often has a scale of its own, and sines may alternate with cosines.
    for step in (1, 2):
        rows = sample[step : 8 * step : step]
        middle = [row[len(row) // 2] for row in rows]
        if len(rows) < 6 or not _oscillates(middle, 0.1 * max(map(abs, middle))):
            continue
        columns = list(zip(*rows))
        numbers = sorted((x for column in columns for x in column), key=abs, reverse=True)
        noise = _noise(numbers[::7])
        if all(_oscillates(column, noise) for column in columns) and any(
            min(column) < -noise and max(column) > noise and not is_arithmetic(column) for column in columns
        ):
            return True
    return False


def has_bands(matrix: Tensor) -> bool:
    """Whether each row is one positive band, further along than the last, as in a mel filterbank."""
    middle = matrix[len(matrix) // 2, :_SAMPLE].tolist()
    if len(matrix) < 4 or len(middle) < _LONG or min(middle) != 0 or matrix.min() < 0:
        return False
    inside = matrix > 0
    inside = inside[inside.any(1)].to(torch.int8)
    if not len(inside) < inside.sum() <= matrix.numel() / 2:
        return False
    starts, ends = inside.argmax(1), inside.shape[1] - inside.flip(1).argmax(1)
    return bool(
        (ends - starts == inside.sum(1)).all() and (starts.diff() >= 0).all() and starts[-1] > starts[0]
    )


def is_pixel_counts(tensor: Tensor) -> bool:
    """Whether it has only whole and half numbers, as anchors, their centres and their strides have."""
    if any(x * 2 % 1 for x in tensor.flatten()[:8].tolist()):
        return False
    low, high = tensor.aminmax()
    return bool(low >= -0.5 and high > 1 and high > low and not (tensor * 2).frac().any())


def is_switches(tensor: Tensor) -> bool:
    """Whether it has both zeros and ones, and nothing else."""
    if not {*tensor.flatten()[:8].tolist()} <= {0, 1}:
        return False
    return bool(((tensor == 0) | (tensor == 1)).all() and tensor.any() and not tensor.all())


def is_grid(points: Tensor) -> bool:
    """Whether one coordinate of these points stays for a row of cells, or comes back in each cell."""
    for row in points[: 16 * _SAMPLE].T.tolist() if len(points) >= _LONG else ():
        counts = Counter(row)
        if 2 * len(counts) <= len(row) and 2 * max(counts.values()) <= len(row):
            for lag in range(1, _MOST_ANCHORS + 1):
                if 4 * sum(a == b for a, b in zip(row, row[lag:])) >= 3 * (len(row) - 1):
                    return True
    return False
