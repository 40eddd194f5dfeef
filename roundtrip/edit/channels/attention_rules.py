"""How channels pass through attention. A head that changes its width keeps its scale."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundtrip.edit.channels.axes import NEW, Axis, Obstacle, joined, product
from roundtrip.edit.channels.importance import best
from roundtrip.edit.channels.layer_rules import project
from roundtrip.edit.channels.ties import Axes, Ties, swapped, ties
from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Var


@ties("scaled_dot_product_attention")
def attention(t: Ties, q: Var, k: Var, v: Var, attn_mask: Var | None = None, *_: Any, **kwargs: Any) -> Axes:
    step, width = t.step, t.tie(t[q][-1], t[k][-1])
    t.products.append((step, width, q, k))
    shared = t.broadcast(t[k][:-2], t[v][:-2])
    if kwargs.get("enable_gqa"):
        each = Axis(t[q][-3].size // shared[-1].size)
        shared = swapped(shared, -1, product(shared[-1], each, t.why))
    scores = (*t.broadcast(t[q][:-2], shared), t[q][-2], t.tie(t[k][-2], t[v][-2]))
    t.mixers.append((step, scores[-1]))
    t.choices.append(scores[-1])
    if attn_mask is not None:
        t.broadcast(scores, t[attn_mask])
    if kwargs.get("scale") is None:
        t.rewrite([width], lambda: (step.target, step.args, step.kwargs | {"scale": width.size**-0.5}))
    return (*scores[:-1], t[v][-1])


def fused_attention(t: Ties, q: Var, k: Var | None = None, v: Var | None = None, *others: Any) -> Any:
    """onnxruntime's MultiHeadAttention and GroupQueryAttention, which lose or gain whole heads.

    A cache fixes the heads of the keys and values. Each of them can still serve fewer queries.
    """
    step, count = t.step, t.step.kwargs["num_heads"]
    grouped = step.args[0] == "GroupQueryAttention"
    results = leaves(step.result, Var)
    # After these inputs come those that may have an entry for each head.
    unaffected = others[:7] if grouped else others[1:2]
    if len(leaves(others, Var)) > len(leaves(unaffected, Var)) or (results[1:] and not grouped):
        return None
    if any(len(t[x]) != 3 for x in (q, k, v) if x is not None) or (k is None) != (v is None):
        return None
    shared = step.kwargs["kv_num_heads"] if grouped else 1
    heads = product(t.fixed(shared), Axis(count // shared), t.why)

    def by_head(axis: Axis) -> Axis:
        return t.tie(axis, product(heads, t.fixed(axis.size // count), t.why))

    if k is None or v is None:
        depth = t[q][-1].size // (count + 2 * shared)
        made = product(heads, t.fixed(depth), t.why)
        t.tie(t[q][-1], joined([made, t.fixed(2 * shared * depth)]))
    elif grouped:
        made = by_head(t[q][-1])
        t.lock([k, v], t.why)
    else:
        t.tie(by_head(t[q][-1]), t[k][-1])
        made = by_head(t[v][-1])
    t.lock([others, results[1:]], t.why)
    for axis in (axis for x in (q, k, v) if x is not None for axis in t[x][:-1]):
        axis.lock(t.why)
    t.rewrite([heads], lambda: (step.target, step.args, step.kwargs | {"num_heads": heads.new_size()}))
    return [(*t[q][:-1], made), *(t[x] for x in results[1:])]


@ties("multi_head_attention_forward")
def multi_head(t: Ties, q: Var, k: Var, v: Var, width: int, heads: int, *args: Any, **kwargs: Any) -> Any:
    packed, bias, bias_k, bias_v, _, _, out_weight, out_bias = args[:8]
    separate: list[Any] = [kwargs.get(f"{name}_proj_weight") for name in "qkv"]
    if (packed or separate[0]).tensor is None:
        return None
    stream, depth = t[q][-1], width // heads
    # Keys and values have to be as wide as the stream, but they may keep other channels than it does.
    own = Obstacle(t.step, "has as many channels inside as outside")
    keys, values = Axis(width, own), Axis(width, own)
    inner = joined([keys, keys, values])
    if packed:
        t.use(t[packed][0], "makes", inner)
        t.use(t[packed][1], "reads", stream, t[k][-1], t[v][-1])
    for weight, made, given in zip(separate, (keys, keys, values), (q, k, v)) if not packed else ():
        t.use(t[weight][0], "makes", made)
        t.use(t[weight][1], "reads", t[given][-1])
    t.along(inner, bias, "shifts")
    for extra, axis in ((bias_k, keys), (bias_v, values)):
        if extra is not None:
            t.use(t[extra][-1], "shifts", axis)
    t.tie(stream, project(t, values, out_weight, out_bias))
    masks = [kwargs.get(name) for name in ("key_padding_mask", "attn_mask")]
    t.lock([masks, t.step.result[1]], t.why)
    for axis in (*t[q][:-1], *t[k][:-1], *t[v][:-1]):
        axis.lock(t.why)
    heads_show = t.step.result[1] is not None and not kwargs.get("average_attn_weights", True)
    heads_stay = heads_show or (masks[1] is not None and len(t[masks[1]]) == 3)

    def new_heads(size: int) -> int:
        return heads if heads_stay or size % depth else size // depth

    factors = " or of ".join(map(str, dict.fromkeys([heads] if heads_stay else [heads, depth])))
    reason = f"(num_heads={heads}) needs a multiple of {factors}"
    t.conditions.append((stream, lambda size: size % new_heads(size) == 0, Obstacle(t.step, reason)))

    def plan(scores: Callable[[Axis], Tensor]) -> None:
        size = stream.new_size()
        if size == width or keys.is_changed:
            return
        if new_heads(size) == heads:
            plans = [best(scores(axis), size, heads) for axis in (keys, values)]
        else:
            kept = best((scores(keys) * scores(values)).view(heads, depth).sum(1), new_heads(size))[:, None]
            plans = [(kept * depth + torch.arange(depth)).masked_fill(kept == NEW, NEW).flatten()] * 2
        for axis, chosen in zip((keys.find(), values.find()), plans):
            axis.wanted, axis.plan = size, chosen

    def rescale(queries: Tensor) -> None:
        """New entries of a head's queries start at zero, and the rest make up for the layer's new scale."""
        size = keys.new_size()
        if size != width and new_heads(size) == heads:
            queries[:size] *= (size / width) ** 0.5
            queries[:size][keys.index() == NEW] = 0

    t.planners.append(plan)
    for weight in (packed or separate[0], bias):
        if weight is not None and weight.tensor is not None:
            t.weights[id(weight.tensor)].adjust = rescale
    step = t.step
    t.set(
        packed or separate[0],
        embed_dim=stream.new_size,
        kdim=t[k][-1].new_size,
        vdim=t[v][-1].new_size,
        num_heads=lambda: new_heads(stream.new_size()),
        head_dim=lambda: stream.new_size() // new_heads(stream.new_size()),
    )
    t.rewrite(
        [stream],
        lambda: (step.target, (q, k, v, stream.new_size(), new_heads(stream.new_size()), *args), kwargs),
    )
    return [t[q]]
