"""Finding the one reading of a file's numbers that fits the shapes, or asking the user."""

from collections.abc import Iterator, Mapping

from roundtrip.edit.core.refusals import Refused, listed
from roundtrip.edit.sizes.ambiguity import FOLLOW, Ambiguity
from roundtrip.edit.sizes.propagation import Misfit, Problem, Propagation
from roundtrip.edit.sizes.scalars import check_scalars

Decisions = str | Mapping[str, str] | None

# How many of the last doubts before a misfit may be to blame for it.
_LOOK_BACK = 6
_MOST_SHOWN = 8
_LEAVE = "Leave that size as it is, or export the original model at the new one."


def solve(problem: Problem, pinned: Mapping[str, str], start: Mapping[str, str] | None = None) -> Propagation:
    """Change other choices for as long as that gets further along the tape. The result may be a failure."""
    best = Propagation(problem, {**(start or {}), **pinned})
    while best.failure:
        tries = (Propagation(problem, {**best.choices, **change}) for change in _changes(best, pinned))
        better = next((found for found in tries if not found.failure or found.progress > best.progress), None)
        if better is None:
            break
        best = better
    return best


def _changes(attempt: Propagation, pinned: Mapping[str, str]) -> Iterator[dict[str, str]]:
    free = [doubt for doubt in attempt.doubts.values() if doubt.shapes_depend and doubt.name not in pinned]
    for doubt in free[::-1][:_LOOK_BACK]:
        for label in doubt.readings:
            if label != doubt.taken:
                yield {doubt.name: label}
                alike = [
                    other for other in free if other.subject == doubt.subject and label in other.readings
                ]
                if alike[1:]:
                    yield {other.name: label for other in alike}


def settle(problem: Problem, decide: Decisions) -> Propagation:
    """The reading that is proved or decided, with a plan for each constant."""
    decided = dict(decide) if isinstance(decide, Mapping) else {}
    while True:
        found = solve(problem, decided)
        if found.failure:
            raise Refused(found.failure, _LEAVE)
        try:
            for table in found.tables:
                table.plan(found)
        except Misfit as misfit:
            raise Refused(f"`{found.path or 'forward'}` {misfit}", _LEAVE) from None
        check_scalars(found)
        questions = {
            doubt.name: labels
            for doubt in found.doubts.values()
            if doubt.name not in decided and (labels := _open_readings(found, doubt, decided))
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


def _open_readings(found: Propagation, doubt: Ambiguity, decided: Mapping[str, str]) -> list[str]:
    """Those that the user has to choose among. None, if only the one that was taken is possible."""
    if doubt.is_presumed:
        return [] if doubt.taken == next(iter(doubt.readings)) else [doubt.taken]
    labels = [
        label
        for label in doubt.readings
        if label == doubt.taken or not doubt.shapes_depend or _fits(found, doubt, label, decided)
    ]
    is_same = all(doubt.outcome(label) == doubt.outcome(doubt.taken) for label in labels)
    return [] if is_same and doubt.taken not in doubt.unprovable else labels


def _fits(found: Propagation, doubt: Ambiguity, label: str, decided: Mapping[str, str]) -> bool:
    other = solve(found.problem, {**decided, doubt.name: label}, found.choices)
    # A reading under which more weights would have to be resampled is not what the weights were made for.
    learnt = [sum(not table.has_formula for table in attempt.tables) for attempt in (other, found)]
    return not other.failure and learnt[0] <= learnt[1]


def _check_decisions(found: Propagation, decide: Decisions, questions: Mapping[str, list[str]]) -> None:
    for name, label in decide.items() if isinstance(decide, Mapping) else ():
        if name not in found.doubts:
            advice = f"It can name {listed(questions, 'or')}." if questions else "Leave it out."
            raise Refused(f"`decide` names {name!r:.60}, which is not in doubt", advice)
        if label not in (readings := found.doubts[name].readings):
            raise Refused(f"`decide` has {label!r:.60} for {name!r}", f"Choose {listed(readings, 'or')}.")


def _question(found: Propagation, questions: Mapping[str, list[str]]) -> Refused:
    lines = [
        f'"{name}": {" or ".join(map(found.doubts[name].offer, labels))}'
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
