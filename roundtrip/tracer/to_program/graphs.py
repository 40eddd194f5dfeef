"""Turns one traced module call into a forward graph."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from roundtrip.ir.functions import ASSIGN, CALL_MODULE, CHECKPOINT
from roundtrip.ir.graph import (
    Attr,
    Block,
    CallNode,
    ForwardGraph,
    Ref,
    Region,
    Tree,
    attrs_of,
    leaves,
    map_node,
    map_tree,
    reads,
)
from roundtrip.ir.names import identifier
from roundtrip.ir.program import ModuleSpec
from roundtrip.ir.tape import ALIAS, Body, Checkpoint, ModuleCall, Step, Var
from roundtrip.tracer.to_program.ownership import Ownership, Visit, is_number


class GraphRecorder:
    """The class specs of the modules that the visit calls have to be made first."""

    def __init__(self, ownership: Ownership, visit: Visit) -> None:
        self.ownership, self.visit = ownership, visit
        self.refs: dict[Any, Any] = {}
        self.count = 0
        # By the identity of a node, which is kept so that no other gets that.
        self.checkpoints: dict[int, tuple[Checkpoint, ...]] = {}
        self._marked: list[CallNode] = []

    def graph(self) -> ForwardGraph:
        call = self.visit.call
        inputs = {
            name: self._bind(tree) if _is_dtype_or_device(tree) else map_tree(self._bind_values, tree)
            for name, tree in arguments_of(self.ownership, self.visit).items()
        }
        nodes = self._nodes(call.steps)
        output = self._read(outputs_of(self.visit))
        if self.checkpoints:
            nodes = self._checkpointed(nodes, set(leaves(output, Ref)), 0)
        nodes, output = self._with_old_buffers(nodes, output)
        return ForwardGraph(inputs, tuple(nodes), output, call.training)

    def _with_old_buffers(self, nodes: list[CallNode], output: Tree) -> tuple[list[CallNode], Tree]:
        """A buffer is read by its name, so its old value needs another once it has been replaced."""
        if not any(node.target == ASSIGN for node in nodes):
            return nodes, output
        result, old = list[CallNode](), dict[Attr, Ref]()

        def held(leaf: Any) -> Any:
            return old.get(leaf, leaf) if type(leaf) is Attr else leaf

        for at, node in enumerate(nodes):
            result.append(map_node(held, node))
            if node.target == ASSIGN:
                buffer = node.args[0]
                result[-1] = replace(result[-1], args=(buffer, result[-1].args[1]))
                later = (attrs_of(each)[each.target == ASSIGN :] for each in nodes[at + 1 :])
                if buffer not in old and any(buffer in read for read in (leaves(output, Attr), *later)):
                    old[buffer] = self._bind(None)
                    result.insert(
                        -1, CallNode(old[buffer], "Tensor.view_as", (buffer, buffer), {}, node.region)
                    )
        return result, map_tree(held, output)

    def _bind(self, key: Any) -> Ref:
        self.count += 1
        self.refs.setdefault(key, ref := Ref(str(self.count)))
        return ref

    def _bind_values(self, leaf: Any) -> Any:
        return self._bind(leaf) if type(leaf) in (Var, ModuleSpec) else leaf

    def _read(self, tree: Tree, options: dict[Any, Any] | None = None, depth: int = 0) -> Tree:
        """`depth` is the number of checkpointed regions around the tree's bodies."""

        def read(leaf: Any) -> Any:
            if type(leaf) is Body:
                inputs = tuple(map(self._bind, leaf.inputs))
                nodes, output = self._nodes(leaf.steps, depth), self._read(leaf.output)
                if self.checkpoints:
                    nodes = self._checkpointed(nodes, set(leaves(output, Ref)), depth)
                return Block(inputs, tuple(nodes), output)
            if type(leaf) is Var:
                return self.refs.get(leaf) or self.ownership.attrs[self.visit.spec, leaf]
            if type(leaf) is ModuleSpec:
                return self.refs.get(leaf) or Attr(self.ownership.traced.below(self.visit.spec)[id(leaf)])
            return options.get(leaf, leaf) if options and _is_dtype_or_device(leaf) else leaf

        return map_tree(read, tree)

    def _nodes(self, steps: list[Step | ModuleCall], depth: int = 0) -> list[CallNode]:
        nodes: list[CallNode] = []
        for step in steps:
            if isinstance(step, ModuleCall):
                callee = self.ownership.visits[step]
                target: str | Attr = self._read(callee.spec)
                args, kwargs = (step.args, step.kwargs) if callee.stock else _as_arguments(callee)
                if type(target) is not Attr:
                    target, args = CALL_MODULE, (callee.spec, *args)
                result = outputs_of(callee)
            elif step in self.ownership.dropped or (is_number(step) and step not in self.ownership.needed):
                continue
            elif step.target == ALIAS:
                self.refs[step.result] = self._read(step.args[0])
                continue
            else:
                target, args, kwargs, result = step.target, step.args, step.kwargs, step.result
            region, first = self._region(step.state), len(nodes)
            options = {}
            for option, lender in step.borrowed.items():
                if lender is not None:
                    read = "Tensor.dtype" if type(option) is torch.dtype else "Tensor.device"
                    options[option] = self._bind(None)
                    nodes.append(CallNode(options[option], read, (self._read(lender),), {}, region))
                elif option in self.refs:
                    options[option] = self.refs[option]
            args, kwargs = self._read((args, kwargs), options, max(depth, len(step.checkpoints)))
            out = map_tree(lambda leaf: self._bind(leaf) if type(leaf) is Var else None, result)
            nodes.append(CallNode(out, target, args, kwargs, region))
            if step.checkpoints:
                self.checkpoints |= {id(node): step.checkpoints for node in nodes[first:]}
                self._marked += nodes[first:]
        return nodes

    def _checkpointed(self, nodes: list[CallNode], later: set[Ref], depth: int) -> list[CallNode]:
        """With the nodes of each region in a block. `later` has the values that are read after them all."""
        result: list[CallNode] = []
        for marks, run in groupby(
            nodes[::-1], lambda node: self.checkpoints.get(id(node), ())[depth : depth + 1]
        ):
            group = list(run)[::-1]
            result[:0] = [self._checkpoint(marks[0], group, later, depth)] if marks else group
            later = later | {ref for node in group for ref in reads(node)}
        return result

    def _checkpoint(self, mark: Checkpoint, nodes: list[CallNode], later: set[Ref], depth: int) -> CallNode:
        nodes = self._checkpointed(nodes, later, depth + 1)
        made = leaves([node.out for node in nodes], Ref)
        # The block runs again in the backward pass, by when the variables around it hold other values.
        given = list(dict.fromkeys(ref for node in nodes for ref in reads(node) if ref not in made))
        inner, results = {ref: self._bind(None) for ref in given + made}, [r for r in made if r in later]
        body = tuple(map_node(lambda leaf: inner.get(leaf, leaf), node) for node in nodes)
        block = Block(tuple(inner[ref] for ref in given), body, tuple(inner[ref] for ref in results))
        keywords = {} if mark.preserve_rng_state else {"preserve_rng_state": False}
        return CallNode(
            tuple(results), CHECKPOINT, (block, *given), {"use_reentrant": mark.use_reentrant, **keywords}
        )

    def _region(self, state: Region) -> Region:
        entry = self.visit.call.state
        autocast = (
            None if state.autocast == entry.autocast and state.autocast is not False else state.autocast
        )
        return Region(None if state.grad == entry.grad else state.grad, autocast, state.elsewhere)


def arguments_of(ownership: Ownership, visit: Visit) -> dict[str, Tree]:
    arguments = dict(visit.call.arguments)
    for spec in visit.extra_modules:
        arguments[_parameter_for(ownership, visit, spec, arguments)] = spec
    for value in visit.extra_inputs:
        arguments[identifier(value.name.rpartition(".")[2] or "extra", arguments)] = value
    return arguments


def _parameter_for(ownership: Ownership, visit: Visit, module: ModuleSpec, arguments: dict[str, Tree]) -> str:
    """A module that was a whole argument keeps its parameter, unless another call has a tensor there."""
    traced = ownership.traced
    taken = {name for name, tree in arguments.items() if tree is not None}
    taken |= {name for spec, name in ownership.tensor_parameters if spec is visit.spec}
    name = traced.module_parameters.get((visit.spec, module))
    return (
        name
        if name and name not in taken
        else identifier(traced.below(traced.program.root)[id(module)], taken)
    )


def outputs_of(visit: Visit) -> Tree:
    return (visit.call.result, *visit.extra_outputs) if visit.extra_outputs else visit.call.result


def _is_dtype_or_device(leaf: Any) -> bool:
    """A dtype or device argument is an input like a tensor, so that it follows `.to()`."""
    return type(leaf) is torch.device or (type(leaf) is torch.dtype and leaf.is_floating_point)


def _as_arguments(callee: Visit) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
    """Leading tensors go by position, and the rest by name."""
    assert callee.spec.class_spec is not None
    args, kwargs = [], dict(callee.passed)
    for name in callee.spec.class_spec.graphs[0].inputs:
        if name not in kwargs or not leaves(kwargs[name], Var):
            break
        args.append(kwargs.pop(name))
    return tuple(args), kwargs
