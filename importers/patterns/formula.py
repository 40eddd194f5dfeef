"""Formulas, and how they are matched against a graph.

A sum matches in either order. A product matches in any order and grouping, whether it is spelt with Mul,
Div, Reciprocal or a small power, and however its constant factors were folded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from roundtrip.importers.frontend.constants import constant
from roundtrip.importers.frontend.queries import Weight, dims, scalar
from roundtrip.onnx.graph import Node, Value
from roundtrip.onnx.schemas import inputs_of

# The most nodes that one product is spelt with.
_LONGEST_PRODUCT = 6
_PRODUCTS = frozenset({"Mul", "Div", "Reciprocal", "Pow"})
_COMMUTATIVE = frozenset({"Add", "Mul", "Max", "Min", "Equal"})


class Found(NamedTuple):
    """A match so far."""

    bound: dict[str, Any]
    nodes: tuple[Node, ...] = ()
    # The highest rank among the constants that were read as plain numbers. They broadcast, too.
    rank: int = 0

    def bind(self, name: str, item: Any) -> Iterable[Found]:
        if name not in self.bound:
            return (Found(self.bound | {name: item}, self.nodes, self.rank),)
        return (self,) if self.bound[name] == item else ()

    def having(self, node: Node) -> Found:
        return Found(self.bound, (*self.nodes, node), self.rank)

    def reading(self, number: torch.Tensor) -> Found:
        return Found(self.bound, self.nodes, max(self.rank, number.ndim))


class Term:
    def match(self, value: Value | None, found: Found) -> Iterable[Found]:
        """Each way in which the value is this term."""
        raise NotImplementedError

    @cached_property
    def roots(self) -> frozenset[str]:
        """The operators that a matching value can come from. Empty if it can come from anywhere."""
        return frozenset()

    def possible(self, operators: set[str]) -> bool:
        """False if a graph of these operators cannot hold this term."""
        return True

    def __add__(self, other: Term | float) -> Term:
        return Operator("Add", (self, term(other)))

    def __sub__(self, other: Term | float) -> Term:
        return Operator("Sub", (self, term(other)))

    def __mul__(self, other: Term | float) -> Term:
        (a, ours), (b, theirs) = _factors(self), _factors(other)
        return Product(a * b, ours + theirs)

    def __truediv__(self, other: Term | float) -> Term:
        number, factors = _factors(other)
        return self * Product(1 / number, tuple((factor, -power) for factor, power in factors))

    def __or__(self, other: Term) -> Term:
        return Either(
            tuple(c for item in (self, other) for c in (item.choices if type(item) is Either else [item]))
        )

    def named(self, variable: Variable) -> Term:
        """The same term, with the value that it matches given to a variable."""
        return NamedTerm(self, variable)

    __radd__ = __add__
    __rmul__ = __mul__


def term(item: Term | float) -> Term:
    return item if isinstance(item, Term) else NumberTerm(item)


@dataclass
class Variable(Term):
    """A parameter of the pattern's function. Its annotation is `kind`: `Value`, `Weight` or `float`."""

    name: str
    kind: Any
    optional: bool

    def match(self, value: Value | None, found: Found) -> Iterable[Found]:
        if value is None:
            return (found,) if self.optional else ()
        if self.kind is not Weight and self.kind is not float:
            return found.bind(self.name, value)
        if (tensor := constant(value)) is None or not tensor.is_floating_point():
            return ()
        if self.kind is Weight:
            return found.bind(self.name, value) if tensor.numel() and tensor.element_size() > 1 else ()
        return () if (number := scalar(value)) is None else found.reading(tensor).bind(self.name, number)


class Anything(Term):
    """Any input, or none."""

    def match(self, value: Value | None, found: Found) -> Iterable[Found]:
        yield found


@dataclass
class NumberTerm(Term):
    number: float

    def match(self, value: Value | None, found: Found) -> Iterable[Found]:
        tensor, number = constant(value), scalar(value)
        if tensor is not None and number is not None and close(number, self.number, tensor.dtype):
            yield found.reading(tensor)


def close(number: float, wanted: float, dtype: torch.dtype) -> bool:
    """Whether two numbers differ by rounding only. Exporters write even doubles in single precision."""
    if not dtype.is_floating_point:
        return False
    return math.isclose(number, wanted, rel_tol=max(torch.finfo(dtype).eps, 5e-7))


@dataclass
class Operator(Term):
    """One node. A keyword is an attribute or a constant input, and those left out have to be the default.

    A variable given as `others` gets all attributes instead.
    """

    name: str
    inputs: tuple[Term, ...]
    keywords: dict[str, Any] = field(default_factory=dict)
    output: int = 0

    def __getitem__(self, output: int) -> Operator:
        return Operator(self.name, self.inputs, self.keywords, output)

    @cached_property
    def roots(self) -> frozenset[str]:
        return frozenset({self.name})

    def possible(self, operators: set[str]) -> bool:
        return self.name in operators and all(item.possible(operators) for item in self.inputs)

    def match(self, value: Value | None, found: Found) -> Iterable[Found]:
        node = value and value.producer
        if not value or not node or node.op_type != self.name or node.domain or value.index != self.output:
            return ()
        count, orders = len(self.inputs), []
        inputs = node.inputs if len(node.inputs) == count else [*node.inputs, *[None] * count][:count]
        for order in (inputs, inputs[::-1]) if self.name in _COMMUTATIVE else (inputs,):
            for index, roots in self._demands:
                if not (item := order[index]) or not item.producer or item.producer.op_type not in roots:
                    break
            else:
                orders.append(order)
        if not orders or (settled := self._match_keywords(node, found.having(node))) is None:
            return ()
        return (whole for order in orders for whole in _match_all(self.inputs, order, settled))

    @cached_property
    def _demands(self) -> list[tuple[int, frozenset[str]]]:
        """The inputs that have to come from certain operators. A look at those rules out most nodes."""
        return [(index, item.roots) for index, item in enumerate(self.inputs) if item.roots]

    def _match_keywords(self, node: Node, found: Found | None) -> Found | None:
        # Inputs past those of the formula count as attributes, which most of them once were.
        given, unusual = node.attributes, node.operation.settings
        for index in range(len(self.inputs), len(node.inputs)):
            if node.inputs[index] is not None:
                tensor, formal = constant(node.inputs[index]), inputs_of("", node.op_type, node.version)
                if index >= len(formal) or tensor is None or tensor.ndim > 1 or tensor.numel() > 64:
                    return None
                more = {formal[index].name: tuple(tensor.tolist()) if tensor.ndim else tensor.item()}
                given, unusual = given | more, unusual | more
        if unusual and "others" not in self.keywords and not unusual.keys() <= self.keywords.keys():
            return None
        for name, wanted in self.keywords.items():
            item = given if name == "others" else given.get(name)
            if found is not None and isinstance(wanted, Variable):
                found = next(iter(found.bind(wanted.name, item)), None)
            elif wanted is not ... and item != wanted:
                return None
        return found


def _match_all(terms: tuple[Term, ...], values: list[Value | None], found: Found) -> Iterable[Found]:
    if len(terms) == 1:
        return terms[0].match(values[0], found)
    firsts = terms[0].match(values[0], found)
    return (whole for first in firsts for whole in _match_all(terms[1:], values[1:], first))


@dataclass
class Product(Term):
    """A number times terms to the power of 1 or -1. A `float` variable among them gets the number."""

    number: float
    factors: tuple[tuple[Term, int], ...]

    def __post_init__(self) -> None:
        scales = [item for item, _ in self.factors if isinstance(item, Variable) and item.kind is float]
        self._scale = scales[0] if scales else None
        self._terms = tuple(factor for factor in self.factors if factor[0] is not self._scale)

    @cached_property
    def roots(self) -> frozenset[str]:
        if len(self._terms) > 1:
            return _PRODUCTS
        # Times 1, it needs no node of its own.
        inner = self._terms[0][0].roots
        return inner and inner | _PRODUCTS

    def possible(self, operators: set[str]) -> bool:
        return all(factor.possible(operators) for factor, _ in self._terms)

    def match(self, value: Value | None, found: Found) -> Iterable[Found]:
        makers = _factor_makers(value)
        for factor, _ in self._terms:
            if factor.roots and factor.roots.isdisjoint(makers):
                return ()
        return self._match_factors(value, found)

    def _match_factors(self, value: Value | None, found: Found) -> Iterable[Found]:
        for number, dtype, factors, further in _factorisations(((value, 1),), len(self._terms), found):
            if self._scale:
                for scaled in further.bind(self._scale.name, number / self.number):
                    yield from _pair(self._terms, factors, scaled)
            elif number == self.number or close(number, self.number, dtype):
                yield from _pair(self._terms, factors, further)


Factors = tuple[tuple[Value | None, int], ...]


def _factor_makers(value: Value | None) -> set[str]:
    """The operators that a value, and everything that it is a product of, come from."""
    if not value or not (root := value.producer):
        return set()
    if root.makers is ...:
        root.makers, nodes = {root.op_type}, {root}
        for _ in range(_LONGEST_PRODUCT):
            inputs = [item for node in nodes if node.op_type in _PRODUCTS for item in node.inputs if item]
            if not (nodes := {node for item in inputs if (node := item.producer)}):
                break
            root.makers.update([node.op_type for node in nodes])
    return root.makers  # type: ignore[no-any-return]


def _factorisations(
    pending: Factors, count: int, found: Found, nodes: int = _LONGEST_PRODUCT
) -> Iterator[tuple[float, torch.dtype, Factors, Found]]:
    """The ways to write a product as a number, of some precision, times `count` factors. Longest first."""
    if not pending:
        yield from [] if count else [(1.0, torch.float64, (), found)]
        return
    (value, power), rest = pending[0], pending[1:]
    tensor = constant(value)
    if tensor is not None and tensor.is_floating_point() and (own := scalar(value)):
        for number, _, factors, further in _factorisations(rest, count, found.reading(tensor), nodes):
            yield number * own if power > 0 else number / own, tensor.dtype, factors, further
    node = value and value.producer
    if node and nodes and (parts := _parts(node)):
        inner = tuple((part, sign * power) for part, sign in parts)
        yield from _factorisations(inner + rest, count, found.having(node), nodes - 1)
    if count:
        for number, dtype, factors, further in _factorisations(rest, count - 1, found, nodes):
            yield number, dtype, (pending[0], *factors), further


def _parts(node: Node) -> Factors:
    if node.domain or node.op_type not in _PRODUCTS or node.operation.settings:
        return ()
    if node.op_type != "Pow":
        return tuple(zip(node.inputs, {"Mul": (1, 1), "Div": (1, -1), "Reciprocal": (-1,)}[node.op_type]))
    base, power, exponent = node.inputs[0], scalar(node.inputs[1]), constant(node.inputs[1])
    if not base or power not in (2, 3) or exponent is None or exponent.ndim > len(dims(base)):
        return ()
    return ((base, 1),) * int(power)


def _pair(terms: tuple[tuple[Term, int], ...], factors: Factors, found: Found) -> Iterable[Found]:
    if not terms:
        yield found
        return
    wanted, power = terms[0]
    for factor in dict.fromkeys(factors):
        if factor[1] == power:
            index = factors.index(factor)
            for further in wanted.match(factor[0], found):
                yield from _pair(terms[1:], factors[:index] + factors[index + 1 :], further)


def _factors(item: Term | float) -> tuple[float, tuple[tuple[Term, int], ...]]:
    if isinstance(item, Product):
        return item.number, item.factors
    return (1.0, ((item, 1),)) if isinstance(item, Term) else (item, ())


@dataclass
class Either(Term):
    choices: tuple[Term, ...]

    @cached_property
    def roots(self) -> frozenset[str]:
        each = [choice.roots for choice in self.choices]
        return frozenset[str]().union(*each if all(each) else ())

    def possible(self, operators: set[str]) -> bool:
        return any(choice.possible(operators) for choice in self.choices)

    def match(self, value: Value | None, found: Found) -> Iterable[Found]:
        operator = value.producer.op_type if value and value.producer else ""
        for choice in self.choices:
            if operator in choice.roots or not choice.roots:
                yield from choice.match(value, found)


@dataclass
class Wrapper(Term):
    inner: Term

    @cached_property
    def roots(self) -> frozenset[str]:
        return self.inner.roots

    def possible(self, operators: set[str]) -> bool:
        return self.inner.possible(operators)


@dataclass
class NamedTerm(Wrapper):
    variable: Variable

    def match(self, value: Value | None, found: Found) -> Iterable[Found]:
        for further in self.inner.match(value, found):
            yield from further.bind(self.variable.name, value)


@dataclass
class Shared(Wrapper):
    """A term that other nodes may read as well. It stays in the graph for them."""

    def match(self, value: Value | None, found: Found) -> Iterable[Found]:
        for further in self.inner.match(value, found):
            yield Found(further.bound, found.nodes, found.rank)


@dataclass
class Behind(Wrapper):
    """A term behind up to three nodes that pass a test, each of which reads the next as its first input."""

    passes: Callable[[Node], bool]

    @cached_property
    def roots(self) -> frozenset[str]:
        return frozenset()

    def match(self, value: Value | None, found: Found) -> Iterable[Found]:
        for _ in range(3):
            if not value or not (node := value.producer) or node.domain or not self.passes(node):
                break
            value, found = node.inputs[0], found.having(node)
        yield from self.inner.match(value, found)


class Operators:
    """`op.Conv(x, w)`, and so on for every operator."""

    def __getattr__(self, name: str) -> Callable[..., Operator]:
        return lambda *inputs, **keywords: Operator(name, tuple(map(term, inputs)), keywords)


op = Operators()
