"""Finding randomness that a file cannot keep: rarer draws outside torch, and seeds that `forward` sets."""

import gc
import pickle
import random
import sys
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from roundtrip.nn.draws import DRAWS, HOMES
from roundtrip.progress import is_alone
from roundtrip.tracer.model_state import GENERATORS, ModelState, is_library, names_in
from roundtrip.tracer.undo import on_exit, redirect

# These Python modules act as global generators themselves.
_SHARED: tuple[Any, ...] = (random, np.random)
_GLOBAL = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
# Code that mentions one of these may get other numbers in each call, with no state for us to watch.
_FRESH_SOURCES = frozenset(
    {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "secrets", "time", "perf_counter"}
)


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):
        return b""
    return pickle.dumps(generator.getstate() if hasattr(generator, "getstate") else generator.get_state())


def _set_state(generator: Any, state: bytes) -> None:
    if _state_of(generator) == state:
        return
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(pickle.loads(state))


class Generators:
    """The generators that a model can draw from, which are put back when the run ends.

    While other threads run, the global ones are put back only if the model is found to have used them.
    """

    def __init__(self, state: ModelState) -> None:
        own = [generator for generator in state.generators if all(generator is not g for g in _GLOBAL)]
        self._is_alone = is_alone()
        self._watched = [*_SHARED, *own]
        self._start = self._states()
        self._torch = _state_of(torch.default_generator)
        self._suspects = {function.__code__ for function in state.functions if _may_draw(function)}
        for generator, start in zip(self._watched, self._start):
            if self._is_alone or generator not in _SHARED:
                on_exit(partial(_set_state, generator, start))
        if self._is_alone:
            on_exit(partial(_set_state, torch.default_generator, self._torch))
        self._was_seeded = False
        for home in (torch, torch.random):
            redirect(home, "manual_seed", self._seed)

    def may_have_drawn(self) -> bool:
        return self._has_moved(self._start, self._states(), bool(self._suspects))

    def was_seeded(self) -> bool:
        """Whether the model has set the state of torch's generator. No run draws from that one."""
        return self._was_seeded or (self._is_alone and _state_of(torch.default_generator) != self._torch)

    def _seed(self, seed: int) -> torch.Generator:
        self._was_seeded = True
        return torch.Generator().manual_seed(seed)

    def watch_lines(self, report: Callable[[CodeType, int], None]) -> None:
        """Report each line of the model's code that draws. This is slow, so it is for a second run."""
        last: list[Any] = [None, 0, self._start]

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            code, line, before = last
            if self._has_moved(before, now := self._states(), code in self._suspects) and code is not None:
                for generator, start in zip(self._watched, self._start):
                    on_exit(partial(_set_state, generator, start))
                report(code, line)
            running: FrameType | None = frame.f_back if event == "return" else frame
            while running and running.f_trace is not on_line:
                running = running.f_back
            last[:] = (running.f_code, running.f_lineno, now) if running else (None, 0, now)
            return on_line

        def on_call(frame: FrameType, event: str, _: Any) -> Any:
            return None if is_library(frame.f_globals.get("__name__")) else on_line

        on_exit(partial(sys.settrace, sys.gettrace()))
        sys.settrace(on_call)

    def _states(self) -> list[bytes]:
        return list(map(_state_of, self._watched))

    def _has_moved(self, before: list[bytes], now: list[bytes], is_suspect: bool) -> bool:
        first = 0 if self._is_alone or is_suspect else len(_SHARED)
        return before[first:] != now[first:]


def draw_privately(seed: int = 0) -> None:
    """Each real run gets the same numbers from the draws that a file keeps, whatever other threads draw."""
    private = {"random": random.Random(seed), "numpy": np.random.RandomState(seed)}
    for name in (*DRAWS, "numpy.rand", "numpy.randn"):
        home, _, function = name.partition(".")
        redirect(HOMES[home], function, getattr(private[home], function))


def _may_draw(function: FunctionType) -> bool:
    """Whether it mentions `random`, or holds one of its functions under another name."""
    names = names_in(function.__code__)
    held = [function.__globals__[name] for name in function.__globals__.keys() & names]
    held += gc.get_referents(*function.__closure__ or ())
    methods = (item for item in held if type(item) in (MethodType, BuiltinMethodType))
    return (
        "random" in names
        or any(item is home for item in held for home in _SHARED)
        or any(isinstance(method.__self__, GENERATORS) for method in methods)
    )


def may_vary(state: ModelState) -> bool:
    """Whether two calls of the model might differ although no generator's state shows it."""
    return any(isinstance(generator, random.SystemRandom) for generator in state.generators) or any(
        not _FRESH_SOURCES.isdisjoint(names_in(function.__code__)) for function in state.functions
    )
