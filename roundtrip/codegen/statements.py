"""The body of one form as lines of Python, in the form's own order of evaluation."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from roundtrip.codegen import loops
from roundtrip.codegen.expressions import BINARY, Starred, call_source, path_source, tree_source
from roundtrip.codegen.loops import Loop, Member
from roundtrip.codegen.names import identifier
from roundtrip.program.graph import (
    Attr,
    Block,
    Form,
    Node,
    Ref,
    Region,
    Struct,
    Tree,
    blocks_of,
    leaves,
    reads,
)

# Calls are nested in one another up to this many characters.
_NESTED_WIDTH = 80
_NAME_WIDTH = 8
_SIZES = ("Tensor.size", "Tensor.numel")
_QUESTIONS = (*_SIZES, "Tensor.dtype", "Tensor.device")
_ARITHMETIC = (*_SIZES, "operator.", "math.", "int", "float", "min", "max")
_STATEMENTS = ("assign", "Tensor.__setitem__", "operator.setitem")
# Past this many statements, a few variables take turns: one for each value would keep them all in memory.
_LONG = 24
# What people call the value that goes from layer to layer.
_STREAM = re.compile(r"(x|y|h|out)\d*|input|hidden_states?|src|tgt")
_RESULTS = {
    "scaled_dot_product_attention": "attended",
    "cat": "joined",
    "pad": "padded",
    "interpolate": "resized",
}
_RESULTS |= dict.fromkeys(("getitem", "rsub", "to", "onnx_op", "cond", "loop", "scan"), "out")
_RESULTS |= dict.fromkeys(("reshape", "squeeze", "unsqueeze", "expand", "permute", "transpose"), "view")


@dataclass
class _Statement:
    """An item, and the single-use items just before it that are written inside it."""

    item: Node | Loop
    needs: list[Ref]
    nested: dict[Ref, _Statement] = field(default_factory=dict)
    width: int = 0
    # Whether it is a layer whose result only the next statement reads.
    passing: bool = False


def body_lines(form: Form, lists: dict[str, int]) -> list[str]:
    nodes, output = loops.pack(list(form.nodes), form.output)
    items, output = loops.roll(nodes, output, lists)
    writer = _Writer(lists, set(form.inputs), Counter(_needs_of(items, output)))
    lines: list[str] = []
    for name, pattern in form.inputs.items():
        if isinstance(pattern, Ref):
            writer.names[pattern] = name
        else:
            lines += writer.unpack(pattern, name, [], name)
    lines += writer.block(items, output, set(leaves(form.inputs, Ref)), "return {}")
    checks = [f"require_length({path_source('self', path, lists)}, {lists[path]})" for path in writer.indexed]
    return checks + lines


def indent(lines: list[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def _refs(tree: Tree) -> list[Ref]:
    found: list[Any] = leaves(tree, object)
    return [leaf if type(leaf) is Ref else leaf.items for leaf in found if type(leaf) in (Ref, Starred)]


def _needs(item: Node | Loop) -> list[Ref]:
    if isinstance(item, Node):
        if not blocks_of(item):
            return _refs((*item.args, item.kwargs))
        return reads(item) + [star.items for star in leaves((item.args, item.kwargs), Starred)]
    own = {*leaves([node.out for node in item.body], Ref), *(inner for inner, _, _ in item.carried.values())}
    starts = _refs([start for _, start, _ in item.carried.values()])
    return starts + [ref for node in item.body for ref in _needs(node) if ref not in own]


def _needs_of(items: Any, output: Tree) -> list[Ref]:
    """Every read, at any depth, once."""
    found = _refs(output)
    for item in items:
        if isinstance(item, Loop):
            found += _needs_of(item.body, [[c[1:] for c in item.carried.values()], item.collected])
        else:
            found += _refs((item.args, item.kwargs))
            found += [ref for b in blocks_of(item) for ref in _needs_of(b.nodes, b.output)]
    return found


class _Writer:
    def __init__(self, lists: dict[str, int], taken: set[str], uses: Counter[Ref]) -> None:
        self.lists = lists
        self.parameters = frozenset(taken)
        self.taken = taken
        self.uses = uses
        self.names: dict[Any, str] = {}
        # Lists whose modules are called by index.
        self.indexed: dict[str, None] = {}
        # The values that are Python numbers, computed from sizes.
        self._numbers: set[Ref] = set()
        self._carried: set[Ref] = set()
        self._layer_reads: Counter[Ref | None] = Counter()
        self._counts: Counter[str] = Counter()

    def block(self, items: Any, output: Tree, owned: set[Ref], ending: str) -> list[str]:
        """Lines for the items, then `ending` around the output. Only `owned` variables may be reused."""
        statements = self._nest([*items, Node(None, "return", (output,))] if ending else items)
        last_use = {ref: at for at, statement in enumerate(statements) for ref in statement.needs}
        last_use |= dict.fromkeys([] if ending else _refs(output), len(statements))
        spare: list[str] = []
        lines: list[str] = []
        region = Region()
        for at, statement in enumerate(statements):
            item = statement.item
            dying = [ref for ref in dict.fromkeys(statement.needs) if last_use[ref] == at and ref in owned]
            if isinstance(item, Loop):
                new, now = self._loop(item, dying), Region()
                owned |= set(item.carried)
            elif item.target == "return":
                text = tree_source(output, partial(self._spell, statement=statement))
                new, now = [ending.format(text)], Region()
            else:
                new, now = self._node(statement, item, dying, spare, len(statements) > _LONG), item.region
                owned |= set(leaves(item.out, Ref))
            if now != region and now != Region():
                lines.append(_region_source(now))
            lines += new if now == Region() else indent(new)
            region = now
        return lines

    def unpack(self, pattern: Tree, source: str, spare: list[str], hint: str) -> list[str]:
        """Bind the wanted parts of a result."""
        if not any(self.uses[ref] for ref in leaves(pattern, Ref)):
            return []
        if isinstance(pattern, Ref):
            return [f"{self._bind(pattern, hint, spare)} = {source}"]
        if isinstance(pattern, Struct):
            # A caller may pass the dataclass that the original took.
            source = f"fields_of({source})" if source in self.parameters else source
            pattern = tuple(pattern.fields.values()) if pattern.kind == "namedtuple" else pattern.fields
        if isinstance(pattern, dict):
            wanted = {k: part for k, part in pattern.items() if any(self.uses[r] for r in leaves(part, Ref))}
            lines = []
            if len(wanted) > 1 and not source.isidentifier():
                lines, source = [f"{(name := self._fresh('result'))} = {source}"], name
            for key, part in wanted.items():
                lines += self.unpack(part, f"{source}[{tree_source(key)}]", spare, str(key))
            return lines
        names, lines = [], []
        for part in pattern:
            if not any(self.uses[ref] for ref in leaves(part, Ref)):
                names.append("_")
            elif isinstance(part, Ref):
                names.append(self._bind(part, hint, spare))
            else:
                names.append(self._fresh(f"{hint}_part"))
                lines += self.unpack(part, names[-1], spare, hint)
        return [f"{', '.join(names) if names[1:] else f'({names[0]},)'} = {source}", *lines]

    def _nest(self, items: list[Node | Loop]) -> list[_Statement]:
        statements: list[_Statement] = []
        for item in items:
            statement = _Statement(item, _needs(item))
            if isinstance(item, Node) and not blocks_of(item) and item.target not in _STATEMENTS:
                statement.width = _width(item)
                if (subject := _layer_input(item)) is not None:
                    self._layer_reads[subject] += 1
                if _is_arithmetic(item) and (
                    item.target in _SIZES or self._numbers.issuperset(statement.needs)
                ):
                    self._numbers.update(leaves(item.out, Ref))
                # Taking the latest argument first, and only off the top, keeps the order of evaluation.
                for ref in reversed(list(statement.needs)):
                    if statements and self._fits(statements[-1], ref, item, statement.width):
                        inner = statement.nested[ref] = statements.pop()
                        at = statement.needs.index(ref)
                        statement.needs[at : at + 1] = inner.needs
                        statement.width += inner.width - _NAME_WIDTH
            if statements and isinstance(last := statements[-1].item, Node) and type(last.out) is Ref:
                is_next = type(last.target) is not str and last.out in _subjects(statement)
                statements[-1].passing = is_next and self.uses[last.out] == statement.needs.count(last.out)
            statements.append(statement)
        return statements

    def _fits(self, inner: _Statement, ref: Ref, outer: Node, width: int) -> bool:
        node = inner.item
        if (
            not isinstance(node, Node)
            or node.out != ref
            or self.uses[ref] != 1
            or node.region != outer.region
        ):
            return False
        # A layer's input keeps a line of its own, as people write it.
        reads_well = not isinstance(outer.target, (Attr, Member)) or node.target == "Tensor.size"
        return reads_well and inner.width > 0 and inner.width + width - _NAME_WIDTH <= _NESTED_WIDTH

    def _spell(self, leaf: Any, statement: _Statement) -> str:
        if type(leaf) is Attr:
            return path_source("self", leaf.path, self.lists)
        if type(leaf) is Member:
            return path_source(self.names[leaf.items], leaf.path)
        if type(leaf) is Block:
            return self.names[id(leaf)]
        if leaf in statement.nested:
            return self._call(statement.nested[leaf])
        return self.names[leaf]

    def _call(self, statement: _Statement) -> str:
        node = statement.item
        assert isinstance(node, Node)
        if self.lists and isinstance(node.target, Attr):
            names = node.target.path.split(".")
            above = (".".join(names[:depth]) for depth in range(len(names)))
            self.indexed |= dict.fromkeys(path for path in above if path in self.lists)
        return call_source(node, lambda leaf: self._spell(leaf, statement))

    def _node(
        self, statement: _Statement, node: Node, dying: list[Ref], spare: list[str], long: bool
    ) -> list[str]:
        lines = []
        for block in blocks_of(node):
            name = self.names[id(block)] = self._fresh("branch" if node.target == "cond" else "body")
            inputs = ", ".join(self._bind(ref, "state", []) for ref in block.inputs)
            body = self.block(block.nodes, block.output, set(block.inputs), "return {}")
            lines += [f"def {name}({inputs}):", *indent(body)]
        source = self._call(statement)
        spare += [self.names[ref] for ref in dying]
        return lines + (
            self.unpack(node.out, source, spare, self._hint(statement, dying, spare, long)) or [source]
        )

    def _hint(self, statement: _Statement, dying: list[Ref], spare: list[str], long: bool) -> str:
        """What to call a statement's result."""
        whole, node = statement.item, _receiver(statement)
        assert isinstance(whole, Node)
        if type(whole.out) is Ref and whole.out in self._numbers:
            return _number_hint(whole)
        if node.target in _QUESTIONS:
            return _named_after(node.target)
        # Several layers on one input give their names to their results: `value = self.value(x)`.
        one_of_many = self._layer_reads[_layer_input(node)] > 1 and not statement.passing
        # Taking over a dying variable reads as `x = self.conv(x)`, and frees the old value.
        given = _refs(node.args)[:1] if _is_method(node) or type(node.target) is not str else dying
        for ref in sorted(
            filter(dying.__contains__, given), key=lambda r: self.names[r] not in self.parameters
        ):
            is_stream = ref in self._carried or _STREAM.fullmatch(self.names[ref])
            is_all = node.target in BINARY and statement.needs == [ref]
            if _is_method(node) or is_all or (is_stream and not one_of_many):
                return self.names[ref]
        is_free = type(node.target) is not str and ("out" in spare or "out" not in self.taken)
        return (
            "out" if long or statement.passing or (is_free and not one_of_many) else _named_after(node.target)
        )

    def _loop(self, loop: Loop, dying: list[Ref]) -> list[str]:
        lines = []
        needs = Counter(_needs(loop))
        for result, (inner, start, _) in loop.carried.items():
            if start in dying and needs[start] == 1:
                name = self.names[start]
            else:
                name = self._fresh("out")
                lines.append(
                    f"{name} = {tree_source(start, lambda leaf: self._spell(leaf, _Statement(loop, [])))}"
                )
            self.names[inner] = self.names[result] = name
            self._carried.add(inner)
        for name_of_list in loop.collected:
            lines.append(f"{self._bind(name_of_list, 'outputs', [])} = []")
        for items in loop.lists:
            self.names[items] = self._fresh(re.sub(r"s$", "", items.rpartition(".")[2]) or "module")
        sources = ", ".join(path_source("self", items, self.lists) for items in loop.lists)
        variables = ", ".join(self.names[items] for items in loop.lists)
        lines.append(f"for {variables} in {f'zip({sources}, strict=True)' if loop.lists[1:] else sources}:")
        wanted = [[result for _, _, result in loop.carried.values()], loop.collected]
        body = self.block(loop.body, wanted, {inner for inner, _, _ in loop.carried.values()}, "")
        for name_of_list, item in loop.collected.items():
            body.append(f"{self.names[name_of_list]}.append({tree_source(item, self.names.__getitem__)})")
        moves = [(self.names[inner], self.names[result]) for inner, _, result in loop.carried.values()]
        if moves := [move for move in moves if move[0] != move[1]]:
            body.append(" = ".join(", ".join(side) for side in zip(*moves)))
        return lines + indent(body)

    def _bind(self, ref: Ref, hint: str, spare: list[str]) -> str:
        stem = hint.rstrip("0123456789") if _STREAM.fullmatch(hint) else hint
        alike = (name for name in spare if name.rstrip("0123456789_") == stem)
        name = hint if hint in spare else next(alike, None)
        if name:
            spare.remove(name)
        self.names[ref] = name or self._fresh(stem)
        return self.names[ref]

    def _fresh(self, hint: str) -> str:
        self._counts[hint] += 1
        name = identifier(hint, self.taken, self._counts[hint])
        self.taken.add(name)
        return name


def _is_method(node: Node) -> bool:
    if not isinstance(node.target, str) or node.target in BINARY or node.target in _QUESTIONS:
        return False
    return node.target.startswith("Tensor.")


def _is_arithmetic(node: Node) -> bool:
    return type(node.target) is str and node.target.startswith(_ARITHMETIC) and not leaves(node.args, Attr)


def _layer_input(node: Node) -> Ref | None:
    return node.args[0] if type(node.target) is not str and node.args and type(node.args[0]) is Ref else None


def _receiver(statement: _Statement) -> Node:
    """The call that a chain of methods starts from: `self.fc(x)` in `self.fc(x).view(...)`."""
    node = statement.item
    assert isinstance(node, Node)
    inner = statement.nested.get(node.args[0]) if _is_method(node) and type(node.args[0]) is Ref else None
    return _receiver(inner) if inner else node


def _subjects(statement: _Statement) -> list[Ref]:
    """What the statement works on first, and so does each call in it."""
    return statement.needs[:1] + [ref for inner in statement.nested.values() for ref in _subjects(inner)]


def _number_hint(node: Node) -> str:
    axis = node.args[1] if node.target == "Tensor.size" and node.args[1:] else None
    return "batch" if axis == 0 else "length" if axis == 1 else "size"


def _named_after(target: str | Attr) -> str:
    if target in BINARY:
        return "out"
    if isinstance(target, str):
        name = target.rpartition(".")[2].strip("_")
        return _RESULTS.get(name, name)
    name = re.sub(r"_\d+$", "", target.path.rpartition(".")[2])
    return name if name.isidentifier() and name not in ("l", "I", "O") else "out"


def _width(node: Node) -> int:
    """About how long the call is, without what is nested in it."""
    name = node.target if isinstance(node.target, str) else f"self.{node.target.path}"
    arguments = leaves((node.args, node.kwargs), object)
    spelt = sum(
        len(leaf.path) + 7 if type(leaf) is Attr else _NAME_WIDTH if type(leaf) is Ref else 4
        for leaf in arguments
    )
    return (
        (0 if name in BINARY else len(name.removeprefix("Tensor"))) + sum(map(len, node.kwargs)) + spelt + 1
    )


def _region_source(region: Region) -> str:
    managers = [] if region.grad is None else ["torch.enable_grad()" if region.grad else "torch.no_grad()"]
    if region.autocast is not None:
        managers.append(f"autocast({tree_source(region.autocast or None)})")
    return f"with {', '.join(managers)}:"
