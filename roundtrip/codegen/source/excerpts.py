"""The source of a Python module, for copying definitions out of it."""

import ast
import inspect
import textwrap
from functools import cache
from importlib import import_module
from itertools import accumulate
from types import CodeType
from typing import Any

# A stretch of the source, and what to write in its place.
Edit = tuple[int, int, str]


class ModuleSource:
    def __init__(self, text: str) -> None:
        # Columns count bytes.
        self._bytes = text.encode()
        self._starts = [0, *accumulate(map(len, self._bytes.splitlines(keepends=True)))]
        self.tree = ast.parse(text)
        # The top-level statements that bind each name.
        self.bindings: dict[str, list[ast.stmt]] = {}
        for statement in self.tree.body:
            for name in _bound_by(statement):
                self.bindings.setdefault(name, []).append(statement)

    def span(self, node: Any) -> tuple[int, int]:
        start = self._starts[node.lineno - 1] + node.col_offset
        return start, self._starts[node.end_lineno - 1] + node.end_col_offset

    def text(self, node: Any, edits: list[Edit]) -> str:
        """A node's source with no indent, and with those of the edits that fall in it."""
        margin = " " * node.col_offset * isinstance(node, ast.stmt)
        return textwrap.dedent(margin + self.edited(edits, self.span(node)))

    def edited(self, edits: list[Edit], span: tuple[int, int] | None = None) -> str:
        at, end = span or (0, len(self._bytes))
        parts = []
        for start, stop, new in sorted(edits):
            if at <= start and stop <= end:
                parts += [self._bytes[at:start].decode(), new]
                at = stop
        return "".join([*parts, self._bytes[at:end].decode()])

    def definition_of(self, code: CodeType) -> ast.FunctionDef | ast.Lambda:
        """The innermost function or lambda that has all of the code's instructions in it."""
        places = [(line, column) for line, _, column, end in code.co_positions() if line and column and end]

        def holds(node: ast.FunctionDef | ast.Lambda) -> bool:
            start, end = self.span(node)
            return all(start <= self._starts[line - 1] + column < end for line, column in places)

        functions = [node for node in ast.walk(self.tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
        return [
            node for node in functions if getattr(node, "name", "<lambda>") == code.co_name and holds(node)
        ][-1]


@cache
def source_of(module: str) -> ModuleSource:
    return ModuleSource(inspect.getsource(import_module(module)))


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _bound_by(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.Import() | ast.ImportFrom():
            return [bound_name(alias) for alias in statement.names]
        case ast.FunctionDef() | ast.ClassDef():
            return [statement.name]
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign():
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    return []
