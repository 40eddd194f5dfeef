"""Binding a node's attributes and inputs to the parameters of its rule, by the convention in `registry`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import onnx
import torch

import roundtrip.importers.operators  # noqa: F401 - fills the table of rules
from roundtrip.errors import UnsupportedError
from roundtrip.importers.registry import find_rule, imports
from roundtrip.onnx.schemas import defaults_of

# Users get `imports` from here, so that their rules come after the built-in ones and replace them.
__all__ = ["Bound", "as_numbers", "bind", "imports", "schema_defaults", "signature"]

_NUMBER_TYPES = (int, float, bool, list[int], list[float])


@dataclass(frozen=True)
class Bound:
    """A rule with one node's attributes. `function(*arguments(*inputs), **keywords)` is the call."""

    function: Callable[..., Any]
    keywords: dict[str, Any]
    # For each named positional parameter: the Python type that it wants, or None for a tensor.
    numbers: tuple[Any, ...]
    outputs: int
    # How many positional arguments the call needs. Omitted inputs are filled up to here.
    required: int

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return self.results(self.function(*self.arguments(*inputs), **self.keywords))

    def arguments(self, *inputs: Any) -> list[Any]:
        converted = [as_numbers(value, kind) for value, kind in zip(inputs, self.numbers)]
        return [*converted, *inputs[len(converted) :], *[None] * (self.required - len(inputs))]

    def results(self, returned: Any) -> tuple[Any, ...]:
        """What the rule returned, as one entry for each of the node's outputs."""
        results = tuple(returned) if isinstance(returned, tuple) else (returned,)
        if len(results) < self.outputs:
            raise UnsupportedError(
                f"the node has {self.outputs} outputs, but its rule `{self.function.__name__}` "
                f"gives {len(results)}."
            )
        return results[: self.outputs]


def bind(domain: str, operator: str, opset: int, attributes: dict[str, Any], outputs: int) -> Bound:
    """The rule for a node, given its attributes as plain Python values and tensors."""
    rule = find_rule(domain, operator, opset)
    if rule is None:
        raise UnsupportedError(f"{operator} has no rule at opset {opset} of {domain or 'ai.onnx'}.")
    positional, named = _parameters(rule.function)
    if unknown := sorted(attributes.keys() - positional.keys() - named.keys()):
        raise UnsupportedError(
            f"the rule for {operator} at opset {opset} does not handle the attribute {', '.join(unknown)}. "
            "Register one that does with `roundtrip.imports`."
        )
    given = schema_defaults(domain, operator, opset) | attributes | {"outputs": outputs}
    keywords: dict[str, Any] = {
        name: None for name, parameter in named.items() if parameter.default is parameter.empty
    }
    keywords |= {name: value for name, value in given.items() if name in named or name in positional}
    numbers = _number_types(rule.function)
    # After an input that is given as an attribute, the omitted ones have to be passed by name too.
    leading = list(takewhile(lambda name: name not in keywords, positional))
    needed = [name for name, parameter in positional.items() if parameter.default is parameter.empty]
    keywords = {name: None for name in needed if name not in leading} | keywords
    required = sum(name in leading for name in needed)
    return Bound(rule.function, keywords, numbers, outputs, required)


def as_numbers(value: Any, kind: Any) -> Any:
    """An input as the Python type `kind`. Files put scalars for one-element lists, and the reverse."""
    if kind is None or value is None:
        return value
    if not isinstance(value, torch.Tensor):
        items = list(value) if isinstance(value, list | tuple) else [value]
        return items if get_origin(kind) is list else items[0] if len(items) == 1 else value
    if get_origin(kind) is list:
        return [get_args(kind)[0](number) for number in value.reshape(-1).tolist()]
    # An int serves as a float, which could not hold it exactly.
    return value.item() if kind is float else kind(value.item())


@cache
def signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, eval_str=True)


@cache
def _parameters(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], ...]:
    """The positional parameters and the keyword-only ones."""
    parameters = signature(function).parameters
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return tuple({name: item for name, item in parameters.items() if item.kind == kind} for kind in kinds)


@cache
def _number_types(function: Callable[..., Any]) -> tuple[Any, ...]:
    return tuple(_number_type(parameter.annotation) for parameter in _parameters(function)[0].values())


def _number_type(annotation: Any) -> Any:
    options = get_args(annotation) if get_origin(annotation) in (UnionType, Union) else (annotation,)
    wanted = [option for option in options if option is not NoneType]
    return wanted[0] if len(wanted) == 1 and wanted[0] in _NUMBER_TYPES else None


@cache
def schema_defaults(domain: str, operator: str, opset: int) -> dict[str, Any]:
    """The default of each attribute that has one, as a rule takes it."""
    defaults = defaults_of(domain, operator, opset)
    return {item.name: _decoded(onnx.helper.get_attribute_value(item)) for item in defaults}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
