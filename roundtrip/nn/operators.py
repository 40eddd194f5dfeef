"""Running an ONNX operator that has no short spelling in torch."""

import inspect
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from roundtrip.errors import UnsupportedError
from roundtrip.providers import provided

# Its operators are never in a file: each is saved as the standard nodes that it stands for.
OWN_DOMAIN = "roundtrip"


def onnx_op(
    operator: str, /, *inputs: Any, opset: int, domain: str = "", outputs: int = 1, **attributes: Any
) -> Any:
    """Run an operator by its import rule. It is saved as that same node, at opsets that have it.

    An omitted input is None, a sequence is a list, and sizes may be Python numbers.

    >>> roundtrip.nn.functional.onnx_op("Pad", torch.ones(2), [1, 0], opset=13, mode="edge")
    tensor([1., 1., 1.])
    """
    if has_torch_function(inputs or (None,)):
        settings: dict[str, Any] = {"opset": opset, "domain": domain, "outputs": outputs}
        return handle_torch_function(onnx_op, inputs, operator, *inputs, **settings, **attributes)
    # Some rules make a tensor from sizes alone. It belongs where the tensor with those sizes is.
    elsewhere = (item.device for item in inputs if isinstance(item, torch.Tensor) and not item.is_cpu)
    with next(elsewhere, nullcontext()):
        results = rule_of(domain, operator, opset, attributes, outputs)(*inputs)
    return results[0] if outputs == 1 else results


def rule_of(domain: str, operator: str, opset: int, attributes: dict[str, Any], outputs: int) -> Any:
    """The import rule, bound to a node's attributes."""
    return provided("bind_rule")(domain, operator, opset, attributes, outputs)


def same_meaning(operator: str, attributes: dict[str, Any], opset: int, other: int) -> bool:
    """Whether a standard operator with these attributes computes the same at both opsets."""
    if opset == other:
        return True

    def meaning(version: int) -> Any:
        bound = rule_of("", operator, version, attributes, 1)
        defaults = {name: item.default for name, item in inspect.signature(bound.function).parameters.items()}
        return bound.function, defaults | bound.keywords

    try:
        return bool(meaning(opset) == meaning(other))
    except UnsupportedError:
        return False
