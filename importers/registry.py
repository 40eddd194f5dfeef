"""The table of import rules: which torch function gives an ONNX operator its meaning.

A rule is an ordinary, eager torch function with the operator's signature:

- Positional parameters are the node's inputs, in order. An omitted one is None. `*inputs` takes the rest.
- Keyword-only parameters are attributes, with the schema's defaults filled in, and None where there
  is no default and the parameter has none either. Strings arrive as `str`, tensors as `Tensor`.
  An attribute that became an input in a later opset binds to the positional parameter of its name.
  A node with an attribute that the rule has no parameter for is refused.
- A positional parameter annotated `list[int]`, `list[float]`, `int`, `float` or `bool` (or that `| None`)
  gets Python numbers in place of a tensor. That is what keeps shape arithmetic out of tensors.
- A keyword-only parameter called `outputs` gets the number of the node's outputs.
- It returns a tensor, a list for a sequence, None for an empty optional, or a tuple of several outputs.
  It never changes its inputs, and raises `UnsupportedError` for a value that it does not handle.
  It does so before it computes anything: `load` runs every rule as far as it can without data.

Translation runs a rule on proxies, to write its torch calls into `forward`. Where that needs something
unknown at load (a rank, a size to branch on, a tensor's values), `forward` calls the rule itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class ImportRule:
    domain: str
    operator: str
    since: int
    function: Callable[..., Any]


RULES: dict[tuple[str, str], dict[int, ImportRule]] = {}


def imports(*operators: str, since: int = 1, domain: str = "") -> Callable[[Function], Function]:
    """Register a function as the meaning of an operator, from opset `since` until a newer rule.

    >>> @roundtrip.imports("Double", domain="com.example")
    ... def double(x: torch.Tensor) -> torch.Tensor:
    ...     return x * 2
    """

    def register(function: Function) -> Function:
        for operator in operators:
            RULES.setdefault((domain, operator), {})[since] = ImportRule(domain, operator, since, function)
        return function

    return register


def find_rule(domain: str, operator: str, opset: int) -> ImportRule | None:
    """The newest rule at or below the opset."""
    rules = RULES.get((domain, operator), {})
    return next((rules[since] for since in sorted(rules, reverse=True) if since <= opset), None)


class Untraceable(Exception):
    """A rule needs something that is not known until `forward` runs."""
