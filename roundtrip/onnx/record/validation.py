"""Whether a file's record can be trusted: it is of this format, is well formed, and fits the graph."""

from collections.abc import Collection

import onnx

from roundtrip import limits
from roundtrip.ir.encoding import Json
from roundtrip.ir.layers import LAYERS
from roundtrip.onnx.dtypes import to_numpy
from roundtrip.onnx.io import OnnxFile
from roundtrip.onnx.record.compression import UnusableRecord, unpack
from roundtrip.onnx.record.cost import least_file_size
from roundtrip.onnx.record.digest import DIGEST_KEY, RECORD_KEY, digest, inline_data

_RECORD_KEYS = (
    "format",
    "inputs",
    "outputs",
    "training",
    "tensors",
    "blueprints",
    "scopes",
    "shared",
    "calls",
    "target",
)
_TENSOR_KEYS = ("parameter", "requires_grad", "permute", "strides", "view", "count", "empty", "complex")
_MEMBERS = ("children", "parameters", "buffers", "constants", "attributes")
_MODULE_KEYS = ("layer", "settings", "blueprint", "non_persistent", "plain", "reads", *_MEMBERS)
_CLASS_KEYS = (
    "name",
    "forms",
    "defaults",
    "keep_eval",
    "inherits_forward",
    "keep_train",
    "train_forms",
    "methods",
)
_GRAPH_KEYS = ("training", "inputs", "nodes", "output", "grad", "kinds")


def checked_record(file: OnnxFile) -> Json:
    properties = {entry.key: entry.value for entry in file.proto.metadata_props}
    text = properties[RECORD_KEY]
    record = unpack(text)
    if not isinstance(record.get("tensors"), dict):
        raise UnusableRecord("is damaged: it does not list its tensors")

    def data(tensor: onnx.TensorProto) -> bytes:
        is_inline = tensor.data_location != tensor.EXTERNAL
        return inline_data(tensor) if is_inline else to_numpy(file.tensor(tensor)).tobytes()

    if properties.get(DIGEST_KEY) != digest(file.proto, text, record["tensors"], data):
        raise UnusableRecord("does not match its graph: another tool has changed one of the two")
    _check_keys([record], _RECORD_KEYS)
    _check_keys(record["tensors"].values(), _TENSOR_KEYS)
    _check_keys(record["scopes"], _MODULE_KEYS)
    _check_keys(record["blueprints"], _CLASS_KEYS)
    for class_spec in record["blueprints"]:
        _check_keys(class_spec["forms"] + class_spec.get("train_forms", []), _GRAPH_KEYS)
        for method in class_spec.get("methods", {}).values():
            _check_keys([method], ("forms", "defaults"))
            _check_keys(method["forms"], _GRAPH_KEYS)
    _check_modules(record["scopes"])
    _check_calls(record)
    if (least := least_file_size(record)) and file.proto.ByteSize() < least:
        raise UnusableRecord("describes far more code than a file of this size can need")
    return record


def _check_keys(entries: Collection[Json], known: Collection[str]) -> None:
    """A later version may add a key without a new format. To skip it would be to build another model."""
    for key in (key for entry in entries for key in entry if key not in known):
        raise UnusableRecord(f"has the key {key!r:.60}, which needs a newer roundtrip")


def _check_calls(record: Json) -> None:
    """Saving the model again runs these methods, so each has to be one that the record defines."""
    _check_keys(calls := record.get("calls", ()), ("method", "inputs"))
    root = record["scopes"][-1]
    methods = record["blueprints"][root["blueprint"]].get("methods", {}) if "blueprint" in root else {}
    if any(call["method"] != "forward" and call["method"] not in methods for call in calls):
        raise UnusableRecord("is damaged: it has a call of a method that the model lacks")


def _check_modules(entries: list[Json]) -> None:
    # How many modules each entry expands to, counting a shared one each time that it is reached.
    sizes: list[int] = []
    for entry in entries:
        if entry["layer"] not in LAYERS:
            raise UnusableRecord(f"names the layer {entry['layer']!r:.60}, which this installation lacks")
        children = [at for at in entry.get("children", {}).values() if at is not None]
        if not all(0 <= at < len(sizes) for at in children):
            raise UnusableRecord("is damaged: a module comes before one of its children")
        sizes.append(1 + sum(sizes[at] for at in children))
        if sizes[-1] > limits.MAX_NODES:
            raise UnusableRecord(f"has more modules than the limit of {limits.MAX_NODES}")
        # A constructor makes this many layers before anything can check them.
        members = sum(len(entry.get(kind, ())) for kind in _MEMBERS)
        if any(key.endswith("_layers") and n > members for key, n in entry.get("settings", {}).items()):
            raise UnusableRecord("is damaged: a module has more layers than weights")
