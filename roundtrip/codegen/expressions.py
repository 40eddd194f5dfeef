"""Literals, attribute paths and calls as Python expressions."""

import json
import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from roundtrip.ir import functions, signatures
from roundtrip.ir.graph import Attr, CallNode, Ref, Struct, Tree
from roundtrip.ir.names import checked, is_identifier

# Spells the leaves that are not literals.
Speller = Callable[[Any], str]


class Compound(str):
    """An expression that may need brackets as an operand."""

    symbol = ""


def _compound(text: str, symbol: str) -> Compound:
    made = Compound(text)
    made.symbol = symbol
    return made


@dataclass(frozen=True)
class Starred:
    """`*items` in a tuple or list."""

    items: Tree


_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_SYMBOLS |= {"matmul": "@", "and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
_SYMBOLS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# Each method here is the one that torch calls for its symbol, so tracing the code gives the node again.
_METHODS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "__floordiv__": "//", "remainder": "%"}
_METHODS |= {"__pow__": "**", "matmul": "@", "__and__": "&", "__or__": "|", "__xor__": "^"}
_METHODS |= {"__eq__": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
BINARY = {f"operator.{k}": v for k, v in _SYMBOLS.items()} | {f"Tensor.{k}": v for k, v in _METHODS.items()}
_REVERSED = {"Tensor.__rsub__": "-", "Tensor.__rtruediv__": "/", "Tensor.__rpow__": "**"}
_UNARY = {"operator.neg": "-", "operator.pos": "+", "operator.invert": "~", "operator.not_": "not "}
_UNARY |= {"Tensor.neg": "-", "Tensor.__invert__": "~"}
# How tightly the everyday operators bind. Around and inside all others, brackets are written.
_RANKS = {"+": 1, "-": 1, "*": 2, "/": 2, "//": 2, "%": 2, "@": 2, "sign": 3, "**": 3}
_EQUALITIES = ("Tensor.__eq__", "Tensor.ne")
_ORDERINGS = ("==", "!=", "<", "<=", ">", ">=")


def tree_source(tree: Tree, spell: Speller | None = None) -> str:
    if spell is not None and type(tree) in (Ref, Attr):
        return spell(tree)

    def source(item: Tree) -> str:
        return tree_source(item, spell)

    match tree:
        case None | bool() | int():
            return _compound(repr(tree), "sign") if tree and tree < 0 else repr(tree)
        case float():
            text = repr(tree) if math.isfinite(tree) else repr(tree).replace("n", "math.n", math.isnan(tree))
            text = text.replace("inf", "math.inf")
            return _compound(text, "sign") if text.startswith("-") else text
        case str():
            return json.dumps(tree) if tree.isascii() else ascii(tree)
        case tuple():
            return f"({source(tree[0])},)" if len(tree) == 1 else f"({', '.join(map(source, tree))})"
        case list() if Starred in map(type, tree):
            # TorchScript cannot unpack a list that a loop has filled.
            runs = [list(run) for _, run in groupby(tree, lambda item: type(item) is Starred and id(item))]
            parts = [source(run[0].items) if type(run[0]) is Starred else source(run) for run in runs]
            return _compound(" + ".join(parts), "+") if parts[1:] else f"list({parts[0]})"
        case list():
            return f"[{', '.join(map(source, tree))}]"
        case dict():
            return "{" + ", ".join(f"{source(key)}: {source(item)}" for key, item in tree.items()) + "}"
        case slice():
            return f"slice{source((tree.start, tree.stop, tree.step))}"
        case complex():
            return f"complex{source((tree.real, tree.imag))}"
        case torch.dtype() | torch.layout() | torch.memory_format():
            return str(tree)
        case torch.device():
            return f"torch.device({source(str(tree))})"
        case Struct(kind="namedtuple"):
            return f"named_tuple({source(tree.name)}, {source(tree.fields)})"
        case Struct():
            return f"Output({arguments_source((), tree.fields, spell)})"
        case Starred():
            return f"*{source(tree.items)}"
    if tree is ...:
        return "..."
    if spell is None:
        raise ValueError(f"a {type(tree).__name__} is not a literal")
    return spell(tree)


def arguments_source(args: tuple[Tree, ...], kwargs: dict[str, Tree], spell: Speller | None = None) -> str:
    parts = [tree_source(arg, spell) for arg in args]
    if all(map(is_identifier, kwargs)):
        return ", ".join(parts + [f"{name}={tree_source(item, spell)}" for name, item in kwargs.items()])
    return ", ".join([*parts, f"**{tree_source(kwargs, spell)}"])


def path_source(owner: str, path: str, lists: Container[str] = (), prefix: str = "") -> str:
    """`owner.blocks[0].weight`. `lists` has the paths of the lists, and `prefix` is that of the owner."""
    for name in path.split(".") if path else ():
        if prefix in lists and name.isascii() and name.isdigit():
            owner = f"{owner}[{int(name)}]"
        else:
            owner = f"{owner}.{name}" if is_identifier(name) else f"getattr({owner}, {tree_source(name)})"
        prefix = f"{prefix}.{name}" if prefix else name
    return owner


def call_source(node: CallNode, spell: Speller) -> str:
    """The right-hand side of a node. Python evaluates its arguments in the order that they are given."""
    target, args = node.target, node.args

    def operand(index: int) -> str:
        text = tree_source(args[index], spell)
        return f"({text})" if isinstance(text, Compound) else text

    if not isinstance(target, str):
        return f"{spell(target)}({arguments_source(args, node.kwargs, spell)})"
    if target == functions.CALL_MODULE:
        return f"{operand(0)}({arguments_source(args[1:], node.kwargs, spell)})"
    if target == functions.ASSIGN:
        owner, _, name = args[0].path.rpartition(".")
        is_own = is_identifier(name)
        holder = spell(args[0]).removesuffix(f".{name}") if is_own else spell(Attr(owner))
        return assignment(holder, name, tree_source(args[1], spell))
    if (function := functions.resolve(target)) is None:
        raise ValueError(f"{target!r} is not in the table of functions")
    if target in signatures.TABLE and (keywords := _keywords(node, target, function)) is not node.kwargs:
        node = CallNode(node.out, target, args, keywords)
    if not node.kwargs:
        # Linters take `x == False` for a slip.
        if target in BINARY and len(args) == 2 and not (target in _EQUALITIES and type(args[1]) is bool):
            return _infix(tree_source(args[0], spell), BINARY[target], tree_source(args[1], spell))
        if target in _REVERSED and len(args) == 2 and isinstance(args[1], int | float):
            return _infix(tree_source(args[1], spell), _REVERSED[target], tree_source(args[0], spell))
        if target in _UNARY and len(args) == 1:
            return _compound(f"{_UNARY[target]}{operand(0)}", "sign" if _UNARY[target] == "-" else "")
        if target in ("Tensor.__getitem__", "operator.getitem"):
            return f"{operand(0)}[{_index_source(args[1], spell)}]"
        if target in ("Tensor.__setitem__", "operator.setitem"):
            return f"{operand(0)}[{_index_source(args[1], spell)}] = {tree_source(args[2], spell)}"
    if target.startswith("Tensor."):
        member = f"{operand(0)}.{target.removeprefix('Tensor.')}"
        is_method = not functions.is_property(target)
        return f"{member}({arguments_source(args[1:], node.kwargs, spell)})" if is_method else member
    return f"{'.'.join(map(checked, target.split('.')))}({arguments_source(args, node.kwargs, spell)})"


def assignment(owner: str, name: str, value: str) -> str:
    if is_identifier(name):
        return f"{owner}.{name} = {value}"
    return f"setattr({owner}, {tree_source(name)}, {value})"


def _keywords(node: CallNode, target: str, function: Any) -> dict[str, Tree]:
    """Those that make the installed function do what the node means."""
    signatures.check_keywords(target, node.kwargs)
    keywords = signatures.for_torch(target, function, len(node.args), node.kwargs)
    return signatures.without_defaults(target, function, keywords)


def _infix(left: str, symbol: str, right: str) -> Compound:
    rank = 0 if symbol in _ORDERINGS else _RANKS.get(symbol, 3)

    def side(text: str, least: int) -> str:
        bare = not isinstance(text, Compound) or (rank < 3 and _RANKS.get(text.symbol, -1) >= least)
        return text if bare else f"({text})"

    return _compound(f"{side(left, rank)} {symbol} {side(right, rank + 1)}", symbol)


def _index_source(index: Tree, spell: Speller) -> str:
    if isinstance(index, slice):
        parts = (index.start, index.stop, index.step)
        start, stop, step = ("" if part is None else tree_source(part, spell) for part in parts)
        return f"{start}:{stop}:{step}" if step else f"{start}:{stop}"
    if isinstance(index, tuple) and index:
        items = [_index_source(i, spell) if isinstance(i, slice) else tree_source(i, spell) for i in index]
        return ", ".join(items) + ("," if len(index) == 1 else "")
    return tree_source(index, spell)
