"""A branch that is reached with one tensor under two names is a special case of the same with two tensors.

After `skip = x`, each branch of a row is reached in both ways, and only the general one has to be kept.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from roundtrip.ir.tape import Var
from roundtrip.tracer.control.joining import Branch

# For each place where the code holds a value: its position among those handed on, or an earlier value.
Sharing = tuple[int | Var, ...]


def general_cases(
    shared: Iterable[tuple[tuple[Any, Sharing], Branch]],
) -> dict[Branch, tuple[Branch, Sharing]]:
    """For each special case, the general one, and the special one's values that it is to be given."""
    alike: dict[Any, list[tuple[Sharing, Branch]]] = defaultdict(list)
    for (state, sharing), branch in shared:
        alike[state].append((sharing, branch))
    found = {}
    for group in alike.values():
        group.sort(key=lambda pair: -len({x for x in pair[0] if type(x) is int}))
        for at, (special, branch) in enumerate(group):
            for general, other in group[:at]:
                given: dict[Any, int | Var] = {x: x for x in general if type(x) is Var}
                if all(given.setdefault(x, y) == y for x, y in zip(general, special)):
                    found[branch] = other, tuple(y for x, y in given.items() if type(x) is int)
                    break
    return found
