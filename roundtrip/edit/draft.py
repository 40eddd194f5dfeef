"""An edit in progress. It changes the model and its tapes in place, and is undone if it fails."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from torch import nn

from roundtrip.edit.account import Account
from roundtrip.edit.refusals import Refused, cause_of, listed
from roundtrip.edit.snapshot import Snapshot
from roundtrip.edit.tapes import Place, places, unaliased
from roundtrip.edit.typical import TypicalSizes
from roundtrip.errors import EditError, ExportError
from roundtrip.exporters.capture import Captured, capture
from roundtrip.exporters.capture.blueprints import draw_blueprints
from roundtrip.exporters.capture.subject import Subject
from roundtrip.exporters.tape import ALIAS, Call
from roundtrip.program.build import Builder
from roundtrip.program.classes import recipe_for, recipe_of
from roundtrip.program.graph import map_tree
from roundtrip.program.interface import attach, interface_of
from roundtrip.program.scope import Blueprint, Interface, Scope


@contextmanager
def editing(model: nn.Module, request: str, example: Any, dry_run: bool) -> Iterator["Draft"]:
    """`request` continues "cannot", and heads the account."""
    if not isinstance(model, nn.Module):
        raise EditError(
            f"cannot {request}: a `{type(model).__name__}` is no model. Pass what `load` returns."
        )
    before = Snapshot(model)
    draft = Draft(model, example, Account(request, dry_run))
    try:
        yield draft
        draft.account.fill(before, model)
    except BaseException as error:
        before.restore()
        if not isinstance(error, Refused):
            raise
        lines = [f"cannot {draft.account.request}.", *([f"  {error.chain}"] if error.chain else [])]
        lines.append(f"{error.obstacle}. The model is unchanged. {error.advice}")
        raise EditError("\n".join(lines)) from error.__cause__
    if dry_run:
        before.restore()


class Draft:
    def __init__(self, model: nn.Module, example: Any, account: Account) -> None:
        self.model, self.account = model, account
        self._examples = [] if example is None else [example]
        # Whether a tape now says something else than the code that made it.
        self.is_rewritten = False
        # What each module's `forward` did when it was traced.
        self.drawn: dict[nn.Module, Blueprint | None] = {}
        # Resized constants that no module has as an attribute, by identity.
        self.homeless: set[int] = set()

    @cached_property
    def captured(self) -> Captured:
        if not self._examples and interface_of(self.model) is None:
            raise Refused("This model does not know its inputs", "Pass `example=`.")
        try:
            captured = capture(self.model, self._examples, training=False)
        except ExportError as error:
            raise Refused(f"It cannot be traced: {cause_of(error)}", "Change that code first.") from error
        self.drawn = {captured.modules[path]: scope.blueprint for path, scope in captured.program.root.walk()}
        return captured

    @property
    def interface(self) -> Interface:
        assert self.captured.program.interface is not None
        return self.captured.program.interface

    @interface.setter
    def interface(self, interface: Interface) -> None:
        self.captured.program.interface = interface

    @property
    def sizes(self) -> TypicalSizes:
        return TypicalSizes(self.captured.tape.hints)

    @property
    def roots(self) -> list[Call]:
        """The run in eval mode, and the one in train mode if there is one."""
        return [root for root in (self.captured.tape.root, self.captured.training) if root]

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

    def calls_of(self, module: nn.Module, tape: list[Place]) -> list[Place]:
        modules = self.captured.modules
        return [p for p in tape if isinstance(p.step, Call) and modules[p.step.path] is module]

    def adopt(self, module: nn.Module) -> str:
        """A path for a new module's calls to go by until the tapes are drawn."""
        self.captured.modules[key := f" new {len(self.captured.modules)}"] = module
        return key

    def finish(self, advice: str = "") -> None:
        """Bring each `forward` in line with the tapes, check the model, and forget the trace."""
        try:
            if self.is_rewritten:
                self._redraw()
            attach(self.model, self.interface)
            interface = capture(self.model, training=False).program.interface
        except ExportError as error:
            raise Refused(f"It would no longer run: {cause_of(error)}", advice) from error
        assert interface is not None
        if self.interface.training and not interface.training:
            raise Refused("It would run in eval mode, but no longer in train mode", advice)
        self.sign(interface)

    def sign(self, interface: Interface) -> None:
        attach(self.model, interface)
        self._examples, self.is_rewritten = [], False
        del self.captured

    def _redraw(self) -> None:
        subject, old = Subject(self.model), self.captured.modules
        paths = {module: path for path, module in subject.modules.items()}
        for root in self.roots:
            for place in places(root):
                if isinstance(call := place.step, Call):
                    module = old[call.path]
                    if call.stock and call.steps and isinstance(module, nn.Sequential):
                        call.stock = _is_chain(call, [paths[child] for child in module])
                    call.path = paths[module]
        kept_eval = [paths[old[path]] for path in self.captured.kept_eval if old[path] in paths]
        scoping = draw_blueprints(subject, self.roots, self.captured.dropped, kept_eval)
        custom = [visit for visit in scoping.visits.values() if not visit.stock]
        if (blueprint := subject.scopes[""].blueprint) and blueprint.forms:
            order = [*self.interface.inputs, *blueprint.forms[0].inputs]
            forms = [replace(f, inputs={name: f.inputs[name] for name in order}) for f in blueprint.forms]
            subject.scopes[""].blueprint = replace(blueprint, forms=tuple(forms))
        builder = Builder()
        for path in dict.fromkeys(visit.call.path for visit in custom):
            if self.rewrite(subject.modules[path], subject.scopes[path], builder) and any(
                visit.call.hooked for visit in custom if visit.call.path == path
            ):
                raise Refused(
                    f"The `forward` of `{path or 'the model'}` has to change, and a hook alters its work",
                    "Remove the hook, and add it again after the edit.",
                )

    def rewrite(self, module: nn.Module, scope: Scope, builder: Builder) -> bool:
        """Give a module the class that its scope calls for, unless its own still does that."""
        recipe = recipe_of(type(module))
        if (
            repr(scope.blueprint) == repr(self.drawn.get(module))
            and (recipe is None or recipe.lists == recipe_for(scope).lists)
            and not any(id(tensor) in self.homeless for tensor in scope.constants.values())
        ):
            return False
        module.__class__ = builder.class_of(scope)
        for name in ["forward", *(recipe.constants if recipe else ())]:
            vars(module).pop(name, None)
        vars(module).update(scope.constants)
        return True


def _is_chain(call: Call, paths: list[str]) -> bool:
    """Whether all that a call does is to hand its input through the modules at these paths."""
    steps = [step for step in call.steps if isinstance(step, Call) or step.target != ALIAS]
    if [step.path if isinstance(step, Call) and not step.kwargs else None for step in steps] != paths:
        return False
    given = [(*call.arguments.values(),), *((step.result,) for step in steps)]
    taken = [*(step.args for step in steps), (call.result,)]
    return bool(map_tree(unaliased, given) == map_tree(unaliased, taken))


def as_list(paths: str | Sequence[str]) -> list[str]:
    return list(paths) if isinstance(paths, list | tuple) else [paths]  # type: ignore[list-item]
