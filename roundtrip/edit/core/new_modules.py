"""Modules that an edit brings into a model, and their calls on its tapes."""

import inspect
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from roundtrip.edit.core.draft import Draft, as_list
from roundtrip.edit.core.refusals import Refused, cause_of
from roundtrip.edit.core.tapes import (
    StepPosition,
    Writes,
    derive,
    is_overwritable,
    places,
    reads_of,
    substitute,
    tensors_of,
    unaliased,
)
from roundtrip.errors import ExportError
from roundtrip.ir.graph import Region, Tree, leaves, map_tree
from roundtrip.ir.program import Interface, TensorSpec
from roundtrip.ir.tape import Dim, ModuleCall, Var
from roundtrip.tracer import Captured, capture
from roundtrip.tracer.introspection.parameters import by_name, named_parameters_of

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class NewModule:
    """A module that an edit adds. It gets the mode, device and float dtype of its neighbour."""

    def __init__(self, draft: Draft, module: Any, neighbour: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise Refused(f"{module!r:.60} is no module", "Give an instance of `nn.Module`.")
        if any(inner is draft.model for inner in module.modules()):
            raise Refused("The new module holds the model itself", "Give it a copy.")
        if draft.captured and draft.class_specs.get(module):
            raise Refused("The new module is in the model already", "Give a `copy.deepcopy` of it.")
        self.draft, self.module = draft, module
        self.path = draft.adopt(module)
        module.train(neighbour.training)
        weights = (p for m in (neighbour, draft.model) for p in m.parameters() if p.is_floating_point())
        if (like := next(weights, None)) is not None:
            module.to(like.device, like.dtype)
        # Whether later steps may write into its result.
        self.may_be_overwritten = False
        # Its parts that write into its input.
        self._writers: set[nn.Module] = set()
        self._results: dict[str, Tree] = {}

    def call_on(self, given: list[Var], caller: ModuleCall) -> ModuleCall:
        """A call whose results have the shapes that they have at the example's sizes."""
        call = ModuleCall(self.path, caller.training, {}, caller.state, stock=True, args=tuple(given))
        call.result = map_tree(lambda x: Var(x.dtype, x.shape) if type(x) is Var else x, self._trace(call))
        return call

    def call(
        self, x: Var, args: tuple[Tree, ...], kwargs: dict[str, Tree], training: bool, state: Region
    ) -> tuple[ModuleCall, tuple[Dim, ...]]:
        """A call whose result has the shape of `x` for now, and the shape that it really has."""
        call = ModuleCall(self.path, training, {}, state, stock=True, args=(x, *args), kwargs=kwargs)
        real = self._trace(call)
        first = tensors_of(real)[0]
        call.result = map_tree(lambda leaf: Var(x.dtype, x.shape) if leaf is first else None, real)
        return call, first.shape or ()

    def take_over(self, call: ModuleCall, place: StepPosition) -> list[tuple[Var, tuple[Dim, ...]]]:
        """Redirect another module's call to this one. Returns each old result with its new shape."""
        if type(self.module) is not type(self.draft.captured.modules[call.path]):
            self.draft.disable_fast_paths(place)
        if not self._takes(call.args, call.kwargs):
            call.args, call.kwargs = tuple(tensors_of(call.arguments)[:1]), {}
            self._regenerate_caller(place)
        given = tensors_of(call.arguments)
        wrote = given and Writes(places(call)).first(given[0], 0)
        call.path, call.steps, call.stock, call.hooked = self.path, [], True, False
        self._fit_input(call, tensors_of([*place.callers()][-1].arguments))
        real = self._trace(call)
        if not wrote:
            self.protect_input(place)
        old, new = tensors_of(call.result), tensors_of(real)
        if len(new) < len(old) and _is_read(old[len(new) :], place):
            obstacle = f"The old module gives {len(old)} tensors, and the new one only {len(new)}"
            raise Refused(obstacle, "Give one that returns as many.")
        if (type(real) is Var) != (type(call.result) is Var):
            call.result = map_tree(lambda leaf: old[0] if leaf is new[0] else None, real)
            self._regenerate_caller(place)
        return [(before, after.shape or ()) for before, after in zip(old, new)]

    def _regenerate_caller(self, place: StepPosition) -> None:
        """The new module is called differently from the old one, so its caller needs a new `forward`."""
        self.draft.is_rewritten = True
        if place.caller:
            place.caller.step.stock = False

    def _fit_input(self, call: ModuleCall, inputs: list[Var]) -> None:
        """A first layer with another number of input channels changes the model's input."""
        first = next(m for m in self.module.modules() if not m._modules)
        x = next(iter(call.args), None)
        if x not in inputs or not isinstance(first, (*_CONVOLUTIONS, nn.Linear)):
            return
        is_linear = isinstance(first, nn.Linear)
        axis, size = (len(x.shape) - 1, first.in_features) if is_linear else (1, first.in_channels)
        spec = self.draft.input_specs[inputs.index(x)]

        def changed(shape: Any) -> Any:
            return (*shape[:axis], size, *shape[axis + 1 :])

        new = replace(spec, shape=changed(spec.shape), example=changed(spec.example))
        trees = map_tree(lambda leaf: new if leaf is spec else leaf, self.draft.interface.inputs)
        self.draft.interface = replace(self.draft.interface, inputs=trees)
        x.shape = changed(x.shape)

    def _takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            inspect.signature(self.module.forward).bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def _trace(self, call: ModuleCall) -> Tree:
        """What it returns at the example's sizes."""
        size = self.draft.sizes.size

        def spec(leaf: Any) -> Any:
            if type(leaf) is not Var:
                return leaf
            if leaf.shape is None:
                return size(leaf.expr)
            sizes = tuple(map(size, leaf.shape))
            return TensorSpec("x", leaf.dtype, sizes, sizes)

        call.arguments = by_name(self.module, call.args, call.kwargs)
        inputs = map_tree(spec, call.arguments)
        if (key := repr(inputs)) not in self._results:
            self._results[key] = self._capture(inputs).tape.root.result
        return self._results[key]

    def _capture(self, inputs: dict[str, Tree]) -> Captured:
        try:
            found = capture(self.module, training=False, interface=Interface(inputs))
        except ExportError as error:
            shapes = " and ".join(str(spec.shape) for spec in leaves(inputs, TensorSpec))
            obstacle = f"The new module does not take what arrives there: {cause_of(error)}"
            raise Refused(obstacle, f"Give one that takes {shapes}.") from error
        self.may_be_overwritten = is_overwritable(found.tape.outputs[0])
        for root in (found.tape.root, *found.others):
            for x in tensors_of(root.arguments)[:1]:
                if writer := Writes(places(root)).first(x, 0):
                    self._writers.add(found.modules[writer.step.path])
        return found

    def protect_input(self, place: StepPosition) -> None:
        """Keep it from overwriting an input that other steps, or their gradients, still need."""
        if all("inplace" in vars(module) and not module._modules for module in self._writers):
            for module in self._writers:
                vars(module)["inplace"] = False
            return
        x = tensors_of(place.step.arguments)[0]
        substitute([place], {x: derive(place, "Tensor.clone", x, like=x)})
        self._regenerate_caller(place)


def _is_read(values: list[Var], place: StepPosition) -> bool:
    """Whether the module that makes a call does anything with these results."""
    steps = [inner.step for step in place.steps for inner in places(step)]
    returned = [caller.result for caller in place.callers()]
    return not set(values).isdisjoint(tensors_of([returned, [reads_of(step) for step in steps]]))


def required_by(module: nn.Module) -> list[str]:
    """The parameters of its `forward` that have no default. There is always a first."""
    plain = named_parameters_of(module)
    return [p.name for at, p in enumerate(plain) if p.default is p.empty or not at] or ["input"]


def further_arguments(
    draft: Draft,
    module: nn.Module,
    place: StepPosition,
    tape: list[StepPosition],
    inputs: Sequence[str] | None,
) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
    """What a module that goes beside a place takes after its first argument."""
    own = dict(zip((spec.name for spec in draft.input_specs), tensors_of(tape[-1].step.arguments)))
    neighbour, wanted = draft.module_of(place), required_by(module)[1:]
    theirs = (place.step.args[1:], place.step.kwargs) if neighbour is not None else ((), {})
    if inputs == "neighbour" or (inputs is None and type(neighbour).__name__ == type(module).__name__):
        return theirs
    if inputs is not None:
        return tuple(own.get(name) or _earlier(draft, name, place, tape) for name in as_list(inputs)), {}
    if all(name in own for name in wanted):
        return (), {name: own[name] for name in wanted}
    passed = set(map(unaliased, tensors_of(theirs)))
    for name in wanted:
        if (alike := matching_name(name, own)) and own[alike] not in passed:
            obstacle = f"The new module's `{name}` may be the model's `{alike}`, or what its neighbour gets"
            raise Refused(obstacle, f'Say which: `inputs=["{alike}"]` or `inputs="neighbour"`.')
    return theirs


def _earlier(draft: Draft, name: str, place: StepPosition, tape: list[StepPosition]) -> Var:
    spot = draft.spot(name, tape)
    if spot.place and spot.place.position > place.position:
        raise Refused(f"`{name}` is computed after that place", "Name an earlier tensor.")
    if spot.place:
        spot.place.regenerate_callers()
    return spot.value


def matching_name(parameter: str, names: Iterable[str]) -> str | None:
    """The parameter's own name, or else the only one with all its words: `attention_mask` for `mask`."""
    words = {name: _words(name) for name in names}
    alike = [name for name, own in words.items() if own == _words(parameter)]
    alike = alike or [name for name, own in words.items() if own > _words(parameter)]
    return alike[0] if len(alike) == 1 else None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower()))
