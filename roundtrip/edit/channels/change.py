"""One change of sizes throughout a model: planning it, explaining a refusal, and making it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from roundtrip._torch import gather_weights
from roundtrip.edit.channels.axes import NEW, Axis, Obstacle
from roundtrip.edit.channels.importance import Importance, best, copies
from roundtrip.edit.channels.sizing import Sizing
from roundtrip.edit.channels.ties import RULES, Ties
from roundtrip.edit.channels.uses import Uses, atoms_of
from roundtrip.edit.channels.weights import is_affected, resized
from roundtrip.edit.core.draft import Draft
from roundtrip.edit.core.module_tree import tensor_slots
from roundtrip.edit.core.refusals import Refused, listed
from roundtrip.edit.core.tapes import function_of, operands_of, tensors_of
from roundtrip.ir.tape import Step, Var, steps_in

# Beside rearrangements, these leave a channel of zeros at zero.
_KEEP_ZERO = frozenset({"alias", "mul", "div", "add", "sub", "neg", "to", "contiguous", "dropout", "float"})

# These give the same result if every channel is there the same number of times.
_AVERAGES = frozenset({"layer_norm", "rms_norm", "group_norm", "mean", "amax", "amin"})


class Change:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.ties = Ties(draft.roots, draft.sizes)
        self.uses = Uses(self.ties, draft.roots)
        # For an axis that was asked for, why some of its parts have to stay.
        self._guesses: dict[Axis, Obstacle | None] = {}
        self._settings = self._read_settings()
        self._asked: list[Axis] = []
        self._has_literal_sizes = False
        self._weight_of = {layer.step: layer.weight for layer in self.ties.layers}

    @cached_property
    def sizing(self) -> Sizing:
        """Created on first use, since axes may be divided further until then."""
        return Sizing(self.ties)

    def _ask(self, axis: Axis) -> None:
        self._asked.append(axis)
        self._guesses[axis] = self._guesses.get(axis) or self.uses.lock_guesses(axis)

    def reach(self, axis: Axis, size: int) -> bool:
        """Plan for an axis to have a size, if it can."""
        self._ask(axis)
        return self.sizing.reach(axis, size)

    def want(self, axis: Axis, size: int, start: Step | None) -> None:
        """Like `reach`, but refuse if it cannot. The chain of layers in a refusal begins at `start`."""
        if not self.reach(axis, size):
            raise self.refusal(axis, size, start)

    def thin(self, axis: Axis, ratio: float) -> None:
        self._ask(axis)
        self.sizing.thin(axis, ratio)

    def keep(self, axis: Axis, kept: Sequence[int], size: int, start: Step) -> None:
        """Plan for an axis to have these of its channels in this order, and then new ones."""
        axis = axis.find()
        if len(set(kept)) < len(kept) or not all(type(at) is int and 0 <= at < axis.size for at in kept):
            raise Refused(f"`keep` needs distinct channels from 0 to {axis.size - 1}", "Correct the list.")
        if len(kept) > size:
            raise Refused(f"`keep` has {len(kept)} channels", f"Ask for at least {len(kept)}.")
        self._asked.append(axis)
        if not self.sizing.reach(axis, size):
            raise self.refusal(axis, size, start)
        wish = torch.tensor([*kept, *[NEW] * (size - len(kept))])
        if axis.kind == "atom" and axis.groups == 1 and not axis.obstacle:
            axis.plan = wish
            return
        marks: dict[Axis, Any] = defaultdict(int)
        for atom, share in axis.spread(torch.isin(torch.arange(axis.size), wish).float()):
            marks[atom] += share
        # Try the atom sizes that `kept` implies, and then the planned ones, to suggest the closest list.
        for sizes in ({a: int(m.count_nonzero()) for a, m in marks.items()}, {a: a.wanted for a in marks}):
            for atom in marks:
                atom.wanted = atom.size if atom.obstacle else sizes[atom]
            if all(map(self.sizing.allows, marks)):
                for atom, scores in marks.items():
                    atom.plan = None if atom.obstacle else best(scores, atom.wanted, atom.groups)
                if torch.equal(axis.index(), wish):
                    return
        closest = [at for at in axis.index().tolist() if at != NEW]
        raise self._refusal(self.sizing.obstacle(axis, size), axis, start, f"Try keep={closest}.")

    def refusal(self, axis: Axis, size: int, start: Step | None) -> Refused:
        if axis.is_locked and (why := self._guesses.get(axis)):
            return self._refusal(why, axis, start, why.advice)
        sizes = [] if axis.is_locked else self.sizing.nearest(axis, size)
        advice = f"Try {' or '.join(map(str, sizes))}." if sizes else f"That axis has to stay at {axis.size}."
        return self._refusal(self.sizing.obstacle(axis, size), axis, start, advice)

    def make(self) -> None:
        """Keep the most important channels of each axis that has no plan yet, and change the model."""
        importance = Importance(self.ties)
        averaged = self._averaged()
        for atom in {atom: None for axis in self._asked for atom in axis.atoms()}:
            if atom.plan is not None or atom.wanted == atom.size:
                continue
            if atom in averaged and atom.wanted % atom.size == 0:
                atom.plan = copies(atom.size, atom.wanted // atom.size, atom.groups)
            else:
                scores = importance(atom) if atom.wanted < atom.size else torch.ones(atom.size)
                atom.plan = best(scores, atom.wanted, atom.groups)
        for planner in self.ties.planners:
            planner(importance)
        self._note_mixers(
            [(step, axis) for step, axis, *pair in self.ties.products if not self._zero_one_side(axis, *pair)]
        )
        self._replace_weights()
        modules = self.draft.captured.modules
        for (path, old), (_, new) in zip(self._settings, self._read_settings()):
            state = vars(modules[path])
            state |= {name: item for name, item in new.items() if name in state and item != old[name]}
        for module in modules.values():
            if isinstance(module, nn.Transformer):
                # It checks its inputs against a copy of its layers' width.
                for inner in [m for m in module.modules() if isinstance(m, nn.MultiheadAttention)][:1]:
                    module.d_model, module.nhead = inner.embed_dim, inner.num_heads
        for step, axes, rewritten in self.ties.rewrites:
            if any(axis.new_size() != axis.size for axis in axes):
                self._has_literal_sizes = True
                if rewritten:
                    step.target, step.args, step.kwargs = rewritten()
                    self.draft.is_rewritten = True

    @property
    def keeps_trace(self) -> bool:
        """Whether the model takes the same steps as before, since none of its code uses these sizes."""
        return not (self._has_literal_sizes or self.draft.is_rewritten or self.draft.captured.reads_sizes)

    def _averaged(self) -> set[Axis]:
        """The atoms that a norm averages over, and where copies of every channel would change nothing."""
        ties = self.ties
        found = [axis for step, axis in ties.mixers if function_of(step) in _AVERAGES]
        barred = [*ties.two_way, *(axis for _, axis, *_ in ties.products)]
        return atoms_of(found) - atoms_of(barred)

    def _read_settings(self) -> list[tuple[str, dict[str, Any]]]:
        return [(path, {name: read() for name, read in own.items()}) for path, own in self.ties.settings]

    def _replace_weights(self) -> None:
        new: dict[int, Tensor] = {}
        for key, weight in self.ties.weights.items():
            if is_affected(weight):
                new[key] = resized(weight, self.ties.roles)
                for value in weight.values:
                    value.tensor = new[key]
        unowned = dict(new)
        for _, store, name in tensor_slots(self.draft.model, new):
            unowned.pop(id(store[name]), None)
            store[name] = new[id(store[name])]
        for module in self.draft.model.modules():
            if isinstance(module, nn.RNNBase):
                gather_weights(module)
        # Only a new `forward` can use these: the old one finds them in a list, a closure or a global.
        self.draft.unowned |= {id(tensor) for tensor in unowned.values()}
        self.draft.is_rewritten |= bool(unowned)

    def _zero_one_side(self, axis: Axis, a: Var, b: Var) -> bool:
        """Zero the new channels on one side of an inner product. The other side gives them a gradient."""
        if axis.new_size() <= axis.size:
            return True
        sides = [self._makers(value, set(axis.atoms())) for value in (a, b)]
        for mine, theirs in (sides[::-1], sides):
            if mine and not mine & (theirs or set()):
                for own in (own for weight in mine for own in self.ties[weight]):
                    if self.ties.roles.get(own) == "makes":
                        self.ties.roles[own] = "shifts"
                return True
        return False

    def _makers(self, value: Var, atoms: set[Axis]) -> set[Var] | None:
        """The weights that make these channels of a value, if zeros there would arrive as zeros."""
        found, seen, stack = set(), set(), [value]
        while stack:
            step = stack.pop().step
            if step in self._weight_of:
                found.add(self._weight_of[step])
            elif step is not None and step not in seen:
                seen.add(step)
                name = function_of(step)
                if name not in _KEEP_ZERO and not RULES.get(name, print).__module__.endswith("shape_rules"):
                    return None
                given = operands_of(step)
                stack += [v for v in given if v not in self.ties.sources and self._carries(v, atoms)]
        return found

    def _carries(self, value: Var, atoms: set[Axis]) -> bool:
        return any(atom in atoms for axis in self.ties[value] for atom in axis.atoms())

    def _note_mixers(self, others: list[tuple[Step, Axis]]) -> None:
        def is_even(axis: Axis) -> bool:
            counts = (axis.index() - NEW).bincount(minlength=axis.size + 1)
            return not counts[0] and bool((counts[1:] == counts[1]).all())

        grown = [
            step
            for step, axis in (*self.ties.mixers, *others)
            if axis.new_size() > axis.size and not (function_of(step) in _AVERAGES and is_even(axis))
        ]
        if paths := list(dict.fromkeys(step.path or "forward" for step in grown)):
            more = f" and {len(paths) - 1} more" if paths[1:] else ""
            self.draft.account.notes.append(
                f"the new channels are mixed with the old in {listed(paths[:1])}{more}"
            )

    def _refusal(self, obstacle: Obstacle, axis: Axis, start: Step | None, advice: str) -> Refused:
        step = obstacle.step
        culprit = f"`{step.path}`" if step and step.path else "The model"
        called = step and (step.args[0] if step.target in ("onnx_op", "opaque_op") else step.target)
        reason = obstacle.reason or f"calls `{called}`, which needs that axis as it is"
        paths = self._chain(set(axis.atoms()), start, step) if start else []
        return Refused(f"{culprit} {reason}", advice, " -> ".join(paths) if paths[1:] else "")

    def _chain(self, atoms: set[Axis], start: Step, end: Step | None) -> list[str]:
        """The modules on the shortest way between two steps, or to an input, along these channels."""
        # The runs in the two modes meet only in their weights.
        touched: dict[Step, list[int]] = {}
        users: dict[int, list[Step | None]] = defaultdict(list)
        for root in self.draft.roots:
            inputs = tensors_of(root.arguments)
            for step in steps_in(root):
                tensors = tensors_of((step.args, step.kwargs, step.result))
                given = [value for value in tensors if self._carries(value, atoms)]
                touched[step] = [id(value if value.tensor is None else value.tensor) for value in given]
                for key, value in zip(touched[step], given):
                    users[key] += [step, None] if value in inputs else [step]
        came_from: dict[Step | None, Step | None] = {start: None}
        for step in (queue := [start]):
            for other in (other for key in touched.get(step, ()) for other in users.pop(key, ())):
                if other not in came_from:
                    came_from[other] = step
                    queue += [other] if other else []
        way = [end.path if end else "(input)"]
        while earlier := came_from.get(end) if end is not start else None:
            way.append(earlier.path)
            end = earlier
        return [path for path in dict.fromkeys(reversed(way)) if path]
