"""The statements of a standalone `forward`: variables named for their roles, and `if` for `cond`."""

import re
from collections import Counter
from functools import partial
from typing import Any

from roundtrip.codegen.expressions import tree_source
from roundtrip.codegen.inlining import Statement
from roundtrip.codegen.source.roles import Roles
from roundtrip.codegen.statements import Writer, indent
from roundtrip.codegen.variable_names import STREAM
from roundtrip.ir.graph import CallNode, Ref, Tree, blocks_of, leaves


class SourceWriter(Writer):
    def __init__(self, roles: Roles, lists: dict[str, int], taken: set[str], uses: Counter[Ref]) -> None:
        super().__init__(lists, taken, uses)
        taken.add("require_size")
        self._roles = roles
        self._words = set(roles.values())

    def checks(self) -> list[str]:
        """Whoever changes a list in this file sees the code that indexes it."""
        return []

    def block(self, items: Any, output: Tree, owned: set[Ref], ending: str) -> list[str]:
        lines = super().block(items, output, owned, ending)
        # `x = f(x)` and then `return x` is one statement.
        name, _, value = lines[-2].partition(" = ") if lines[1:] else ("", "", "")
        is_returned = name.isidentifier() and lines[-1] == f"return {name}"
        return [*lines[:-2], f"return {value}"] if is_returned else lines

    def _bind(self, ref: Ref, hint: str, spare: list[str]) -> str:
        if role := self._roles.get(ref):
            hint = hint if _stem(hint) == role else role
        elif not STREAM.fullmatch(hint) and (_stem(hint) in self._words or hint in self.parameters):
            # It would take over the name of something that it is not.
            hint = hint if ref in self._hints.numbers else "out"
        elif hint == "input":
            hint = "out"
        return super()._bind(ref, hint, spare)

    def _node(
        self, statement: Statement, node: CallNode, dying: list[Ref], spare: list[str], long: bool
    ) -> list[str]:
        if node.target != "cond" or len(blocks := blocks_of(node)) != 2 or not _is_flat(node.out):
            return super()._node(statement, node, dying, spare, long)
        # Neither branch may overwrite a variable that the other reads, or that is read later.
        names = [self._bind(ref, "out", []) if self.uses[ref] else "_" for ref in leaves(node.out, Ref)]
        condition = tree_source(node.args[0], partial(self._spell, statement=statement))
        lines = []
        for opening, block in zip((f"if {condition}:", "else:"), blocks):
            is_single = type(node.out) is not Ref and len(names) == 1
            output = block.output[0] if is_single else block.output
            lines += [opening, *indent(self.block(block.nodes, output, set(), ", ".join(names) + " = {}"))]
        spare += [self.names[ref] for ref in dying]
        return lines


def _stem(name: str) -> str:
    return re.sub(r"_?\d+$", "", name)


def _is_flat(out: Tree) -> bool:
    return type(out) is Ref or (bool(out) and type(out) is tuple and all(type(x) is Ref for x in out))
