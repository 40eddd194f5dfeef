"""One traced run of a model, in one mode: follows its module calls while the tracer records the rest.

It runs the user's own modules, so a `Run` is made and used inside an `@undoes` function.
"""

import functools
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from operator import is_
from typing import Any

import torch
from torch import nn

from roundtrip.errors import RoundtripError
from roundtrip.ir import functions
from roundtrip.ir.graph import Region, leaves
from roundtrip.ir.tape import ModuleCall, Var, flat_steps, without_symbols
from roundtrip.tracer.attribute_state import CarriedAttributes
from roundtrip.tracer.builtin_patches import shadow, tests_types
from roundtrip.tracer.containers import flattened, to_tree
from roundtrip.tracer.control.paths import call_on_every_path
from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.introspection.bytecode import identity_operands
from roundtrip.tracer.introspection.frames import call_model, is_own, line_of, own_frame
from roundtrip.tracer.introspection.parameters import as_call, by_name, parameters_of
from roundtrip.tracer.introspection.unwrapping import set_mode
from roundtrip.tracer.model_state import Origin, StateChange
from roundtrip.tracer.proxy import TracedNumber, TracedTensor
from roundtrip.tracer.rng import Generators
from roundtrip.tracer.shadowed_modules import shadow_modules
from roundtrip.tracer.shapes import KernelError
from roundtrip.tracer.shapes.inference import ResultTypes
from roundtrip.tracer.traced_model import TracedModel
from roundtrip.tracer.tracer import CallFrame, Refusal, Tracer
from roundtrip.tracer.undo import on_exit, redirect

# Functions of the tracer that redirect parts of libraries for the length of a run.
EXTRA_PATCHES: list[Callable[[Tracer], Any]] = []

# An attribute, and what to put there before the run.
Preset = tuple[StateChange, Callable[[Tracer], Any]]

_WRAPPED_ATTRIBUTES = frozenset({"forward", "train", "training", "_compiled_call_impl", "_buffers"})


@dataclass(frozen=True)
class Mode:
    training: bool
    grad: bool = True
    inputs_require_grad: bool = False
    presets: tuple[Preset, ...] = ()


class Run:
    def __init__(
        self, traced: TracedModel, result_types: ResultTypes, mode: Mode, device: torch.device
    ) -> None:
        on_exit(traced.state.restore)
        self.traced, self.mode = traced, mode
        self.tracer = Tracer(result_types, traced.names, device)
        self.tracer.inputs_require_grad, self.tracer.on_draw = mode.inputs_require_grad, self._check_seed
        self.generators = Generators(traced.state)
        self.inputs: list[Var] = []
        self.root: ModuleCall
        # The sizes that this run has found equal to simpler ones.
        self.equal: dict[Any, Any] = {}
        # The modules that are in the other mode, and whether getting into this one has changed weights.
        self.kept: list[str] = []
        self.has_switched_weights = False
        # What differs from the model as it was given, before the call and after it.
        self.initial: dict[Any, StateChange] = {}
        self.final: dict[Any, StateChange] = {}
        self.changed_weights: dict[Var, Var] = {}
        self._settled = set(result_types.sizes.settled)
        self._thread = threading.get_ident()
        self._paths = {id(module): path for path, module in traced.modules.items()}
        self._start: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._filled: dict[Any, StateChange] = {}
        # For a module with hooks: what its `forward` itself was given, and what it returned.
        self._inner: dict[ModuleCall, Any] = {}
        # The paths of the modules that are anywhere in a call's arguments.
        self._passed: dict[ModuleCall, list[str]] = {}
        self._forwards: dict[int, Any] = {}
        self._frames_at_error: tuple[BaseException, list[CallFrame]] | None = None
        on_exit(self._release)
        for patch in EXTRA_PATCHES:
            patch(self.tracer)
        for function in traced.state.functions:
            if tests_types(function.__code__):
                shadow(function.__globals__, {"type"})
            if self.tracer.sizes.long_loops:
                shadow(function.__globals__, {"len"})
        shadow_modules(traced.state.functions)
        for state in traced.carried:
            added = {state.key(place): tensor for place, tensor in state.buffers.items()}
            vars(state.module)["_buffers"] = state.module._buffers | added
        for path, module in traced.modules.items():
            if module._buffers or not traced.is_stock(path):
                vars(module)["_buffers"] = _Buffers(module._buffers, functools.partial(self._assign, path))
        custom = [module for path, module in traced.modules.items() if not traced.is_stock(path)]
        self._carried = CarriedAttributes(self.tracer, traced.carried, custom)

    def enter_mode(self, eval_only: set[str]) -> None:
        """Put the model into this run's mode as a user would, by way of eval mode."""
        modules, training = self.traced.modules, self.mode.training
        for change, make in self.mode.presets:
            change.put(make(self.tracer))
        if self.mode.presets or any(module.training for module in modules.values()):
            self.switch(False)
        if training:
            self.switch(True)
        self.has_switched_weights = bool(self.tracer.history.changed_weights())
        self.tracer.history.forget_writes()
        self.kept = [path for path, module in modules.items() if module.training != training]
        for path in eval_only if training else ():
            modules[path].training = False

    def switch(self, training: bool) -> list[ModuleCall]:
        """Call `train` or `eval`. Returns each call of an overridden `train`, with the steps that it made."""
        tracer, calls = self.tracer, list[ModuleCall]()
        if not self.traced.own_train:
            set_mode(self.traced.model, training)
            return calls

        def watched(path: str, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            module = self.traced.modules[path]
            if not self.is_tracing() or (tracer.frame.module is module and len(tracer.frames) > 1):
                return train(*args, **kwargs)
            calls.append(ModuleCall(path, module.training, {"mode": training}, tracer.state()))
            tracer.frames.append(CallFrame(calls[-1], module, calls[-1].steps, torch_state.autocast_depth()))
            try:
                return train(*args, **kwargs)
            finally:
                tracer.frames.pop()

        owners = {path: self.traced.modules[path] for path in self.traced.own_train}
        originals = {path: vars(module).get("train") for path, module in owners.items()}
        for path, module in owners.items():
            vars(module)["train"] = functools.partial(watched, path, module.train)
        earlier, tracer.precomputed = tracer.precomputed, set()
        self._under_tracer(watched, "", set_mode, self.traced.model, training)
        for path, module in owners.items():
            vars(module).update(train=originals[path]) if originals[path] else vars(module).pop("train")
        for refusal in [*tracer.numbers.guesses.values(), *tracer.numbers.switches.values()]:
            raise refusal
        tracer.precomputed = earlier | {step for call in calls for step in flat_steps(call.steps)}
        return calls

    def trace(self, arguments: Callable[[Tracer], tuple[dict[str, Any], list[Var]]]) -> ModuleCall:
        """Call the model once, on the proxies that `arguments` makes."""
        tracer, root = self.tracer, self.traced.model
        if not self._start:
            self._watch_modules()
        self._carried.start()
        outside = self._open()
        named, self.inputs = arguments(tracer)
        tracer.inputs = self.inputs
        args, kwargs = as_call(root, named, method := self.traced.method)
        if method == "forward":
            self._under_tracer(root, *args, **kwargs)
        else:
            self._under_tracer(self._enter, root, getattr(root, method), args, kwargs, method)
        self._carried.finish()
        self.equal, self.changed_weights = dict(tracer.sizes.equal), tracer.history.changed_weights()
        self.root = next(step for step in outside.steps if isinstance(step, ModuleCall))
        return self.root

    def changes(self) -> dict[Any, StateChange]:
        return self.traced.state.changes(_WRAPPED_ATTRIBUTES) | self._filled

    def restore_buffers(self) -> None:
        """Undo the assignments to buffers, which are on the tape. Those that started empty stay filled."""
        for module in self.traced.modules.values():
            if type(buffers := module._buffers) is _Buffers:
                buffers.update({name: x for name, x in buffers.first.items() if x is not None})

    def find_draws(self, arguments: Callable[[Tracer], tuple[dict[str, Any], list[Var]]]) -> None:
        """Trace line by line, and refuse at the first that draws a random number outside torch."""

        def report(code: Any, line: int) -> None:
            if self.tracer.frames and not self.tracer.refused:
                obstacle = "it draws a random number outside torch"
                found.append(self.tracer.refusal(obstacle, "Draw it with `torch.rand`."))
                found[-1].line = f"{code.co_filename}:{line}"

        # A refusal on one side of a branch only has the trace go on without that side.
        found: list[Refusal] = []
        self.generators.watch_lines(report)
        self.trace(arguments)
        if found:
            raise found[0]

    def _open(self) -> CallFrame:
        root = self.traced.model
        if not self.tracer.frames:
            call = ModuleCall("", root.training, {}, Region(self.mode.grad))
            self.tracer.frames = [CallFrame(call, root, call.steps, torch_state.autocast_depth() + 2)]
        return self.tracer.frames[0]

    def _under_tracer(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        tracer = self.tracer
        self._open()
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(self.mode.grad), ExitStack() as stack:
                for device in {"cpu", tracer.device.type}:
                    if torch_state.autocast_dtype(device):
                        stack.enter_context(torch.autocast(device, enabled=False))
                with tracer:
                    call_model(function, *args, **kwargs)
        except (Exception, SystemExit) as error:
            raise tracer.refused or self._explain(error) from (None if type(error) is Refusal else error)
        finally:
            tracer.frames = []
        if tracer.refused:
            raise tracer.refused

    def is_tracing(self) -> bool:
        return bool(self.tracer.frames) and threading.get_ident() == self._thread

    def _release(self) -> None:
        """Switch the wrappers off, and break reference cycles, which are slow to collect."""
        self.tracer.frames = []
        self.tracer.on_draw = self.tracer.on_mode_use = lambda: None
        self._forwards, self._inner, self._start = {}, {}, {}

    def is_outdated(self) -> bool:
        """Whether the run has specialised a size, unless by a layer and never read by the code."""
        sizes = self.tracer.sizes
        new = sizes.settled.keys() - self._settled
        by_layers = all(sizes.specialised[symbol].by_layer for symbol in new & sizes.specialised.keys())
        return not by_layers or any(sizes.sources_of(s) & new for s in self.tracer.numbers.mentioned)

    def _explain(self, error: BaseException) -> Refusal:
        if self._frames_at_error:
            self.tracer.frames = self._frames_at_error[1]
        own = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if is_own(frame)]
        kind = "" if isinstance(error, RoundtripError | KernelError) else f"{type(error).__name__}: "
        cause = without_symbols(f"{kind}{error}", self.tracer.sizes.hints).rstrip(".")
        advice = "Check that the model itself runs on these inputs."
        refusal = self.tracer.refusal(f"it fails on the example. {cause}", advice, own[-1] if own else None)
        refusal.input_error = cause
        return refusal

    def _check_seed(self) -> None:
        if self.generators.was_seeded():
            raise self.tracer.refusal(
                "it sets the seed of torch's generator before it draws here, which a file cannot",
                "Draw those numbers once, into a buffer, or set the seed outside the model.",
            )

    def _assign(self, path: str, name: str, buffer: torch.Tensor | None, new: torch.Tensor | None) -> None:
        if self.is_tracing() and buffer is not None and new is not None:
            self.tracer.add(functions.ASSIGN, self.tracer.tree((buffer, new)), {}, None)
        else:
            # A buffer that starts empty is a cache, like a plain attribute.
            home = self.traced.modules[path]._buffers
            self._filled[id(home), name] = StateChange(Origin(path, name), home, name, new, [buffer], [new])

    def _watch_modules(self) -> None:
        for cls in self.traced.own_callers:
            self._watch_calls(cls)
        for module in self.traced.modules.values():
            self._watch(module)
            self._start[id(module)] = dict(vars(module)), dict(module._parameters)

    def _watch(self, module: nn.Module) -> None:
        forward = self._forwards[id(module)] = module.forward

        def watched(*args: Any, **kwargs: Any) -> Any:
            if not self.is_tracing():
                return forward(*args, **kwargs)
            frame = self.tracer.frame
            if frame.module is not module or len(self.tracer.frames) == 1:
                return self._enter(module, forward, args, kwargs)
            if frame.call.method != "forward":
                return forward(*args, **kwargs)
            # Hooks are the model's own code, but what they surround may be a stock layer.
            outside, frame.call.stock = frame.call.stock, self.traced.is_stock(frame.call.path)
            result = forward(*args, **kwargs)
            frame.call.stock = outside
            self._inner[frame.call] = (args, kwargs, result)
            return result

        def called(*args: Any, **kwargs: Any) -> Any:
            if not self.is_tracing():
                return module._call_impl(*args, **kwargs)
            return self._enter(module, module._call_impl, args, kwargs)

        functools.update_wrapper(watched, forward).watches = forward  # type: ignore[attr-defined]
        # `nn.Module.__call__` hands over to this attribute, so nothing of torch's has to be patched.
        vars(module).update(forward=watched, _compiled_call_impl=called)

    def _watch_calls(self, cls: type) -> None:
        """What a class's own `__call__` does around `forward` is part of the call."""
        original = cls.__call__

        def called(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not self.is_tracing() or (module is self.tracer.frame.module and len(self.tracer.frames) > 1):
                return original(module, *args, **kwargs)
            return self._enter(module, functools.partial(original, module), args, kwargs)

        redirect(cls, "__call__", called)

    def _is_altered(self, module: nn.Module, stock: bool) -> bool:
        """Whether the run has changed its mode, or a stock layer's settings or weights."""
        if not stock:
            return vars(module).get("training") is not self._start[id(module)][0].get("training")
        parts = [module]
        for part in parts:
            if id(part) not in self._start:
                return True
            # A custom module's children are checked when it calls them.
            if part._modules and self.traced.is_stock(self._paths[id(part)]):
                parts += part.children()
            state, parameters = self._start[id(part)]
            if any(weight is not parameters.get(name) for name, weight in part._parameters.items()):
                return True
            if len(state) == len(vars(part)) and all(map(is_, state.values(), vars(part).values())):
                continue
            for name, item in vars(part).items():
                # Of new attributes, only one in a weight's place is read.
                before = state.get(name, None if name.startswith(("weight", "bias")) else item)
                if item is before or name == "forward" or name.startswith("_"):
                    continue
                # A hook such as that of `weight_norm` sets its layer's weight in each call.
                if not (part._forward_pre_hooks and type(item) is TracedTensor):
                    return True
        return False

    def _enter(
        self,
        module: nn.Module,
        run: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        method: str = "forward",
    ) -> Any:
        tracer, path = self.tracer, self._paths.get(id(module))
        caller, is_root = tracer.frame, len(tracer.frames) == 1
        if path is None:
            return run(*args, **kwargs)
        stock = self.traced.is_stock(path) and method == "forward"
        has_hooks = bool(module._forward_hooks or module._forward_pre_hooks) and self.traced.has_hooks(path)
        hooked = has_hooks and method == "forward"
        is_named = is_root or self.traced.holds(caller.call.path, path) or self._is_passed(path)
        if not is_root and (not is_named or (not caller.call.stock and self._is_altered(module, stock))):
            # The caller has no name for this module, or has changed it: its calls count as the caller's own.
            return self._inline(module, run, args, kwargs)
        if self.traced.carried:
            self._carried.store(module)
            run = functools.partial(self._carried.call, module, run)
        with torch_state.without_modes():
            if not stock:
                args, kwargs = self._with_distinct_proxies(module, args, kwargs)
            # Reading the attribute would count as the model's own use of its mode.
            training = vars(module).get("training", self.mode.training)
            call = ModuleCall(path, training, {}, tracer.state(), stock=stock and not hooked, method=method)
            # A stock caller passes objects on as they are. A custom one passes just the tensors needed.
            trees = tuple(self._tree(arg, is_root or caller.call.stock) for arg in args)
            keywords = {name: self._tree(arg, is_root or caller.call.stock) for name, arg in kwargs.items()}
            call.args, call.kwargs, call.arguments = trees, keywords, by_name(module, trees, keywords, method)
            if method != "forward":
                call.parameters = tuple(parameters_of(module, method))
            if given := leaves((args, kwargs), nn.Module):
                self._note_passed(call, given, by_name(module, args, kwargs, method))
            source = own_frame()
            call.line, call.borrowed = line_of(source), tracer.borrowed(call.arguments, source)
            call.checkpoints = caller.checkpoints
        caller.steps.append(call)
        tracer.frames.append(CallFrame(call, module, call.steps, torch_state.autocast_depth()))
        try:
            if module._backward_hooks or module._backward_pre_hooks:
                tracer.untrainable("it has a backward hook")
                module._backward_hooks, module._backward_pre_hooks = {}, {}
            result = call_on_every_path(tracer, run, args, kwargs)
            with torch_state.without_modes():
                call.hooked = hooked and not self._hooks_only_watch(call, module, args, kwargs, result)
                call.stock = stock and not call.hooked
                result = self._aliased(result, set(leaves(call.arguments, Var)))
                call.result = self._result(result, is_root)
            return result
        except Exception as error:
            if not self._frames_at_error or self._frames_at_error[0] is not error:
                self._frames_at_error = error, list(tracer.frames)
            raise
        finally:
            tracer.frames.pop()

    def _note_passed(self, call: ModuleCall, modules: list[nn.Module], arguments: dict[str, Any]) -> None:
        paths, specs = self._paths, self.traced.specs
        self._passed[call] = [paths[id(module)] for module in modules if id(module) in paths]
        for name, item in arguments.items():
            if id(item) in paths:
                self.traced.module_parameters.setdefault((specs[call.path], specs[paths[id(item)]]), name)

    def _is_passed(self, path: str) -> bool:
        """Whether the running module was given this one, in a way that generated code can follow."""
        traced, frames = self.traced, self.tracer.frames[:0:-1]
        given = self._passed.get(frames[0].call, ())
        if not any(outer == path or traced.holds(outer, path) for outer in given):
            return False
        for frame, caller in pairwise(frames):
            inner, outer = frame.call.path, caller.call.path
            # It can be handed down only from a custom module to its own submodule, and into no checkpoint.
            if frame.checkpoints or traced.is_stock(outer) or not traced.holds(outer, inner):
                return False
            if traced.holds(outer, path):
                return traced.allow_call(frames[0].call.path, path)
        return False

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

    def _with_distinct_proxies(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """In `attend(x, x)` each parameter has to keep its own uses, for a later `attend(x, y)`."""
        if identity_operands(getattr(type(module).forward, "__code__", None)):
            return args, kwargs
        seen: set[Var] = set()
        return self._aliased(args, seen), {name: self._aliased(item, seen) for name, item in kwargs.items()}

    def _aliased(self, item: Any, seen: set[Var]) -> Any:
        """With a new proxy for each value that has been seen before."""
        if type(item) is TracedTensor or isinstance(item, TracedNumber):
            if item.value in seen and item.tracer is self.tracer:
                return self.tracer.alias(item)
            seen.add(item.value)
        elif type(item) is tuple:
            # Lists and dicts have to stay the same objects: somebody may add to them.
            return tuple(self._aliased(part, seen) for part in item)
        return item

    def _hooks_only_watch(
        self, call: ModuleCall, module: nn.Module, args: Any, kwargs: Any, result: Any
    ) -> bool:
        if call not in self._inner:
            return False
        given, seen = leaves((args, kwargs, result), object), leaves(self._inner[call], object)
        own_lines = (
            step for step in flat_steps(call.steps) if step.line != call.line and step.path == call.path
        )
        return (
            len(given) == len(seen)
            and all(a is b for a, b in zip(given, seen))
            and not any(step.writes or step.target == functions.WITH_BACKWARD for step in own_lines)
            and not leaves(vars(module), TracedTensor)
        )


class _Buffers(dict[str, torch.Tensor | None]):
    """Reports each buffer that is replaced: its name, its first tensor and its new one."""

    def __init__(self, buffers: Any, on_assign: Callable[[str, Any, Any], None]) -> None:
        super().__init__(buffers)
        self.first = dict(buffers)
        self._on_assign = on_assign

    def __setitem__(self, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is not self.get(name):
            self._on_assign(name, self.first.get(name), tensor)
        super().__setitem__(name, tensor)
