"""Undoing temporary changes to the user's model and to libraries, also when Ctrl-C cuts in."""

import functools
import threading
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

from torch.overrides import TorchFunctionMode

from roundtrip import _torch
from roundtrip.tracer.introspection import torch_state

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# One thread at a time makes changes, so they are undone in the order that they were made.
LOCK = threading.RLock()
MISSING: Any = object()

_actions: list[Callable[[], object]] = []


def on_exit(action: Callable[[], object]) -> None:
    """Run `action` when the innermost `@undoes` function ends.

    Call this before making the change. An action that is interrupted runs again, so it has to be idempotent.
    """
    _actions.append(action)


def undoes(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Whatever the function passes to `on_exit` is undone, and torch's state for this thread is restored."""

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with LOCK, _torch.PreserveDispatchKeyGuard():
            depth = len(_actions)
            try:
                try:
                    on_exit(torch_state.thread_state_restorer())
                    return function(*args, **kwargs)
                except KeyboardInterrupt as interrupt:
                    # A generator that it has left suspended would run its `finally` whenever the traceback
                    # goes. One of torch's then puts a function mode back on the stack.
                    traceback.clear_frames(interrupt.__traceback__)
                    raise
                finally:
                    _unwind(depth)
            finally:
                # An interrupt may have landed in the first attempt.
                _unwind(depth)

    return wrapper


def _unwind(depth: int) -> None:
    while len(_actions) > depth:
        _actions[-1]()
        _actions.pop()


class FunctionMode(TorchFunctionMode):
    """Enter it inside an `@undoes` function. If an interrupt leaves it on torch's stack, it does nothing."""

    is_on = False

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(func, args, kwargs or {}) if self.is_on else func(*args, **(kwargs or {}))

    def __enter__(self) -> Self:
        if not self.is_on:
            on_exit(functools.partial(setattr, self, "is_on", False))
            self.is_on = True
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        # torch may have set the mode aside just then. Failing to pop it would swallow the interrupt.
        if not isinstance(error, KeyboardInterrupt):
            super().__exit__(kind, error, trace)  # type: ignore[no-untyped-call]


def stored(home: Any, key: Any) -> Any:
    """What a dict, or an object itself and not its class, holds under a key."""
    return (home if isinstance(home, dict) else vars(home)).get(key, MISSING)


def store(home: Any, key: Any, item: Any) -> None:
    if item is not MISSING:
        (type(home).__setitem__ if isinstance(home, dict) else setattr)(home, key, item)
    elif stored(home, key) is not MISSING:
        (type(home).__delitem__ if isinstance(home, dict) else delattr)(home, key)


def override(home: Any, key: str, item: Any) -> None:
    """Set an entry of a dict, or an attribute of a class or a Python module, for the time being."""
    on_exit(functools.partial(store, home, key, stored(home, key)))
    store(home, key, item)


def redirect(home: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Send this thread's calls of a function to `replacement`. Other threads get the original."""
    original, threads = getattr(home, name), [threading.get_ident()]

    # Signatures are read from it.
    @functools.wraps(original, updated=())
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() in threads else original)(*args, **kwargs)

    override(home, name, choose)
    # A module that is imported meanwhile may hold on to `choose`.
    on_exit(threads.clear)
