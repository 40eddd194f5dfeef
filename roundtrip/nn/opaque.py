"""The call for an ONNX node that has no rule. It cannot run, but can be cut off or saved again."""

from typing import Any

from torch.overrides import handle_torch_function, has_torch_function

from roundtrip.errors import CallError


def opaque_op(
    operator: str,
    /,
    *inputs: Any,
    name: str,
    opsets: dict[str, int],
    takes: list[Any],
    gives: list[Any],
    domain: str = "",
    attributes: dict[str, Any] | None = None,
    captures: list[str] | None = None,
) -> Any:
    """A node that `load(..., unknown="keep")` has kept. It is saved as it was, and calling it raises.

    [The format](format.md#opaque-nodes) specifies its arguments.

    >>> try:
    ...     roundtrip.nn.functional.opaque_op("Fold", name="fold", opsets={}, takes=[], gives=[])
    ... except roundtrip.RoundtripError as error:
    ...     reason = str(error)
    """
    if has_torch_function(inputs or (None,)):
        node: dict[str, Any] = {"name": name, "opsets": opsets, "takes": takes, "gives": gives}
        optional = {"domain": domain, "attributes": attributes, "captures": captures}
        node |= {key: item for key, item in optional.items() if item}
        return handle_torch_function(opaque_op, inputs, operator, *inputs, **node)
    raise CallError(
        f"cannot run the {operator} node {name!r} (domain {domain or 'ai.onnx'!r}): it is opaque.\n"
        "Cut it off with `roundtrip.edit.cut(model, end=...)` or `start=...`, by the name of a tensor or "
        "node before or after it. Or save the model, and run the file in a runtime that has the operator. "
        "Or give it a rule with `roundtrip.imports`, and load the file without `unknown`."
    )
