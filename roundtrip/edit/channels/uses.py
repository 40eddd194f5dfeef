"""How a model uses each axis: softmax, argmax, output and so on. This hints at what channels mean."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch

from roundtrip.edit.channels.axes import Axis, Obstacle, tie
from roundtrip.edit.channels.ties import Ties
from roundtrip.edit.core.tapes import function_of, reads_of, tensors_of
from roundtrip.ir.tape import ModuleCall, Step, steps_in

_DECIDE = "Say which channels stay with `keep=`, or change the classes with `replace_head`."


def atoms_of(axes: Iterable[Axis]) -> set[Axis]:
    return {atom for axis in axes for atom in axis.atoms()}


class Uses:
    def __init__(self, ties: Ties, roots: Sequence[ModuleCall]) -> None:
        self.ties, self._roots = ties, roots

    @cached_property
    def steps(self) -> list[Step]:
        return steps_in(*self._roots)

    @cached_property
    def outputs(self) -> list[Axis]:
        """The axes of the model's outputs in eval mode."""
        return [axis for value in tensors_of(self._roots[0].result) for axis in self.ties[value]]

    @cached_property
    def computed(self) -> list[Axis]:
        """The axes of every tensor that a step reads."""
        values = {value: None for step in self.steps for value in tensors_of(reads_of(step))}
        return [axis for value in values for axis in self.ties[value]]

    @cached_property
    def softmaxed(self) -> list[Axis]:
        return [axis for step, axis in self.ties.mixers if _is_softmax(step)]

    @cached_property
    def picked(self) -> list[Axis]:
        """The axes along which the best entries are taken, as by `argmax` or `topk`."""
        names = ("argmax", "argmin", "max", "amax", "topk", "sort", "argsort")
        return [axis for step, axis in self.ties.mixers if function_of(step) in names or _is_top(step)]

    @cached_property
    def ranked(self) -> list[Axis]:
        """The axes along which it matters which entry is best, since its index is used."""
        used = {value for step in self.steps for value in reads_of(step)}
        used.update(tensors_of(self._roots[0].result))
        found = [(tensors_of(step.result)[-1], axis) for step, axis in self.ties.mixers]
        return [axis for index, axis in found if index.dtype == torch.int64 and index in used]

    @cached_property
    def squashed(self) -> list[Axis]:
        """The axes of what goes through a sigmoid."""
        steps = [step for step in self.steps if function_of(step) == "sigmoid"]
        return [axis for step in steps for value in tensors_of(step.result) for axis in self.ties[value]]

    @cached_property
    def features(self) -> list[Axis]:
        """The axes that a layer or an inner product sums over."""
        ties = self.ties
        grouped = [weight.grouped[0] for weight in ties.weights.values() if weight.grouped]
        read = [axis for axis, role in ties.roles.items() if role == "reads"]
        return [*read, *grouped, *(axis for _, axis, *_ in ties.products)]

    @cached_property
    def _positional(self) -> tuple[set[Axis], dict[Axis, tuple[Step, list[Axis]]]]:
        """The features, and the cut of each run that is returned or that no layer reads."""
        features, shown = atoms_of(self.features), atoms_of(self.outputs)
        return features, {
            atom: (step, runs)
            for step, runs in reversed(self.ties.cuts)
            for atom in atoms_of(runs)
            if atom in shown or atom not in features
        }

    def lock_guesses(self, axis: Axis) -> Obstacle | None:
        """Keep a new size from being shared out over parts whose meaning lies in their position.

        Features may be shared out in any way, since the layers that read them follow. A box and its scores
        may not, nor may anchors and classes.
        """
        if len(atoms := dict.fromkeys(axis.atoms())) < 2:
            return None
        features, cut = self._positional
        for step, runs in (cut[atom] for atom in atoms if atom in cut):
            # The code itself says that the chunks are equal.
            if function_of(step) == "chunk" and len({run.size for run in runs}) == 1:
                for run in runs[1:]:
                    tie(runs[0], run, Obstacle(step))
        if len(atoms := dict.fromkeys(axis.atoms())) < 2:
            return None
        unlocked, why = [atom for atom in atoms if not atom.obstacle], None
        for atom in unlocked:
            if atom in cut:
                step, runs = cut[atom]
                sizes = [run.size for run in runs]
                reason = f"cuts that axis into {sizes}, and nothing tells how to share out another size"
                atom.obstacle = why = Obstacle(step, reason, _DECIDE)
            elif unlocked[1:] and atom not in features and (whole := axis.find()).kind == "product":
                factors = " x ".join(str(factor.size) for factor in whole.parts)
                reason = f"treats that axis as {factors}, and nothing tells which of them is to change"
                atom.obstacle = Obstacle(whole.obstacle.step if whole.obstacle else None, reason, _DECIDE)
                why = why or atom.obstacle
        return why


def _is_top(step: Step) -> bool:
    return step.target == "onnx_op" and step.args[0] == "TopK"


def _is_softmax(step: Step) -> bool:
    return "softm" in function_of(step) or (step.target == "onnx_op" and "Softmax" in step.args[0])
