"""Copying the few functions of ours that a standalone model needs into its source."""

import ast
import inspect
import sys
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import Any

from roundtrip.codegen.expressions import tree_source
from roundtrip.codegen.names import identifier
from roundtrip.errors import RoundtripError
from roundtrip.program import functions

# The import that each of these names needs.
IMPORTS = {
    "math": "import math",
    "operator": "import operator",
    "OrderedDict": "from collections import OrderedDict",
    "Path": "from pathlib import Path",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "nn": "from torch import nn",
    "load_file": "from safetensors.torch import load_file",
}


class Bundle:
    """Top-level definitions, each after those that it refers to."""

    def __init__(self, taken: Iterable[str], classes: set[str], called: dict[str, Any]) -> None:
        """The definitions in `called` keep their names. Others, and imports, give way to the model's."""
        self._classes = classes
        self._called = {(item.__module__, name) for name, item in called.items()}
        self.imports: set[str] = set()
        self.definitions: list[str] = []
        self._taken = {*taken, *classes, *called}
        self._names: dict[tuple[str, str], str] = {}

    def add(self, item: Any) -> str:
        """Bring in a function or class. Returns an expression for it."""
        if not callable(item):
            return tree_source(item, self.add)
        if name := functions.name_of(item):
            self.imports |= {IMPORTS[home] for home in name.split(".")[:1] if home in IMPORTS}
            return name.replace("Tensor.", "torch.Tensor.")
        home, name = sys.modules.get(getattr(item, "__module__", "")), getattr(item, "__name__", "")
        if home is not None and vars(home).get(name) is item:
            return self._bring(home.__name__, name)
        # A closure is made again by the function that made it.
        outer = item.__code__.co_qualname.partition(".")[0] if inspect.isfunction(item) else ""
        if maker := getattr(item, "__globals__", {}).get(outer):
            held = inspect.getclosurevars(item).nonlocals
            if (names := inspect.signature(maker).parameters.keys()) <= held.keys():
                return f"{self.add(maker)}({', '.join(self.add(held[name]) for name in names)})"
        raise RoundtripError(
            f"cannot write source for {item!r}: it is not defined at the top level of a module. "
            "Define it there, or keep the model as ONNX with `roundtrip.save`."
        )

    def _bring(self, module: str, name: str) -> str:
        if (module, name) in self._names:
            return self._names[module, name]
        source, bindings = _parsed(module)
        first = bindings[name][0]
        if isinstance(first, ast.Import | ast.ImportFrom):
            alias = next(alias for alias in first.names if _bound_name(alias) == name)
            if isinstance(first, ast.ImportFrom) and (first.module or "").startswith("roundtrip"):
                return self._bring(first.module or "", alias.name)
            if name in self._classes:
                alias = ast.alias(alias.name, name := identifier(name, self._classes))
            self.imports.add(ast.unparse(type(first)(**vars(first) | {"names": [alias]})))
            return name
        keeps_name = (module, name) in self._called or name not in self._taken
        own = self._names[module, name] = name if keeps_name else identifier(name, self._taken)
        self._taken.add(own)
        for statement in bindings[name]:
            self.definitions.append(self._copy(module, statement, source, bindings))
        return own

    def _copy(self, module: str, statement: ast.stmt, source: str, bindings: dict[str, Any]) -> str:
        lines = source.splitlines()
        decorators = getattr(statement, "decorator_list", [])
        # The bundle needs no table of rules.
        dropped = [item for item in decorators if ast.unparse(item).split("(")[0].endswith("imports")]
        skipped = {id(node) for item in dropped for node in ast.walk(item)}
        nodes = [node for node in ast.walk(statement) if id(node) not in skipped]
        names = [node for node in nodes if isinstance(node, ast.Name)]
        local = {node.arg for node in nodes if isinstance(node, ast.arg)}
        if isinstance(statement, ast.FunctionDef):
            local |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
        # From the right, so that the columns of earlier names stay true.
        for node in sorted(names, key=lambda node: -node.col_offset):
            if (
                node.id in bindings
                and node.id not in local
                and (new := self._bring(module, node.id)) != node.id
            ):
                line = lines[node.lineno - 1].encode()
                lines[node.lineno - 1] = (
                    line[: node.col_offset] + new.encode() + line[node.end_col_offset :]
                ).decode()
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            new = self._names[module, statement.name]
            lines[statement.lineno - 1] = lines[statement.lineno - 1].replace(
                f" {statement.name}", f" {new}", 1
            )
            if ast.get_docstring(statement) and ">>>" in (ast.get_docstring(statement) or ""):
                doc = statement.body[0]
                summary = lines[doc.lineno - 1] + '"""'
                lines[doc.lineno - 1 : doc.end_lineno] = [summary] + ["\0"] * (
                    (doc.end_lineno or 0) - doc.lineno
                )
        spans = [item for item in (*decorators, statement) if item not in dropped]
        return "\n".join(
            line for item in spans for line in lines[item.lineno - 1 : item.end_lineno] if line != "\0"
        )


@cache
def _parsed(module: str) -> tuple[str, dict[str, list[ast.stmt]]]:
    """A module's source, and the top-level statements that bind each name."""
    source = inspect.getsource(import_module(module))
    bindings: dict[str, list[ast.stmt]] = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            names = [_bound_name(alias) for alias in statement.names]
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names = [statement.name]
        elif isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            names = [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
        else:
            names = []
        for name in names:
            bindings.setdefault(name, []).append(statement)
    return source, bindings


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
