"""Queries and keys as GroupQueryAttention takes them, with their rotation as one node."""

from roundtrip.exporters.lower.broadcast_axes import as_traced
from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.formulas import rotation_of

MICROSOFT = "com.microsoft"


def merged_heads(op: Builder, x: Value) -> Value:
    """With each position's heads side by side."""
    batch, heads, count, width = op.sizes(x)
    return op.reshape(op.transpose(x, 1, 2), [batch, count, heads * width])


def split_heads(op: Builder, x: Value, like: Value) -> Value:
    """The reverse, with the heads of `like`."""
    heads = op.Reshape(x, [0, 0, like.shape[1], like.shape[3]]).declare((*x.shape[:2], *like.shape[1::2]))
    return op.transpose(heads, 1, 2).declare(like.shape)


def merged_and_rotated(op: Builder, x: Value) -> Value:
    """The same. Before opset 23 a rotation is still spelt out, which onnxruntime does not fuse."""
    rotation = rotation_of(op, x)
    tables = [op.unsqueeze(table, *range(4 - table.rank)) for table in rotation[1:]] if rotation else []
    # The operator turns all heads alike, and does not broadcast what it turns.
    if (
        not rotation
        or as_traced(rotation.x.shape) != as_traced(x.shape)
        or any(table.shape[1] != 1 for table in tables)
    ):
        return merged_heads(op, x)
    batch, heads, count, width = op.sizes(rotation.x)
    # It looks its angles up by position, so each token gets a row of its own.
    rows = op.reshape(op.arange(batch * count), [batch, count])
    cos, sin = (
        op.Reshape(op.expand(table, [batch, 1, count, width // 2]), [batch * count, width // 2])
        for table in tables
    )
    merged = merged_heads(op, rotation.x)
    return op.node("RotaryEmbedding", merged, rows, cos, sin, domain=MICROSOFT, num_heads=heads).declare(
        merged.shape
    )
