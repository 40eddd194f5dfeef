"""Shape inference for one call: from a cache, from a shape rule, or by running it on fake tensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch

from roundtrip import _torch
from roundtrip.ir.graph import Tree, leaves, map_tree
from roundtrip.ir.tape import Dim, Var, is_fixed
from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.shapes import SHAPE_RULES, KernelError, Meta, NamedResults, Shaper, sliced_first
from roundtrip.tracer.shapes.arithmetic import elementwise
from roundtrip.tracer.symbolic_numbers import DTYPES, KINDS
from roundtrip.tracer.symbolic_sizes import Specialisation, SymbolicSizes, plain, symbols_in


@dataclass
class _Outcome:
    result: Tree = None
    # Pairs of sizes that the call needs to be equal.
    equalities: list[tuple[Dim, Dim]] = field(default_factory=list)
    # The sizes that the kernel found to be 1, including those that it computed itself.
    ones: Sequence[Dim] = ()
    # Whether one of each pair may be 1 instead. Only a rule can tell that it may not.
    broadcasts: bool = True


# Rules know nothing of autocast, which leaves these alone.
_NEVER_CAST = frozenset({"F.batch_norm"})
_GLOBAL_CACHE: dict[Any, _Outcome] = {}
_GLOBAL_CACHE_SIZE = 4096


class ResultTypes:
    def __init__(self, sizes: SymbolicSizes) -> None:
        self.sizes = sizes
        self._outcomes: dict[Any, _Outcome] = {}
        self._unmet: list[tuple[Dim, Dim]] = []

    def at(self, sizes: SymbolicSizes) -> "ResultTypes":
        """A copy for a trial trace. The cache still holds if the example's sizes are the same."""
        other = ResultTypes(sizes)
        if sizes.hints == self.sizes.hints:
            other._outcomes = dict(self._outcomes)
        return other

    def infer(
        self, name: str, function: Any, args: Tree, kwargs: Tree, why: Callable[[], Specialisation]
    ) -> Tree:
        """A tree of `Meta`s and literals. What the call needs of the sizes is noted, for the reason given."""
        autocast = torch_state.autocast_dtype()
        key = (name, self._key(args), self._key(kwargs), autocast)
        if (outcome := self._outcomes.get(key)) is None:
            args, kwargs = map_tree(self._meta, (args, kwargs))
            outcome = self._infer_uncached(name, function, args, kwargs, autocast)
            # A size that the call itself takes from the data is a new one each time.
            if all(
                self.sizes.hint(s) is not None for s in _symbols(outcome.result) - _symbols((args, kwargs))
            ):
                self._outcomes[key] = outcome
        for a, b in outcome.equalities:
            if SHAPE_RULES.get(name) is elementwise and self.sizes.stretch(a, b, why()):
                continue
            if outcome.broadcasts:
                self.sizes.note_broadcast(a, b)
            self.sizes.equate(a, b, why())
        return outcome.result

    def _key(self, tree: Tree) -> Any:
        kind = type(tree)
        if kind is Var:
            return tree.dtype, tree.shape, tree.expr
        if kind is tuple or kind is list:
            return kind, *map(self._key, tree)
        if kind is dict:
            return tuple(tree), *map(self._key, tree.values())
        return (kind, self._key((tree.start, tree.stop, tree.step))) if kind is slice else (kind, tree)

    def _meta(self, leaf: Any) -> Any:
        if type(leaf) is not Var:
            return leaf
        if is_fixed(leaf):
            return leaf.expr
        if leaf.shape is None:
            return Meta(leaf.dtype, None, expr=plain(self.sizes.simplify(leaf.expr)))
        return Meta(leaf.dtype, tuple(map(self.sizes.simplify, leaf.shape)))

    def _infer_uncached(self, name: str, function: Any, args: Tree, kwargs: Tree, autocast: Any) -> _Outcome:
        shaper = Shaper(self.sizes, name, function)
        rule_applies = not autocast or name in _NEVER_CAST
        if rule_applies and (ruled := _apply_rule(name, shaper, args, kwargs)) is not None:
            return _Outcome(ruled, shaper.equalities, broadcasts=shaper.broadcasts)
        outcome = self._recall_or_run(name, function, args, kwargs, autocast)
        if autocast and outcome.equalities and type(outcome.result) is Meta:
            # Only the dtype needed the kernel. The rule may leave more sizes dynamic.
            with suppress(KernelError):
                if type(ruled := _apply_rule(name, shaper, args, kwargs)) is Meta:
                    return _Outcome(replace(outcome.result, shape=ruled.shape), shaper.equalities)
        return outcome

    def _recall_or_run(self, name: str, function: Any, args: Tree, kwargs: Tree, autocast: Any) -> _Outcome:
        """Saving, comparing and editing trace the same calls again, so outcomes outlast a capture."""
        symbols = _symbols((args, kwargs))
        axes = self.sizes.hints.keys() - self.sizes.derived.keys()
        if not symbols <= axes or name.startswith("torch.ops."):
            return self._run_without_ones(name, function, args, kwargs)
        sizes = frozenset((symbol, self.sizes.hints[symbol]) for symbol in symbols)
        key = name, repr((args, kwargs)), autocast, sizes, torch.get_default_dtype()
        outcome = _GLOBAL_CACHE.pop(key, None) or self._run_without_ones(name, function, args, kwargs)
        if _symbols(outcome.result) <= symbols:
            _GLOBAL_CACHE[key] = outcome
            if len(_GLOBAL_CACHE) > _GLOBAL_CACHE_SIZE:
                del _GLOBAL_CACHE[next(iter(_GLOBAL_CACHE))]
        return outcome

    def _run_without_ones(self, name: str, function: Any, args: Tree, kwargs: Tree) -> _Outcome:
        """A kernel may need or give a size of 1 only because it has a shortcut there. Try a larger one."""
        outcome, hint = self._run(name, function, args, kwargs), self.sizes.hint
        axes = {axis for symbol in _symbols((args, kwargs)) for axis in self.sizes.axes_of(symbol)}
        if not outcome.ones and 1 not in map(hint, axes):
            return outcome
        small = {axis for size in outcome.ones for axis in self.sizes.axes_of(size)}
        small |= {symbol for symbol, n in self.sizes.hints.items() if n == 1}
        # Some of those axes may really have to be 1.
        needed = {axis for pair in outcome.equalities for dim in pair for axis in self.sizes.axes_of(dim)}
        for kept in [set(), needed] if needed else [set()]:
            hints = {symbol: n + 6 if symbol in small - kept else n for symbol, n in self.sizes.hints.items()}
            with suppress(KernelError):
                general = ResultTypes(self.sizes.fork(hints))._run(name, function, args, kwargs)
                here, there = (
                    [[*map(hint, x.shape or ())] for x in _metas(o.result)] for o in (outcome, general)
                )
                agrees = here == there and all(None not in shape for shape in here)
                if agrees and all(hint(a) == hint(b) for a, b in general.equalities):
                    return general
        # The result may hold only for the sizes of 1 that the kernel has seen.
        lost = [size for size in outcome.ones if self.sizes.axes_of(size) - _symbols(outcome.result)]
        return replace(outcome, equalities=outcome.equalities + [(size, 1) for size in lost])

    def _run(self, name: str, function: Any, args: Tree, kwargs: Tree) -> _Outcome:
        """Run it at the example's sizes, and find out which of their coincidences it depends on."""
        if name == "Tensor.__getitem__":
            args = sliced_first(Shaper(self.sizes, name, function), *args)
        # Strides are not tracked, so a view that the real tensor allows must not fail here.
        if name == "Tensor.view" and not leaves((args, kwargs), torch.dtype):
            function, kwargs = torch.Tensor.reshape, {"shape": kwargs["size"]} if kwargs else {}
        self._unmet = []
        try:
            result, held, forced = self._fake(function, args, kwargs, frozenset())
        except Exception as error:
            is_unknown = isinstance(error, torch_state.DATA_DEPENDENT_ERRORS)
            reason = (
                "needs to know a size that depends on a tensor's values" if is_unknown else f"fails: {error}"
            )
            raise KernelError(f"`{name}` {reason}", self._unmet) from error
        # Kernels ask whether sizes are 1, or happen to be equal, mostly to choose strides.
        ones = frozenset(condition for condition in held if 1 in condition.args)
        sizes_of_one = [size for condition in ones for size in condition.args if size != 1]
        general = self._attempt(function, args, kwargs, ones) if ones else None
        if general and _ranks(general[0]) == _ranks(result):
            result, held, forced = general
        else:
            ones = frozenset()
        equalities = [(size, self.sizes.hint(size)) for size in forced]
        for condition in held:
            other = self._attempt(function, args, kwargs, ones | {condition})
            if other is None or other[0] != result:
                equalities.append(condition.args)
        return _Outcome(result, equalities, sizes_of_one)

    def _attempt(self, function: Any, args: Tree, kwargs: Tree, denied: frozenset[Any]) -> Any:
        try:
            return self._fake(function, args, kwargs, denied)
        except Exception:
            return None

    def _fake(self, function: Any, args: Tree, kwargs: Tree, denied: frozenset[Any]) -> Any:
        """The result, the equalities that were found true, and the sizes that were made plain numbers."""
        held: dict[Any, None] = {}
        forced: dict[Dim, None] = {}

        def decide(node: _torch.SymNode) -> Any:
            condition, answer = node.expr, node.hint
            if answer is not None and condition.free_symbols:
                if not isinstance(answer, bool):
                    forced.update(dict.fromkeys(condition.free_symbols if node.is_float() else [condition]))
                elif isinstance(condition, sympy.Eq if answer else sympy.Ne):
                    equality = condition if answer else condition.negated
                    if equality in denied:
                        return not answer
                    held[equality] = None
                elif isinstance(condition, sympy.Eq | sympy.Ne):
                    self._unmet.append(condition.args)
            return answer

        def fake(leaf: Any) -> Any:
            if type(leaf) is not Meta:
                return torch.device("cpu") if _is_device(leaf) else leaf
            if leaf.shape is None:
                return self.sizes.symbolic(leaf.expr, KINDS[leaf.dtype])
            return torch.empty(
                [self.sizes.symbolic(dim) for dim in leaf.shape], dtype=leaf.dtype, device="cpu"
            )

        def call() -> Any:
            given = map_tree(fake, (args, kwargs))
            self.sizes.decide = decide
            result = function(*given[0], **given[1])
            return _describe(result, leaves(given, torch.Tensor)), list(held), list(forced)

        outer, self.sizes.decide = self.sizes.decide, lambda node: node.hint
        try:
            return self.sizes.environment.faking(call)
        finally:
            self.sizes.decide = outer


def _apply_rule(name: str, shaper: Shaper, args: Tree, kwargs: Tree) -> Tree:
    try:
        return SHAPE_RULES[name](shaper, *args, **kwargs) if name in SHAPE_RULES else None
    except (TypeError, IndexError, AttributeError, RuntimeError):
        return None  # Another overload, or a wrong call: torch itself knows which.


def _metas(result: Tree) -> list[Meta]:
    return leaves(result.items if type(result) is NamedResults else result, Meta)


def _symbols(tree: Tree) -> set[sympy.Symbol]:
    dims = (dim for meta in _metas(tree) for dim in meta.shape or (meta.expr,))
    return {symbol for dim in dims if isinstance(dim, sympy.Basic) for symbol in symbols_in(dim)}


def _ranks(result: Tree) -> list[int]:
    return [len(meta.shape or ()) for meta in _metas(result)]


def _is_device(leaf: Any) -> bool:
    return type(leaf) is torch.device or (
        type(leaf) is str and leaf.startswith(("cuda", "mps", "xpu", "meta"))
    )


def _describe(result: Any, inputs: list[torch.Tensor]) -> Tree:
    if isinstance(result, torch.Tensor):
        base = next(
            (at for at, tensor in enumerate(inputs) if torch_state.share_memory(result, tensor)), None
        )
        return Meta(result.dtype, tuple(map(plain, result.shape)), base)
    if isinstance(result, tuple | list):
        items = [_describe(item, inputs) for item in result]
        return NamedResults(type(result), items) if hasattr(result, "n_fields") else type(result)(items)
    if isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool):
        return Meta(DTYPES[result.node.pytype], None, expr=plain(result))
    return result
