"""Tracing again with a branch forced the other way, which serves all layers that run its line at once."""

from collections.abc import Callable
from typing import Literal

from roundtrip.exporters.capture.frames import Place, raised_on_purpose
from roundtrip.exporters.capture.outlines import outline
from roundtrip.exporters.capture.run import Run
from roundtrip.exporters.capture.shapes import KernelError
from roundtrip.exporters.capture.sizes import Sizes
from roundtrip.exporters.capture.tracer import Refusal
from roundtrip.exporters.tape import Step

TraceAt = Callable[[Sizes], Run]
Outcome = Literal["same", "raises", "unknown"]

# How many branches deep the other side is followed.
_DEPTH = 4


class Turning:
    def __init__(self, run: Run, trace_at: TraceAt) -> None:
        self.sizes, self.trace_at = run.tracer.sizes, trace_at
        self.expected = outline(run.root, self.sizes)
        self.met = set(run.tracer.numbers.places())

    def outcome(self, places: set[Place], depth: int = _DEPTH) -> Outcome:
        other = self.sizes.fork()
        other.turned = places
        try:
            probe = self.trace_at(other)
        except Refusal as refusal:
            # A later test of sizes would be answered by the example's, which do not lead here.
            at_once = other.tests_since_turning == 0 and not isinstance(refusal.__cause__, KernelError)
            if not at_once or not raised_on_purpose(refusal.__cause__):
                return "unknown"
            return "unknown" if self._matters(places, list(other.guesses_since_turning), depth) else "raises"
        if other.settled != self.sizes.settled or outline(probe.root, self.sizes) != self.expected:
            return "unknown"
        new = [place for place in probe.tracer.numbers.places() if place not in self.met | places]
        return "unknown" if self._matters(places, new, depth) else "same"

    def _matters(self, turned: set[Place], behind: list[Place], depth: int) -> bool:
        return len(behind) > depth or any(self.outcome(turned | {p}, depth - 1) == "unknown" for p in behind)


def confirm_guesses(run: Run, trace_at: TraceAt) -> set[Step]:
    """Refuse each branch on a tensor's values, unless it is an assertion, a message or a fixed switch.

    Returns the checks that a loaded model must not make.
    """
    history, numbers = run.tracer.history, run.tracer.numbers
    for buffer, refusal in numbers.switches.items():
        if history.writes(buffer) or buffer in history.assigned:
            raise refusal
    if not (guesses := numbers.guesses):
        return set()
    turning, idle, dropped = Turning(run, trace_at), set[Place](), set[Step]()
    for place, refusal in guesses.items():
        if (outcome := turning.outcome({place})) == "unknown":
            raise refusal
        idle |= {place} if outcome == "same" else set()
        # In `assert a or b`, the second part need hold only if the first does not.
        if any(code is place[0] for code, _ in idle):
            dropped.update(numbers.assertions.get(place, ()))
    if len(idle) > 1 and turning.outcome(idle) == "unknown":
        raise next(refusal for place, refusal in guesses.items() if place in idle)
    return dropped
