"""Runs torch's own exporter on one call.

It changes settings of the whole process while it works: oneDNN, `is_compiling`, warnings and logging. So
where other threads are running, it works in a helper process.
"""

import atexit
import contextlib
import io
import logging
import os
import pickle
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import onnx
import torch

from roundtrip.ir import functions
from roundtrip.ir.graph import Tree, leaves, map_tree

_LOCK = threading.Lock()


@dataclass(frozen=True)
class Input:
    """A tensor with its example's sizes and its dynamic axes or, with no dtype, a symbolic size."""

    dtype: torch.dtype | None
    sizes: tuple[int, ...]
    dynamic: tuple[int, ...]


@dataclass(frozen=True)
class ExportRequest:
    target: str
    # The arguments as text, which can be hashed.
    text: str
    arguments: Tree = field(compare=False)
    # The position of the input that it writes.
    writes: int | None
    opset: int


@lru_cache(256)
def export(call: ExportRequest) -> onnx.ModelProto | str:
    """The model, or why there is none."""
    with _LOCK:
        if threading.active_count() > 1 and sys.executable and not getattr(sys, "frozen", False):
            with contextlib.suppress(OSError, EOFError):
                return _ask_helper(call)
        return _export_here(call)


def serve() -> None:
    """Answer the parent's calls until it closes the pipe."""
    with os.fdopen(os.dup(1), "wb") as answers, contextlib.suppress(EOFError):
        os.dup2(2, 1)
        while True:
            pickle.dump(_export_here(pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


def _ask_helper(call: ExportRequest) -> onnx.ModelProto | str:
    helper = _helper(os.getpid())
    assert helper.stdin and helper.stdout
    try:
        helper.stdin.write(pickle.dumps(call))
        helper.stdin.flush()
        answer: onnx.ModelProto | str = pickle.load(helper.stdout)
    except BaseException:
        # A late answer would be taken for that to the next call.
        _stop(helper)
        _helper.cache_clear()
        raise
    return answer


@cache
def _helper(parent: int) -> "subprocess.Popen[bytes]":
    """One for each process, since a forked child must not share its parent's."""
    helper = subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )
    atexit.register(lambda: _stop(helper) if os.getpid() == parent else None)
    return helper


def _stop(helper: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), helper:
        helper.kill()


def _export_here(call: ExportRequest) -> onnx.ModelProto | str:
    function: Any = functions.resolve(call.target)

    class Alone(torch.nn.Module):
        def forward(self, inputs: list[Any]) -> Any:
            inputs = [x.clone() if index == call.writes else x for index, x in enumerate(inputs)]
            rest = iter(inputs)
            args, kwargs = map_tree(lambda leaf: next(rest) if type(leaf) is Input else leaf, call.arguments)
            result = function(*args, **kwargs)
            results = [result if call.writes is None else inputs[call.writes]]
            return [x for x in (result if isinstance(result, tuple | list) else results) if x is not None]

    inputs = leaves(call.arguments, Input)
    example = [torch.empty(x.sizes, dtype=x.dtype, device="cpu") if x.dtype else x.sizes[0] for x in inputs]
    dynamic = torch.export.Dim.DYNAMIC
    shapes = [dict.fromkeys(x.dynamic, dynamic) if x.dtype else dynamic for x in inputs]
    try:
        with _quiet():
            exported = torch.export.export(Alone(), (example,), dynamic_shapes=(shapes,), strict=False)
            program = torch.onnx.export(exported, dynamo=True, opset_version=call.opset, verbose=False)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        return str(cause).strip().partition("\n")[0][:300].rstrip(".")
    assert program
    return program.model_proto


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
