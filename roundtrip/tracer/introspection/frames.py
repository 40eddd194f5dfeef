"""Stack inspection: which frame, line and instruction of the model's own code is running."""

import contextlib
import dis
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import lru_cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import sympy
import torch

# In a checkout, importers/ and exporters/ are outside the package's own folder.
_OWN_FOLDERS = [
    folder
    for package in ("roundtrip", "roundtrip.importers", "roundtrip.exporters")
    for folder in import_module(package).__path__
]
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (*torch.__path__, *sympy.__path__, *_OWN_FOLDERS))
_MACHINERY = (f"{Path(__file__).parents[1]}{os.sep}", torch.overrides.__file__, inspect.getfile(torch.Tensor))
# One instruction of the model's code.
Place = tuple[CodeType, int]


def is_own(frame: FrameType) -> bool:
    return is_own_file(frame.f_code.co_filename)


@lru_cache(maxsize=4096)
def is_own_file(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and file != contextlib.__file__


def own_frame() -> FrameType:
    """The innermost frame that is neither torch's nor ours."""
    frame = sys._getframe(1)
    while not is_own_file(frame.f_code.co_filename) and (outer := frame.f_back):
        frame = outer
    return frame


def asking_frame() -> FrameType:
    """The innermost frame that is not part of tracing. It may be in a library of torch's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_MACHINERY):
        frame = frame.f_back
    return frame


def keeps_conditions(frame: FrameType) -> bool:
    """Whether this code hands its comparisons of sizes to calls that can record them."""
    return not {"cond", "while_loop", "loop", "require"}.isdisjoint(frame.f_code.co_names) or (
        frame.f_globals.get("__name__") == "roundtrip.generated"
    )


def raised_on_purpose(error: BaseException | None) -> bool:
    """Whether it comes from a `raise` or an `assert`, rather than from an accident on the way."""
    last = error.__traceback__ if error else None
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


@lru_cache(maxsize=256)
def called_names(code: CodeType) -> set[str]:
    """The global names that it calls, or calls an attribute of. `dtype=float` is no call."""
    steps = pairwise(dis.get_instructions(code))
    return {
        now.argval
        for now, then in steps
        if now.opname == "LOAD_GLOBAL" and ((now.arg or 0) & 1 or then.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    }


def running_operator(frame: FrameType) -> str:
    """The operator that the running instruction applies, such as `%` or `[]`, if it is one."""
    for step in dis.get_instructions(frame.f_code):
        if step.offset == frame.f_lasti:
            return step.argrepr if step.opname == "BINARY_OP" else "[]" if "_SUBSCR" in step.opname else ""
    return ""


def line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def last_own_line(error: BaseException) -> str:
    """Where in the model's own code an error came from."""
    places = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_own(frame)]
    return f"{places[-1][0].f_code.co_filename}:{places[-1][1]}" if places else ""


def quote(line: str) -> str:
    """ "file:line", and the code that stands there."""
    file, _, number = line.rpartition(":")
    text = linecache.getline(file, int(number)).strip() if number.isdigit() else ""
    return f"  {line}\n    {text}".rstrip()


def is_importing() -> bool:
    """Whether the model's code has set off an import, which is still running."""
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in model_frames())


def model_frames() -> Iterator[FrameType]:
    """From the innermost frame out to the one that started the run."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not call_model.__code__:
        yield frame
        frame = frame.f_back


def call_model(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Marks where `model_frames` ends."""
    return function(*args, **kwargs)


def spells(frame: FrameType, dtype: torch.dtype) -> bool:
    """Whether the running call names this dtype, as in `x.to(torch.float32)`."""
    return dtype in _named_dtypes(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=4096)
def _named_dtypes(code: CodeType, offset: int) -> set[Any]:
    first, last, start, end = list(code.co_positions())[offset // 2]
    return {
        vars(torch)[name]
        for name, line, column in _dtype_mentions(code)
        if None in (first, start) or (first, start) <= (line, column) <= (last, end)
    }


@lru_cache(maxsize=256)
def _dtype_mentions(code: CodeType) -> list[tuple[str, Any, Any]]:
    return [
        (now.argval, now.positions.lineno, now.positions.col_offset)
        for before, now in pairwise(dis.get_instructions(code))
        if before.argval == "torch"
        and now.positions
        and type(vars(torch).get(str(now.argval))) is torch.dtype
    ]
