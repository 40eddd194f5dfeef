"""A call's arguments by parameter name, spelt as generated code can spell them."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import nn

from roundtrip.codegen.classes import recipe_of
from roundtrip.ir.names import identifier

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_identifier = lru_cache(maxsize=1024)(identifier)


def parameters_of(module: nn.Module, method: str = "forward") -> list[_Parameter]:
    forward = getattr(module, method)
    forward = getattr(forward, "watches", forward)
    return _of_method(forward.__func__)[1:] if inspect.ismethod(forward) else _parameters(forward)


def named_parameters_of(module: nn.Module) -> list[_Parameter]:
    """Those of its `forward` other than `*args` and `**kwargs`."""
    return [p for p in parameters_of(module) if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


# Only methods are remembered. A closure would keep its model alive.
@lru_cache(maxsize=1024)
def _of_method(function: Callable[..., Any]) -> list[_Parameter]:
    return _parameters(function)


def _parameters(function: Callable[..., Any]) -> list[_Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        # A built-in function.
        return [_Parameter("input", _Parameter.VAR_POSITIONAL)]


def by_name(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], method: str = "forward"
) -> dict[str, Any]:
    """In the order of the signature. What goes to `*args` is called `args_0`, `args_1` and so on."""
    parameters = parameters_of(module, method)
    if not kwargs and len(args) == len(parameters) == 1 and parameters[0].kind in _POSITIONAL:
        return {_identifier(parameters[0].name): args[0]}
    names = [p.name for p in parameters if p.kind in _POSITIONAL]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    names += [f"{rest}_{index}" for index in range(len(args) - len(names))]
    given = dict(zip(names, args))
    for parameter in parameters:
        if parameter.name in kwargs:
            given[parameter.name] = kwargs[parameter.name]
        elif recipe_of(type(module)) and parameter.default is not parameter.empty:
            # A generated class has only parameters that were passed once. It keeps them all.
            given.setdefault(parameter.name, parameter.default)
    return {_identifier(name): item for name, item in (given | kwargs).items()}


def as_call(
    module: nn.Module, named: dict[str, Any], method: str = "forward"
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of `by_name`."""
    left, args, kwargs = dict(named), [], {}
    in_order = True
    for parameter in parameters_of(module, method):
        name = identifier(parameter.name)
        if parameter.kind is parameter.VAR_POSITIONAL:
            args += [left.pop(key) for key in named if key.rpartition("_")[0] == parameter.name]
        elif name not in left:
            in_order = False
        elif in_order and parameter.kind in _POSITIONAL:
            args.append(left.pop(name))
        else:
            kwargs[parameter.name] = left.pop(name)
    return tuple(args), kwargs | left
