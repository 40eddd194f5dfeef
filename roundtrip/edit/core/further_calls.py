"""Which of a loaded model's further calls outlive an edit, which follows only the graph's call."""

from collections.abc import Sequence
from operator import is_

from torch import nn

from roundtrip.edit.core.refusals import listed
from roundtrip.edit.core.snapshot import Snapshot
from roundtrip.edit.core.tapes import places
from roundtrip.errors import ExportError
from roundtrip.ir.graph import leaves
from roundtrip.ir.program import SavedCall
from roundtrip.ir.tape import ModuleCall, Var
from roundtrip.tracer import Captured, capture_calls


class FurtherCalls:
    def __init__(self, model: nn.Module, calls: Sequence[SavedCall]) -> None:
        """Create it before the model changes."""
        self.model, self.methods = model, list(dict.fromkeys(call.method for call in calls))
        try:
            self._traced = capture_calls(model, training=False).further
        except ExportError:
            self._traced = []

    def untouched(self, before: Snapshot) -> list[Captured]:
        """The calls of the methods that reach nothing which has changed since then."""
        if type(self.model) is not before.states[self.model].cls:
            return []
        touched = {call.traced.method for call in self._traced if not self._is_untouched(call, before)}
        return [call for call in self._traced if call.traced.method not in touched | {"forward"}]

    def note(self, kept: list[Captured]) -> list[str]:
        """A line for the account, if any call has gone."""
        gone = [name for name in self.methods if all(call.traced.method != name for call in kept)]
        gone.sort(key=lambda name: name == "forward")
        text = listed(gone).replace("`forward`", "the other forms of `forward`")
        return [f"dropped: {text}, which the edit could have made wrong"] if gone else []

    def _is_untouched(self, call: Captured, before: Snapshot) -> bool:
        modules = dict(self.model.named_modules())
        gone = call.traced.names.keys() - map(id, (*self.model.parameters(), *self.model.buffers()))
        for root in (call.tape.root, *call.others):
            steps = [place.step for place in places(root) if place.step is not root]
            read = leaves([root.result, *((step.args, step.kwargs) for step in steps)], Var)
            if not gone.isdisjoint(id(value.tensor) for value in read):
                return False
            for path in (step.path for step in steps if isinstance(step, ModuleCall)):
                if modules.get(path) is not call.modules[path] or not _is_as_it_was(modules[path], before):
                    return False
        return True


def _is_as_it_was(module: nn.Module, before: Snapshot) -> bool:
    state, now = before.states[module], vars(module)
    tables = [(state.attributes, now), *((old, now[name]) for name, old in state.contents.items())]
    return type(module) is state.cls and all(
        list(old) == list(new) and all(map(is_, old.values(), new.values())) for old, new in tables
    )
