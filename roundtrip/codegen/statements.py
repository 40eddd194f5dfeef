"""The body of one graph as lines of Python, in the graph's own order of evaluation."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from roundtrip.codegen import loops
from roundtrip.codegen.expressions import call_source, path_source, tree_source
from roundtrip.codegen.inlining import Statement, all_reads, group, needs_of, refs_in
from roundtrip.codegen.loops import Loop, Member
from roundtrip.codegen.variable_names import STREAM, VariableNames
from roundtrip.ir.functions import CHECKPOINT, WITH_BACKWARD
from roundtrip.ir.graph import (
    LITERAL_TYPES,
    NO_REGION,
    Attr,
    Block,
    CallNode,
    ForwardGraph,
    Ref,
    Region,
    Struct,
    Tree,
    blocks_of,
    leaves,
    map_node,
)
from roundtrip.ir.names import identifier

# Past this many statements, variables are reused: one for each value would keep them all in memory.
_LONG = 24
_BLOCK_NAMES: dict[str | Attr, str] = {"cond": "branch", WITH_BACKWARD: "backward"}


def body_lines(
    graph: ForwardGraph,
    lists: dict[str, int],
    ending: str = "return {}",
    make_writer: Callable[..., Writer] | None = None,
) -> list[str]:
    nodes, output = loops.pack([_without_lone_block(node) for node in graph.nodes], graph.output)
    items, output = loops.roll(nodes, output, lists)
    writer = (make_writer or Writer)(lists, set(graph.inputs), Counter(all_reads(items, output)))
    lines: list[str] = []
    for name, pattern in graph.inputs.items():
        if isinstance(pattern, Ref):
            writer.names[pattern] = name
        else:
            lines += writer.unpack(pattern, name, [], name)
    lines += writer.block(items, output, set(leaves(graph.inputs, Ref)), ending)
    return writer.checks() + lines


def _without_lone_block(node: CallNode) -> CallNode:
    """`checkpoint(self.layer, x)`, which a loop over a list of layers can hold."""
    if node.target != CHECKPOINT or len((block := node.args[0]).nodes) != 1:
        return node
    outer = dict(zip((*block.inputs, *block.output), (*node.args[1:], *node.out)))
    call = map_node(lambda leaf: outer.get(leaf) if type(leaf) is Ref else leaf, block.nodes[0])
    # A reentrant checkpoint follows only the tensors that it is given, and returns, one by one.
    parts = (*call.args, *(call.out if type(call.out) is tuple else [call.out]))
    is_flat = all(type(part) is Ref or type(part) in LITERAL_TYPES for part in parts)
    if type(call.target) is not Attr or call.kwargs or call.region != NO_REGION or not is_flat:
        return node
    return CallNode(call.out, CHECKPOINT, (call.target, *call.args), node.kwargs, node.region)


def indent(lines: list[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


class Writer:
    def __init__(self, lists: dict[str, int], taken: set[str], uses: Counter[Ref]) -> None:
        self.lists = lists
        self.parameters = frozenset(taken)
        self.taken = taken
        self.uses = uses
        self.names: dict[Any, str] = {}
        # Lists whose modules are called by index.
        self.indexed: dict[str, None] = {}
        self._hints = VariableNames(self.parameters)
        self._counts: Counter[str] = Counter()

    def checks(self) -> list[str]:
        """The lines to put before those that it has written."""
        # TorchScript has no `len(self)`.
        lists = {
            path: path_source("self", path, self.lists) if path else "list(self)" for path in self.indexed
        }
        return [f"require_length(len({source}), {self.lists[path]})" for path, source in lists.items()]

    def block(self, items: Any, output: Tree, owned: set[Ref], ending: str) -> list[str]:
        """Lines for the items, then `ending` around the output. Only `owned` variables may be reused."""
        self._hints.analyse(items)
        statements = group([*items, CallNode(None, "return", (output,))] if ending else items, self.uses)
        last_use = {ref: at for at, statement in enumerate(statements) for ref in statement.needs}
        last_use |= dict.fromkeys([] if ending else refs_in(output), len(statements))
        spare: list[str] = []
        lines: list[str] = []
        region = NO_REGION
        for at, statement in enumerate(statements):
            item = statement.item
            dying = [ref for ref in dict.fromkeys(statement.needs) if last_use[ref] == at and ref in owned]
            if isinstance(item, Loop):
                new, now = self._loop(item, dying), NO_REGION
                owned |= set(item.carried)
            elif item.target == "return":
                text = tree_source(output, partial(self._spell, statement=statement))
                new, now = [ending.format(text)], NO_REGION
            else:
                new, now = self._node(statement, item, dying, spare, len(statements) > _LONG), item.region
                owned |= set(leaves(item.out, Ref))
            if now != region and now != NO_REGION:
                lines.append(_region_source(now))
            lines += new if now == NO_REGION else indent(new)
            region = now
        return lines

    def unpack(self, pattern: Tree, source: str, spare: list[str], hint: str) -> list[str]:
        """Bind the wanted parts of a result."""
        if isinstance(pattern, Ref):
            return [f"{self._bind(pattern, hint, spare)} = {source}"] if self.uses[pattern] else []
        if not any(self.uses[ref] for ref in leaves(pattern, Ref)):
            return []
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

    def _spell(self, leaf: Any, statement: Statement) -> str:
        if type(leaf) is Attr:
            return path_source("self", leaf.path, self.lists)
        if type(leaf) is Member:
            return path_source(self.names[leaf.items], leaf.path)
        if type(leaf) is Block:
            return self.names[id(leaf)]
        if leaf in statement.nested:
            return self._call(statement.nested[leaf])
        return self.names[leaf]

    def _call(self, statement: Statement) -> str:
        node = statement.item
        assert isinstance(node, CallNode)
        callee = node.args[0] if node.target == CHECKPOINT else node.target
        if self.lists and isinstance(callee, Attr):
            names = callee.path.split(".")
            above = (".".join(names[:depth]) for depth in range(len(names)))
            self.indexed |= dict.fromkeys(path for path in above if path in self.lists)
        return call_source(node, lambda leaf: self._spell(leaf, statement))

    def _node(
        self, statement: Statement, node: CallNode, dying: list[Ref], spare: list[str], long: bool
    ) -> list[str]:
        lines = []
        for block in blocks_of(node):
            name = self.names[id(block)] = self._fresh(_BLOCK_NAMES.get(node.target, "body"))
            inputs = ", ".join(
                self._bind(ref, _input_name(node, at), []) for at, ref in enumerate(block.inputs)
            )
            body = self.block(block.nodes, block.output, set(block.inputs), "return {}")
            lines += [f"def {name}({inputs}):", *indent(body)]
        source = self._call(statement)
        spare += [self.names[ref] for ref in dying]
        out_is_free = "out" in spare or "out" not in self.taken
        hint = self._hints.of(statement, {ref: self.names[ref] for ref in dying}, out_is_free, long)
        return lines + (self.unpack(node.out, source, spare, hint) or [source])

    def _loop(self, loop: Loop, dying: list[Ref]) -> list[str]:
        lines = []
        needs = Counter(needs_of(loop))
        for result, (inner, start, _) in loop.carried.items():
            if start in dying and needs[start] == 1:
                name = self.names[start]
            else:
                name = self._fresh("out")
                lines.append(
                    f"{name} = {tree_source(start, lambda leaf: self._spell(leaf, Statement(loop, [])))}"
                )
            self.names[inner] = self.names[result] = name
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
        stem = hint.rstrip("0123456789") if STREAM.fullmatch(hint) else hint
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


def _input_name(node: CallNode, position: int) -> str:
    if node.target != WITH_BACKWARD:
        return "state"
    return "gradient" if position < len(leaves(node.out, object)) else "saved"


def _region_source(region: Region) -> str:
    managers = [] if region.grad is None else ["torch.enable_grad()" if region.grad else "torch.no_grad()"]
    if region.autocast is not None:
        managers.append(f"autocast({tree_source(region.autocast or None)})")
    for device, dtype in region.elsewhere:
        managers.append(
            f"torch.autocast({tree_source(device)}, {tree_source(dtype) if dtype else 'enabled=False'})"
        )
    return f"with {', '.join(managers)}:"
