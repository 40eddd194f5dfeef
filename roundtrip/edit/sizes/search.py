"""Finding the one reading of a file's numbers that fits the shapes, or asking the user."""

from collections.abc import Iterator, Mapping

from roundtrip.edit.core.refusals import Refused, listed
from roundtrip.edit.sizes.ambiguity import FOLLOW, Ambiguity
from roundtrip.edit.sizes.propagation import Problem, Propagation, ShapeMismatch
from roundtrip.edit.sizes.scalars import check_scalars

# The label of a reading, by the name of its ambiguity.
Choices = Mapping[str, str]
Decisions = str | Choices | None

# How many of the last ambiguities before a shape mismatch may be to blame for it.
_LOOK_BACK = 6
_MOST_SHOWN = 8
_LEAVE = "Leave that size as it is, or export the original model at the new one."


def solve(problem: Problem, decided: Choices, start: Choices | None = None) -> Propagation:
    """Change other choices for as long as that gets further along the tape. The result may be a failure."""
    best = Propagation(problem, {**(start or {}), **decided})
    while best.failure:
        tries = (Propagation(problem, {**best.choices, **change}) for change in _changes(best, decided))
        better = next((found for found in tries if not found.failure or found.progress > best.progress), None)
        if better is None:
            break
        best = better
    return best


def _changes(attempt: Propagation, decided: Choices) -> Iterator[dict[str, str]]:
    undecided = [
        ambiguity
        for ambiguity in attempt.ambiguities.values()
        if ambiguity.shapes_depend and ambiguity.name not in decided
    ]
    for ambiguity in undecided[::-1][:_LOOK_BACK]:
        alike = [other for other in undecided if other.subject == ambiguity.subject]
        for label in ambiguity.readings:
            if label != ambiguity.taken:
                yield {ambiguity.name: label}
                if len(together := {other.name: label for other in alike if label in other.readings}) > 1:
                    yield together


def settle(problems: list[Problem], decide: Decisions) -> Propagation:
    """Solve the first problem that can be solved, with each ambiguity proved or decided."""
    decided = dict(decide) if isinstance(decide, Mapping) else {}
    attempts = (solve(problem, {}) for problem in problems)
    if (found := next(attempts)).failure:
        found = next((attempt for attempt in attempts if not attempt.failure), found)
    while True:
        if decided:
            found = solve(found.problem, decided)
        if found.failure:
            raise Refused(found.failure, _LEAVE)
        try:
            for table in found.tables:
                table.plan(found)
        except ShapeMismatch as mismatch:
            raise Refused(f"`{found.path or 'forward'}` {mismatch}", _LEAVE) from None
        check_scalars(found)
        questions = {
            ambiguity.name: labels
            for ambiguity in found.ambiguities.values()
            if ambiguity.name not in decided and (labels := _open_readings(found, ambiguity, decided))
        }
        answers = {name: decide for name in questions if isinstance(decide, str)}
        answers = {name: label for name, label in answers.items() if label in questions[name]}
        if not answers:
            break
        decided |= answers
    _check_decisions(found, decide, questions)
    if questions:
        raise _question(found, questions)
    return found


def _open_readings(found: Propagation, ambiguity: Ambiguity, decided: Choices) -> list[str]:
    """The readings that the user has to choose among. Empty if only the one that was taken is possible."""
    if ambiguity.is_presumed:
        return [] if ambiguity.taken == next(iter(ambiguity.readings)) else [ambiguity.taken]
    labels = [
        label
        for label in ambiguity.readings
        if label == ambiguity.taken or not ambiguity.shapes_depend or _fits(found, ambiguity, label, decided)
    ]
    is_same = all(ambiguity.outcome(label) == ambiguity.outcome(ambiguity.taken) for label in labels)
    return [] if is_same and ambiguity.taken not in ambiguity.unprovable else labels


def _fits(found: Propagation, ambiguity: Ambiguity, label: str, decided: Choices) -> bool:
    other = solve(found.problem, {**decided, ambiguity.name: label}, found.choices)
    # A reading under which more weights would have to be resampled is not what the weights were made for.
    learnt = [sum(not table.has_formula for table in attempt.tables) for attempt in (other, found)]
    return not other.failure and learnt[0] <= learnt[1]


def _check_decisions(found: Propagation, decide: Decisions, questions: Mapping[str, list[str]]) -> None:
    for name, label in decide.items() if isinstance(decide, Mapping) else ():
        if name not in found.ambiguities:
            advice = f"It can name {listed(questions, 'or')}." if questions else "Leave it out."
            raise Refused(f"`decide` names {name!r:.60}, which is not ambiguous", advice)
        if label not in (readings := found.ambiguities[name].readings):
            raise Refused(f"`decide` has {label!r:.60} for {name!r}", f"Choose {listed(readings, 'or')}.")


def _question(found: Propagation, questions: Mapping[str, list[str]]) -> Refused:
    lines = [
        f'"{name}": {" or ".join(map(found.ambiguities[name].offer, labels))}'
        for name, labels in questions.items()
    ]
    lines[_MOST_SHOWN:] = [f"... and {len(lines) - _MOST_SHOWN} more"] if lines[_MOST_SHOWN:] else []
    name, labels = next(iter(questions.items()))
    label = FOLLOW if FOLLOW in labels else labels[0]
    return Refused(
        f"{'These' if lines[1:] else 'That'} may have come from a size that changes",
        f'Choose with `decide={{"{name}": "{label}"}}`, or for all at once with `decide="{label}"`.',
        "\n  ".join(lines),
    )
