"""Which calls are written inside the next one, and what each statement then reads."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from roundtrip.codegen.expressions import BINARY, Starred
from roundtrip.codegen.loops import Loop
from roundtrip.ir.graph import Attr, CallNode, Ref, Struct, Tree, blocks_of, leaves, reads

# Calls are nested in one another up to this many characters.
_NESTED_WIDTH = 80
_NAME_WIDTH = 8
_STATEMENTS = ("assign", "Tensor.__setitem__", "operator.setitem")
# Only these can hold a `Starred`.
_STARRED = frozenset({tuple, list, dict, Struct})


@dataclass
class Statement:
    """An item, and the single-use items just before it that are written inside it."""

    item: CallNode | Loop
    needs: list[Ref]
    nested: dict[Ref, Statement] = field(default_factory=dict)
    width: int = 0
    # Whether it is a layer whose result only the next statement reads.
    feeds_next: bool = False


def group(items: list[CallNode | Loop], uses: Counter[Ref]) -> list[Statement]:
    statements: list[Statement] = []
    for item in items:
        statement = Statement(item, needs_of(item))
        if isinstance(item, CallNode) and not blocks_of(item) and item.target not in _STATEMENTS:
            statement.width = _width(item)
            # Taking the latest argument first, and only off the top, keeps the order of evaluation.
            for ref in reversed(list(statement.needs)):
                if statements and uses[ref] == 1 and _fits(statements[-1], ref, item, statement.width):
                    # One layer's input would stay in memory while the next one runs.
                    if _calls_layer(statements[-1]) and _calls_layer(statement):
                        break
                    inner = statement.nested[ref] = statements.pop()
                    at = statement.needs.index(ref)
                    statement.needs[at : at + 1] = inner.needs
                    statement.width += inner.width - _NAME_WIDTH
        if statements and isinstance(last := statements[-1].item, CallNode) and type(last.out) is Ref:
            is_next = type(last.target) is not str and last.out in _first_operands(statement)
            statements[-1].feeds_next = is_next and uses[last.out] == statement.needs.count(last.out)
        statements.append(statement)
    return statements


def _fits(inner: Statement, ref: Ref, outer: CallNode, width: int) -> bool:
    node = inner.item
    if not isinstance(node, CallNode) or node.out != ref or node.region != outer.region:
        return False
    # A layer's input keeps a line of its own, as people write it.
    reads_well = type(outer.target) is str or node.target == "Tensor.size"
    return reads_well and inner.width > 0 and inner.width + width - _NAME_WIDTH <= _NESTED_WIDTH


def _calls_layer(statement: Statement) -> bool:
    is_layer = isinstance(statement.item, CallNode) and type(statement.item.target) is not str
    return is_layer or any(map(_calls_layer, statement.nested.values()))


def _first_operands(statement: Statement) -> list[Ref]:
    """The first value that the statement reads, and that of each call nested in it."""
    return statement.needs[:1] + [x for inner in statement.nested.values() for x in _first_operands(inner)]


def _width(node: CallNode) -> int:
    """About how long the call is, without what is nested in it."""
    name = node.target if isinstance(node.target, str) else f"self.{node.target.path}"
    arguments = leaves((node.args, node.kwargs), object)
    spelt = sum(
        len(leaf.path) + 7 if type(leaf) is Attr else _NAME_WIDTH if type(leaf) is Ref else 4
        for leaf in arguments
        if leaf is not None
    )
    return (
        (0 if name in BINARY else len(name.removeprefix("Tensor"))) + sum(map(len, node.kwargs)) + spelt + 1
    )


def refs_in(tree: Tree) -> list[Ref]:
    found: list[Any] = leaves(tree, object)
    return [leaf if type(leaf) is Ref else leaf.items for leaf in found if type(leaf) in (Ref, Starred)]


def needs_of(item: CallNode | Loop) -> list[Ref]:
    if isinstance(item, CallNode):
        if _STARRED.isdisjoint(map(type, item.args)) and not item.kwargs:
            return list(reads(item))
        if not blocks_of(item):
            return refs_in((*item.args, item.kwargs))
        return reads(item) + [star.items for star in leaves((item.args, item.kwargs), Starred)]
    own = {*leaves([node.out for node in item.body], Ref), *(inner for inner, _, _ in item.carried.values())}
    starts = refs_in([start for _, start, _ in item.carried.values()])
    return starts + [ref for node in item.body for ref in needs_of(node) if ref not in own]


def all_reads(items: Any, output: Tree) -> list[Ref]:
    """Every read, at any depth, once."""
    found = refs_in(output)
    for item in items:
        if isinstance(item, Loop):
            found += all_reads(item.body, [[c[1:] for c in item.carried.values()], item.collected])
        elif not blocks_of(item):
            found += needs_of(item)
        else:
            found += refs_in((item.args, item.kwargs))
            found += [ref for b in blocks_of(item) for ref in all_reads(b.nodes, b.output)]
    return found
