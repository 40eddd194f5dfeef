"""Sizes that share a symbol only because they were broadcast together in the example.

In another call one of them may be 1. So while the tape is lowered, each input has its own symbol for
such an axis, and so has each result in which two of those meet.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy

from roundtrip.exporters.lower.builder import Builder
from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Body, Dim, ModuleCall, Step, Tape, Var, flat_steps

_TAKE_SIZES = ("Tensor.view", "Tensor.reshape", "torch.reshape", "Tensor.expand")


@contextmanager
def told_apart(op: Builder, run: Tape) -> Iterator[None]:
    renaming = _Renaming(op, run.broadcast)
    if run.broadcast:
        op.axes.update(*(_symbols(dim) for value in run.inputs for dim in _dims(value)))
        first: set[Dim] = set()
        for value in run.inputs:
            own = renaming.symbols_of(value)
            renaming.names[value] = {s: renaming.new(s) if s in first else s for s in own}
            first.update(own)
        renaming.follow(run.root.steps)
    before = {value: (value.shape, value.expr) for value, names in renaming.names.items() if names}
    try:
        for value in before:
            dims = tuple(d.xreplace(renaming.names[value]) if _symbols(d) else d for d in _dims(value))
            value.shape, value.expr = (None, dims[0]) if value.shape is None else (dims, None)
        yield
    finally:
        for value, (shape, expr) in before.items():
            value.shape, value.expr = shape, expr


def as_traced(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """A shape with the symbols that it had before they were told apart."""
    symbols = [symbol for dim in shape for symbol in _symbols(dim) if type(symbol) is sympy.Symbol]
    origins = {
        symbol: sympy.Symbol(symbol.name.partition("_")[0], **symbol.assumptions0) for symbol in symbols
    }
    return tuple(dim.xreplace(origins) if _symbols(dim) else dim for dim in shape)


class _Renaming:
    def __init__(self, op: Builder, symbols: set[Dim]) -> None:
        self.op, self.symbols = op, symbols
        # For each value, what replaces each of those symbols in its sizes.
        self.names: dict[Var, dict[Dim, Dim]] = {}

    def symbols_of(self, value: Var) -> list[Dim]:
        return sorted(self.symbols & set().union(*map(_symbols, _dims(value))), key=str)

    def new(self, symbol: Dim) -> Dim:
        other = sympy.Symbol(f"{symbol.name}_{len(self.op.hints)}", **symbol.assumptions0)
        self.op.hints[other] = self.op.hints[symbol]
        self.op.axes |= {other} if symbol in self.op.axes else set()
        return other

    def follow(self, steps: list[Step | ModuleCall]) -> None:
        for step in flat_steps(steps):
            bodies = leaves((step.args, step.kwargs), Body)
            for body in bodies:
                for value in body.inputs:
                    self._name(value, [])
                self.follow(body.steps)
            given = [step.writes] if step.writes else leaves((step.args, step.kwargs), Var)
            for value in leaves(step.result, Var):
                self._name(value, [] if bodies else given, step.target in _TAKE_SIZES)

    def _name(self, value: Var, given: list[Var], takes_sizes: bool = False) -> None:
        names, numbers = {}, [x for x in given if x.shape is None]
        # The -1 of a view follows all the other sizes.
        is_mixed = takes_sizes and any(len(self._sources(symbol, given)) > 1 for symbol in self.symbols)
        for symbol in self.symbols_of(value):
            dims = [dim for dim in _dims(value) if symbol in _symbols(dim)]
            is_spelt_out = takes_sizes and set(dims) <= {x.expr for x in numbers}
            sources = self._sources(symbol, numbers if is_spelt_out else [] if is_mixed else given)
            names[symbol] = next(iter(sources)) if len(sources) == 1 else self.new(symbol)
            if len(sources) != 1 and len(dims) > 1:
                self.op.repeated.add(names[symbol])
        self.names[value] = names

    def _sources(self, symbol: Dim, values: list[Var]) -> set[Dim]:
        return {self.names[x][symbol] for x in values if symbol in self.names.get(x, ())}


def _dims(value: Var) -> tuple[Dim, ...]:
    return (value.expr,) if value.shape is None else value.shape


def _symbols(dim: Dim) -> Any:
    return getattr(dim, "free_symbols", ())
