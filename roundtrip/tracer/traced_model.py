"""The model to be saved, and what can be known of it before it runs."""

import functools
import inspect
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import nn

from roundtrip.codegen.describe import describe
from roundtrip.errors import ExportError
from roundtrip.ir.graph import leaves
from roundtrip.ir.layers import LAYERS
from roundtrip.ir.names import identifier
from roundtrip.ir.program import ModuleSpec, join
from roundtrip.nn.calls import is_own_hook
from roundtrip.tracer.attribute_state import AttributeState, NotCarried
from roundtrip.tracer.introspection.frames import is_own_file
from roundtrip.tracer.introspection.unwrapping import originals_of, unwrapped
from roundtrip.tracer.model_state import ModelState

# A subclass that overrides only these still computes what its stock base does.
_HARMLESS = {
    "reset_parameters",
    "extra_repr",
    "train",
    "_apply",
    "_load_from_state_dict",
    "_compiled_call_impl",
}
# These read their children's weights, and a loaded layer has no attribute for one that it computes.
_READS_CHILDREN = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class TracedModel:
    def __init__(
        self, model: nn.Module, method: str = "forward", carried: Sequence[AttributeState] = ()
    ) -> None:
        self.model, self.method, self.carried = model, method, carried
        self.modules = dict(model.named_modules())
        for path, module in self.modules.items():
            if reason := _why_unsupported(module):
                raise ExportError(f"cannot save `{path or type(module).__name__}`: {reason}")
        specs: dict[nn.Module, ModuleSpec] = {}
        self.program = describe(model, specs)
        self.specs = {path: specs[module] for path, module in self.modules.items()}
        for state in carried:
            specs[state.module].buffers |= (buffers := state.named_buffers())
            specs[state.module].non_persistent |= buffers.keys()
        # The first path of each parameter and buffer, by identity.
        self.names: dict[int, str] = {}
        for path, spec in self.specs.items():
            for name, tensor in (spec.parameters | spec.buffers).items():
                self.names.setdefault(id(tensor), join(path, name))
        if carried:
            held = Counter(id(x) for spec in specs.values() for x in spec.tensors().values())
            if any(held[id(x)] > 1 for state in carried for x in state.buffers.values()):
                raise NotCarried("it shares its tensor with another attribute")
        self.classes = {base for cls in set(map(type, self.modules.values())) for base in cls.__mro__}
        self.own_callers = [base for base in self.classes - {nn.Module} if "__call__" in vars(base)]
        # The attributes that a run has changed, by their module's path and their name.
        self.assigned: set[tuple[str, str]] = set()
        # For a module and another that it was given as a whole argument: the name of that parameter.
        self.module_parameters: dict[tuple[ModuleSpec, ModuleSpec], str] = {}
        # The modules that each module calls without holding them.
        self._calls_to_passed: dict[ModuleSpec, set[ModuleSpec]] = defaultdict(set)
        self._below: dict[ModuleSpec, dict[int, str]] = {}
        # A run wraps the modules' methods, so this has to be found before any run.
        inherits_all: Callable[[type, str], bool] = cache(_inherits_all)
        self.stock = {
            path
            for path, module in self.modules.items()
            if (layer := self.specs[path].layer) != "Module"
            and inherits_all(type(module), layer)
            and not any(callable(item) and _is_method(name, layer) for name, item in vars(module).items())
            and not (isinstance(module, _READS_CHILDREN) and any(map(_computes_weight, module.modules())))
        }
        self.own_train = [path for path, module in self.modules.items() if _overrides(module, "train")]
        if _overrides(model, "eval") and "" not in self.own_train:
            self.own_train.insert(0, "")

    @cached_property
    def state(self) -> ModelState:
        methods = [] if self.method == "forward" else [getattr(self.model, self.method)]
        return ModelState(self.model, *originals_of(self.model), objects=methods)

    def below(self, spec: ModuleSpec) -> dict[int, str]:
        """The path from a module spec to each module spec, parameter and buffer under it, by identity."""
        if spec not in self._below:
            found = self._below[spec] = {}
            for path, inner in spec.walk():
                for name, item in (inner.parameters | inner.buffers | inner.children).items():
                    found.setdefault(id(item), join(path, name))
        return self._below[spec]

    def holds(self, outer: str, inner: str) -> bool:
        is_prefix = inner.startswith(f"{outer}.") if outer else bool(inner)
        return is_prefix or id(self.specs[inner]) in self.below(self.specs[outer])

    def allow_call(self, caller: str, path: str) -> bool:
        """Whether a call of a module that was an argument can stay a call. If so, it is noted.

        Stock layers are callable alone anyway, and no class spec may depend on itself.
        """
        if not any(self.holds(path, inner) or inner == path for inner in self.specs.keys() - self.stock):
            return False
        reached = [self.specs[path]]
        for spec in reached:
            callees = {*filter(None, spec.children.values()), *self._calls_to_passed[spec]}
            reached += callees.difference(reached)
        if self.specs[caller] in reached:
            return False
        self._calls_to_passed[self.specs[caller]].add(self.specs[path])
        return True

    def is_stock(self, path: str) -> bool:
        return path in self.stock

    def has_hooks(self, path: str) -> bool:
        module = self.modules[path]
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        return not all(map(is_own_hook, hooks))


def as_module(model: nn.Module | Callable[..., Any]) -> nn.Module:
    """A plain function becomes a module, with the layers and parameters that it closes over in it."""
    if isinstance(model, nn.Module):
        return unwrapped(model)
    if not callable(model):
        raise ExportError(f"cannot save a `{type(model).__name__}`. Pass an `nn.Module` or a function.")
    module = type(getattr(model, "__name__", "function").strip("<>"), (nn.Module,), {})()
    seen: set[int] = set()

    def adopt(name: str, item: Any) -> None:
        if id(item) in seen:
            return
        seen.add(id(item))
        if isinstance(item, nn.Module | nn.Parameter):
            setattr(module, identifier(name, dir(module)), item)
        elif isinstance(item, types.MethodType):
            adopt(name, item.__self__)
        elif isinstance(item, types.FunctionType):
            if item.__module__ == getattr(model, "__module__", None) or item.__closure__:
                for inner_name, inner in _captured(item).items():
                    adopt(inner_name, inner)
        elif isinstance(item, tuple | list | dict):
            for index, part in enumerate(leaves(item, nn.Module)):
                adopt(f"{name}_{index}", part)
        elif isinstance(item, functools.partial):
            adopt(name, item.func)
            adopt(name, [item.args, item.keywords])

    adopt("model", model)
    vars(module)["forward"] = model
    return module  # type: ignore[no-any-return]


def _captured(function: types.FunctionType) -> dict[str, Any]:
    codes, names = [function.__code__], list[str]()
    while codes:
        code = codes.pop()
        names += code.co_names
        codes += [item for item in code.co_consts if isinstance(item, types.CodeType)]
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    return found | dict(inspect.getclosurevars(function).nonlocals)


def _computes_weight(module: nn.Module) -> bool:
    """Whether a parametrisation, or a hook such as that of `weight_norm`, has replaced a parameter."""
    is_hooked = bool(module._forward_pre_hooks) and any(map(torch.is_tensor, vars(module).values()))
    return is_hooked or nn.utils.parametrize.is_parametrized(module)


def _overrides(module: nn.Module, name: str) -> bool:
    return getattr(getattr(module, name), "__func__", None) is not getattr(nn.Module, name)


def _is_method(name: str, layer: str) -> bool:
    """Whether it names a method of the stock layer that has a say in what it computes."""
    plumbing = name.startswith("__") and name not in ("__call__", "__iter__", "__getattr__")
    return callable(getattr(LAYERS[layer], name, None)) and not plumbing and name not in _HARMLESS


def _inherits_all(cls: type, layer: str) -> bool:
    stock = LAYERS[layer].__mro__
    for ancestor in set(cls.__mro__) - {*nn.Module.__mro__}:
        for name, item in vars(ancestor).items():
            # Somebody may have patched torch's own class, which the loading process will not have done.
            is_patch = type(item) is types.FunctionType and is_own_file(item.__code__.co_filename)
            if (ancestor not in stock or is_patch) and (
                _is_method(name, layer) or isinstance(item, property)
            ):
                return False
    return True


def _why_unsupported(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript. Save the module that it was made from."
    if isinstance(module, torch.fx.GraphModule) and "train" in vars(module):
        return "it is from `torch.export`. Save the module that it was made from."
    if type(module).__module__.startswith("torch.ao.") and hasattr(module, "_packed_params"):
        return "`torch.ao` has packed its weights. Save the model from before `convert`, or the float model."
    if type(module).get_extra_state is not nn.Module.get_extra_state:
        return "it has extra state. Keep that in buffers."
    for key, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and nn.parameter.is_lazy(tensor):
            return f"its `{key}` is not initialised. Run the model once first."
        if tensor is not None and (tensor.layout != torch.strided or tensor.is_quantized):
            return f"its `{key}` is sparse or quantised. Make it dense."
        if tensor is not None and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return f"its `{key}` is a `{type(tensor).__name__}`. Make it a plain tensor."
    return None
