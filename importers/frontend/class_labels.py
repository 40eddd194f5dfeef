"""The ends of a classifier in `ai.onnx.ml`, which name its classes. torch has no maps and no strings."""

import onnx
from onnx import TensorProto, helper

from roundtrip.errors import UnsupportedError
from roundtrip.onnx.opaque_nodes import ML, captured_by, zip_map_keys


def take_off_maps(graph: onnx.GraphProto) -> dict[str, tuple[int | str, ...]]:
    """In place, make each output of a ZipMap the matrix that it zips. Returns their keys, by output."""
    maps = {name: node for node in graph.node if node.op_type == "ZipMap" for name in node.output}
    read = {name for node in graph.node if maps for name in (*node.input, *captured_by(node.attribute))}
    found = {}
    for output in graph.output:
        if output.name not in read and (node := maps.get(output.name)) and (keys := zip_map_keys(node)):
            found[output.name] = keys
            node.domain, node.op_type = "", "Identity"
            del node.attribute[:]
            output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, len(keys)]))
    return found


def look_up_names_apart(graph: onnx.GraphProto, keeps_unknown: bool) -> None:
    """In place. A LinearClassifier with named classes numbers them, and an opaque node finds the names."""
    texts = [item.name for item in graph.output if item.type.tensor_type.elem_type == TensorProto.STRING]
    others = [item.name for item in graph.output if item.name not in texts]
    if texts and others and not keeps_unknown and any(node.domain == ML for node in graph.node):
        raise UnsupportedError(
            f"the output {texts[0]!r} holds strings, which torch has no dtype for. To use the rest: "
            f'`model = load(..., unknown="keep")`, then `edit.cut(model, end={others[-1]!r})`.'
        )
    for index, node in reversed(list(enumerate(graph.node))):
        if (node.domain, node.op_type) != (ML, "LinearClassifier") or not node.output:
            continue
        for item in node.attribute:
            if item.name == "classlabels_strings" and (names := item.strings[:]):
                numbers, label = list(range(len(names))), node.output[0]
                item.CopyFrom(helper.make_attribute("classlabels_ints", numbers))
                node.output[0] = f"{label}/number"
                settings = {"cats_int64s": numbers, "cats_strings": names}
                look_up = helper.make_node("CategoryMapper", node.output[:1], [label], domain=ML, **settings)
                graph.node.insert(index + 1, look_up)
