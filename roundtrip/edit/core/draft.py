"""An edit in progress. It changes the model and its tapes in place, and is undone if it fails."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import torch
from torch import nn

from roundtrip.codegen.build import ModuleBuilder
from roundtrip.codegen.classes import generate, recipe_for, recipe_of
from roundtrip.edit.core.account import Account
from roundtrip.edit.core.concrete_shapes import ConcreteShapes
from roundtrip.edit.core.file_names import CHAINS, Locator, Spot
from roundtrip.edit.core.module_tree import slots_in
from roundtrip.edit.core.plain_attributes import Attributes
from roundtrip.edit.core.refusals import Refused, cause_of, listed
from roundtrip.edit.core.snapshot import Snapshot
from roundtrip.edit.core.tapes import StepPosition, places, unaliased
from roundtrip.errors import EditError, ExportError
from roundtrip.gc_pause import paused_collection
from roundtrip.ir.graph import map_tree
from roundtrip.ir.interface import attach, interface_of
from roundtrip.ir.layers import LAYERS
from roundtrip.ir.program import ClassSpec, Interface, ModuleSpec, TensorSpec
from roundtrip.ir.tape import ALIAS, ModuleCall
from roundtrip.progress import progress
from roundtrip.tracer import Captured, capture
from roundtrip.tracer.capture import capture_switches
from roundtrip.tracer.introspection.unwrapping import is_wrapped
from roundtrip.tracer.to_program.class_specs import build_class_specs
from roundtrip.tracer.to_program.wrapped_models import Wrapped
from roundtrip.tracer.traced_model import TracedModel
from roundtrip.tracer.tracer import Refusal

_SHORTCUTS = (nn.TransformerEncoderLayer, nn.TransformerEncoder, nn.TransformerDecoder)


@contextmanager
def editing(model: nn.Module, request: str, example: Any, dry_run: bool) -> Iterator["Draft"]:
    """`request` continues "cannot", and heads the account."""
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
            draft.share_again()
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
        self._examples = [] if example is None else [example]
        # Whether a tape now says something else than the code that made it.
        self.is_rewritten = False
        # Whether the tapes have the arithmetic on fixed sizes, in place of its results.
        self.keeps_sizes = False
        # What each module's `forward` did when it was traced, while the module keeps that code.
        self.drawn: dict[nn.Module, ClassSpec | None] = {}
        # Resized constants that no module has as an attribute, by identity.
        self.homeless: set[int] = set()
        # The modules that stand for a shared one in one of its places, and the shared ones.
        self._twins: dict[nn.Module, nn.Module] = {}

    @cached_property
    def captured(self) -> Captured:
        if is_wrapped(self.model):
            raise Refused("It is compiled, sharded or wrapped", "Edit the plain model, and then wrap it.")
        if not (self._examples or interface_of(self.model) or Wrapped.inside(self.model)):
            raise Refused("This model does not know its inputs", "Pass `example=`.")
        try:
            captured = self._capture(self._examples)
        except ExportError as error:
            raise Refused(f"It cannot be traced: {cause_of(error)}", "Change that code first.") from error
        self._check_twins(captured)
        self._begin_at(captured, self._examples)
        return captured

    def _capture(self, examples: list[Any]) -> Captured:
        return capture(self.model, examples, training=False, keep_sizes=self.keeps_sizes)

    def _begin_at(self, captured: Captured, examples: list[Any]) -> None:
        self.drawn, self.locator = _class_specs(captured), Locator(captured)
        self._attributes = Attributes(self.model, captured, lambda: self._capture(examples))

    def start_from(self, example: Any) -> None:
        self._examples = [example]

    @property
    def interface(self) -> Interface:
        assert self.captured.program.interface is not None
        return self.captured.program.interface

    @interface.setter
    def interface(self, interface: Interface) -> None:
        self.captured.program.interface = interface

    @cached_property
    def sizes(self) -> ConcreteShapes:
        return ConcreteShapes(self.captured.tape.hints)

    @property
    def roots(self) -> list[ModuleCall]:
        """The runs in eval mode, and then those in train mode if that is kept."""
        return [self.captured.tape.root, *self.captured.others]

    def parameter(self, name: str) -> str:
        """The parameter of `forward` for an input, which goes by either name."""
        specs = {key: spec for key, spec in self.interface.inputs.items() if type(spec) is TensorSpec}
        if (found := next((key for key, spec in specs.items() if name in (key, spec.name)), None)) is None:
            known = listed([spec.name for spec in specs.values()], "or")
            raise Refused(f"The model has no tensor `{name}` as an argument of its own", f"Try {known}.")
        return found

    def is_path(self, name: str) -> bool:
        """A module's path comes before a name from the file."""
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

    def single_out(self, path: str) -> nn.Module:
        """The module in that one place, though other places may hold it too. Ask before tracing."""
        module = self.inner(path)
        above, _, name = path.rpartition(".")
        if sum(child is module for m in self.model.modules() for child in m._modules.values()) < 2:
            return module
        twin = copy.copy(module)
        vars(twin).update({key: item.copy() for key, item in vars(twin).items() if isinstance(item, dict)})
        self.find(above)._modules[name], self._twins[twin] = twin, module
        return twin

    def _check_twins(self, captured: Captured) -> None:
        called = [
            captured.modules[p.step.path]
            for p in places(captured.tape.root)
            if isinstance(p.step, ModuleCall)
        ]
        for twin, shared in self._twins.items():
            both = [module for module in called if module in (twin, shared)]
            if both[1:] and len(set(both)) == 1 and shared in captured.modules.values():
                paths = listed(path for path, module in captured.modules.items() if module in (twin, shared))
                raise Refused(
                    f"{paths} are one module, and the code does not tell their calls apart",
                    "Name both, or one of its tensors.",
                )

    def share_again(self) -> None:
        for twin, slots in slots_in(self.model).items() if self._twins else ():
            for holder, name in slots if twin in self._twins else ():
                if type(twin) is type(shared := self._twins[twin]) and twin._modules == shared._modules:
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
        return (
            self.captured.modules[place.step.path] if place and isinstance(place.step, ModuleCall) else None
        )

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

    def leave_shortcuts(self, place: StepPosition) -> None:
        """torch's transformers read their parts' weights and settings in place of calling them."""
        for caller in place.callers():
            if caller.stock and isinstance(self.captured.modules[caller.path], _SHORTCUTS):
                caller.stock, self.is_rewritten = False, True

    def adopt(self, module: nn.Module) -> str:
        """A path for a new module's calls to go by until the tapes are drawn."""
        self.snapshots.append(Snapshot(module))
        self.captured.modules[key := f" new {len(self.captured.modules)}"] = module
        return key

    def undo(self) -> None:
        for snapshot in reversed(self.snapshots):
            snapshot.restore()

    def finish(self, advice: str = "", *, exactly: bool = False) -> None:
        """Bring each `forward` in line with the tapes, and check the model by tracing it anew.

        Code that is kept may work out numbers from the sizes that have changed. With `exactly`, it has to
        arrive at those on the tapes.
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
        self._begin_at(found, [])

    def _check(self, exactly: bool) -> Captured | None:
        """The new trace, or None if more of its code has to be written from the tapes."""
        if self.is_rewritten:
            self._redraw()
        attach(self.model, self.interface)
        try:
            found = self._capture([])
        except Refusal as error:
            # Kept code may assert the old sizes, or call a rewritten module in a way that it does not know.
            modules = dict(self.model.named_modules())
            suspects = [modules[path] for path in error.paths if self.drawn.get(modules[path])]
            stale = [module for module in self.drawn if type(module) in map(type, suspects[-1:])]
            if not (stale and (exactly or self.is_rewritten)):
                raise
        else:
            now = _class_specs(found) if exactly else {}
            if not (stale := [m for m, new in now.items() if self.drawn.get(m) and self.drawn[m] != new]):
                return found
        for module in stale:
            del self.drawn[module]
        return None

    def _redraw(self) -> None:
        traced, old = TracedModel(self.model), self.captured.modules
        paths = {module: path for path, module in traced.modules.items()}
        for root in self.roots:
            for place in places(root):
                if isinstance(call := place.step, ModuleCall):
                    module = old[call.path]
                    if call.stock and call.steps and isinstance(module, CHAINS):
                        call.stock = _is_chain(
                            call, [paths[child] for child in module._modules.values() if child is not None]
                        )
                    call.path = paths[module]
        self.captured.modules = traced.modules
        modes = self.captured.modes
        for kept in (modes.kept_eval, modes.kept_train):
            kept[:] = [paths[old[path]] for path in kept if old[path] in paths]
        modes.switches = capture_switches(traced) if modes.switches else []
        scoping = build_class_specs(traced, self.roots, self.captured.dropped, modes)
        custom = [visit.call for visit in scoping.visits.values() if not visit.stock]
        if (class_spec := traced.specs[""].class_spec) and class_spec.graphs:
            order = [*self.interface.inputs, *class_spec.graphs[0].inputs]
            graphs = [replace(f, inputs={name: f.inputs[name] for name in order}) for f in class_spec.graphs]
            traced.specs[""].class_spec = replace(class_spec, graphs=tuple(graphs))
        # Generated code passes as arguments what went through an object. Caller and callee have to agree.
        visits = [visit for visit in scoping.visits.values() if visit.extra_inputs or visit.extra_outputs]
        linked = {v.call.path for visit in visits for v in (visit, visit.caller) if v}
        if any(self._is_outdated(traced.modules[path], traced.specs[path]) for path in linked):
            for path in linked:
                self.drawn.pop(traced.modules[path], None)
        builder, hooked = ModuleBuilder(), {call.path for call in custom if call.hooked}
        for path in dict.fromkeys(call.path for call in custom):
            if self.rewrite(traced.modules[path], traced.specs[path], builder) and path in hooked:
                raise Refused(
                    f"The `forward` of `{path or 'the model'}` has to change, and a hook alters its work",
                    "Remove the hook, and add it again after the edit.",
                )

    def rewrite(self, module: nn.Module, spec: ModuleSpec, builder: ModuleBuilder) -> bool:
        """Give a module the class that its scope calls for, unless its own still does that."""
        if not self._is_outdated(module, spec):
            return False
        if spec.layer == "Fused" and spec.class_spec and spec.class_spec.graphs:
            # It is no longer just a layer and its activation.
            spec.layer, spec.settings = "Module", {}
        if self.captured.has_folded_sizes:
            self.interface = replace(self.interface, keeps_sizes=False)
        recipe = recipe_of(type(module))
        self.drawn.pop(module, None)
        if recipe is None and type(module) not in LAYERS.values():
            self._check_trains(module, spec)
        attributes = self._attributes.of(module, spec.class_spec)
        if attributes and spec.class_spec:
            module.__class__ = generate(replace(recipe_for(spec), attributes=attributes))
        else:
            module.__class__ = builder.class_of(spec)
        for name in ["forward", *(recipe.constants if recipe else ())]:
            vars(module).pop(name, None)
        vars(module).update(spec.constants)
        return True

    def _check_trains(self, module: nn.Module, spec: ModuleSpec) -> None:
        """The module's own code may train in a way that a generated class could not."""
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
            repr(spec.class_spec) != repr(self.drawn.get(module))
            or (recipe is not None and recipe.lists != recipe_for(spec).lists)
            or any(id(tensor) in self.homeless for tensor in spec.constants.values())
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
