"""One traced run of a model, in one mode: follows its module calls while the tracer records the rest."""

import dis
import functools
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from roundtrip.errors import RoundtripError
from roundtrip.exporters.capture import internals, patches
from roundtrip.exporters.capture.frames import is_own, line_of, own_frame
from roundtrip.exporters.capture.kernels import Kernels
from roundtrip.exporters.capture.objects import flattened, to_tree
from roundtrip.exporters.capture.parameters import as_call, by_name
from roundtrip.exporters.capture.shapes import KernelError
from roundtrip.exporters.capture.standins import TracedNumber, TracedTensor
from roundtrip.exporters.capture.subject import Subject
from roundtrip.exporters.capture.tracer import Frame, Refusal, Tracer
from roundtrip.exporters.capture.twin import Twin
from roundtrip.exporters.tape import Call, Value, flat_steps
from roundtrip.program import functions
from roundtrip.program.graph import Region, leaves

# Functions of the tracer that give more context managers to trace under.
EXTRA_PATCHES: list[Callable[[Tracer], Any]] = []

CHECK_INPUTS = "Check that the model itself runs on these inputs."

_plain_call = nn.Module.__call__


class Run:
    def __init__(self, subject: Subject, kernels: Kernels, training: bool, eval_only: set[str]) -> None:
        self.subject = subject
        self.tracer = Tracer(kernels, subject.names)
        self._settled = set(kernels.sizes.settled)
        self.twin = Twin(subject.model, self._assign)
        self.twin.root.train(training)
        # The modules that an overridden `train` has left as they were.
        self.kept_eval = [
            path for path, module in self.twin.modules.items() if training and not module.training
        ]
        for path in eval_only:
            self.twin.modules[path].training = False
        self.inputs: list[Value] = []
        self.root: Call
        # The sizes that this run has found equal to simpler ones.
        self.equal: dict[Any, Any] = {}
        # For a module with hooks: what its `forward` itself was given, and what it returned.
        self._inner: dict[Call, Any] = {}
        self._forwards: dict[int, Any] = {}
        self._frames_at_error: tuple[BaseException, list[Frame]] | None = None
        for module in self.twin.modules.values():
            self._watch_forward(module)
        self.twin.remember()

    def trace(self, arguments: Callable[[Tracer], tuple[dict[str, Any], list[Value]]]) -> Call:
        """Call the model once, on the stand-ins that `arguments` makes."""
        tracer, root = self.tracer, self.twin.root
        outside = Frame(Call("", root.training, {}, Region(True)), root, [], internals.autocast_depth() + 1)
        tracer.frames = [outside]
        named, self.inputs = arguments(tracer)
        tracer.inputs = self.inputs
        args, kwargs = as_call(root, named)
        try:
            with ExitStack() as stack:
                managers: tuple[Any, ...] = (
                    torch.inference_mode(False),
                    torch.enable_grad(),
                    torch.autocast("cpu", enabled=False),
                    patches.redirect(nn.Module, "__call__", self._module_called),
                    *map(self._watching_calls, self.subject.own_callers),
                    patches.no_outside_chance(self._chance, tracer.namespaces),
                    *(patch(tracer) for patch in EXTRA_PATCHES),
                    tracer,
                )
                for manager in managers:
                    stack.enter_context(manager)
                root(*args, **kwargs)
        except Exception as error:
            raise tracer.refused or self._explain(error) from (None if type(error) is Refusal else error)
        finally:
            tracer.frames = []
        if tracer.refused:
            raise tracer.refused
        self.equal = dict(tracer.sizes.equal)
        self.root = next(step for step in outside.steps if isinstance(step, Call))
        return self.root

    def release(self) -> None:
        """Undo the cycles through the twin's modules, which are slow to collect."""
        for module in self.twin.modules.values():
            vars(module).pop("forward", None)
        self.twin.forget()
        self._forwards.clear()
        self._inner.clear()

    def is_outdated(self) -> bool:
        """Whether sizes have been settled since it began, other than by layers and unread by the code."""
        sizes = self.tracer.sizes
        new = sizes.settled.keys() - self._settled
        by_layers = all(sizes.pins[symbol].by_layer for symbol in new & sizes.pins.keys())
        return not by_layers or any(sizes.sources_of(s) & new for s in self.tracer.numbers.mentioned)

    def _explain(self, error: Exception) -> Refusal:
        if self._frames_at_error:
            self.tracer.frames = self._frames_at_error[1]
        own = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if is_own(frame)]
        cause = (
            str(error)
            if isinstance(error, RoundtripError | KernelError)
            else f"{type(error).__name__}: {error}"
        )
        return self.tracer.refusal(
            f"it fails on the example. {cause.rstrip('.')}", CHECK_INPUTS, own[-1] if own else None
        )

    def _chance(self, *args: Any, **kwargs: Any) -> None:
        raise self.tracer.refusal("it draws a random number outside torch", "Draw it with `torch.rand`.")

    def _assign(self, buffer: torch.Tensor | None, new: torch.Tensor | None) -> None:
        # A buffer that starts empty is a cache. `stateful` checks those.
        if self.tracer.frames and buffer is not None and new is not None:
            self.tracer.add(functions.ASSIGN, self.tracer.tree((buffer, new)), {}, None)

    def _watch_forward(self, module: nn.Module) -> None:
        forward = self._forwards[id(module)] = module.forward

        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not self.tracer.frames:
                return forward(*args, **kwargs)
            frame = self.tracer.frame
            if frame.module is not module or len(self.tracer.frames) == 1:
                return self._enter(module, forward, args, kwargs)
            # Hooks are the model's own code, but what they surround may be a stock layer.
            outside, frame.call.stock = frame.call.stock, self.subject.is_stock(frame.call.path)
            result = forward(*args, **kwargs)
            frame.call.stock = outside
            self._inner[frame.call] = (args, kwargs, result)
            return result

        vars(module)["forward"] = watched

    def _watching_calls(self, cls: type) -> Any:
        """What a class's own `__call__` does around `forward` is part of the call."""
        original = cls.__call__

        def called(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            module = self.twin.copies.get(id(module), module)
            if module is self.tracer.frame.module and len(self.tracer.frames) > 1:
                return original(module, *args, **kwargs)
            return self._enter(module, functools.partial(original, module), args, kwargs)

        return patches.redirect(cls, "__call__", called)

    def _module_called(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A closure may hold the original module.
        module = self.twin.copies.get(id(module), module)
        return self._enter(module, functools.partial(_plain_call, module), args, kwargs)

    def _enter(self, module: nn.Module, run: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer, path = self.tracer, self.twin.paths.get(id(module))
        caller, is_root = tracer.frame, len(tracer.frames) == 1
        if path is None:
            return run(*args, **kwargs)
        original, stock = self.subject.modules[path], self.subject.is_stock(path)
        hooked = bool(module._forward_hooks or module._forward_pre_hooks) and self.subject.has_hooks(path)
        is_held = self.subject.holds(caller.call.path, path)
        if not is_root and (not is_held or (not caller.call.stock and self.twin.is_altered(module, stock))):
            # The caller has no name for this module, or has changed it: its calls count as the caller's own.
            return self._inline(module, run, args, kwargs)
        with internals.without_modes():
            if not stock:
                args, kwargs = self._told_apart(original, args, kwargs)
            call = Call(path, module.training, {}, tracer.state(), stock=stock and not hooked)
            # A stock caller passes objects on as they are. A custom one passes just the tensors needed.
            trees = tuple(self._tree(arg, is_root or caller.call.stock) for arg in args)
            keywords = {name: self._tree(arg, is_root or caller.call.stock) for name, arg in kwargs.items()}
            call.args, call.kwargs, call.arguments = trees, keywords, by_name(original, trees, keywords)
            source = own_frame()
            call.line, call.borrowed = line_of(source), tracer.borrowed(call.arguments, source)
        caller.steps.append(call)
        tracer.frames.append(Frame(call, module, call.steps, internals.autocast_depth()))
        try:
            if module._backward_hooks or module._backward_pre_hooks:
                tracer.untrainable("it has a backward hook")
                module._backward_hooks, module._backward_pre_hooks = {}, {}
            result = run(*args, **kwargs)
            with internals.without_modes():
                call.hooked = hooked and not self._hooks_only_watch(call, module, args, kwargs, result)
                call.stock = stock and not call.hooked
                result = self._renamed(result, set(leaves(call.arguments, Value)))
                call.result = self._result(result, is_root)
            return result
        except Exception as error:
            if not self._frames_at_error or self._frames_at_error[0] is not error:
                self._frames_at_error = error, list(tracer.frames)
            raise
        finally:
            tracer.frames.pop()

    def _inline(self, module: nn.Module, run: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watched = vars(module)["forward"]
        vars(module)["forward"] = self._forwards[id(module)]
        try:
            return run(*args, **kwargs)
        finally:
            vars(module)["forward"] = watched

    def _tree(self, item: Any, whole: bool) -> Any:
        return (
            flattened(item, self.tracer.value) if whole else to_tree(item, self.tracer.value, lambda _: None)
        )

    def _result(self, result: Any, is_root: bool) -> Any:
        def unknown(item: Any) -> None:
            if not hasattr(item, "__dict__"):
                advice = "Return tensors, numbers and containers of them."
                raise self.tracer.refusal(f"it returns a `{type(item).__name__}`", advice)

        if is_root:
            to_tree(result, self.tracer.value, unknown)
        return flattened(result, self.tracer.value)

    def _told_apart(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """In `attend(x, x)` each parameter has to keep its own uses, for a later `attend(x, y)`."""
        if _compares_identity(type(module).forward):
            return args, kwargs
        seen: set[Value] = set()
        return self._renamed(args, seen), {name: self._renamed(item, seen) for name, item in kwargs.items()}

    def _renamed(self, item: Any, seen: set[Value]) -> Any:
        """With a new stand-in for each value that has been seen before."""
        if type(item) is TracedTensor or isinstance(item, TracedNumber):
            if item.value in seen and item.tracer is self.tracer:
                return self.tracer.alias(item)
            seen.add(item.value)
        elif type(item) is tuple:
            # Lists and dicts have to stay the same objects: somebody may add to them.
            return tuple(self._renamed(part, seen) for part in item)
        return item

    def _hooks_only_watch(self, call: Call, module: nn.Module, args: Any, kwargs: Any, result: Any) -> bool:
        if call not in self._inner:
            return False
        given, seen = leaves((args, kwargs, result), object), leaves(self._inner[call], object)
        own_lines = (
            step for step in flat_steps(call.steps) if step.line != call.line and step.path == call.path
        )
        return (
            len(given) == len(seen)
            and all(a is b for a, b in zip(given, seen))
            and not any(step.writes for step in own_lines)
            and not leaves(vars(module), TracedTensor)
        )


@functools.lru_cache(maxsize=1024)
def _compares_identity(function: Any) -> bool:
    """Whether it has an `a is b` other than with a constant."""
    code = getattr(function, "__code__", None)
    steps = pairwise(dis.get_instructions(code)) if code else ()
    return any(now.opname == "IS_OP" and before.opname.startswith("LOAD_FAST") for before, now in steps)
