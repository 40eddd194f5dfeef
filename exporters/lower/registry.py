"""The table of export rules: which ONNX nodes a torch call becomes.

A rule takes a `Builder`, then the call's arguments with `Value`s in place of tensors and symbolic sizes.
It returns the call's result in the same form, and the engine casts that to the dtype that torch gave.

- Parameters bind as in the call, so name them as torch does. `input=` and `self=` bind to the first one,
  and NumPy's spellings (`axis=`, `keepdims=`) to torch's.
- Keywords that mean nothing in ONNX (`device=`, `inplace=`, ...) are dropped unless the rule has them.
- The rule of `torch.add` also serves `Tensor.add`, `Tensor.add_` and `torch.add(out=)`. That of
  `operator.add` serves `+` and `+=`, with a tensor on either side.
- A call that does not bind, or whose rule raises `NotImplementedError`, goes to torch's own exporter.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

from roundtrip.errors import ExportError
from roundtrip.exporters.lower.builder import NoAxes
from roundtrip.ir import functions
from roundtrip.ir.graph import leaves, map_tree
from roundtrip.ir.tape import Var
from roundtrip.onnx.graph import Value

Function = TypeVar("Function", bound=Callable[..., Any])

_IGNORED = frozenset(
    {"device", "layout", "requires_grad", "pin_memory", "memory_format", "non_blocking", "copy"}
    | {"inplace", "out", "generator", "sparse_grad", "_stacklevel"}
)
_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "x2": "other"}
_FIRST = ("input", "self", "x", "a", "x1")
_OPERATORS = {"div": "truediv", "and": "and_", "or": "or_"}


@dataclass(frozen=True)
class ExportRule:
    function: Callable[..., Any]
    # For `2 - x`, which Python calls as `x.__rsub__(2)`.
    reflected: bool = False

    @property
    def is_built_in(self) -> bool:
        function = self.function.func if isinstance(self.function, partial) else self.function
        return function.__module__.startswith("roundtrip.")

    def __call__(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        parameters = _signature(self.function).parameters
        keywords = {}
        for name, value in kwargs.items():
            if name in parameters:
                keywords[name] = value
            elif name in _FIRST and not args:
                args = (value,)
            elif name not in _IGNORED:
                keywords[_SPELLINGS.get(name, name)] = value
        args = args[::-1] if self.reflected else args
        if mismatch := _mismatch(self.function, len(args), tuple(keywords)):
            raise NotImplementedError(f"its rule does not take these arguments ({mismatch})")
        try:
            return self.function(op, *args, **keywords)
        except NoAxes:
            return self._on_vectors(op, args, keywords)

    def _on_vectors(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Value]:
        """Where a call takes a `dim`, torch treats a tensor without axes as a vector of one element."""
        args, kwargs = map_tree(
            lambda x: op.unsqueeze(x, 0) if type(x) is Value and x.rank == 0 else x, (args, kwargs)
        )
        results = zip(leaves(self.function(op, *args, **kwargs), Value), leaves(op.result, Var))
        return [op.Squeeze(x, [0]) if x.rank > len(traced.shape or ()) else x for x, traced in results]


_signature = cache(inspect.signature)


@cache
def _mismatch(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> str | None:
    try:
        _signature(function).bind(*range(1 + count), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


RULES: dict[str, ExportRule] = {}


def exports(*targets: str | Callable[..., Any]) -> Callable[[Function], Function]:
    """Register a function as the ONNX form of torch calls, given as functions or by names like "F.silu".

    >>> @torch.library.custom_op("example::double", mutates_args=())
    ... def double(x: torch.Tensor) -> torch.Tensor:
    ...     return x * 2
    >>> @roundtrip.exports(double)
    ... def export_double(op, x):
    ...     return op.Mul(x, 2)
    """

    def register(function: Function) -> Function:
        for target in targets:
            RULES[target if isinstance(target, str) else _name(target)] = ExportRule(function)
        return function

    return register


def _name(function: Callable[..., Any]) -> str:
    if name := functions.name_of(function):
        return name
    # What `torch.library.custom_op` returns stands in front of the operator.
    operator: Any = getattr(function, "_opoverload", None) or getattr(function, "default", function)
    name = functions.operator_name(operator)
    if name is None or name.count(".") != 3:
        raise ExportError(f"{function!r} is not a torch function. Make it a `torch.library.custom_op`.")
    if operator._schema.is_mutable:
        raise ExportError(f"`{name}` changes its arguments. Have it return new tensors.")
    functions.register(name)
    return name


def out_of_place(target: str) -> str:
    """The call that returns what an in-place one writes."""
    if target.endswith("__"):
        return re.sub(r"__i(?!nvert|nt|ndex)", "__", target)
    return target if target.startswith("operator.") else target.removesuffix("_")


def find_rule(target: str, rules: dict[str, ExportRule] = RULES) -> ExportRule | None:
    plain = out_of_place(target)
    if rule := rules.get(target) or rules.get(plain):
        return rule
    if match := re.fullmatch(r"Tensor\.__(r(?!shift|eversed))?(\w+)__", plain):
        rule = rules.get(f"operator.{_OPERATORS.get(match[2], match[2])}")
        return ExportRule(rule.function, reflected=True) if rule and match[1] else rule
    function = plain.replace("Tensor.", "torch.")
    return rules.get(function) or rules.get(function.removesuffix("_copy"))
