"""What a running function still needs: the variables that it will read, and the operands on its stack."""

import dis
import inspect
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


def live_locals(frame: FrameType) -> dict[str, Any]:
    """The variables that may be read after the running instruction, or that say how far a `for` has got."""
    names = _flow(frame.f_code).live(frame.f_lasti)
    return {name: item for name, item in frame.f_locals.items() if name in names}


def has_pending_operands(frame: FrameType) -> bool:
    """Whether it is in the middle of an expression, whose operands no variable shows."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or _flow(frame.f_code).is_pending(frame.f_lasti)


def loop_body(frame: FrameType) -> list[dis.Instruction]:
    """The instructions of the `for` loop that is asking for its next item, or none if it is no such loop."""
    flow = _flow(frame.f_code)
    head = flow.running(frame.f_lasti)
    is_loop = head.opname == "FOR_ITER"
    return [step for step in flow.steps.values() if is_loop and head.offset < step.offset < head.argval]


class _ControlFlow:
    def __init__(self, code: CodeType) -> None:
        self.code, bytecode = code, dis.Bytecode(code)
        self.steps = {step.offset: step for step in bytecode}
        self.handlers = bytecode.exception_entries  # type: ignore[attr-defined]
        self.next = dict(zip(self.steps, list(self.steps)[1:]))
        # The depth of the stack before each instruction outside the `except` clauses.
        self.depths, pending = {0: 0}, [0]
        while pending:
            step = self.steps[pending.pop()]
            for offset, jumps in self._successors(step):
                if offset not in self.depths:
                    effect = dis.stack_effect(step.opcode, step.arg, jump=jumps)
                    self.depths[offset] = self.depths[step.offset] + effect
                    pending.append(offset)
        self._live: dict[int, set[str]] = {}

    def running(self, offset: int) -> dis.Instruction:
        step = self.steps[max(start for start in self.steps if start <= offset)]
        # Python 3.11 may make a built-in's call one instruction early.
        return self.steps[self.next[step.offset]] if step.opname == "PRECALL" else step

    def live(self, offset: int) -> set[str]:
        if offset not in self._live:
            start, code = self.running(offset), self.code
            read = {name for name in code.co_varnames if self._is_read(name, start)}
            looped = {name for head in self._loops(start) for name in self._header_names(head)}
            self._live[offset] = {*read, *looped, *code.co_cellvars, *code.co_freevars}
        return self._live[offset]

    def is_pending(self, offset: int) -> bool:
        step = self.running(offset)
        if step.offset not in self.depths or "_OR_POP" in step.opname:
            return True
        # Only the iterators of `for` and the exits of `with` stay on the stack between statements.
        held = max((entry.depth for entry in self.handlers if entry.start <= offset < entry.end), default=0)
        held += sum(self.depths[head.offset] > held for head in self._loops(step))
        results = 0 if step.opname.startswith("POP_JUMP") else 1
        return self.depths[step.offset] + dis.stack_effect(step.opcode, step.arg, jump=False) > held + results

    def _successors(self, step: dis.Instruction) -> list[tuple[int, bool]]:
        found = [(step.argval, True)] if step.opcode in dis.hasjrel else []
        falls_through = step.opname not in _ENDS + _ALWAYS_JUMPS and step.offset in self.next
        return [*found, (self.next[step.offset], False)] if falls_through else found

    def _is_read(self, name: str, start: dis.Instruction) -> bool:
        seen, pending = {start.offset}, [start]
        while pending:
            step = pending.pop()
            if name in variables(step):
                if "LOAD" in step.opname:
                    return True
                continue
            following = {offset for offset, _ in self._successors(step)}
            following |= {entry.target for entry in self.handlers if entry.start <= step.offset < entry.end}
            pending += [self.steps[offset] for offset in following - seen]
            seen |= following
        return False

    def _loops(self, inner: dis.Instruction) -> list[dis.Instruction]:
        heads = (step for step in self.steps.values() if step.opname == "FOR_ITER")
        return [head for head in heads if head.offset < inner.offset < head.argval]

    def _header_names(self, head: dis.Instruction) -> set[str]:
        """Those in `for a, b in c`."""
        names: set[str] = set()
        depth, offsets = self.depths.get(head.offset, 0), list(self.steps)
        at = offsets.index(head.offset)
        for side, outside in ((offsets[:at][::-1], depth - 1), (offsets[at + 1 :], depth)):
            for offset in side:
                is_last = self.depths.get(offset, outside) <= outside
                names.update(() if is_last and offset > head.offset else variables(self.steps[offset]))
                if is_last:
                    break
        return names


def variables(step: dis.Instruction) -> tuple[str, ...]:
    if "_FAST" not in step.opname:
        return ()
    return step.argval if type(step.argval) is tuple else (step.argval,)


_flow = lru_cache(maxsize=256)(_ControlFlow)
