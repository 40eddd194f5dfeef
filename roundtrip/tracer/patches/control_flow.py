"""Capturing `cond`, `loop` and `scan`, and torch's own three as calls of those."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy
import torch

from roundtrip import _torch
from roundtrip.ir.functions import ASSIGN
from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Body, Dim, Var, flat_steps, is_fixed, written_by
from roundtrip.nn.control import Empty, cond, for_range, loop, scan
from roundtrip.tracer.control.loops import round_count, with_index
from roundtrip.tracer.other_sizes import sizes_for_call, tracing_at
from roundtrip.tracer.run import EXTRA_PATCHES
from roundtrip.tracer.tracer import EXTENSIONS, Tracer
from roundtrip.tracer.undo import redirect
from roundtrip.tracer.unknown_sizes import either, like, record, unknown_size

Function = Callable[..., Any]


def _cond(tracer: Tracer, condition: Any, then: Function, otherwise: Function) -> Any:
    test = tracer.tree(condition)
    if type(test) is Var and not is_fixed(test):
        bodies = [_side(tracer, test, True, then), _side(tracer, test, False, otherwise)]
        merged = [either(tracer, a, b, test) for a, b in zip(bodies[0].output, bodies[1].output, strict=True)]
        if None not in merged:
            return record(tracer, "cond", (test, *bodies), {}, [value for value in merged if value])
        if test.shape is not None:
            raise tracer.refusal(
                "the results of its two branches differ in dtype or rank",
                "Give both the same, with `to` or `reshape`.",
            )
    # What follows depends on the side taken, as it does after an `if` on sizes.
    with tracer:
        return then() if condition else otherwise()


def _side(tracer: Tracer, test: Var, side: bool, function: Function) -> Body:
    """A side of a branch on sizes is traced at sizes that lead there, if it holds for any such sizes."""
    sizes = tracer.sizes
    is_on_sizes = test.shape is None and sizes.hint(test.expr) is not None
    equal, assumed = dict(sizes.equal), len(sizes.assumptions)
    if is_on_sizes:
        sizes.assumptions.append(test.expr if side else sympy.Not(test.expr))
    try:
        leads_elsewhere = is_on_sizes and sizes.hint(test.expr) != side
        if leads_elsewhere and (other := sizes_for_call(tracer, sizes.assumptions, sizes.axes())):
            with tracing_at(tracer, other) as misled:
                body = _body(tracer, function, [], may_write=True)
            if not misled:
                return body
        return _body(tracer, function, [], may_write=True)
    finally:
        # What one side needs of the sizes need not hold after the branch.
        sizes.equal = equal
        del sizes.assumptions[assumed:]


def _loop(
    tracer: Tracer, body: Function, count: Any, keep_going: Any, *state: Any, empty: Sequence[Empty] = ()
) -> Any:
    given = tracer.tree((count, keep_going, *state))
    traced, carried = _repeated(tracer, body, [Var(torch.int64, ())], given[1:], [])
    rows = traced.output[len(carried) :]
    results = [*carried[1:], *_stacked(tracer, unknown_size(tracer), rows)]
    return record(tracer, "loop", (traced, *given), _empty(tracer, empty, rows), results)


def _for_range(
    tracer: Tracer, body: Function, start: Any, stop: Any, step: int, *state: Any, like: Any = ()
) -> Any:
    bounds, starts = tracer.tree(((start, stop, step), state))
    for symbol in with_index(tracer, *bounds):
        inputs = [Var(torch.int64, None, symbol), *(Var(x.dtype, x.shape) for x in starts)]
        traced = _body(tracer, body, inputs, may_write=True)
    count = round_count(tracer, *bounds)
    shapes = [[tuple(map(tracer.sizes.simplify, x.shape)) for x in side] for side in (starts, traced.output)]
    if shapes[0] != shapes[1][: len(starts)]:
        raise tracer.refusal("a loop changes the shape of its state", "Keep it the same, or use `loop`.")
    results = [Var(x.dtype, (count, *x.shape)[at < len(starts) :]) for at, x in enumerate(traced.output)]
    return record(
        tracer, "for_range", (traced, *bounds, *starts), tracer.tree({"like": like} if like else {}), results
    )


def _scan(
    tracer: Tracer, body: Function, state: Sequence[Any], inputs: Sequence[Any], empty: Sequence[Empty] = ()
) -> Any:
    starts, scanned = tracer.tree((list(state), list(inputs)))
    traced, carried = _repeated(tracer, body, [], starts, [Var(x.dtype, x.shape[1:]) for x in scanned])
    rows = traced.output[len(carried) :]
    results = [*carried, *_stacked(tracer, scanned[0].shape[0], rows)]
    return record(tracer, "scan", (traced, starts, scanned), _empty(tracer, empty, rows), results)


def _body(tracer: Tracer, function: Function, inputs: list[Var], may_write: bool = False) -> Body:
    body = tracer.body(lambda *args: tuple(function(*args)), inputs)
    is_tensors = all(type(value) is Var and value.shape is not None for value in body.output)
    if not is_tensors and not (may_write and all(type(x) in (Var, int, float, bool) for x in body.output)):
        raise tracer.refusal(
            "a branch or a loop's body returns something other than a tensor", "Return tensors."
        )
    written = [] if may_write else written_by(body.steps)
    if any(value.tensor is None for value in written):
        raise tracer.refusal("a loop's body writes into a tensor from outside", "`clone` it first.")
    assigns = any(step.target == ASSIGN for step in flat_steps(body.steps))
    if (written or assigns) and not tracer.frame.call.training:
        raise tracer.refusal(
            "a branch or a loop's body changes a buffer", "Return the new value, and assign it afterwards."
        )
    return body


def _repeated(
    tracer: Tracer, function: Function, before: list[Var], state: Sequence[Var], after: list[Var]
) -> tuple[Body, list[Var]]:
    """A body whose first results are its next state, traced until the state's sizes hold for every round."""
    state = [Var(value.dtype, value.shape, wrappers=value.wrappers) for value in state]
    changing: set[Dim] = set()
    while True:
        body = _body(tracer, function, [*before, *state, *after])
        settled = True
        for index, (old, new) in enumerate(zip(state, body.output)):
            # The condition may be a scalar in one round, and a vector of one element in the next.
            merged = old if before and not index else either(tracer, old, new)
            if merged is None and old.dtype == new.dtype and old not in _read_by(body):
                # Paddle starts a variable that the body only sets with a scalar of no meaning.
                merged = like(tracer, new)
            if merged is None or merged.shape is None or old.shape is None:
                raise tracer.refusal("a loop changes the dtype or rank of its state", "Keep those the same.")
            was = tuple(map(tracer.sizes.simplify, old.shape))
            dims = (
                merged.shape
                if len(was) != len(merged.shape)
                else tuple(a if a in changing else b for a, b in zip(was, merged.shape))
            )
            if dims != was or merged.wrappers != old.wrappers:
                changing |= {dim for dim in dims if dim not in was and tracer.sizes.hint(dim) is None}
                state[index], settled = Var(old.dtype, dims, wrappers=merged.wrappers), False
        if settled:
            ends = [
                tuple(unknown_size(tracer) if dim in changing else dim for dim in x.shape or ())
                for x in state
            ]
            return body, [Var(x.dtype, shape, wrappers=x.wrappers) for x, shape in zip(state, ends)]


def _read_by(body: Body) -> list[Var]:
    arguments = [(step.args, step.kwargs) for step in flat_steps(body.steps)]
    inner = [value for nested in leaves(arguments, Body) for value in _read_by(nested)]
    return leaves((arguments, body.output), Var) + inner


def _stacked(tracer: Tracer, length: Dim, rows: Sequence[Var]) -> list[Var]:
    return [Var(row.dtype, (length, *(like(tracer, row).shape or ()))) for row in rows]


def _empty(tracer: Tracer, given: Sequence[Empty], rows: Sequence[Var]) -> dict[str, Any]:
    found = [(row.dtype, tuple(dim if type(dim) is int else 0 for dim in row.shape or ())) for row in rows]
    return {"empty": tracer.tree(given) if given else found} if rows else {}


def _torch_cond(
    tracer: Tracer, condition: Any, then: Function, otherwise: Function, operands: Sequence[Any] = ()
) -> Any:
    nestings = []

    def flat(function: Function) -> Function:
        def branch() -> Any:
            found, nesting = _torch.tree_flatten(function(*operands))
            nestings.append(nesting)
            return found

        return branch

    results = _cond(tracer, condition, flat(then), flat(otherwise))
    if nestings[0] != nestings[-1]:
        raise tracer.refusal(
            "its two branches return differently nested results", "Give both the same nesting."
        )
    return _torch.tree_unflatten(list(results), nestings[0])


def _torch_while(
    tracer: Tracer, test: Function, step: Function, state: Sequence[Any], extra: Sequence[Any]
) -> Any:
    def as_tensor(item: Any) -> Any:
        return item if isinstance(item, torch.Tensor) else torch.tensor(item)

    def body(index: Any, keep_going: Any, *old: Any) -> Any:
        new = [as_tensor(item) for item in _torch.tree_leaves(step(*old, *extra))]
        return as_tensor(test(*new, *extra)), *new

    with tracer:
        state = [as_tensor(item) for item in state]
        first = as_tensor(test(*state, *extra))
    return _loop(tracer, body, None, first, *state)


def scan_trees(
    flat_scan: Function, combine: Function, state: Sequence[Any], inputs: Sequence[Any], extra: Sequence[Any]
) -> Any:
    """torch's `scan`, whose results are nested, in terms of ours, whose results are flat."""
    nestings = []

    def body(*args: Any) -> Any:
        found, nesting = _torch.tree_flatten(combine(*args, *extra))
        nestings.append(nesting)
        return found

    return _torch.tree_unflatten(list(flat_scan(body, state, inputs)), nestings[0])


def without_compiler() -> None:
    """Have torch's control flow go straight to the function modes, and not through `torch.compile`."""
    if compiler := _torch.control_flow_compiler():
        redirect(*compiler, lambda function, args, kwargs=None: function(*args, **kwargs or {}))
    else:
        redirect(torch, "compile", lambda function=None, **options: function or (lambda later: later))
    # A dynamic size's comparison passes for a bool, on which `torch.cond` would take just one side.
    redirect(
        torch,
        "cond",
        lambda pred, true_fn, false_fn, operands=(): torch.overrides.handle_torch_function(
            _torch.cond_op, (), pred, true_fn, false_fn, operands
        ),
    )


EXTENSIONS.update({cond: _cond, loop: _loop, for_range: _for_range, scan: _scan})
EXTENSIONS.update({_torch.cond_op: _torch_cond, _torch.while_loop_op: _torch_while})
EXTENSIONS[_torch.scan_op] = lambda tracer, *args: scan_trees(partial(_scan, tracer), *args)
EXTRA_PATCHES.append(lambda tracer: without_compiler())
