"""A branch that is reached with one tensor under two names is a special case of the same with two tensors.

After `skip = x`, each branch of a row is reached in both ways, and only the general one has to be kept.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Body, Var, root_of, steps_in
from roundtrip.tracer.control.copying import Steps, results_of
from roundtrip.tracer.control.joining import Branch, Unjoinable
from roundtrip.tracer.introspection.bytecode import identity_operands
from roundtrip.tracer.introspection.frames import is_own, line_of, model_frames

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


def require_known_identities(steps: Steps, results: list[Any]) -> None:
    """A caller's `z is x` has one answer in a trace, so no branch may decide whether `z` is a new tensor."""
    for frame in filter(is_own, model_frames()):
        operands = (frame.f_locals.get(name) for name in identity_operands(frame.f_code))
        if any(isinstance(item, torch.Tensor) for item in operands) and _may_pass_on(steps, results):
            raise Unjoinable(f"one of them passes a tensor on, and {line_of(frame)} may test that with `is`")


def _may_pass_on(steps: Steps, results: list[Any]) -> bool:
    """Whether on some path a result is a tensor from before these steps, or the same as another result."""
    sources = {value: {value} for value in results_of(steps)}

    def sources_of(item: Any) -> set[Any]:
        is_tensor = type(item) is Var and item.shape is not None
        return sources.get(root_of(item), {None}) if is_tensor else set()

    for step in steps_in(*steps):
        if step.target == "cond":
            sides = (leaves(body.output, object) for body in leaves(step.args, Body))
            for result, *outputs in zip(leaves(step.result, object), *sides):
                sources[result] = set().union(*map(sources_of, outputs))
    found = [source for result in results for source in sources_of(result)]
    return None in found or len(set(found)) < len(found)
