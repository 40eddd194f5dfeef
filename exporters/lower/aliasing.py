"""Views and in-place writes. ONNX values never change, so a write gives every alias a new one."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from roundtrip.exporters.lower.builder import Builder
from roundtrip.exporters.lower.registry import RULES
from roundtrip.ir import tape
from roundtrip.ir.tape import Var
from roundtrip.onnx.graph import Value

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_UNCERTAIN = (
    "a tensor is changed in place after a branch that may have given it a second name, and that name is "
    "still read. `clone` it in the branch"
)


@dataclass(frozen=True)
class _View:
    base: Var
    # The tensor that owns the memory.
    root: Var
    # From the base's contents to the view's.
    show: Callable[[Value], Value]
    # The index, if the view is `base[index]`.
    index: tuple[object] | None


class Aliasing:
    def __init__(self, op: Builder) -> None:
        self._op = op
        # Each tensor's contents, and how often its memory had been written by then.
        self._contents: ChainMap[Var, tuple[Value, int]] = ChainMap()
        self._writes: Counter[Var] = Counter()
        self._names: dict[Var, Var] = {}
        self._views: dict[Var, _View] = {}
        # The tensors that each result of a branch may be, and those that a write may or may not have reached.
        self._choices: dict[Var, set[Var]] = {}
        self._uncertain: set[Var] = set()

    def __contains__(self, traced: Var) -> bool:
        return self._first_name(traced) in self._contents

    def store(self, traced: Var, value: Value, everywhere: bool = False) -> None:
        self._contents.maps[-1 if everywhere else 0][traced] = (value, self._writes[self._root(traced)])

    def alias(self, traced: Var, other: Var) -> None:
        self._names[traced] = self._first_name(other)

    def view(
        self, traced: Var, value: Value, show: Callable[[Value], Value], index: tuple[object] | None
    ) -> None:
        assert traced.base
        base = self._first_name(traced.base)
        # Equal constants are one value, so with them this would prove nothing.
        if value is self.read(base) and value.constant is None:
            self.alias(traced, base)
        else:
            self._views[traced] = _View(base, self._root(base), show, index)
            self.store(traced, value)

    def read(self, traced: Var) -> Value:
        traced = self._first_name(traced)
        if self._uncertain and self._root(traced) in self._uncertain:
            raise NotImplementedError(_UNCERTAIN)
        value, writes = self._contents[traced]
        if writes != self._writes[self._root(traced)]:
            view = self._views[traced]
            value = view.show(self.read(view.base))
            self.store(traced, value)
        return value

    def write(self, traced: Var, value: Value) -> None:
        traced = self._first_name(traced)
        changed = [(traced, value)]
        while view := self._views.get(traced):
            value = self._put_back(view, self.read(traced), value)
            traced = view.base
            changed.append((traced, value))
        self._writes[traced] += 1
        memory = self._choices.get(traced, {traced})
        shared = {other for other, choices in self._choices.items() if choices & memory} | memory
        if any(other.tensor is not None for other in shared - {traced}):
            raise NotImplementedError(_UNCERTAIN)
        self._uncertain |= shared - {traced}
        for tensor, contents in changed:
            self.store(tensor, contents)

    def choose(self, traced: Var, options: list[Var]) -> None:
        """Note that a result is one of these tensors, and so shares memory with it."""
        roots = set(map(tape.root_of, options))
        self._choices[traced] = {traced}.union(roots, *(self._choices.get(root, ()) for root in roots))

    def is_written_already(self, step: tape.Step) -> bool:
        """Python ends `x[i] += 1` by assigning the view, which was changed in place, to itself."""
        if not step.target.endswith(("__setitem__", ".setitem")) or type(step.args[2]) is not Var:
            return False
        view = self._views.get(self._first_name(step.args[2]))
        source = self._first_name(step.args[2]).step
        return bool(
            view
            and view.index
            and source
            and view.base is self._first_name(step.args[0])
            and source.args[1] == step.args[1]
        )

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Forget afterwards what is computed inside a subgraph."""
        self._contents = self._contents.new_child()
        outside = self._writes.copy(), set(self._uncertain)
        try:
            yield
        finally:
            self._contents = self._contents.parents
            self._writes, self._uncertain = outside

    def _put_back(self, view: _View, old: Value, new: Value) -> Value:
        """The contents of a view's base after the view changes from `old` to `new`."""
        op, base = self._op, self.read(view.base)
        node = old.producer if old.producer and old.producer.inputs[:1] == [base] else None
        if view.index:
            result: Value = RULES["operator.setitem"](op, base, *view.index, new)
        elif node and node.op_type in _RESHAPES:
            result = op.reshape(new, op.sizes(base))
        elif node and node.op_type == "Transpose":
            order = node.attributes["perm"]
            result = op.permute(new, [order.index(axis) for axis in range(base.rank)])
        else:
            # Any other view says where its elements lie, when it is taken of their positions.
            positions = view.show(op.reshape(op.arange(op.numel(base)), op.sizes(base)))
            flat = [op.flat(x) for x in (base, positions, new)]
            result = op.reshape(op.ScatterElements(*flat), op.sizes(base))
        return result.declare(base.shape)

    def _first_name(self, traced: Var) -> Var:
        return self._names.get(traced, traced)

    def _root(self, traced: Var) -> Var:
        return self._views[traced].root if traced in self._views else traced


def with_further_results(step: tape.Step, written: dict[Var, Var]) -> tape.Step:
    """A `cond` or `for_range` that also gives, as these values, what it leaves in those that it writes."""
    if step.target == "cond":
        sides = [replace(side, output=(*side.output, *written)) for side in step.args[1:]]
        return replace(step, args=(step.args[0], *sides), result=(*step.result, *written.values()))
    # They become further state, with which each round begins.
    body, count = step.args[0], len(step.args[4:])
    inputs = [Var(old.dtype, old.shape) for old in written]
    copies = [tape.Step("Tensor.copy_", pair, {}, None, pair[0]) for pair in zip(written, inputs)]
    output = (*body.output[:count], *written, *body.output[count:])
    body = tape.Body((*body.inputs, *inputs), [*copies, *body.steps], output)
    result = (*step.result[:count], *written.values(), *step.result[count:])
    return replace(step, args=(body, *step.args[1:], *written), result=result)
