"""A module around one loaded model keeps that model's names, opset and metadata."""

from dataclasses import dataclass, replace

from torch import nn

from roundtrip.ir.graph import leaves
from roundtrip.ir.interface import interface_of
from roundtrip.ir.program import Interface, TensorSpec, join
from roundtrip.ir.tape import ALIAS, ModuleCall, Var, flat_steps
from roundtrip.tracer.introspection.parameters import named_parameters_of, parameters_of
from roundtrip.tracer.to_program.interface import keep_names

# For each of a wrapper's inputs: the inner one that it alone leads to, and whether it arrives unchanged.
Arrivals = dict[int, tuple[TensorSpec, bool]]


@dataclass
class Wrapped:
    path: str
    interface: Interface

    @classmethod
    def inside(cls, model: nn.Module) -> "Wrapped | None":
        found: list[Wrapped] = []
        for path, module in model.named_modules():
            is_inner = bool(found) and path.startswith(f"{found[-1].path}.")
            if not is_inner and (interface := interface_of(module)):
                found.append(cls(path, interface))
        return found[0] if len(found) == 1 else None

    def shared(self) -> Interface:
        """The part of the inner interface that holds whatever the wrapper does with inputs and outputs."""
        inner = self.interface
        defaults = {name: replace(d, path=join(self.path, d.path)) for name, d in inner.defaults.items()}
        return Interface(
            {}, (), inner.opset, inner.metadata, inner.training, inner.header, defaults, target=inner.target
        )

    def as_taken_by(self, wrapper: nn.Module) -> Interface | None:
        """The inner model's inputs, if the wrapper's `forward` can take them. For use without an example."""
        inputs, plain = self.interface.inputs, named_parameters_of(wrapper)
        required = [p.name for p in plain if p.default is p.empty]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters_of(wrapper))
        if not (inputs.keys() >= {*required} and (takes_any or inputs.keys() <= {p.name for p in plain})):
            if len(required) != len(inputs):
                return None
            inputs = dict(zip(required, inputs.values()))
        return replace(self.shared(), inputs=inputs)

    def arrivals(self, root: ModuleCall, inputs: list[Var]) -> Arrivals:
        inner = leaves(self.interface.inputs, TensorSpec)
        if (call := self._call(root)) is None or len(given := leaves(call.arguments, Var)) != len(inner):
            return {}
        return {position: (inner[at], same) for at, (position, same) in _sources(root, inputs, given).items()}

    def named_outputs(self, root: ModuleCall, found: list[TensorSpec]) -> list[TensorSpec]:
        """Each output has the name of the one that it alone comes from."""
        specs, inner = list(found), self.interface.outputs
        if (call := self._call(root)) is None or len(made := leaves(call.result, Var)) != len(inner):
            return specs
        input_axes = {dim for spec in leaves(self.interface.inputs, TensorSpec) for dim in spec.shape or ()}
        for at, (position, _) in _sources(root, made, leaves(root.result, Var)).items():
            specs[at] = replace(
                keep_names(specs[at], inner[position], input_axes), wrappers=specs[at].wrappers
            )
        return specs

    def _call(self, call: ModuleCall) -> ModuleCall | None:
        """Its first call."""
        inner = (self._call(step) for step in call.steps if isinstance(step, ModuleCall))
        return call if call.path == self.path else next(filter(None, inner), None)


def fixed_axes(arrivals: Arrivals) -> set[tuple[int, int]]:
    shapes = {position: spec.shape or () for position, (spec, is_same) in arrivals.items() if is_same}
    return {(at, axis) for at, shape in shapes.items() for axis, dim in enumerate(shape) if type(dim) is int}


def named_inputs(arrivals: Arrivals, asked: list[TensorSpec], found: list[TensorSpec]) -> list[TensorSpec]:
    """An input has the inner one's name. If it arrives unchanged, it has the axes that were not given too."""
    specs = list(found)
    for position, (was, is_same) in arrivals.items():
        shape = specs[position].shape or ()
        if is_same and was.shape and len(was.shape) == len(shape):
            axes = zip(shape, was.shape, asked[position].shape or (), specs[position].example or ())
            shape = tuple(
                old if wish is None and type(new) is str and (type(old) is str or old == size) else new
                for new, old, wish, size in axes
            )
        specs[position] = replace(specs[position], name=was.name, shape=shape)
    return specs


def _sources(root: ModuleCall, starts: list[Var], ends: list[Var]) -> dict[int, tuple[int, bool]]:
    """For an end that comes from just one start: that start, and whether it is the very same tensor.

    A start goes to one end only, and the same tensor has the first claim.
    """
    origins = {value: {at} for at, value in enumerate(starts)}
    same = set(starts)
    for step in flat_steps(root.steps):
        reads = [x for x in leaves((step.args, step.kwargs), Var) if x.shape is not None]
        for result in leaves(step.result, Var):
            if result not in same and (found := set().union(*(origins.get(x, ()) for x in reads))):
                origins[result] = found
                same |= {result} if step.target == ALIAS and reads[0] in same else set()
    claims: dict[int, tuple[int, bool]] = {}
    for at, value in sorted(enumerate(ends), key=lambda end: end[1] not in same):
        if len(found := origins.get(value, set())) == 1:
            claims.setdefault(min(found), (at, value in same))
    return {at: (position, is_same) for position, (at, is_same) in claims.items()}
