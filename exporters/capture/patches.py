"""What is replaced while a model is traced. Other threads get the original behaviour throughout."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from roundtrip.progress import is_alone

# One trace at a time, so that replacements are undone in the order that they were made.
LOCK = threading.RLock()

_NOT_DRAWS = ("seed", "getstate", "setstate", "get_state", "set_state")
_DRAWS = [
    (home, name)
    for home in (random, np.random)
    for name in home.__all__
    if name not in _NOT_DRAWS and not isinstance(getattr(home, name), type)
]
_DRAW_IDS = {id(getattr(home, name)) for home, name in _DRAWS}


@contextmanager
def redirect(home: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of a function to `replacement`."""
    original, thread = getattr(home, name), threading.get_ident()

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(home, name, choose)
    try:
        yield
    finally:
        setattr(home, name, original)
        # A module that was imported meanwhile may hold on to `choose`.
        replacement = original


@contextmanager
def no_outside_chance(refuse: Callable[..., Any], namespaces: dict[int, dict[str, Any]]) -> Iterator[None]:
    """Python's and numpy's random numbers would be baked in as constants.

    By the end, `namespaces` has the globals of the traced code.
    """
    with ExitStack() as stack:
        for home, name in _DRAWS:
            stack.enter_context(redirect(home, name, refuse))
        python, numpy = random.getstate(), np.random.get_state()
        yield
        # `from random import random` goes round the redirects.
        has_drawn = random.getstate() != python or not all(map(np.array_equal, np.random.get_state(), numpy))
        if has_drawn and is_alone():
            random.setstate(python)
            np.random.set_state(numpy)
            refuse()
        # The draw may have been another thread's, unless this code has such a function.
        if has_drawn and any(
            id(item) in _DRAW_IDS for names in namespaces.values() for item in [*names.values()]
        ):
            refuse()


@contextmanager
def telling_if_exporting(answer: Callable[[], bool]) -> Iterator[None]:
    """Libraries keep paths for torch's own exporter, and ask whether to take them."""
    with redirect(torch.compiler, "is_exporting", answer), redirect(torch.compiler, "is_compiling", answer):
        yield
