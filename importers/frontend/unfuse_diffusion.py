"""Taking apart the nodes that onnxruntime fuses in diffusion models, as `unfuse` does with the others."""

from collections.abc import Callable

from roundtrip import budget
from roundtrip.importers.frontend.constants import make_constant
from roundtrip.importers.frontend.fused_node import FusedNode, Input, Outputs, is_stored, literal
from roundtrip.importers.frontend.queries import dims
from roundtrip.onnx.graph import Value

_FIRST, _LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def _moved(node: FusedNode, x: Value, order: tuple[int, ...]) -> Value:
    """With its channels first, or last. Two layers in a row then need no Transpose between them."""
    maker, back = x.producer, _LAST if order == _FIRST else _FIRST
    if maker and maker.operation.standard == "Transpose" and maker.attributes.get("perm") == back:
        return maker.inputs[0] or x
    return node.add("Transpose", x, name=node.name, perm=list(order))


def _channels_first(weight: Value) -> Value:
    def copy() -> Value:
        assert weight.constant is not None
        tensor = budget.copy(weight.constant.permute(_FIRST)).contiguous()
        return make_constant(weight.name, tensor, weight=weight.weight)

    return weight.remembered(_FIRST, copy)  # type: ignore[no-any-return]


def _conv(node: FusedNode, x: Value, weight: Value, bias: Input) -> Outputs:
    if not is_stored(weight, 4) or not node.gives(0):
        return None
    y = node.add(
        "Conv", _moved(node, x, _FIRST), _channels_first(weight), bias, name=node.name, **node.settings
    )
    return [_moved(node, y, _LAST)]


def _is_plain_norm(node: FusedNode, x: Value, scale: Value) -> bool:
    is_known = node.settings.get("activation") in (0, 1) and "groups" in node.settings
    return is_known and is_stored(scale, 1) and x.is_float and len(dims(x)) == 4


def _normalised(node: FusedNode, x: Value, scale: Value, offset: Value) -> Value:
    """A float16 file may keep the weights in float32."""

    def cast(y: Value, code: int) -> Value:
        return y if y.code == code else node.add("Cast", y, name=node.name, to=code)

    settings = {"num_groups": node.settings["groups"]} | node.only("epsilon")
    y = cast(
        node.add("GroupNormalization", cast(x, scale.code), scale, offset, name=node.name, **settings), x.code
    )
    return node.add("Mul", y, node.add("Sigmoid", y)) if node.settings["activation"] else y


def _group_norm(node: FusedNode, x: Value, scale: Value, offset: Value) -> Outputs:
    if not _is_plain_norm(node, x, scale) or not node.gives(0):
        return None
    if not node.settings.get("channels_last", 1):
        return [_normalised(node, x, scale, offset)]
    return [_moved(node, _normalised(node, _moved(node, x, _FIRST), scale, offset), _LAST)]


def _skip_group_norm(
    node: FusedNode, x: Value, scale: Value, offset: Value, skip: Value, bias: Input
) -> Outputs:
    fits = node.settings.get("channels_last", 1) and len(dims(skip)) in (2, 4)
    if not fits or not _is_plain_norm(node, x, scale) or not node.gives(0, 1):
        return None
    total = node.biased(_moved(node, x, _FIRST), bias and _over_image(node, bias))
    total = node.add("Add", total, _over_image(node, skip) if skip.rank == 2 else _moved(node, skip, _FIRST))
    return [_moved(node, y, _LAST) for y in (_normalised(node, total, scale, offset), total)]


def _over_image(node: FusedNode, x: Value) -> Value:
    return node.add("Unsqueeze", x, literal([-2, -1]))


def _bias_add(node: FusedNode, x: Value, bias: Value, skip: Value) -> Outputs:
    return [node.add("Add", node.biased(x, bias), skip)] if is_stored(bias, 1) and node.gives(0) else None


def _bias_split_gelu(node: FusedNode, x: Value, bias: Value) -> Outputs:
    if not is_stored(bias, 1) or not node.gives(0):
        return None
    linear, gate = node.add_several("Split", 2, node.biased(x, bias), axis=-1, num_outputs=2)
    return [node.add("Mul", linear, node.add("Gelu", gate))]


UNFUSERS: dict[str, Callable[..., Outputs]] = {
    "NhwcConv": _conv,
    "GroupNorm": _group_norm,
    "SkipGroupNorm": _skip_group_norm,
    "BiasAdd": _bias_add,
    "BiasSplitGelu": _bias_split_gelu,
}
