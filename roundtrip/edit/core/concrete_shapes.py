"""A tape's shapes as plain numbers, and shape inference for one step at other sizes."""

from collections.abc import Mapping
from typing import Any

from roundtrip.edit.core.refusals import Refused
from roundtrip.edit.core.tapes import function_of, tensors_of
from roundtrip.ir import functions
from roundtrip.ir.graph import leaves, map_tree
from roundtrip.ir.tape import ALIAS, Dim, Step, Var, without_symbols
from roundtrip.tracer.shapes import KernelError, Meta, NamedResults
from roundtrip.tracer.shapes.inference import ResultTypes
from roundtrip.tracer.symbolic_sizes import Specialisation, SymbolicSizes, evaluate

Shape = tuple[int, ...]

# Used for a size that depends on data. It is prime, so that it matches no other size by accident.
_UNKNOWN = 7919


class ConcreteShapes:
    def __init__(self, hints: dict[Any, int]) -> None:
        # At size 1, a dynamic axis would look as if it were there for broadcasting.
        self._hints = {symbol: max(size, 2) for symbol, size in hints.items()}
        self._known: dict[Dim, Any] = {}
        self._result_types = ResultTypes(SymbolicSizes({}))

    def size(self, dim: Dim) -> Any:
        if type(dim) is int:
            return dim
        if dim not in self._known:
            symbols = getattr(dim, "free_symbols", None)
            self._known[dim] = (
                evaluate(dim, dict.fromkeys(symbols, _UNKNOWN) | self._hints) if symbols else dim
            )
        return self._known[dim]

    def shape(self, value: Var) -> Shape:
        return tuple(map(self.size, value.shape or ()))

    def rerun(self, step: Step, shapes: Mapping[Var, Shape]) -> dict[Var, Shape]:
        """The shapes of a step's results, if some of its arguments had these."""

        def plain(leaf: Any) -> Any:
            if type(leaf) is not Var:
                return leaf
            if leaf.shape is None:
                return self.size(leaf.expr)
            return Var(leaf.dtype, shapes.get(leaf) or self.shape(leaf))

        args, kwargs = map_tree(plain, (step.args, step.kwargs))
        if step.target == ALIAS or step.writes:
            return dict.fromkeys(tensors_of(step.result), plain(step.writes or step.args[0]).shape)
        try:
            return dict(zip(tensors_of(step.result), self.infer(step.target, args, kwargs)))
        except KernelError as error:
            # torch's own message would quote sizes that the model never has.
            given = " and ".join(without_symbols(str(value.shape), {}) for value in tensors_of(step.args)[:2])
            obstacle = f"`{step.path or 'forward'}` calls `{function_of(step)}`, which is made for {given}"
            raise Refused(obstacle, "Leave that size as it is.") from error

    def infer(self, target: str, args: Any, kwargs: Any) -> list[Shape]:
        """The shapes of the tensors that a call gives."""
        found = self._result_types.infer(
            target, functions.resolve(target), args, kwargs, lambda: Specialisation("")
        )
        metas = leaves(found.items if type(found) is NamedResults else found, Meta)
        return [tuple(map(self.size, meta.shape)) for meta in metas if meta.shape is not None]
