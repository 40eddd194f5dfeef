"""What surrounds the instruction that the model's code is running: a `try`, a `while` or an unpacking."""

import dis
from functools import lru_cache
from itertools import dropwhile, pairwise, takewhile
from types import CodeType, FrameType

from roundtrip.tracer.introspection.frames import is_own, model_frames
from roundtrip.tracer.introspection.liveness import variables

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_FAST", "LOAD_DEREF", "BUILD_TUPLE")
_ENDS = ("STORE_", "POP_", "JUMP", "RETURN_", "FOR_ITER", "YIELD_")
_CHECKS = frozenset({"_assert", "_check", "torch_compilable_check"})
_BUILDS_TEXT = ("FORMAT_", "LOAD_", "BUILD_STRING", "PRECALL")
_CATCH_ALL = frozenset({"Exception", "BaseException"})


def is_caught(*errors: str) -> bool:
    """Whether the model's code would catch an error of one of these names here, and carry on."""
    wanted = _CATCH_ALL.union(errors)
    return any(is_own(frame) and not wanted.isdisjoint(caught_in(frame)) for frame in model_frames())


def caught_in(frame: FrameType) -> frozenset[str]:
    """The names in the `except` clauses around the running instruction, apart from those that raise."""
    return _caught(frame.f_code, frame.f_lasti) if frame.f_code.co_exceptiontable else frozenset()


@lru_cache(maxsize=4096)
def _caught(code: CodeType, offset: int) -> frozenset[str]:
    bytecode = dis.Bytecode(code)
    entries, names, seen = bytecode.exception_entries, set[str](), set[int]()  # type: ignore[attr-defined]
    # Each handler's own code is covered by the next handler further out.
    while (offset := next((e.target for e in entries if e.start <= offset < e.end), -1)) not in {-1, *seen}:
        seen.add(offset)
        first, *rest = _from(code, offset)
        if first.opname == "PUSH_EXC_INFO":
            names |= _clauses(code, rest)
    return frozenset(names)


def _clauses(code: CodeType, handler: list[dis.Instruction]) -> set[str]:
    loads = list(takewhile(lambda step: step.opname in _LOADS, handler))
    rest = handler[len(loads) :]
    is_bare = not loads and rest[0].opname == "POP_TOP"
    if not is_bare and rest[0].opname != "CHECK_EXC_MATCH":
        return set()  # It is a `with` or a `finally`, or the end of the clauses.
    body = takewhile(lambda step: step.opname not in ("POP_EXCEPT", "RERAISE"), rest)
    raises = any(step.opname == "RAISE_VARARGS" for step in body)
    names = set() if raises else {"BaseException"} if is_bare else {str(step.argval) for step in loads}
    return names if is_bare else names | _clauses(code, _from(code, rest[1].argval))


def is_in_while_loop() -> bool:
    return any(is_own(frame) and _in_while(frame.f_code, frame.f_lasti) for frame in model_frames())


@lru_cache(maxsize=4096)
def _in_while(code: CodeType, offset: int) -> bool:
    """Whether a later instruction jumps back to here or before, other than to the head of a `for`."""
    starts = {step.argval for step in _from(code, offset) if "JUMP_BACKWARD" in step.opname}
    return any(start <= offset and _from(code, start)[0].opname != "FOR_ITER" for start in starts)


def is_assertion(frame: FrameType) -> bool:
    """Whether the running comparison only decides whether to raise."""
    return _asserts(frame.f_code, frame.f_lasti)


def is_message(frame: FrameType) -> bool:
    """Whether the text that is being formatted is the last argument of `torch._assert`, and nothing else."""
    return _is_message(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=4096)
def _asserts(code: CodeType, offset: int) -> bool:
    return not _CHECKS.isdisjoint(_names_before(code, offset)) or _may_raise(code, offset, 3)


@lru_cache(maxsize=4096)
def _is_message(code: CodeType, offset: int) -> bool:
    following = [step.opname for step in _from(code, offset)]
    rest = [*dropwhile(lambda name: name.startswith(_BUILDS_TEXT), following)]
    is_last = following[0].startswith("FORMAT_") and rest[:2] == ["CALL", "POP_TOP"]
    return is_last and _names_before(code, offset)[:2] == ["torch", "_assert"]


def _names_before(code: CodeType, offset: int) -> list[str]:
    """The globals and attributes that the running statement has read so far."""
    earlier = [step for step in _instructions(code) if step.offset < offset]
    statement = [*takewhile(lambda step: not step.opname.startswith(_ENDS), reversed(earlier))][::-1]
    return [step.argval for step in statement if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")]


def _may_raise(code: CodeType, offset: int, depth: int) -> bool:
    """Whether the next thing to happen on one side of the tests from here on is a `raise`."""
    following = _from(code, offset)
    for step, after in pairwise([*following, following[-1]]):
        if step.opname == "RAISE_VARARGS":
            return True
        if step.opname.startswith("POP_JUMP"):
            # Only the tests of one condition count, and not an assertion in the body of a branch.
            sides = [_from(code, start)[0] for start in (after.offset, step.argval)]
            return any(
                _may_raise(code, side.offset, depth - 1 if _line(side) == _line(step) else 0)
                for side in (sides if depth else ())
            )
        if step.opname.startswith(_ENDS):
            return False
    return False


def _line(step: dis.Instruction) -> int | None:
    return step.positions.lineno if step.positions else None


@lru_cache(maxsize=1024)
def identity_operands(code: CodeType | None) -> frozenset[str]:
    """The variables that it compares in an `a is b`, other than with a constant."""
    steps = list(dis.get_instructions(code)) if code else []
    return frozenset(
        name
        for first, second, step in zip(steps, steps[1:], steps[2:])
        if step.opname == "IS_OP" and variables(second)
        for name in (*variables(first), *variables(second))
    )


def is_unpacked(frame: FrameType) -> bool:
    """Whether the running call's result goes straight into a fixed number of variables."""
    # Python 3.11 may make a built-in's call one instruction early.
    following = [step.opname for step in _from(frame.f_code, frame.f_lasti + 1)[:2]]
    return following[0] == "UNPACK_SEQUENCE" or following == ["CALL", "UNPACK_SEQUENCE"]


def is_iterated(frame: FrameType) -> bool:
    """Whether a `for`, or a comprehension, is asking for an iterator."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "GET_ITER"


def _from(code: CodeType, offset: int) -> list[dis.Instruction]:
    return list(dropwhile(lambda step: step.offset < offset, _instructions(code)))


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
