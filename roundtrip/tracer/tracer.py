"""Records a model's torch calls on a tape, without running them."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from types import FrameType, GetSetDescriptorType
from typing import Any

import numpy as np
import torch
from torch import nn

from roundtrip.errors import ExportError
from roundtrip.ir import functions, signatures
from roundtrip.ir.functions import RANDOM
from roundtrip.ir.graph import Region, Tree, leaves, map_tree
from roundtrip.ir.signatures import SignatureMismatch
from roundtrip.ir.tape import ALIAS, Body, Checkpoint, ModuleCall, Step, Var, root_of
from roundtrip.onnx.opaque_nodes import is_opaque
from roundtrip.tracer.containers import from_tree, to_tree
from roundtrip.tracer.control.loops import TracedLoop
from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.introspection.frames import is_importing, line_of, own_frame, quote, spells
from roundtrip.tracer.proxy import TracedTensor
from roundtrip.tracer.repeated_lists import JOINS, Repeated
from roundtrip.tracer.replay import History
from roundtrip.tracer.shapes import Meta, NamedResults
from roundtrip.tracer.shapes.inference import ResultTypes
from roundtrip.tracer.squeeze import Squeezed
from roundtrip.tracer.symbolic_numbers import DTYPES, SymbolicNumbers
from roundtrip.tracer.symbolic_sizes import Specialisation
from roundtrip.tracer.tensor_queries import QUERY_HANDLERS
from roundtrip.tracer.try_blocks import infer_or_raise
from roundtrip.tracer.undo import FunctionMode

# Calls that need more than a shape rule, such as control flow. Each gets the tracer and the arguments.
EXTENSIONS: dict[Any, Callable[..., Any]] = {}

IN_PLACE = re.compile(r"[^_]_$|\.__(i(?!nvert|nt_|ndex|ter)\w+|setitem)__$")
_LAYER_CALLS = re.compile(r"F\.(linear|conv|\w+_norm)|\w+\.(matmul|mm|addmm)")
_RESHAPES_IN_PLACE = ("Tensor.squeeze_", "Tensor.unsqueeze_", "Tensor.transpose_", "Tensor.t_")
# A tape has few distinct regions, so its steps share them.
_region = cache(Region)


class Refusal(ExportError):
    """The model does something that cannot be kept."""

    def __init__(
        self, subject: str, obstacle: str, line: str, advice: str, paths: Sequence[str] = ()
    ) -> None:
        super().__init__(subject, obstacle, line, advice)
        self.subject, self.obstacle, self.line, self.advice = subject, obstacle, line, advice
        # The custom modules that were running.
        self.paths = list(paths)
        # The positions of the float inputs that it uses as indices, if that is why.
        self.indices: Sequence[int] = ()
        # The error that the model's code raised, if the inputs may be to blame for it.
        self.input_error: str | None = None

    def __str__(self) -> str:
        where = f"\n{quote(self.line)}" if self.line else ""
        return f"cannot save {self.subject}: {self.obstacle}.{where}\n{self.advice}"


def module_name(path: str, module: nn.Module) -> str:
    kind = type(module).__name__
    return f"`{path}` ({kind})" if path else f"`{kind}`"


@dataclass
class CallFrame:
    """A module call in progress."""

    call: ModuleCall
    module: nn.Module
    # Where steps go: the call's own list, or that of a `Body` in it.
    steps: list[Step | ModuleCall]
    autocast_depth: int
    # The tensor that each dtype and device was last read from.
    lenders: dict[Any, Var] = field(default_factory=dict)
    checkpoints: tuple[Checkpoint, ...] = ()

    def __str__(self) -> str:
        return module_name(self.call.path, self.module)


class Tracer(FunctionMode):
    def __init__(self, result_types: ResultTypes, names: dict[int, str], device: torch.device) -> None:
        """`names` has the path of each parameter and buffer, by identity."""
        self.result_types, self.sizes = result_types, result_types.sizes
        self.names, self.device = names, device
        # torch makes a new string for each read.
        self._device_type = device.type
        self.numbers = SymbolicNumbers(self)
        self.history = History(self.sizes)
        self.squeezed = Squeezed(self)
        self.frames: list[CallFrame] = []
        self.inputs: list[Var] = []
        self.reads_sizes = False
        # Whether the code has asked about gradients, and the checks that hold a loaded model to the answers.
        self.reads_grad_mode = False
        self.grad_checks: list[Step] = []
        # What the inputs are taken to do, and the refusal to give if the model turns out to depend on that.
        self.inputs_require_grad = False
        self.if_inputs_differ: Refusal | None = None
        # Once it has turned out to, the question is a branch like one on values.
        self.branches_on_inputs_grad = False
        # Whether the running code is that of an `autograd.Function`.
        self.is_in_function = False
        # The device type and the dtype that each open `autocast` names.
        self.autocasts: list[tuple[str, Any]] = []
        # The steps that `train` or `eval` made ahead of `forward`, and that nothing has needed yet.
        self.precomputed: set[Step] = set()
        # The loop that each value of a finished loop's rounds is from.
        self.looped: dict[Var, TracedLoop] = {}
        self.on_draw: Callable[[], None] = lambda: None
        # Called where train mode could make a difference.
        self.on_mode_use: Callable[[], None] = lambda: None
        self._imported = len(sys.modules)
        # The first refusal is stored, since the model may catch the exception.
        self.refused: Refusal | None = None
        self._real: dict[int, tuple[Any, Var]] = {}
        self.sizes.equal = {}
        self.sizes.decide = self.numbers.decide

    @property
    def frame(self) -> CallFrame:
        return self.frames[-1]

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(sys.modules) != self._imported:
            # The tensors that a lazy import makes are there for good, and have to be real.
            if is_importing():
                return func(*args, **kwargs)
            self._imported = len(sys.modules)
        owner = getattr(func, "__self__", None)
        name = getattr(func, "__name__", "")
        if type(owner) is GetSetDescriptorType and name == "__get__":
            name = owner.__name__
        if (
            name in JOINS
            and args
            and type(args[0]) is Repeated
            and not args[0].is_fixed
            and "out" not in kwargs
        ):
            with self:
                return args[0].joined(name == "stack", *args[1:], **kwargs)
        if func in EXTENSIONS:
            return EXTENSIONS[func](self, *args, **kwargs)
        if name in QUERY_HANDLERS and not isinstance(func, torch_state.OPERATOR_TYPES):
            return QUERY_HANDLERS[name](self, func, *args, **kwargs)
        if name == "__set__" and getattr(owner, "__name__", "") == "requires_grad":
            return self.call(torch.Tensor.requires_grad_, args, {})
        if name == "__set__" and getattr(owner, "__name__", "") == "data":
            return self._set_data(*args)
        if name.startswith("_record_function_"):
            return func(*args, **kwargs)
        return self.call(func, args, kwargs)

    def _set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        old, new = self.value(tensor), self.value(data)
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            raise self.refusal("it gives a tensor data of another shape or dtype", "Use a new tensor.")
        # `weight.data *= mask` has written already.
        if new.step is None or new.step.writes is None or root_of(new) is not root_of(old):
            # Like the assignment, a write through `data` is hidden from a backward pass that is yet to run.
            parts = [self.call(torch.Tensor.data.__get__, (part,), {}) for part in (tensor, data)]  # type: ignore[attr-defined]
            self.call(torch.Tensor.copy_, tuple(parts), {})

    def call(self, function: Any, args: Tree, kwargs: dict[str, Any]) -> Any:
        """Record one torch call, and return proxies for its results."""
        name = functions.name_of(function)
        if name is None:
            called = getattr(function, "__self__", function) if function.__name__ == "__set__" else function
            verb = "calls" if called is function else "sets"
            raise self.refusal(
                f"it {verb} `{getattr(called, '__name__', called)}`, which a saved model may not",
                "Use torch's public tensor functions, or register the operator with `roundtrip.exports`.",
            )
        if torch_state.in_custom_function():
            self.untrainable("it runs an `autograd.Function`, whose `backward` cannot be saved")
        trees, keywords = self.tree(args), self.tree(self._keywords(name, function, len(args), kwargs))
        arguments = leaves((trees, keywords), Var)
        if any(x.wrappers and is_opaque(x.wrappers) for x in arguments):
            raise self.refusal(
                f"`{name}` is given strings, a map, or a result of an opaque node whose type is not known",
                "Cut that node off first, or declare the result's type in the file's `value_info`.",
            )
        if self._device_type != "cpu":
            trees, keywords = self._on_own_device(name, trees, keywords)
        if RANDOM.search(name) and keywords.get("training") is not False:
            self.on_draw()
        if name == "Tensor.requires_grad_" and trees[0].tensor is not None:
            before = args[0].requires_grad
            if function(*args, **kwargs).requires_grad == before:
                return args[0]
        if name == "F.embedding" and trees[0].dtype.is_floating_point:
            error = self.refusal("it is given floats as indices", "Pass integers, or name them in `dtypes`.")
            error.indices = [at for at, x in enumerate(self.inputs) if x in self.history.sources(trees[0])[1]]
            raise error
        in_place = IN_PLACE.search(name) is not None or keywords.get("inplace") is True
        written = keywords.get("out") or (trees[0] if in_place and trees else None)
        if name in _RESHAPES_IN_PLACE:
            written, shapes = None, self._infer(name[:-1], functions.resolve(name[:-1]), trees, keywords)
        elif type(written) is Var:
            shapes = None if name.endswith("setitem__") else Meta(written.dtype, written.shape)
        elif written is None:
            shapes = self._infer(name, function, trees, keywords)
        else:
            raise self.refusal(f"`{name}` writes into several tensors", "Use its return values.")
        result = self._values(shapes, arguments, written)
        step = self.add(name, trees, keywords, result, written)
        for value in leaves(result, Var):
            value.step = step
        if name in _RESHAPES_IN_PLACE:
            args[0].value = result
        if written is not None and written.tensor is not None and shapes is not None and args:
            return kwargs.get("out", args[0])  # `self.weight += 1` has to get its parameter back.
        made = from_tree(result, self.proxy_for)
        return shapes.cls(made) if type(shapes) is NamedResults else made

    def _keywords(self, name: str, function: Any, count: int, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Those with which the call means the same to this torch and to the format."""
        try:
            keywords = signatures.without_defaults(name, function, kwargs)
            return signatures.for_format(name, function, count, keywords)
        except SignatureMismatch as error:
            raise self.refusal(str(error), "Upgrade roundtrip, or save with an older torch.") from None

    def add(self, target: str, args: Tree, kwargs: Tree, result: Tree, writes: Var | None = None) -> Step:
        source = own_frame()
        step = Step(target, args, kwargs, result, writes, self.state(), self.frame.call.path, line_of(source))
        step.borrowed = self.borrowed((args, kwargs), source)
        step.checkpoints = self.frame.checkpoints
        self.history.note(step)
        self.squeezed.note(step)
        self.frame.steps.append(step)
        return step

    def tree(self, item: Any) -> Tree:
        """A call's arguments, with `Var`s for tensors and symbolic sizes."""
        return to_tree(item, self.value, self._other)

    def value(self, item: Any) -> Var:
        if getattr(item, "tracer", None) is self:
            if item.value.step in self.precomputed:
                self._recompute(item.value)
            value: Var = item.value
            while loop := self.looped.get(value):
                value = loop.last(value)
            return value
        if id(item) not in self._real:
            with torch_state.without_modes():
                self._real[id(item)] = item, self._constant(item)
        return self._real[id(item)][1]

    def _recompute(self, value: Var) -> None:
        """A table that `eval` makes from the weights is made in each call instead, and so is never stale."""
        for step in self.history.sources(value)[0]:
            if step in self.precomputed:
                self.precomputed.remove(step)
                step.path = self.frame.call.path
                self.frame.steps.append(step)

    def _on_own_device(self, name: str, args: Tree, kwargs: Tree) -> Tree:
        """Where the code spells out the model's own device, that becomes the device of one of its tensors."""

        def own(item: Any) -> Any:
            is_named = type(item) in (str, torch.device) and str(item).partition(":")[0] == self._device_type
            if not is_named and not (type(item) is int and item == self.device.index):
                return item
            if self.device not in self.frame.lenders:
                weights = [self.value(weight) for weight in islice(self.frame.module.parameters(), 1)]
                given = [x for x in leaves(self.frame.call.arguments, Var) if x.shape is not None]
                if weights or given:
                    self.frame.lenders[self.device] = (weights or given)[0]
            return self.device

        args = (args[0], *map(own, args[1:])) if name == "Tensor.to" else args
        return args, {key: own(item) if key == "device" else item for key, item in kwargs.items()}

    def real_values(self) -> list[Var]:
        """The weights and constants that have been used."""
        return [value for _, value in self._real.values()]

    def proxy_for(self, value: Any) -> Any:
        if type(value) is not Var:
            return value
        if value.shape is None:
            return self.numbers.proxy_for(value)
        hints = [self.sizes.hint(dim) for dim in value.shape]
        tensor = torch_state.storageless(
            TracedTensor, [2 if hint is None else hint for hint in hints], value.dtype
        )
        tensor.value, tensor.tracer = value, self
        return tensor

    def alias(self, item: Any) -> Any:
        """A new proxy for the same tensor, so that each of its names can be told apart."""
        old = self.value(item)
        new = Var(
            old.dtype, old.shape, old.expr, base=None if old.shape is None else old, wrappers=old.wrappers
        )
        new.step = self.add(ALIAS, (old,), {}, new)
        return self.proxy_for(new)

    def body(self, function: Callable[..., Any], inputs: list[Var]) -> Body:
        """Trace a function that control flow calls. For use in an extension, where tracing is off."""
        outer, self.frame.steps = self.frame.steps, []
        lenders = dict(self.frame.lenders)
        try:
            with self:
                output = function(*map(self.proxy_for, inputs))
            return Body(tuple(inputs), self.frame.steps, self.tree(output))
        finally:
            self.frame.steps, self.frame.lenders = outer, lenders

    def sized(self, tensor: torch.Tensor) -> Var:
        self.reads_sizes |= not self.frame.call.stock
        return self.value(tensor)

    def lend(self, option: Any, tensor: torch.Tensor) -> Any:
        """Note where a dtype or device was read, so that later uses of it follow that tensor's `.to()`."""
        self.frame.lenders[option] = self.value(tensor)
        return option

    def borrowed(self, tree: Tree, source: FrameType) -> dict[Any, Var | None]:
        return {
            leaf: self.frame.lenders.get(leaf)
            for leaf in leaves(tree, object)
            if type(leaf) is torch.device
            or (type(leaf) is torch.dtype and leaf.is_floating_point and not spells(source, leaf))
        }

    def state(self) -> Region:
        own = self._device_type
        if not self.autocasts:
            return _region(torch_state.is_grad_enabled(), torch_state.autocast_dtype(own) or None, ())
        opened = dict(self.autocasts[self.frame.autocast_depth : torch_state.autocast_depth()])
        autocast = torch_state.autocast_dtype(own) or (False if own in opened else None)
        others = () if own in opened else tuple(opened.items())
        return _region(torch_state.is_grad_enabled(), autocast, others)

    def escaped(self, tensor: TracedTensor) -> torch.Tensor:
        """The real tensor for a proxy that got past the tracer, or outlived it in somebody's cache."""
        if self.frames:
            raise self.refusal(
                "it passes a tensor to code that cannot be traced, such as TorchScript or an extension",
                "Call a plain Python version of it, or make it a `torch.library.custom_op`.",
            )
        if known := self.history.constant(tensor.value):
            return known[0]
        raise ExportError("this tensor has no data: a hook or cache kept it while the model was being saved.")

    def where(self) -> str:
        return f"{self.frame} at {line_of(own_frame())}"

    def specialise(self, dims: Iterable[Any], reason: str) -> None:
        """Fix the axes behind these sizes. `reason` says what the running line does with them."""
        why = Specialisation(f"{self.where()} {reason}")
        for dim in dims:
            self.sizes.specialise(dim, why)

    def need(self, target: str = "") -> Specialisation:
        by_layer = self.frame.call.stock or _LAYER_CALLS.match(target) is not None
        return Specialisation(f"{self.where()} needs that size", by_layer)

    def refusal(self, obstacle: str, advice: str, source: FrameType | None = None) -> Refusal:
        error = self.make_refusal(obstacle, advice, source)
        self.refused = self.refused or error
        return error

    def make_refusal(self, obstacle: str, advice: str, source: FrameType | None = None) -> Refusal:
        paths = [frame.call.path for frame in self.frames if not frame.call.stock]
        return Refusal(str(self.frame), obstacle, line_of(source or own_frame()), advice, paths)

    def untrainable(self, obstacle: str, line: str = "") -> None:
        """Refuse something that only training would miss."""
        self.on_mode_use()
        custom = next((frame for frame in reversed(self.frames) if not frame.call.stock), self.frame)
        if custom.call.training:
            advice = "Express it in plain torch calls, with `detach` where gradients stop."
            error = self.refusal(obstacle, advice)
            error.line = line or error.line
            raise error

    def _infer(self, name: str, function: Any, args: Tree, kwargs: Tree) -> Tree:
        if self._device_type == "cpu" or not (dtype := torch_state.autocast_dtype(self._device_type)):
            return infer_or_raise(self, name, function, args, kwargs)
        # Fake tensors are on the CPU.
        with torch.autocast("cpu", dtype):
            return infer_or_raise(self, name, function, args, kwargs)

    def _values(self, shapes: Tree, arguments: list[Var], written: Var | None) -> Tree:
        def value(meta: Any) -> Any:
            if type(meta) is NamedResults:
                return map_tree(value, tuple(meta.items))
            if type(meta) is not Meta:
                return meta
            if meta.shape is None:
                return Var(meta.dtype, None, meta.expr)
            base = written
            if base is None and meta.base is not None:
                base = [item for item in arguments if item.shape is not None][meta.base]
            return Var(meta.dtype, tuple(map(self.sizes.shortened, meta.shape)), base=base)

        return map_tree(value, shapes)

    def _constant(self, item: Any) -> Var:
        if not isinstance(item, torch.Tensor):
            raise self.refusal(
                "it uses a size that it kept from an earlier call", "Read the size in each call."
            )
        tensor = item.tracer.escaped(item) if type(item) is TracedTensor else item
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise self.refusal("it uses a sparse or quantised tensor", "Make it a dense one.")
        if tensor.grad_fn is not None and id(item) not in self.names:
            self.untrainable("it uses a tensor that was computed from weights outside of `forward`")
        return Var(tensor.dtype, tuple(tensor.shape), tensor=tensor, name=self.names.get(id(item), ""))

    def _other(self, item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return self.value(torch.from_numpy(item.copy()))
        if isinstance(item, type) and item in DTYPES:
            return DTYPES[item]
        for kind in (str, int, float):
            if isinstance(item, kind):
                return kind(getattr(item, "value", item))
        raise self.refusal(
            f"it passes a `{type(item).__name__}` to torch", "Only tensors and literals are kept."
        )
