import numpy as np

from tests.operators.drawing import each_revision, ints
from tests.operators.layers import check_trainable, maybe, real, revised
from tests.operators.runner import run_reference


def merged(x):
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


@each_revision("Attention")
def test_attention(case):
    # onnx.reference is the judge: onnxruntime has no windows, and takes fewer shapes of mask.
    heads, length, new, old = case.pick(4, 2, 1), case.integer(1, 3), case.integer(1, 4), case.pick(0, 2)
    inputs = [real(case, 2, 4, length, 8), real(case, 2, heads, new, 8), real(case, 2, heads, new, 6)]
    settings = case.flags("is_causal") | revised(
        case,
        scale=maybe(case, 0.3),
        softcap=case.pick(0.0, 0.0, 1.5),
        qk_matmul_output_mode=case.integer(1, 3),
        left_window_size=case.integer(-1, 2),
        right_window_size=case.integer(-1, 2),
    )
    if case.pick(False, True):
        inputs, settings = list(map(merged, inputs)), settings | {"q_num_heads": 4, "kv_num_heads": heads}
    width = old + new - (case.opset >= 24 and new > 1 and case.pick(False, True))
    scores = real(case, *case.pick([], [4], [2, 1]), length, width)
    inputs.append(case.pick(None, scores, scores > 0))
    inputs += [real(case, 2, heads, old, size) if old else None for size in (8, 6)]
    if case.opset >= 24 and not old:
        inputs.append(maybe(case, ints([new, 1])))
    check_trainable(case, *inputs, outputs=case.pick(1, 3, 4), judge=run_reference, **settings)


@each_revision("RotaryEmbedding")
def test_rotary_embedding(case):
    x, width = real(case, 2, 3, 4, 8), case.pick(0, 4, 8)
    ids = maybe(case, case.random.integers(0, 9, (2, 4)))
    cos, sin = (real(case, *([2, 4] if ids is None else [9]), (width or 8) // 2) for _ in range(2))
    x, heads = case.pick((x, None), (merged(x), 3))
    check_trainable(
        case, x, cos, sin, ids, num_heads=heads, rotary_embedding_dim=width, **case.flags("interleaved")
    )


@each_revision("LinearAttention")
def test_linear_attention(case):
    rule, length = case.pick("linear", "gated", "delta", "gated_delta"), case.integer(1, 4)
    queries, keys, values = case.pick((2, 2, 0), (4, 2, 0), *[(2, 2, 4)] * (case.opset >= 29))
    heads = values or keys
    inputs = [real(case, 2, length, size) / 2 for size in (queries * 3, keys * 3, heads * 5)]
    inputs.append(maybe(case, real(case, 2, heads, 3, 5)))
    inputs.append(-abs(real(case, 2, length, heads * case.pick(1, 3))) if "gated" in rule else None)
    inputs.append(real(case, 2, length, case.pick(1, heads)) if "delta" in rule else None)
    settings = revised(
        case, q_num_heads=queries, kv_num_heads=keys, v_num_heads=values, scale=maybe(case, 0.3)
    )
    check_trainable(
        case, *inputs, outputs=len(case.schema.outputs), update_rule=rule, judge=run_reference, **settings
    )


@each_revision("GroupedMatMul")
def test_grouped_matmul(case):
    groups = case.random.integers(0, 3, (5, case.integer(1, 2)), np.int64)
    inputs = real(case, 5, 4), real(case, 3, 4, 4), groups, maybe(case, real(case, 3, 4))
    check_trainable(case, *inputs, **case.flags("transB"))
