"""The plain attributes that a `forward` reads, once an edit has regenerated that `forward`."""

from collections.abc import Callable

from torch import nn

from roundtrip.codegen.attributes import own_attributes
from roundtrip.edit.core.snapshot import Snapshot
from roundtrip.ir.graph import LITERAL_TYPES, leaves
from roundtrip.ir.plain_data import as_object
from roundtrip.ir.program import ModuleSpec
from roundtrip.tracer import Captured
from roundtrip.tracer.attribute_reads import Key
from roundtrip.tracer.attributes import Attributes


class EditedAttributes(Attributes):
    def __init__(self, model: nn.Module, trace: Callable[[], Captured]) -> None:
        super().__init__(model, trace)
        self._before = Snapshot(model) if self._seen.floats else None

    def carry_over(self, module: nn.Module, spec: ModuleSpec) -> None:
        """Fill in `spec.reads`. The module gets those of its class's, and its lists become read-only."""
        spec.reads = self.reads(module, spec)
        for name, item in own_attributes(module, spec).items():
            if name in spec.reads and not isinstance(getattr(type(module), name, None), property):
                is_plain = all(type(leaf) in LITERAL_TYPES for leaf in leaves(item, object))
                vars(module)[name] = as_object(item, frozen=True) if is_plain else item

    def _trace_with(self, floats: dict[Key, float]) -> Captured:
        """The edit has changed the model by now."""
        assert self._before is not None
        now = Snapshot(self._model)
        self._before.restore()
        try:
            return super()._trace_with(floats)
        finally:
            self._before.restore()
            now.restore()
