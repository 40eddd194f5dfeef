"""From a node's operator and attributes to an `Operation`, and the error for operators with no rule."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, helper

from roundtrip import budget
from roundtrip.errors import FileError, UnsupportedError
from roundtrip.importers.binding import bind, schema_defaults
from roundtrip.importers.frontend.queries import tidy
from roundtrip.importers.registry import find_rule
from roundtrip.onnx.graph import Operation, Value
from roundtrip.onnx.io import OnnxFile
from roundtrip.onnx.opaque_nodes import ML
from roundtrip.onnx.protos import domain_of
from roundtrip.onnx.schemas import defaults_of
from roundtrip.onnx.types import Type, from_proto, to_proto

READERS: dict[int, Callable[[AttributeProto], Any]] = {
    AttributeProto.INT: lambda item: item.i,
    AttributeProto.FLOAT: lambda item: tidy(item.f),
    AttributeProto.STRING: lambda item: _text(item.s),
    AttributeProto.INTS: lambda item: tuple(item.ints[:]),
    AttributeProto.FLOATS: lambda item: tuple(item.floats[:]),
    AttributeProto.STRINGS: lambda item: tuple(map(_text, item.strings)),
    AttributeProto.TYPE_PROTO: lambda item: from_proto(item.tp).code,
}
SEE_PACKED_TYPES = frozenset({"QuantizeLinear", "GatherBlockQuantized", "CastLike", "BitCast"})
KEEP_ADVICE = (
    "Or keep such nodes as opaque steps, to cut off or to save again as they are: "
    '`load(..., unknown="keep")` or `roundtrip edit --keep-unknown`.'
)


class Operations:
    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self._known: dict[Any, Operation] = {}

    def of(self, domain: str, name: str, opset: int, protos: list[AttributeProto], outputs: int) -> Operation:
        key = (domain, name, opset, outputs, *map(AttributeProto.SerializeToString, protos))
        if (operation := self._known.get(key)) is None:
            operation = self._known[key] = self._read(domain, name, opset, protos, outputs)
        return operation

    def _read(
        self, domain: str, name: str, opset: int, protos: list[AttributeProto], outputs: int
    ) -> Operation:
        has_rule = find_rule(domain, name, opset) is not None
        is_read = has_rule or (domain, name) == (ML, "LabelEncoder")
        given = {item.name: item for item in protos if is_read or item.type in READERS}
        # Before opset 6, this said which inputs a runtime might overwrite.
        given.pop("consumed_inputs", None)
        attributes = {key: self._attribute(name, item) for key, item in given.items()}
        operation = make(domain, name, opset, attributes, outputs)
        operation.protos = list(given.values())
        # This comes first, since a node that becomes part of a layer never reaches its rule.
        if has_rule:
            operation.rule = bind(domain, name, opset, operation.settings, outputs)
        elif operation.schema and (unknown := operation.settings.keys() - operation.schema.attributes.keys()):
            raise UnsupportedError(f"{name} has no attribute {min(unknown)} at opset {opset}.")
        return operation

    def _attribute(self, operator: str, item: AttributeProto) -> Any:
        if item.type == AttributeProto.TENSOR:
            return self._file.tensor(item.t)
        if item.type not in READERS:
            kind = AttributeProto.AttributeType.Name(item.type).lower()
            raise UnsupportedError(
                f"the attribute {item.name!r} of {operator} is of type {kind}, which no rule takes."
            )
        return READERS[item.type](item)


def make(domain: str, name: str, opset: int, attributes: dict[str, Any], outputs: int) -> Operation:
    """An operation with these attributes, and the defaults of the others."""
    defaults = _default_values(domain, name, opset)
    given = {key: tuple(item) if type(item) is list else item for key, item in attributes.items()}
    everything = defaults | given
    settings = {
        key: list(item) if type(item) is tuple else item
        for key, item in everything.items()
        if key not in defaults or defaults[key] != item
    }
    return Operation(domain, name, opset, outputs, everything, settings)


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


@cache
def _default_values(domain: str, name: str, opset: int) -> dict[str, Any]:
    """The defaults as `READERS` would give them, to compare with a node's own attributes."""
    defaults = schema_defaults(domain, name, opset).items()
    return {key: tidy(x) if type(x) is float else tuple(x) if type(x) is list else x for key, x in defaults}


def for_packed_types(operator: str, inputs: Sequence[Value | None]) -> list[AttributeProto]:
    """Types of under 8 bits are held in wider ones, so a rule has to be told of them by attributes."""
    packed = {index: value.packed for index, value in enumerate(inputs) if value and value.packed}
    if operator == "QuantizeLinear" and 2 in packed:
        return [helper.make_attribute("output_dtype", packed[2])]
    if operator == "GatherBlockQuantized" and 0 in packed:
        # With no zero point, a uint8 table has one in the middle of its range, and a packed one has 0.
        zero = [] if 3 in packed else [helper.make_attribute("default_zero", 0)]
        return [helper.make_attribute("bits", 8), *zero]
    if {"CastLike": 1, "BitCast": 0}.get(operator) in packed:
        raise UnsupportedError(f"torch cannot compute this {operator} with tensors of under 8 bits.")
    return []


def opsets_of(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(item): item.version for item in imports}


def substituted(
    protos: Sequence[AttributeProto], given: Mapping[str, AttributeProto]
) -> list[AttributeProto]:
    """The attributes of a node in a function, with those that refer to the caller's filled in."""
    results = []
    for item in protos:
        if not item.ref_attr_name and item.HasField("g"):
            # The graph may be passed on to a function that has other attributes of the same names.
            results.append(copy.deepcopy(item))
            for node, original in zip(results[-1].g.node, item.g.node):
                del node.attribute[:]
                node.attribute.extend(substituted(original.attribute, given))
        elif not item.ref_attr_name:
            results.append(item)
        elif item.ref_attr_name in given:
            budget.spend(given[item.ref_attr_name].ByteSize())
            results.append(AttributeProto())
            results[-1].CopyFrom(given[item.ref_attr_name])
            results[-1].name = item.name
    return results


def schema_function(
    operation: Operation, protos: list[AttributeProto], types: list[Type | None]
) -> onnx.FunctionProto | None:
    """The body that ONNX itself gives for an operator, if it has one."""
    schema: Any = operation.schema
    if schema is None:
        return None
    if versions := _versions(schema.function_opset_versions, operation.opset):
        body = schema.get_function_with_opset_version(versions[0])
    elif versions := _versions(schema.context_dependent_function_opset_versions, operation.opset):
        inputs = [f"x{index}" if kind else "" for index, kind in enumerate(types)]
        node = helper.make_node(operation.name, inputs, [f"y{index}" for index in range(operation.outputs)])
        node.attribute.extend(protos)
        kinds = [to_proto(kind).SerializeToString() if kind else b"" for kind in types]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                versions[0], node.SerializeToString(), kinds
            )
        except onnx.shape_inference.InferenceError as error:
            raise FileError(f"a {operation.name} node is not valid: {error}") from None
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    function.attribute_proto.extend(defaults_of(operation.domain, operation.name, operation.opset))
    return function if function.node else None


def _versions(versions: list[int], opset: int) -> list[int]:
    """The newest that is no newer than the file comes first."""
    return sorted(versions, key=lambda version: (version > opset, abs(version - opset)))


def unsupported(nodes: Iterable[tuple[str, str, int]]) -> UnsupportedError:
    counts = Counter(nodes)
    rows = [
        f"  {name} (domain {domain or 'ai.onnx'!r}, opset {opset}): {count} node{'s' * (count > 1)}"
        for (domain, name, opset), count in sorted(counts.items())
    ]
    domain, name, _ = min(counts)
    return UnsupportedError(
        "\n".join(["this file uses operators that have no rule:", *rows])
        + "\nGive each its meaning as a torch function, then load again:\n"
        + f"  @roundtrip.imports({name!r}, domain={domain!r})\n"
        + "  def rule(x: torch.Tensor, *, an_attribute: int) -> torch.Tensor: ...\n"
        + KEEP_ADVICE
    )
