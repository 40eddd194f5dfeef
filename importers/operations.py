"""From a node's operator and attributes to an `Operation`, and the one refusal for those with no rule."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx import AttributeProto, helper

from roundtrip.errors import FileError, UnsupportedError
from roundtrip.importers import valuetypes
from roundtrip.importers.binding import bind
from roundtrip.importers.facts import Fact, Operation
from roundtrip.importers.patterns.values import tidy
from roundtrip.importers.registry import find_rule
from roundtrip.onnxfile import OnnxFile
from roundtrip.onnxfile.dtypes import PACKED_DTYPES

READERS: dict[int, Callable[[AttributeProto], Any]] = {
    AttributeProto.INT: lambda item: item.i,
    AttributeProto.FLOAT: lambda item: tidy(item.f),
    AttributeProto.STRING: lambda item: item.s.decode(errors="surrogateescape"),
    AttributeProto.INTS: lambda item: item.ints[:],
    AttributeProto.FLOATS: lambda item: item.floats[:],
    AttributeProto.STRINGS: lambda item: [text.decode(errors="surrogateescape") for text in item.strings],
    AttributeProto.TYPE_PROTO: lambda item: valuetypes.from_proto(item.tp).dtype,
}
SEE_PACKED_TYPES = frozenset({"QuantizeLinear", "GatherBlockQuantized", "CastLike", "BitCast"})


class Operations:
    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self._known: dict[Any, Operation] = {}

    def of(self, domain: str, name: str, opset: int, protos: list[AttributeProto], outputs: int) -> Operation:
        key = (domain, name, opset, outputs, *[item.SerializeToString() for item in protos])
        if key not in self._known:
            schema = schema_of(domain, name, opset)
            # Before opset 6, `consumed_inputs` said which inputs a runtime might overwrite.
            protos = list({item.name: item for item in protos if item.name != "consumed_inputs"}.values())
            everything = {item.name: item for item in (*_defaults(domain, name, opset), *protos)}
            attributes = [self._attribute(name, item) for item in everything.values()]
            given = settings(domain, name, opset, attributes)
            # This comes first, since a node that becomes part of a layer never reaches its rule.
            if find_rule(domain, name, opset):
                bind(domain, name, opset, given, outputs)
            elif schema and (unknown := given.keys() - schema.attributes.keys()):
                raise UnsupportedError(f"{name} has no attribute {min(unknown)} at opset {opset}.")
            self._known[key] = Operation(domain, name, opset, outputs, schema, protos, attributes, given)
        return self._known[key]

    def _attribute(self, operator: str, item: AttributeProto) -> ir.Attr:
        if item.type == AttributeProto.TENSOR:
            return ir.Attr(item.name, ir.AttributeType.TENSOR, self._file.tensor(item.t))
        if item.type not in READERS:
            kind = AttributeProto.AttributeType.Name(item.type).lower()
            raise UnsupportedError(
                f"the attribute {item.name!r} of {operator} is of type {kind}, which no rule takes."
            )
        return ir.Attr(item.name, ir.AttributeType(item.type), READERS[item.type](item))


@cache
def schema_of(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    version = min(max(opset, 0), 2**31 - 1)
    return onnx.defs.get_schema(name, version, domain) if onnx.defs.has(name, version, domain) else None


@cache
def _defaults(domain: str, name: str, opset: int) -> list[AttributeProto]:
    schema = schema_of(domain, name, opset)
    values = [item.default_value for item in schema.attributes.values()] if schema else []
    return [item for item in values if item.type]


def settings(domain: str, name: str, opset: int, attributes: Iterable[ir.Attr]) -> dict[str, Any]:
    """The attributes that differ from their defaults, as a rule takes them."""
    defaults = _default_values(domain, name, opset)
    values = {item.name: list(item.value) if type(item.value) is tuple else item.value for item in attributes}
    return {key: value for key, value in values.items() if key not in defaults or defaults[key] != value}


@cache
def _default_values(domain: str, name: str, opset: int) -> dict[str, Any]:
    return {
        item.name: READERS[item.type](item) for item in _defaults(domain, name, opset) if item.type in READERS
    }


def for_packed_types(operator: str, inputs: Sequence[Fact | None]) -> list[AttributeProto]:
    """Types of under 8 bits are held in wider ones, so a rule has to be told of them by attributes."""
    packed = {
        index: fact.type.dtype
        for index, fact in enumerate(inputs)
        if fact and fact.type.dtype in PACKED_DTYPES
    }
    if operator == "QuantizeLinear" and 2 in packed:
        return [helper.make_attribute("output_dtype", packed[2])]
    # With no zero point, an unsigned table of 8 bits has one of 128, and a narrower one has 0.
    signed = packed.get(0) in (onnx.TensorProto.INT4, onnx.TensorProto.INT2)
    if operator == "GatherBlockQuantized" and 0 in packed and (signed or 3 in packed):
        return [helper.make_attribute("bits", 8)]
    if {"CastLike": 1, "BitCast": 0, "GatherBlockQuantized": 0}.get(operator) in packed:
        raise UnsupportedError(f"torch cannot compute this {operator} with tensors of under 8 bits.")
    return []


def opsets_of(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if item.domain == "ai.onnx" else item.domain: item.version for item in imports}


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
            results.append(AttributeProto())
            results[-1].CopyFrom(given[item.ref_attr_name])
            results[-1].name = item.name
    return results


def schema_function(
    operation: Operation, protos: list[AttributeProto], types: list[valuetypes.Type | None]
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
        kinds = [valuetypes.to_proto(kind).SerializeToString() if kind else b"" for kind in types]
        body = schema.get_context_dependent_function_with_opset_version(
            versions[0], node.SerializeToString(), kinds
        )
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    function.attribute_proto.extend(_defaults(operation.domain, operation.name, operation.opset))
    return function if function.node else None


def _versions(versions: list[int], opset: int) -> list[int]:
    """The newest that is no newer than the file comes first."""
    return sorted(versions, key=lambda version: (version > opset, abs(version - opset)))


def constant_proto(attributes: Sequence[AttributeProto]) -> onnx.TensorProto | onnx.SparseTensorProto:
    """The tensor in a Constant node."""
    if len(attributes) != 1:
        raise FileError(f"a Constant node has {len(attributes)} attributes, and must have one.")
    value = helper.get_attribute_value(attributes[0])
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return value
    dtypes = {
        "int": onnx.TensorProto.INT64,
        "float": onnx.TensorProto.FLOAT,
        "string": onnx.TensorProto.STRING,
    }
    kind = AttributeProto.AttributeType.Name(attributes[0].type).lower().removesuffix("s")
    if kind not in dtypes:
        raise FileError(f"a Constant node holds a {kind}.")
    dims, values = ([len(value)], value) if isinstance(value, list) else ([], [value])
    return helper.make_tensor("Constant", dtypes[kind], dims, values)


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
        + "  def rule(x: torch.Tensor, *, an_attribute: int) -> torch.Tensor: ..."
    )
