"""The Tape: the calls of one traced run, in order. The Program and the ONNX graph are both made from it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

import torch

from roundtrip.ir.graph import Region, Tree, leaves, map_tree

# A fixed size, or a sympy expression over the dynamic axes. Equal expressions are equal sizes.
Dim = Any


@dataclass(eq=False, slots=True)
class Var:
    """A tensor or, if `shape` is None, a Python number computed from symbolic sizes or from `item()`.

    A number's dtype is int64, float64 or bool. Numbers that are the same at every size are plain
    literals in a step's arguments, unless capture was asked to keep the arithmetic on fixed sizes.
    """

    dtype: torch.dtype
    shape: tuple[Dim, ...] | None
    # For a number: its expression.
    expr: Dim = None
    # The step that made it. None for the inputs, a body's inputs and the weights.
    step: Step | None = field(default=None, repr=False)
    # The argument of that step whose memory it shares: it is a view of it, or the very same tensor.
    base: Var | None = field(default=None, repr=False)
    # For a parameter, buffer or constant: the real tensor, and its dotted path in the model.
    tensor: torch.Tensor | None = field(default=None, repr=False)
    name: str = ""
    # For an ONNX sequence or optional, with its items' dtype and shape: what holds them, outermost first.
    wrappers: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """One call of `torch.utils.checkpoint.checkpoint`."""

    use_reentrant: bool
    preserve_rng_state: bool


@dataclass(eq=False, slots=True)
class Step:
    """One call, as its author wrote it, of a function named in `ir.functions`.

    Stock layers appear as the functional calls that they make. Sizes are read by `Tensor.size(x, axis)`
    and `Tensor.numel(x)`, and combined by `operator.*`, `math.*`, `int`, `float`, `min` and so on.
    """

    target: str
    # Trees of `Var`s, `Body`s and literals.
    args: tuple[Tree, ...]
    kwargs: dict[str, Tree]
    # A tree of new `Var`s. An in-place call returns a new one too, whose `base` is the one written.
    result: Tree = None
    # The argument that the call changes in place. All that share its memory see the change.
    writes: Var | None = None
    # The grad and autocast state. Arguments under autocast have their dtype from before the cast.
    state: Region = field(default_factory=Region)
    # The dotted path of the module that made the call, and "file:line" of the model's own code.
    path: str = ""
    line: str = ""
    # The dtypes and devices in the arguments that the code did not spell out, and the tensor that
    # each was read from, if any. The Program reads them from it too, so that it follows `.to()`.
    borrowed: dict[Any, Var | None] = field(default_factory=dict)
    # The regions of its module's `forward` that it is recomputed with, outermost first.
    checkpoints: tuple[Checkpoint, ...] = ()


# The target of a step that gives its argument a second name.
ALIAS = "alias"


@dataclass(eq=False, slots=True)
class Body:
    """A function given to `cond`, `loop` or `scan`. Its steps may read values from outside."""

    inputs: tuple[Var, ...]
    steps: list[Step | ModuleCall]
    output: Tree


@dataclass(eq=False)
class ModuleCall:
    """One call of a module."""

    path: str
    training: bool
    # Trees of `Var`s and literals, by parameter name.
    arguments: dict[str, Tree]
    state: Region
    steps: list[Step | ModuleCall] = field(default_factory=list)
    result: Tree = None
    # Whether it is a stock layer that ran its own `forward` and nothing else.
    stock: bool = False
    # How it was called, if it is stock.
    args: tuple[Tree, ...] = ()
    kwargs: dict[str, Tree] = field(default_factory=dict)
    line: str = ""
    borrowed: dict[Any, Var | None] = field(default_factory=dict)
    # Whether hooks change what it takes or gives. Their steps are then among its own.
    hooked: bool = False
    checkpoints: tuple[Checkpoint, ...] = ()
    # Only the root call of a tape can be of another method.
    method: str = "forward"
    # That method's parameters, since an edit takes the method off the model for a time.
    parameters: tuple[Parameter, ...] = ()


@dataclass
class Tape:
    """A whole run in eval mode, as inference makes it."""

    root: ModuleCall
    # In the order of the `TensorSpec`s in the Program's interface.
    inputs: list[Var]
    outputs: list[Var]
    # The example's size for each symbol in the `Dim`s. Those that depend on data are missing.
    hints: dict[Any, int]
    # Each weight or buffer that a call changes, and what it holds afterwards.
    state: dict[Var, Var] = field(default_factory=dict)
    # The symbols in sizes that were equal where they were broadcast together. Either may also be 1.
    broadcast: set[Dim] = field(default_factory=set)


def flat_steps(steps: list[Step | ModuleCall]) -> Iterator[Step]:
    """The steps in order, through module calls. Those in a `Body` stay there."""
    for step in steps:
        if isinstance(step, ModuleCall):
            yield from flat_steps(step.steps)
        else:
            yield step


def steps_in(*steps: Step | ModuleCall) -> list[Step]:
    """All the steps, through module calls and bodies, in the order in which they end."""
    found: list[Step] = []
    for step in steps:
        if isinstance(step, ModuleCall):
            found += steps_in(*step.steps)
        else:
            found += [*(inner for body in leaves(step.args, Body) for inner in steps_in(*body.steps)), step]
    return found


def is_fixed(leaf: Any) -> bool:
    """Whether it is a number that was computed from fixed sizes alone."""
    return type(leaf) is Var and type(leaf.expr) in (int, float, bool)


def fold_fixed_numbers(steps: list[Step | ModuleCall]) -> None:
    """Put literals in place of such numbers, and drop the steps that compute or check them."""

    def folded(leaf: Any) -> Any:
        if type(leaf) is Body:
            fold_fixed_numbers(leaf.steps)
            leaf.output = map_tree(folded, leaf.output)
        return leaf.expr if is_fixed(leaf) else leaf

    kept: list[Step | ModuleCall] = []
    for step in steps:
        if isinstance(step, ModuleCall):
            fold_fixed_numbers(step.steps)
        elif is_fixed(step.args[0] if step.target == "require" else step.result):
            continue
        else:
            step.args, step.kwargs = map_tree(folded, (step.args, step.kwargs))
        kept.append(step)
    steps[:] = kept


def root_of(value: Var) -> Var:
    """The value that owns the memory."""
    while value.base is not None:
        value = value.base
    return value


def written_by(steps: list[Step | ModuleCall]) -> list[Var]:
    """The tensors from outside these steps whose memory they write, in their bodies too."""
    made, written = set[Var](), dict[Var, None]()
    for step in flat_steps(steps):
        for body in leaves(step.args, Body):
            made.update(body.inputs)
            written |= dict.fromkeys(written_by(body.steps))
        if step.writes is not None:
            written[root_of(step.writes)] = None
        made.update(leaves(step.result, Var))
    return [value for value in written if value not in made]


# The names of input axes, of abbreviations, and of sizes that depend on data.
_SYMBOL = re.compile(r"(?<![\w`.])(s\d{6}|d\d+|z?uf?\d+|_?Dummy_\d+)(?![\w`])")


def without_symbols(text: str, hints: dict[Any, int]) -> str:
    """A message with the example's size, or "?", for each symbol in it."""
    sizes = {symbol.name: str(size) for symbol, size in hints.items()}
    return _SYMBOL.sub(lambda match: sizes.get(match[0], "?"), text)
