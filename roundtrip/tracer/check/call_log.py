"""The torch calls of one real run, each with its literal arguments and where its tensors came from.

A *term* numbers a call or a tensor. Logs that share their table give equal terms to equal computations.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch

from roundtrip import _torch
from roundtrip.ir.functions import WITH_BACKWARD
from roundtrip.ir.graph import LITERAL_TYPES
from roundtrip.nn.control import cond
from roundtrip.tracer.check.real_run import RealRun, may_draw, name_of, written_arguments
from roundtrip.tracer.check.repeated_layers import LayerResults, is_costly
from roundtrip.tracer.check.skipped_layers import skipped
from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.introspection.frames import is_importing, line_of, own_frame
from roundtrip.tracer.model_state import ModelState

# These are not logged, since their results follow from the calls that made the tensor.
_QUERIES = frozenset(
    "shape size dim ndim ndimension numel nelement __len__ dtype device layout is_floating_point is_complex "  # noqa: SIM905
    "element_size itemsize is_nested is_sparse is_quantized is_cuda is_cpu is_meta is_mps is_xpu is_leaf "
    "requires_grad grad_fn _set_grad_enabled _version __hash__ is_inference".split()
) | {"set _backward_hooks"}
_LAYOUT = ("is_contiguous", "stride", "storage_offset", "data_ptr")
STOP = "stops a gradient"
_LARGEST_COMPARED = 4096


class Endless(Exception):
    """The run has made far more calls than the trace did, as a loop may on made-up values."""


class NeedsValues(BaseException):
    """A run that has skipped some arithmetic comes to depend on its results. No `except` may catch this."""


class NotInLog(Exception):
    """A replay makes a call that the log does not have."""


@dataclass(slots=True)
class _Source:
    term: int
    # Shared by the tensors of one memory: the term of the last write to it, or -1.
    memory: list[int]
    is_from_input: bool = False
    is_uncomputed: bool = False


@dataclass(slots=True)
class _ResultMeta:
    """A result without its values, or which of the call's tensors it is."""

    shape: Any
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    base: int | None
    is_base: bool


@dataclass(slots=True)
class Entry:
    name: str
    arguments: Any
    line: str
    parents: list[int]
    # The result's leaves, and how to nest them.
    results: list[Any] = field(default_factory=list)
    nesting: Any = None
    draws: int = 0
    # What it does to gradients, other than pass them on.
    effects: tuple[str, ...] = ()


class CallLog(RealRun):
    def __init__(
        self, state: ModelState, names: dict[int, str], terms: dict[Any, int], limit: int, short: bool
    ) -> None:
        """`limit` is the most calls to allow. With `short`, costly layers compute no values."""
        super().__init__(state)
        self.terms, self.entries = terms, dict[int, Entry]()
        # The term of each weight and input that was read, with its name.
        self.roots: dict[int, str] = {}
        self.trained: set[str] = set()
        self.dtypes: set[torch.dtype] = set()
        self._skips = 0
        self.was_seeded = self.has_unseen_calls = self.reads_addresses = False
        self._names, self._limit, self._short = names, limit, short
        self._sources: dict[int, tuple[weakref.ref[torch.Tensor], _Source]] = {}
        self._memories: dict[int, tuple[torch.Tensor, list[int]]] = {}
        self._calls: dict[int, int] = {}
        # Whether what calls do to gradients counts too, and the hooks that are no checkpoint's.
        self.trains = False
        self.saved_tensor_hooks: Any = None
        self.layer_results: LayerResults | None = None

    @property
    def has_skipped(self) -> bool:
        return self._skips > 0

    def add_input(self, tensor: torch.Tensor, name: str) -> None:
        if self._known(tensor) is None:
            self._note(tensor, _Source(self._term(("input", name)), [-1], is_from_input=True))
            self.roots[self._term(("input", name))] = name
            self.trained |= {name} if tensor.requires_grad else set()

    def state_of(self, tensor: torch.Tensor) -> tuple[int, int]:
        source = self._source(tensor)
        return source.term, source.memory[0]

    def is_written(self, tensor: torch.Tensor) -> bool:
        known = self._known(tensor)
        memory = (
            known.memory if known else self._memories.get(torch_state.storage_id(tensor), (None, [-1]))[1]
        )
        return memory[0] != -1

    def ancestors(self, terms: Iterable[int]) -> set[int]:
        """All that these terms were computed from, and they themselves."""
        found, stack = set[int](), list(terms)
        while stack:
            if (term := stack.pop()) not in found:
                found.add(term)
                stack += self.entries[term].parents if term in self.entries else [self._calls.get(term, -1)]
        return found

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        if name in _QUERIES:
            return self.execute(func, name, args, kwargs, []) if self._rebound else func(*args, **kwargs)
        if name == "require":
            with self:
                return func.__wrapped__(*args, **kwargs)
        if func is cond:
            # It makes the calls of the plain `if` that it was traced from.
            with self:
                return args[1]() if args[0] else args[2]()
        if name == WITH_BACKWARD:
            return self._attach_backward(func, args, kwargs)
        self._limit -= 1
        if self._limit < 0 and not is_importing():
            raise Endless
        if name == "new" and type(args[-1]) is torch.Size:
            # Only this call tells a size from a tuple, which a key does not.
            func, name = torch.Tensor.new_empty, "new_empty"
        tensors: list[torch.Tensor] = []
        arguments = self._key(args, tensors), self._key(kwargs, tensors) if kwargs else ()
        sources = [self._source(tensor) for tensor in tensors]
        effects = self._effects(name, tensors) if self.trains else ()
        autocast = tensors and torch_state.autocast_dtype(tensors[0].device.type)
        draws = self.draws.count if may_draw(name) else None
        term = self._term((func, arguments, effects, autocast or None, draws))
        written = written_arguments(name, args, kwargs)
        entry = Entry(
            name, arguments, "", [n for s in sources for n in (s.term, s.memory[0])], effects=effects
        )
        skips = self._skips
        result, found = self._perform(term, entry, func, args, kwargs, tensors, written)
        is_from_input = any(source.is_from_input for source in sources)
        is_uncomputed = self._skips > skips or any(source.is_uncomputed for source in sources)
        # A write through a view leaves its base uncomputed too, so any read after a skip counts.
        is_read = name not in _LAYOUT and not all(map(_is_float_or_none, entry.results))
        if is_read and (is_uncomputed or (self._skips and any(s.memory[0] != -1 for s in sources))):
            raise NeedsValues
        self.entries.setdefault(term, entry)
        self.reads_addresses |= name == "data_ptr"
        for tensor in args[:1] if name == "set data" else written:
            source = self._source(tensor)
            source.memory[0] = term
            source.is_from_input |= is_from_input
            source.is_uncomputed |= is_uncomputed
        for index, (item, blank) in enumerate(zip(found, entry.results)):
            if type(blank) is _ResultMeta and not blank.is_base:
                self._calls[own := self._term((term, index))] = term
                memory = [-1] if blank.base is None else sources[blank.base].memory
                self._note(item, _Source(own, memory, is_from_input, is_uncomputed))
        return result

    def _perform(
        self,
        term: int,
        entry: Entry,
        func: Any,
        args: Any,
        kwargs: Any,
        tensors: list[Any],
        written: list[Any],
    ) -> tuple[Any, list[Any]]:
        """The result, and its leaves. It fills in the entry."""
        before, count, entry.line = self.draws.count, len(self.entries), line_of(own_frame())
        # What is computed from weights alone may stay in a cache of the user's, and has to be right.
        may_skip = self._short and any(self._source(tensor).is_from_input for tensor in tensors)
        if may_skip and (result := skipped(func, entry.name, args, kwargs, tensors)) is not None:
            self._skips += 1
        elif self.layer_results and self._is_repeatable(entry.name, args, tensors):
            settings = entry.arguments[0][1:], entry.arguments[1]
            call = func, settings, torch_state.autocast_dtype(tensors[0].device.type)
            result = self.layer_results.result(call, tensors, lambda: func(*args, **kwargs))
        else:
            result = self.execute(func, entry.name, args, kwargs, written)
        # The bodies of control flow have made calls of their own.
        entry.parents += islice(reversed(self.entries), len(self.entries) - count)
        entry.draws = self.draws.count - before
        self.was_seeded |= entry.draws > 0 and self.generators.was_seeded()
        found = [result]
        if isinstance(result, tuple | list) and entry.name != "tolist":
            found, entry.nesting = _torch.tree_flatten(result)
        entry.results = [self._blank(x, tensors) if isinstance(x, torch.Tensor) else x for x in found]
        return result, found

    def _is_repeatable(self, name: str, args: Any, tensors: list[torch.Tensor]) -> bool:
        """Whether it is a costly layer on the model's own weights, which this run has not changed."""
        return (
            is_costly(name, tensors)
            and bool(args)
            and args[0] is tensors[0]
            and all(id(weight) in self._own for weight in tensors[1:])
            and all(self.current(x) is x for x in tensors)
        )

    def _attach_backward(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The model's own `apply` is no call to a mode, so this leaves no entry either."""
        results = func(*args, **kwargs)
        for old, new in zip(args[2], results):
            self._note(new, self._source(old))
        return results

    def _blank(self, result: torch.Tensor, given: list[torch.Tensor]) -> _ResultMeta:
        self.dtypes.add(result.dtype)
        same = next((at for at, x in enumerate(given) if x is result), None)
        views = (
            at
            for at, x in enumerate(given)
            if torch_state.share_memory(result, x) or self._is_in_copy(result, x)
        )
        base = next(views, None) if same is None else same
        return _ResultMeta(
            result.shape, result.dtype, result.device, result.requires_grad, base, same is not None
        )

    def _is_in_copy(self, result: torch.Tensor, given: torch.Tensor) -> bool:
        return self.has_copies and torch_state.share_memory(result, self.current(given))

    def _effects(self, name: str, tensors: list[torch.Tensor]) -> tuple[str, ...]:
        is_trained = any(x.requires_grad for x in tensors)
        is_off = (
            name in ("detach", "data", "set data", "tensor", "new_tensor")
            or not torch_state.is_grad_enabled()
        )
        effects = {
            STOP: is_trained and is_off,
            "is recomputed in the backward pass": torch_state.saved_tensor_hooks() != self.saved_tensor_hooks,
            # Other hooks run, and the gradients are compared.
            "puts a hook on a weight's gradient": "hook" in name and id(tensors[0]) in self._own,
        }
        return tuple(effect for effect, applies in effects.items() if applies)

    def _key(self, item: Any, tensors: list[torch.Tensor]) -> Any:
        kind = type(item)
        if kind in LITERAL_TYPES:
            return item if kind is int or item is None else repr(item)
        if isinstance(item, torch.Tensor):
            tensors.append(item)
            return frozenset([self.state_of(item)])
        if isinstance(item, tuple | list | range):
            return tuple([self._key(part, tensors) for part in item])
        if kind is dict:
            return tuple([(name, self._key(part, tensors)) for name, part in sorted(item.items())])
        if kind is slice:
            return "slice", *self._key((item.start, item.stop, item.step), tensors)
        if isinstance(item, np.generic):
            return self._key(item.item(), tensors)
        # A function or an array. Nothing is known of it, so it equals nothing.
        return object()

    def _term(self, key: Any) -> int:
        return self.terms.setdefault(key, len(self.terms))

    def _note(self, tensor: torch.Tensor, source: _Source) -> None:
        self._sources[id(tensor)] = weakref.ref(tensor), source

    def _known(self, tensor: torch.Tensor) -> _Source | None:
        reference, source = self._sources.get(id(tensor), (None, None))
        return source if reference is not None and reference() is tensor else None

    def _source(self, tensor: torch.Tensor) -> _Source:
        if source := self._known(tensor):
            return source
        storage = torch_state.storage_id(tensor)
        # `Variable(x)` and the like make a tensor without a call that a mode sees.
        self.has_unseen_calls |= storage not in self._own_memory
        if name := self._names.get(id(tensor)):
            self.trained |= {name} if tensor.requires_grad else set()
            self.roots[term := self._term(("weight", name))] = name
        elif tensor.numel() <= _LARGEST_COMPARED and type(tensor) is torch.Tensor and storage != id(tensor):
            term = self._term(("values", tensor.dtype, tensor.shape, repr(tensor.tolist())))
        else:
            # The table holds the tensor, so no other can come to have its memory.
            term = self._term(("memory", storage, tensor.shape, tensor.dtype, _layout_of(tensor)))
            self.terms["kept", term, id(tensor)] = tensor  # type: ignore[assignment]
        source = _Source(term, self._memories.setdefault(storage, (tensor, [-1]))[1])
        self._note(tensor, source)
        return source


def _is_float_or_none(result: Any) -> bool:
    return result is None or (type(result) is _ResultMeta and result.dtype.is_floating_point)


def _layout_of(tensor: torch.Tensor) -> Any:
    return (tensor.stride(), tensor.storage_offset()) if tensor.layout == torch.strided else None


class Replay(CallLog):
    """Runs no kernel: each call is looked up in another log, and gives tensors of the shapes found there."""

    def __init__(
        self, state: ModelState, names: dict[int, str], terms: dict[Any, int], limit: int, log: CallLog
    ) -> None:
        super().__init__(state, names, terms, limit, short=False)
        self.log = log

    def _perform(
        self,
        term: int,
        entry: Entry,
        func: Any,
        args: Any,
        kwargs: Any,
        tensors: list[Any],
        written: list[Any],
    ) -> tuple[Any, list[Any]]:
        if (logged := self.log.entries.get(term)) is None:
            raise NotInLog
        entry.results, entry.draws = logged.results, logged.draws
        self.draws.count += logged.draws
        if "requires_grad" in entry.name:
            func(*args, **kwargs)
        found = [
            _tensor_like(item, tensors) if type(item) is _ResultMeta else item for item in logged.results
        ]
        return _torch.tree_unflatten(found, logged.nesting) if logged.nesting else found[0], found


def _tensor_like(blank: _ResultMeta, given: list[torch.Tensor]) -> torch.Tensor:
    if blank.is_base and blank.base is not None and given[blank.base].shape == blank.shape:
        return given[blank.base]
    if blank.is_base:
        raise NotInLog  # It was reshaped in place.
    empty = torch.empty_strided(blank.shape, [0] * len(blank.shape), dtype=blank.dtype, device=blank.device)
    return empty.requires_grad_(blank.requires_grad)


def call_text(entry: Entry) -> str:
    """The call, for a message."""

    def text(key: Any) -> str:
        if type(key) is tuple:
            return f"({', '.join(map(text, key))})"
        return "tensor" if type(key) is frozenset else "..." if type(key) is object else str(key)

    args, kwargs = entry.arguments
    parts = [*map(text, args), *(f"{name}={text(key)}" for name, key in kwargs)]
    return f"`{entry.name}({', '.join(parts):.80})`"
