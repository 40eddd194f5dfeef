"""Copying the few functions of ours that a standalone model needs into its source."""

import ast
import builtins
import inspect
import sys
import textwrap
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from roundtrip.codegen.expressions import tree_source
from roundtrip.codegen.source.excerpts import Edit, ModuleSource, bound_name, source_of
from roundtrip.errors import RoundtripError
from roundtrip.ir import functions
from roundtrip.ir.names import identifier
from roundtrip.nn import functional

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
        self._taken = {*taken, *classes, *called, *dir(builtins)}
        self._names: dict[tuple[str, Any], str] = {}

    def add(self, item: Any) -> str:
        """Bring in a function or class. Returns an expression for it."""
        if not callable(item):
            return tree_source(item, self.add)
        if (name := functions.name_of(item)) and name not in functional.__all__:
            self.imports |= {IMPORTS[home] for home in name.split(".")[:1] if home in IMPORTS}
            return name.replace("Tensor.", "torch.Tensor.")
        home, name = sys.modules.get(getattr(item, "__module__", "")), getattr(item, "__name__", "")
        if home is not None and vars(home).get(name) is item:
            return self.named(home.__name__, name)
        if not isinstance(item, FunctionType):
            raise _refusal(repr(item), "it is not a function, nor defined at the top level of a module")
        held = [self.add(cell.cell_contents) for cell in item.__closure__ or ()]
        return f"{self._maker(item)}({', '.join(held)})"

    def _maker(self, closure: FunctionType) -> str:
        """A function that makes the closure again, from the variables that it holds."""
        module, code = closure.__globals__["__name__"], closure.__code__
        if (module, code) not in self._names:
            source = _source(module)
            node = source.definition_of(code)
            text = source.text(node, self._renamings(module, node, code.co_freevars, decorators=False))
            body = f"return {text}" if isinstance(node, ast.Lambda) else f"{text}\n\nreturn {node.name}"
            name = self._names[module, code] = identifier(f"make_{code.co_name.strip('<>')}", self._taken)
            self._taken.add(name)
            self.definitions.append(
                f"def {name}({', '.join(code.co_freevars)}):\n{textwrap.indent(body, '    ')}"
            )
        return self._names[module, code]

    def named(self, module: str, name: str) -> str:
        """Bring in a module's top-level definition. Returns its name in the bundle."""
        if (module, name) in self._names:
            return self._names[module, name]
        source = _source(module)
        if name not in source.bindings:
            raise _refusal(f"{module}.{name}", "it is not defined at the top level of that module")
        first = source.bindings[name][0]
        if isinstance(first, ast.Import | ast.ImportFrom):
            alias = next(alias for alias in first.names if bound_name(alias) == name)
            if isinstance(first, ast.ImportFrom) and (first.module or "").startswith("roundtrip"):
                return self.named(first.module or "", alias.name)
            return self._import(first, alias)
        keeps_name = (module, name) in self._called or name not in self._taken
        own = self._names[module, name] = name if keeps_name else identifier(name, self._taken)
        self._taken.add(own)
        for statement in source.bindings[name]:
            self.definitions.append(self._copy(module, statement))
        return own

    def _import(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
        def line(alias: ast.alias) -> str:
            home = f"from {statement.module} " if isinstance(statement, ast.ImportFrom) else ""
            return f"{home}import {ast.unparse(alias)}"

        if isinstance(statement, ast.ImportFrom) and statement.level:
            raise _refusal(f"a rule that uses `{alias.name}`", "that is imported from its own package")
        name, key = bound_name(alias), ("import", line(alias))
        if key not in self._names:
            if name in self._classes or name in self._names.values():
                alias = ast.alias(alias.name, name := identifier(name, self._taken))
            self.imports.add(line(alias))
            self._taken.add(self._names.setdefault(key, name))
        return self._names[key]

    def _copy(self, module: str, statement: ast.stmt) -> str:
        source, edits = _source(module), self._renamings(module, statement)
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("TypeVar"), [label, *_])):
                edits.append((*source.span(label), tree_source(self._names[module, name])))
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return source.text(statement, edits)
        if ">>>" in (doc := ast.get_docstring(statement) or ""):
            edits.append((*source.span(statement.body[0]), f'"""{doc.splitlines()[0]}"""'))
        text = source.text(statement, edits)
        text = text.replace(f" {statement.name}", f" {self._names[module, statement.name]}", 1)
        return "\n".join([*(f"@{source.text(item, edits)}" for item in _decorators(statement)), text])

    def _renamings(
        self, module: str, root: Any, held: Iterable[str] = (), decorators: bool = True
    ) -> list[Edit]:
        """Bring in what a definition refers to, and say what to call it."""
        source, kept = _source(module), _decorators(root) if decorators else []
        parts = [
            part for part in ast.iter_child_nodes(root) if part not in getattr(root, "decorator_list", ())
        ]
        nodes = [node for part in (*kept, *parts) for node in ast.walk(part)]
        local = {*held, *(node.arg for node in nodes if isinstance(node, ast.arg))}
        if isinstance(root, ast.FunctionDef | ast.Lambda):
            local |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        members = {node.value: node for node in nodes if isinstance(node, ast.Attribute)}
        edits = []
        for node in nodes:
            if isinstance(node, ast.Name) and node.id in source.bindings and node.id not in local:
                item = vars(sys.modules[module]).get(node.id)
                if node in members and inspect.ismodule(item) and item.__name__.startswith("roundtrip."):
                    edits.append((*source.span(members[node]), self.named(item.__name__, members[node].attr)))
                else:
                    edits.append((*source.span(node), self.named(module, node.id)))
        return edits


def _decorators(definition: ast.AST) -> list[ast.expr]:
    """Its decorators, except those that register a rule or keep it from being traced."""
    found = getattr(definition, "decorator_list", [])
    unneeded = ("imports", "reduces", "whole")
    return [item for item in found if not ast.unparse(item).split("(")[0].endswith(unneeded)]


def _source(module: str) -> ModuleSource:
    try:
        return source_of(module)
    except (OSError, TypeError, ImportError) as error:
        raise _refusal(f"the rules in {module}", "that module has no source file") from error


def _refusal(what: str, reason: str) -> RoundtripError:
    return RoundtripError(
        f"cannot write source for {what}: {reason}. "
        "Define it at the top level of a file, or keep the model as ONNX with `roundtrip.save`."
    )
