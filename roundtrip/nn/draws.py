"""Random numbers from the global generators of Python and NumPy, for a model whose author drew from those."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import wrap_torch_function

from roundtrip.errors import CallError

HOMES: dict[str, Any] = {"random": random, "numpy": np.random}
# The parameters of each function with their defaults, None for a required one.
DRAWS: dict[str, dict[str, float | None]] = {
    "random.random": {},
    "random.uniform": {"a": None, "b": None},
    "random.randint": {"a": None, "b": None},
    "random.gauss": {"mu": 0.0, "sigma": 1.0},
    "numpy.random": {},
    "numpy.standard_normal": {},
    "numpy.uniform": {"low": 0.0, "high": 1.0},
    "numpy.normal": {"loc": 0.0, "scale": 1.0},
    "numpy.randint": {"low": None, "high": None},
    "numpy.binomial": {"n": None, "p": None},
    "numpy.beta": {"a": None, "b": None},
}


def dtype_of(name: str) -> torch.dtype:
    return torch.int64 if name.endswith(("randint", "binomial")) else torch.float64


@wrap_torch_function(lambda name, parameters, size=None: (name,))
def global_random(name: str, parameters: Sequence[float], size: Sequence[int] | None = None) -> torch.Tensor:
    """What a function of `random` or `numpy.random` draws, as a tensor. Only NumPy's take a size.

    >>> from roundtrip.nn.functional import global_random
    >>> global_random("random.randint", (3, 3))
    tensor(3)
    """
    if name not in DRAWS:
        raise CallError(f"{name!r} is none of the draws that a model may make: {', '.join(DRAWS)}.")
    home, _, function = name.partition(".")
    drawn = getattr(HOMES[home], function)(*parameters, **({} if size is None else {"size": size}))
    return torch.as_tensor(drawn, dtype=dtype_of(name), device="cpu")
