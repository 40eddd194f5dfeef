"""`onnx_op` and `precise_log_softmax`, which are saved as the nodes that they stand for."""

from typing import Any

from roundtrip.exporters.lower.builder import Builder, TooOld, Value
from roundtrip.exporters.lower.registry import RULES, Rule, exports
from roundtrip.exporters.rules.activations import log_softmax
from roundtrip.nn.operators import same_meaning
from roundtrip.onnxfile.dtypes import PACKED_DTYPES
from roundtrip.program.graph import leaves


def onnx_op(
    op: Builder,
    operator: str,
    /,
    *inputs: Any,
    opset: int,
    domain: str = "",
    outputs: int = 1,
    **attributes: Any,
) -> list[Value]:
    settings = {name: _contents(name, item) for name, item in attributes.items()}
    if domain and op.domains.get(domain, opset) != opset:
        raise NotImplementedError(f"it is from version {opset} of {domain}, and other nodes from another")
    # The node's own opset works, so the lowest that does can be found.
    refusal = TooOld if op.opset < opset else NotImplementedError
    if not domain and not same_meaning(operator, attributes, opset, op.opset):
        raise refusal(f"{operator} has changed between its opset, {opset}, and {op.opset}")
    if operator == "QuantizeLinear" and attributes.get("output_dtype") in PACKED_DTYPES:
        raise NotImplementedError("its result has under 8 bits")
    if not domain and not op.has(operator):
        raise refusal(f"{operator} is not in the standard at opset {op.opset}")
    results = op.multi(operator, outputs, *inputs, domain=domain, version=opset, **settings)
    if any(value.wrappers for value in leaves(inputs, Value) + results):
        # The items of a sequence have no one shape to declare.
        for value in results:
            value.loose = bool(value.wrappers)
    return results


class _Verbatim(Rule):
    """Its keywords are ONNX's attributes, so none is respelt or dropped as torch's are."""

    def __call__(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(op, *args, **kwargs)


RULES["onnx_op"] = _Verbatim(onnx_op)


@exports("precise_log_softmax")
def precise_log_softmax(op: Builder, x: Value, dim: int) -> Value:
    return log_softmax(op, x, dim)


def _contents(name: str, attribute: Any) -> Any:
    if not isinstance(attribute, Value):
        return attribute
    if attribute.constant is None:
        raise NotImplementedError(f"its attribute `{name}` is not a small constant")
    return attribute.constant
