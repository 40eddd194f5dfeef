"""What the methods of a generated class may contain. Nothing is compiled or written before it passes.

The generator should write nothing else, whatever a file says. This check holds even if the generator errs.
"""

import ast
from collections.abc import Container, Iterable

import torch

from roundtrip.ir import functions
from roundtrip.ir.members import is_method_name
from roundtrip.ir.names import RESERVED
from roundtrip.ir.signatures import TABLE

_PLAIN = frozenset(
    {ast.Assign, ast.Expr, ast.Return, ast.Raise, ast.Pass, ast.If, ast.With, ast.withitem, ast.keyword}
    | {ast.Tuple, ast.List, ast.Dict, ast.Starred, ast.Subscript, ast.Slice}
    | {ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare}
)
_LIBRARIES = frozenset({"torch", "F", "math", "operator", "nn"})
_LIBRARY_NAMES = frozenset(
    {"math.inf", "math.nan", "torch.device", "torch.is_grad_enabled"}
    | {"torch.autocast", "torch.enable_grad", "torch.no_grad"}
)
_METHODS = ("forward", "train", "_apply")
_BY_NAME = ("getattr", "setattr")
_OWN_ATTRIBUTES = frozenset({"training", "append", "train", "_apply"})


def check_methods(
    methods: list[ast.stmt], members: Container[str], saved: Iterable[str] = (), called: Iterable[str] = ()
) -> None:
    """Raises `ValueError` for anything but a model's code.

    `members` has the names on its paths, `saved` those of its further methods, and `called` those of the
    parameters that are modules.
    """
    names = {*_METHODS, *filter(is_method_name, saved)}
    for method in methods:
        if type(method) is ast.FunctionDef and method.name in names and method.col_offset:
            if free := _Function(method, members, called).free - RESERVED:
                raise ValueError(f"its code would use {min(free)!r}, which it does not define")
        elif type(method) is not ast.Pass:
            raise _refusal(method)


class _Function:
    """Checks one function, and finds the names that it takes from outside."""

    def __init__(self, definition: ast.FunctionDef, members: Container[str], called: Iterable[str]) -> None:
        self._members, self._called = members, called
        arguments = definition.args
        starred = [item for item in (arguments.vararg, arguments.kwarg) if item]
        if definition.decorator_list or definition.returns or arguments.kwonlyargs or arguments.posonlyargs:
            raise _refusal(definition)
        if any(item.annotation for item in (*arguments.args, *starred)):
            raise _refusal(definition)
        self._bound: set[str] = set()
        self._read: set[str] = set()
        # What may be called by a bare name: a module, and the conversion that `_apply` is given.
        self._callable = {"fn"} if definition.name == "_apply" else set(called)
        self._visit(arguments.defaults)
        outside, self._read = self._read, set()
        self._bound |= {item.arg for item in (*arguments.args, *starred)}
        self._visit(definition.body)
        if not RESERVED.isdisjoint(self._bound - {"self"}):
            raise _refusal(definition)
        self.free: set[str] = outside | (self._read - self._bound)

    def _visit(self, nodes: list[ast.expr] | list[ast.stmt]) -> None:
        pending: list[object] = list(nodes[::-1])
        while pending:
            node = pending.pop()
            if type(node) is ast.Name:
                if node.id in _LIBRARIES or node.id in _BY_NAME or node.id == "super":
                    raise _refusal(node)
                (self._read if type(node.ctx) is ast.Load else self._bound).add(node.id)
            elif type(node) is ast.Attribute:
                pending += self._attribute(node)
            elif type(node) is ast.Call:
                pending += (*self._callee(node), *node.args, *node.keywords)
            elif type(node) is ast.FunctionDef:
                self._bound.add(node.name)
                self._read |= _Function(node, self._members, self._called).free
            elif type(node) is ast.For and not node.orelse:
                self._callable |= {name.id for name in ast.walk(node.target) if type(name) is ast.Name}
                pending += (*node.body[::-1], node.target, node.iter)
            elif type(node) in _PLAIN:
                for field in node._fields:  # type: ignore[attr-defined]
                    part = getattr(node, field) if field not in ("ctx", "op", "ops") else None
                    pending += part[::-1] if type(part) is list else (part,)
            elif isinstance(node, ast.AST) and type(node) is not ast.Constant:
                raise _refusal(node)

    def _attribute(self, node: ast.Attribute) -> list[ast.expr]:
        """Checks a dotted name, and returns what it starts from."""
        names: list[str] = []
        root: ast.expr = node
        while type(root) is ast.Attribute:
            names.append(root.attr)
            root = root.value
        if type(root) is ast.Name and root.id in _LIBRARIES:
            name = ".".join([root.id, *names[::-1]])
            constant = vars(torch).get(name.removeprefix("torch."))
            is_constant = isinstance(constant, torch.dtype | torch.layout | torch.memory_format)
            if type(node.ctx) is ast.Load and (
                name in _LIBRARY_NAMES or is_constant or functions.resolve(name)
            ):
                return []
        elif all(
            name in self._members or f"Tensor.{name}" in TABLE or name in _OWN_ATTRIBUTES for name in names
        ):
            return [root]
        raise _refusal(node)

    def _callee(self, call: ast.Call) -> list[ast.expr]:
        """Checks what is called, and returns it if more of it needs checking."""
        callee = call.func
        if type(callee) is not ast.Name:
            return [callee]
        if callee.id in _BY_NAME:
            name = call.args[1] if len(call.args) > 1 and type(call.args[0]) is not ast.Starred else None
            if type(name) is ast.Constant and name.value in self._members:
                return []
        elif callee.id == "super" and not call.args:
            return []
        elif callee.id in RESERVED or callee.id in self._callable:
            return [callee]
        raise _refusal(call)


def _refusal(node: ast.AST) -> ValueError:
    return ValueError(f"its code would contain {ast.unparse(node)!r:.80}, which no model may")
