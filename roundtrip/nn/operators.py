"""Running an ONNX operator that has no short spelling in torch."""

from typing import Any

from torch.overrides import handle_torch_function, has_torch_function


def onnx_op(
    operator: str, /, *inputs: Any, opset: int, domain: str = "", outputs: int = 1, **attributes: Any
) -> Any:
    """Run an operator by its import rule. It is saved as that same node.

    An omitted input is None, a sequence is a list, and sizes may be Python numbers.

    >>> roundtrip.nn.functional.onnx_op("Pad", torch.ones(2), [1, 0], opset=13, mode="edge")
    tensor([1., 1., 1.])
    """
    if has_torch_function(inputs or (None,)):
        settings = {"opset": opset, "domain": domain, "outputs": outputs}
        return handle_torch_function(onnx_op, inputs, operator, *inputs, **settings, **attributes)
    results = _rule(domain, operator, opset, attributes, outputs)(*inputs)
    return results[0] if outputs == 1 else results


def _rule(domain: str, operator: str, opset: int, attributes: dict[str, Any], outputs: int) -> Any:
    from roundtrip.importers.binding import bind

    return bind(domain, operator, opset, attributes, outputs)
