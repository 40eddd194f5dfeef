"""Calls as trees, and breaking them into lines that fit."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from roundtrip.codegen.source.excerpts import ModuleSource
from roundtrip.codegen.statements import indent

WIDTH = 100


class Omitted(str):
    """A setting's default value. It is left out, unless the class's other instances differ in it."""


class Unlabelled(str):
    """A keyword that is passed by position. It still names the parameter that stands for its value."""


@dataclass(frozen=True)
class Make:
    """A call, or brackets, with each argument under its keyword, or under None if it goes by position."""

    opening: str
    arguments: tuple[tuple[str | None, Expression], ...] = ()
    closing: str = ")"


Expression = Make | str


def lines_of(expression: Expression, before: str = "", after: str = "", room: int = WIDTH - 8) -> list[str]:
    """On one line if that fits, else with the arguments on one of their own, and else one argument a line."""
    text = f"{before}{_flat(expression)}{after}"
    if isinstance(expression, str) or len(text) <= room:
        return [text]
    comma = "" if expression.closing.startswith(" for") else ","
    inner = [
        line for key, item in _given(expression) for line in lines_of(item, _label(key), comma, room - 4)
    ]
    if comma and expression.closing[0] == ")" and len(inner) == len(_given(expression)) > 1:
        together = " ".join(inner).removesuffix(",")
        inner = [together] if len(together) <= room - 4 else inner
    closing = (
        [f"    {expression.closing[1:-1]}", f"]{after}"] if not comma else [f"{expression.closing}{after}"]
    )
    return [f"{before}{expression.opening}", *indent(inner), *closing]


def _flat(expression: Expression) -> str:
    if isinstance(expression, str):
        return expression
    inner = ", ".join(f"{_label(key)}{_flat(item)}" for key, item in _given(expression))
    return f"{expression.opening}{inner}{expression.closing}"


def _given(call: Make) -> list[tuple[str | None, Expression]]:
    return [(key, item) for key, item in call.arguments if type(item) is not Omitted]


def _label(key: str | None) -> str:
    return "" if key is None or type(key) is Unlabelled else f"{key}=" if key.isidentifier() else key


def _filled(lines: list[str], room: int) -> list[str]:
    """With as many arguments on each line as fit, since an operator may have a dozen."""
    filled = lines[:1]
    for line in lines[1:]:
        last, item = filled[-1], line.lstrip()
        same_depth = len(last) - len(last.lstrip()) == len(line) - len(item)
        if same_depth and last.endswith(",") and item.endswith(",") and len(last) + len(item) < room:
            filled[-1] += f" {item}"
        else:
            filled.append(line)
    return filled


def wrapped(text: str) -> str:
    """The source, with its long statements broken at their outermost brackets."""
    source, lines = ModuleSource(text), text.split("\n")

    def parts(node: ast.expr) -> Expression:
        own = source.text(node, [])
        if isinstance(node, ast.List | ast.Tuple) and node.elts[1:] and own[0] + own[-1] in ("[]", "()"):
            return Make(own[0], tuple((None, parts(item)) for item in node.elts), own[-1])
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
            keywords = [(item.arg or "**", parts(item.value)) for item in node.keywords]
            # The callee may start with a bracket that is no part of its node.
            opening = source.edited([], (source.span(node)[0], source.span(node.func)[1])) + "("
            return Make(opening, (*((None, parts(item)) for item in node.args), *keywords))
        return own

    for node in ast.walk(source.tree):
        value = node.iter if isinstance(node, ast.For) else getattr(node, "value", None)
        if isinstance(node, ast.stmt) and value and node.lineno == value.end_lineno:
            line, margin = lines[node.lineno - 1], node.col_offset
            if len(line) > WIDTH and line.isascii():
                before, after = line[margin : value.col_offset], line[value.end_col_offset :]
                broken = _filled(lines_of(parts(value), before, after, WIDTH - margin), WIDTH - margin)
                lines[node.lineno - 1] = "\n".join(" " * margin + part for part in broken)
    return "\n".join(lines)
