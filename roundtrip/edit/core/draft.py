"""An edit in progress. It changes the model and its tapes in place, and is undone if it fails."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from roundtrip.codegen.build import ModuleBuilder
from roundtrip.codegen.classes import recipe_for, recipe_of
from roundtrip.edit.core.account import Account
from roundtrip.edit.core.concrete_shapes import ConcreteShapes
from roundtrip.edit.core.file_names import CHAINS, Locator, Spot
from roundtrip.edit.core.further_calls import FurtherCalls
from roundtrip.edit.core.module_tree import Slot, slots_in
from roundtrip.edit.core.plain_attributes import EditedAttributes
from roundtrip.edit.core.refusals import Refused, cause_of, listed
from roundtrip.edit.core.snapshot import Snapshot
from roundtrip.edit.core.tapes import StepPosition, places, unaliased
from roundtrip.errors import EditError, ExportError
from roundtrip.gc_pause import paused_collection
from roundtrip.ir.dataflow import graphs_of
from roundtrip.ir.graph import leaves, map_tree
from roundtrip.ir.interface import attach, interface_of
from roundtrip.ir.layers import LAYERS
from roundtrip.ir.program import ClassSpec, Interface, ModuleSpec, TensorSpec
from roundtrip.ir.tape import ALIAS, ModuleCall
from roundtrip.progress import progress
from roundtrip.tracer import Captured, capture, capture_calls
from roundtrip.tracer.calls import merge_calls
from roundtrip.tracer.capture import capture_switches
from roundtrip.tracer.introspection.unwrapping import is_wrapped
from roundtrip.tracer.to_program.class_specs import build_class_specs
from roundtrip.tracer.to_program.wrapped_models import Wrapped
from roundtrip.tracer.traced_model import TracedModel
from roundtrip.tracer.tracer import Refusal

_FAST_PATHS = (nn.TransformerEncoderLayer, nn.TransformerEncoder, nn.TransformerDecoder)


@contextmanager
def editing(model: nn.Module, request: str, example: Any, dry_run: bool) -> Iterator["Draft"]:
    """Run an edit, and undo it on failure or in a dry run. `request` completes "cannot ..." in errors."""
    if not isinstance(model, nn.Module):
        raise EditError(
            f"cannot {request}: a `{type(model).__name__}` is no model. Pass what `load` returns."
        )
    with paused_collection():
        draft = Draft(model, example, Account(request, dry_run))
    try:
        # Weights that were made in inference mode could not be trained.
        with progress("Editing"), paused_collection(), torch.inference_mode(False):
            yield draft
            draft.reshare()
            draft.restore_calls()
            draft.account.notes += draft.specialised
            draft.account.fill(draft.snapshots[0], model)
    except BaseException as error:
        draft.undo()
        if not isinstance(error, Refused):
            raise
        lines = [f"cannot {draft.account.request}.", *([f"  {error.chain}"] if error.chain else [])]
        lines.append(f"{error.obstacle}. The model is unchanged. {error.advice}")
        raise EditError("\n".join(lines)) from error.__cause__
    if dry_run:
        draft.undo()


class Draft:
    def __init__(self, model: nn.Module, example: Any, account: Account) -> None:
        self.model, self.account = model, account
        # Of the model, and of each module that is brought into it.
        self.snapshots = [Snapshot(model)]
        self.examples = [] if example is None else [example]
        # Whether a tape now differs from the code that it was traced from.
        self.is_rewritten = False
        # Whether the tapes record arithmetic on fixed sizes, rather than folding it.
        self.keeps_sizes = False
        # Whether the edit is right for all of the model's calls. Otherwise the further ones are set aside.
        self.covers_all_calls = False
        # Whether the edit needs the steps that stock layers take in train mode. Merging calls does too.
        self.needs_train_tape = bool((known := interface_of(model)) and known.calls)
        # A sentence on each axis that tracing has had to fix.
        self.specialised: list[str] = []
        self._aside: tuple[FurtherCalls, Snapshot] | None = None
        # Each module's class spec when it was traced. Without an entry, its `forward` is regenerated.
        self.class_specs: dict[nn.Module, ClassSpec | None] = {}
        # Resized constants that no module has as an attribute, by identity.
        self.unowned: set[int] = set()
        # The original for each copy that `unshare` has made.
        self._originals: dict[nn.Module, nn.Module] = {}

    @cached_property
    def captured(self) -> Captured:
        if is_wrapped(self.model):
            raise Refused("It is compiled, sharded or wrapped", "Edit the plain model, and then wrap it.")
        if not (self.examples or interface_of(self.model) or Wrapped.inside(self.model)):
            raise Refused("This model does not know its inputs", "Pass `example=`.")
        try:
            captured = self._capture(self.examples)
        except ExportError as error:
            is_guess = isinstance(error, Refusal) and error.input_error is not None and not self.examples
            advice = "Pass `example=`." if is_guess else "Change that code first."
            raise Refused(f"It cannot be traced: {cause_of(error)}", advice) from error
        self._check_unshared(captured)
        self._check_specialised(captured)
        self._begin_at(captured)
        if not self.covers_all_calls and (known := interface_of(self.model)) and known.calls:
            further = FurtherCalls(self.model, known.calls)
            self.captured = captured
            self.interface = replace(self.interface, calls=())
            self._match_classes()
            self._aside = further, Snapshot(self.model)
        return captured

    def _check_specialised(self, captured: Captured) -> None:
        """The edited model will refuse other sizes of an axis that tracing has had to fix."""
        known, now = interface_of(self.model), captured.program.interface
        fixed = [notice for notice in captured.specialised if " is fixed at " in notice]
        if self.keeps_sizes or not fixed or now is None:
            return
        if known and not self.examples:
            for old, new in zip(leaves(known.inputs, TensorSpec), leaves(now.inputs, TensorSpec)):
                axes = zip(old.shape or (), new.shape or ()) if old.example is None else ()
                if any(type(was) is not int and type(size) is int for was, size in axes):
                    obstacle = f"Its sizes were only guessed, and {fixed[0]}"
                    raise Refused(obstacle, "Pass `example=` with the sizes that you need.")
        self.specialised = fixed

    def restore_calls(self) -> None:
        """Bring back the methods that the edit has not touched, and say which calls have gone."""
        if self._aside:
            further, before = self._aside
            if kept := further.untouched(before):
                self._begin_at(first := self._capture([]))
                self.captured = merge_calls(first, kept)
                # The methods' tapes have the attributes' values, so those can no longer be set.
                for module, spec in self._match_classes():
                    spec.reads = dict.fromkeys(spec.reads)
                    module.__class__ = ModuleBuilder().class_of(spec)
            self.account.notes += further.note(kept)

    def _match_classes(self) -> list[tuple[nn.Module, ModuleSpec]]:
        """Give the generated classes the code of just the calls that were captured. Returns the changed."""
        builder, changed = ModuleBuilder(), []
        for path, spec in self.captured.program.root.walk():
            recipe = recipe_of(type(module := self.captured.modules[path]))
            is_called = not path or graphs_of(spec)
            if recipe and is_called and repr(recipe.class_spec) != repr(spec.class_spec):
                self.class_specs.pop(module, None)
                self.rewrite(module, spec, builder)
                self.class_specs[module] = spec.class_spec
                changed.append((module, spec))
        attach(self.model, self.interface)
        return changed

    def _capture(self, examples: list[Any]) -> Captured:
        capturer: Callable[..., Captured] = capture_calls if self.covers_all_calls else capture
        trace = partial(
            capturer,
            self.model,
            examples,
            training=False,
            keep_sizes=self.keeps_sizes,
            # `set_shapes` has to see each size that the code branches on or loops over.
            keep_control_flow=not self.keeps_sizes,
            infer_training=not self.needs_train_tape,
        )
        self._latest = EditedAttributes(self.model, trace)
        return self._latest.captured

    def _begin_at(self, captured: Captured) -> None:
        self.class_specs, self.locator, self._attributes = (
            _class_specs(captured),
            Locator(captured),
            self._latest,
        )

    @property
    def interface(self) -> Interface:
        assert self.captured.program.interface is not None
        return self.captured.program.interface

    @interface.setter
    def interface(self, interface: Interface) -> None:
        self.captured.program.interface = interface

    @property
    def input_specs(self) -> list[TensorSpec]:
        return leaves(self.interface.inputs, TensorSpec)

    @property
    def tensor_parameters(self) -> dict[str, TensorSpec]:
        """The parameters of `forward` that take a single tensor."""
        return {key: spec for key, spec in self.interface.inputs.items() if type(spec) is TensorSpec}

    @cached_property
    def sizes(self) -> ConcreteShapes:
        return ConcreteShapes(self.captured.tape.hints)

    @property
    def roots(self) -> list[ModuleCall]:
        """The root calls of the tapes: eval mode first, and then train mode if that may differ."""
        return [self.captured.tape.root, *self.captured.others]

    def parameter(self, name: str) -> str:
        """The parameter of `forward` for an input, which goes by either name."""
        specs = self.tensor_parameters
        if (found := next((key for key, spec in specs.items() if name in (key, spec.name)), None)) is None:
            known = listed([spec.name for spec in specs.values()], "or")
            raise Refused(f"The model has no tensor `{name}` as an argument of its own", f"Try {known}.")
        return found

    def is_path(self, name: str) -> bool:
        """Whether it is a module's path, which takes precedence over a name in the file."""
        module: nn.Module | None = self.model
        for step in name.split(".") if name and isinstance(name, str) else ():
            module = module._modules.get(step) if module is not None else None
        return module is not None

    def spot(self, name: str, tape: list[StepPosition], *, is_input: bool = False) -> Spot:
        """The tensor of that name in the file, or that a node of that name gives or takes first."""
        tensor = self.locator.tensor_name(name, is_input=is_input)
        if spot := self.locator.spot(tensor, tape):
            return spot
        known = [*(path for path, _ in self.model.named_modules() if path), *self.locator.known()]
        near = get_close_matches(name, [other for other in known if other != name]) or known[:8]
        if tape[-1].step.training:
            obstacle = f"`{name}` is not computed in the same way in train mode"
        elif self.locator.has_named(tensor):
            obstacle = f"`{tensor}` lies inside a layer, is a size or a constant, or has gone with an edit"
        else:
            obstacle = f"There is no module `{name}`, nor a tensor or node of that name"
        raise Refused(obstacle, f"Try {listed(near, 'or')}.")

    @cached_property
    def _slots(self) -> dict[nn.Module, list[Slot]]:
        """For `unshare`, which an edit calls for each of its paths before it changes anything else."""
        return slots_in(self.model)

    def unshare(self, path: str) -> nn.Module:
        """The module at a path, copied if other paths hold it too. Call this before tracing."""
        module = self.inner(path)
        above, _, name = path.rpartition(".")
        if len(self._slots[module]) < 2:
            return module
        del self._slots
        clone = copy.copy(module)
        vars(clone).update({key: item.copy() for key, item in vars(clone).items() if isinstance(item, dict)})
        self.find(above)._modules[name], self._originals[clone] = clone, module
        return clone

    def _check_unshared(self, captured: Captured) -> None:
        steps = (place.step for place in places(captured.tape.root))
        called = [captured.modules[step.path] for step in steps if isinstance(step, ModuleCall)]
        for clone, shared in self._originals.items():
            both = [module for module in called if module in (clone, shared)]
            if both[1:] and len(set(both)) == 1 and shared in captured.modules.values():
                paths = listed(path for path, module in captured.modules.items() if module in (clone, shared))
                raise Refused(
                    f"{paths} are one module, and the code does not tell their calls apart",
                    "Name both, or one of its tensors.",
                )

    def reshare(self) -> None:
        """Put the original back wherever the edit has left a copy from `unshare` as it was."""
        for clone, slots in slots_in(self.model).items() if self._originals else ():
            shared = self._originals.get(clone)
            if shared is not None and type(clone) is type(shared) and clone._modules == shared._modules:
                for holder, name in slots:
                    holder._modules[name] = shared

    def find(self, path: str) -> nn.Module:
        if not isinstance(path, str):
            raise Refused(
                f"{path!r:.60} is no path", 'Name a module as `named_modules()` does: "layer1.0.conv".'
            )
        module = self.model
        for name in path.split(".") if path else ():
            if (child := module._modules.get(name)) is None:
                paths = [known for known, _ in self.model.named_modules() if known]
                near = get_close_matches(path, paths) or [name for name, _ in self.model.named_children()]
                raise Refused(f"There is no module `{path}`", f"Try {listed(near[:8] or [''], 'or')}.")
            module = child
        return module

    def inner(self, path: str) -> nn.Module:
        if (module := self.find(path)) is self.model:
            raise Refused("That is the model itself", "Name one of its modules.")
        return module

    def module_of(self, place: StepPosition | None) -> nn.Module | None:
        """The module that is called at a place, if one is."""
        step = place and place.step
        return self.captured.modules[step.path] if isinstance(step, ModuleCall) else None

    def calls_into(self, modules: set[nn.Module], tape: list[StepPosition]) -> list[StepPosition]:
        """The calls of these modules that are not made by one of them."""
        return [p for p in tape if self.module_of(p) in modules and self.module_of(p.caller) not in modules]

    def calls_of(
        self, modules: list[nn.Module], tape: list[StepPosition], last: bool
    ) -> list[list[StepPosition]]:
        """Each module's calls. A list that is never called stands for its first or its last member."""
        own: dict[nn.Module | None, list[StepPosition]] = defaultdict(list)
        for place in tape:
            own[self.module_of(place)].append(place)
        for module in modules:
            if not own[module]:
                members = self.calls_into(set(module.modules()), tape)
                own[module] = members[-1:] if last else members[:1]
        return [own[module] for module in modules]

    def disable_fast_paths(self, place: StepPosition) -> None:
        """Regenerate torch's transformers around a place, since their fast paths bypass their children."""
        for caller in place.callers():
            if caller.stock and isinstance(self.captured.modules[caller.path], _FAST_PATHS):
                caller.stock, self.is_rewritten = False, True

    def adopt(self, module: nn.Module) -> str:
        """Register a new module, and return a temporary path for its calls on the tapes."""
        self.snapshots.append(Snapshot(module))
        self.captured.modules[key := f" new {len(self.captured.modules)}"] = module
        return key

    def undo(self) -> None:
        for snapshot in reversed(self.snapshots):
            snapshot.restore()

    def finish(self, advice: str = "", *, exactly: bool = False) -> None:
        """Bring each `forward` in line with the tapes, and check the model by tracing it anew.

        Code that is kept may compute numbers from the sizes that have changed. With `exactly`, those have to
        equal the numbers on the tapes.
        """
        try:
            while (found := self._check(exactly)) is None:
                self.is_rewritten = True
        except ExportError as error:
            raise Refused(f"It would no longer run: {cause_of(error)}", advice) from error
        trained = self.interface.training
        assert found.program.interface is not None
        found.program.interface = replace(found.program.interface, names=self.locator.carried_over(found))
        self.captured, self.is_rewritten = found, False
        vars(self).pop("sizes", None)
        if trained and not self.interface.training:
            raise Refused("It would run in eval mode, but no longer in train mode", advice)
        attach(self.model, self.interface)
        self._begin_at(found)

    def _check(self, exactly: bool) -> Captured | None:
        """The new trace, or None if more code has to be generated from the tapes."""
        if self.is_rewritten:
            self._regenerate()
        attach(self.model, self.interface)
        try:
            found = self._capture([])
        except Refusal as error:
            # Kept code may assert the old sizes, or call a rewritten module in a way that it does not know.
            modules = dict(self.model.named_modules())
            suspects = [modules[path] for path in error.paths if self.class_specs.get(modules[path])]
            stale = [module for module in self.class_specs if type(module) in map(type, suspects[-1:])]
            if not (stale and (exactly or self.is_rewritten)):
                raise
        else:
            old, now = self.class_specs, _class_specs(found) if exactly else {}
            if not (stale := [m for m, new in now.items() if old.get(m) and old[m] != new]):
                return found
        for module in stale:
            del self.class_specs[module]
        return None

    def _regenerate(self) -> None:
        traced, old = TracedModel(self.model), self.captured.modules
        paths = {module: path for path, module in traced.modules.items()}
        for root in self.roots:
            for place in places(root):
                if isinstance(call := place.step, ModuleCall):
                    module = old[call.path]
                    if call.stock and call.steps and isinstance(module, CHAINS):
                        children = [child for child in module._modules.values() if child is not None]
                        call.stock = _is_chain(call, [paths[child] for child in children])
                    call.path = paths[module]
        self.captured.modules = traced.modules
        modes = self.captured.modes
        for kept in (modes.kept_eval, modes.kept_train):
            kept[:] = [paths[old[path]] for path in kept if old[path] in paths]
        modes.switches = capture_switches(traced) if modes.switches else []
        ownership = build_class_specs(traced, self.roots, self.captured.dropped, modes)
        custom = [visit.call for visit in ownership.visits.values() if not visit.stock]
        if (class_spec := traced.specs[""].class_spec) and class_spec.graphs:
            order = [*self.interface.inputs, *class_spec.graphs[0].inputs]
            graphs = [replace(f, inputs={name: f.inputs[name] for name in order}) for f in class_spec.graphs]
            traced.specs[""].class_spec = replace(class_spec, graphs=tuple(graphs))
        # Generated code passes as arguments what went through an object. Caller and callee have to agree.
        visits = [visit for visit in ownership.visits.values() if visit.extra_inputs or visit.extra_outputs]
        linked = {v.call.path for visit in visits for v in (visit, visit.caller) if v}
        if any(self._is_outdated(traced.modules[path], traced.specs[path]) for path in linked):
            for path in linked:
                self.class_specs.pop(traced.modules[path], None)
        builder, hooked = ModuleBuilder(), {call.path for call in custom if call.hooked}
        for path in dict.fromkeys(call.path for call in custom):
            if self.rewrite(traced.modules[path], traced.specs[path], builder) and path in hooked:
                raise Refused(
                    f"The `forward` of `{path or 'the model'}` has to change, and a hook alters its work",
                    "Remove the hook, and add it again after the edit.",
                )

    def rewrite(self, module: nn.Module, spec: ModuleSpec, builder: ModuleBuilder) -> bool:
        """Give a module the class for its spec, unless its own still matches. Returns whether it changed."""
        if not self._is_outdated(module, spec):
            return False
        if spec.layer == "Fused" and spec.class_spec and spec.class_spec.graphs:
            # It is no longer just a layer and its activation.
            spec.layer, spec.settings = "Module", {}
        if self.captured.has_folded_sizes:
            self.interface = replace(self.interface, keeps_sizes=False)
        recipe = recipe_of(type(module))
        self.class_specs.pop(module, None)
        if recipe is None and type(module) not in LAYERS.values():
            self._check_trains(module, spec)
        self._attributes.carry_over(module, spec)
        module.__class__ = builder.class_of(spec)
        for name in ["forward", *(recipe.constants if recipe else ())]:
            vars(module).pop(name, None)
        vars(module).update(spec.constants)
        return True

    def _check_trains(self, module: nn.Module, spec: ModuleSpec) -> None:
        """Refuse to replace the user's own `forward` if its train mode could not be traced."""
        name, graphs = type(module).__name__, spec.class_spec.graphs if spec.class_spec else ()
        if not self.interface.training and graphs and all(graph.training is False for graph in graphs):
            raise Refused(
                f"The `forward` of `{name}` has to change, and its train mode cannot be traced",
                "`roundtrip.save` tells why. To do without training, save it with `training=False`, and edit "
                "what `load` returns.",
            )

    def _is_outdated(self, module: nn.Module, spec: ModuleSpec) -> bool:
        recipe = recipe_of(type(module))
        return (
            repr(spec.class_spec) != repr(self.class_specs.get(module))
            or (recipe is not None and recipe.lists != recipe_for(spec).lists)
            or any(id(tensor) in self.unowned for tensor in spec.constants.values())
        )


def _class_specs(captured: Captured) -> dict[nn.Module, ClassSpec | None]:
    return {captured.modules[path]: spec.class_spec for path, spec in captured.program.root.walk()}


def _is_chain(call: ModuleCall, paths: list[str]) -> bool:
    """Whether all that a call does is to hand its input through the modules at these paths."""
    steps = [step for step in call.steps if isinstance(step, ModuleCall) or step.target != ALIAS]
    if [step.path if isinstance(step, ModuleCall) and not step.kwargs else None for step in steps] != paths:
        return False
    given = [(*call.arguments.values(),), *((step.result,) for step in steps)]
    taken = [*(step.args for step in steps), (call.result,)]
    return bool(map_tree(unaliased, given) == map_tree(unaliased, taken))


def as_list(paths: str | Sequence[str]) -> list[str]:
    return list(paths) if isinstance(paths, list | tuple) else [paths]  # type: ignore[list-item]
