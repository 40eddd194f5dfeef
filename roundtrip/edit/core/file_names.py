"""Finding the tensors and nodes that a file names on a model's tapes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from roundtrip.edit.core.refusals import Refused
from roundtrip.edit.core.tapes import StepPosition, reads_of, tensors_of, unaliased
from roundtrip.errors import ExportError
from roundtrip.exporters.pipeline import DEFAULT_OPSET, lower
from roundtrip.importers.hierarchy.file_names import node_names
from roundtrip.ir.file_names import FileNames, Listed, function_label, is_layer_label, layer_labels
from roundtrip.ir.graph import leaves
from roundtrip.ir.layers import stock_base
from roundtrip.ir.program import TensorSpec
from roundtrip.ir.tape import ALIAS, ModuleCall, Step, Var
from roundtrip.nn import Fused
from roundtrip.tracer import Captured

# Stock modules that hand their input through their children.
CHAINS = (nn.Sequential, Fused)


@dataclass
class Spot:
    """A tensor on a tape, as the step or call at a place gives it. An input of the model has no place."""

    value: Var
    place: StepPosition | None


class Locator:
    """Resolves a file's names on one trace. Create it before an edit changes the tapes."""

    def __init__(self, captured: Captured) -> None:
        self._captured = captured
        self._labels = _labels_of(captured)
        assert captured.program.interface is not None
        self._names = captured.program.interface.names
        self._is_from_file = self._names is not None
        self._found: dict[ModuleCall, dict[str, Var]] = {}
        # For a layer whose result another one gives after the edit, that one. None if nothing gives it.
        self.heirs: dict[nn.Module, nn.Module | None] = {}
        if self._names:
            self._values_on(captured.tape.root)

    def carried_over(self, new: Captured) -> FileNames | None:
        """The names for the edited model, whose trace is `new`."""
        if not (self._names and self._is_from_file):
            return None
        labels = _labels_of(new)
        labels |= {old: "" if heir is None else labels[heir] for old, heir in self.heirs.items()}
        return self._listed(self._values_on(self._captured.tape.root), self._names.nodes, labels)

    def known(self) -> list[str]:
        tensors = self._values_on(self._captured.tape.root)
        return [*tensors, *(node for node, (_, made) in self._file().nodes.items() if made in tensors)]

    def has_named(self, tensor: str) -> bool:
        return any(tensor in ends for ends in self._file().nodes.values())

    def tensor_name(self, name: str, *, is_input: bool = False) -> str:
        """A node stands for its first input or its first output."""
        file = self._file()
        return file.nodes[name][not is_input] if name in file.nodes and name not in file.tensors else name

    def spot(self, tensor: str, tape: list[StepPosition]) -> Spot | None:
        """Where a tensor comes from. If it is all that a module returns, that is the module's call."""
        root = tape[-1].step
        if (value := self._values_on(root).get(tensor)) is None:
            return None
        if value in tensors_of(root.arguments):
            return Spot(value, None)
        place = next(p for p in tape if p.step is value.step)
        while (caller := place.caller) and caller.caller:
            given = tensors_of(caller.step.result)
            if not self._is_layer(caller.step) and list(map(unaliased, given)) != [value]:
                break
            place = caller
        return Spot(next(x for x in tensors_of(place.step.result) if unaliased(x) is value), place)

    def readers(self, value: Var, tape: list[StepPosition]) -> list[StepPosition]:
        """The steps and layers that compute with a tensor."""
        units = {step for _, step in self._units(tape[-1].step, lambda call: "")}
        return [p for p in tape if p.step in units and unaliased(value) in map(unaliased, reads_of(p.step))]

    def _values_on(self, root: ModuleCall) -> dict[str, Var]:
        if root not in self._found:
            names, modules = self._file(), self._captured.modules
            listed = {label for label, _, _ in names.calls if is_layer_label(label)}

            def label(call: ModuleCall) -> str:
                own = self._labels.get(modules[call.path], "")
                return own if own in listed else ""

            self._found[root] = names.tensors_in(self._calls(root, label))
        return self._found[root]

    def _file(self) -> FileNames:
        """The file's names, or for a model that was not loaded, those that `save` would give it."""
        if self._names is None:
            interface = self._captured.program.interface
            assert interface is not None
            inputs, opset = leaves(interface.inputs, TensorSpec), interface.opset or DEFAULT_OPSET
            try:
                lowered = lower(self._captured.tape, inputs, list(interface.outputs), opset)
            except ExportError as error:
                raise Refused(
                    "That is no module's path, and the model has no graph", "Give a path."
                ) from error
            tensors = dict(zip((spec.name for spec in inputs), self._captured.tape.inputs))
            tensors |= {name: lowered.traced[x] for x, name in lowered.names.items() if x in lowered.traced}
            tensors |= {s.name: unaliased(x) for s, x in zip(interface.outputs, self._captured.tape.outputs)}
            self._names = self._listed(tensors, node_names(lowered.proto.graph), self._labels)
        return self._names

    def _listed(
        self, tensors: dict[str, Var], nodes: dict[str, tuple[str, str]], labels: dict[nn.Module, str]
    ) -> FileNames:
        def label(call: ModuleCall) -> str:
            module = self._captured.modules[call.path]
            has_weights = self._is_layer(call) and bool([*module.parameters(), *module.buffers()])
            # A module that an edit has just put in has no steps yet.
            is_new = call.stock and not call.steps and type(module) is not nn.Identity
            return labels.get(module, "") if has_weights or is_new else ""

        numbers: dict[object, int] = {}
        calls: list[Listed] = [
            (name, *[tuple([numbers.setdefault(x, len(numbers)) for x in side]) for side in sides])  # type: ignore[misc]
            for name, *sides in self._calls(self._captured.tape.root, label)
        ]
        return FileNames(calls, {name: numbers[x] for name, x in tensors.items() if x in numbers}, nodes)

    def _calls(self, root: ModuleCall, layer_label: Callable[[ModuleCall], str]) -> Iterator[Listed]:
        yield "", (), tuple(tensors_of(root.arguments))
        for label, step in self._units(root, layer_label):
            given = step.arguments if isinstance(step, ModuleCall) else (step.args, step.kwargs)
            reads = tuple(map(unaliased, tensors_of(given)))
            # Dropout in eval mode, for one, may return its very input.
            if results := tuple(x for x in map(unaliased, tensors_of(step.result)) if x not in reads):
                yield label, reads, results

    def _units(
        self, call: ModuleCall, layer_label: Callable[[ModuleCall], str]
    ) -> Iterator[tuple[str, Step | ModuleCall]]:
        for step in call.steps:
            if isinstance(step, Step):
                if step.target != ALIAS and tensors_of(step.result):
                    yield function_label(step.target), step
            elif label := layer_label(step):
                yield label, step
            elif self._is_layer(step):
                yield function_label(stock_base(type(self._captured.modules[step.path]))), step
            else:
                yield from self._units(step, layer_label)

    def _is_layer(self, call: ModuleCall) -> bool:
        return call.stock and not isinstance(self._captured.modules[call.path], (*CHAINS, nn.Identity))


def _labels_of(captured: Captured) -> dict[nn.Module, str]:
    labels, traced = layer_labels(captured.program.root), captured.traced
    return {module: labels.get(traced.specs[path], "") for path, module in traced.modules.items()}
