"""`target="onnxruntime"`: the file computes what the model does, whatever the mask, in one buffer or two."""

import copy
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

import roundtrip
from roundtrip.cli import app
from roundtrip.errors import ExportError

# The heads and their width are fixed.
pytestmark = pytest.mark.filterwarnings("ignore:axis 1 of `past_key` is fixed")
slow = pytest.mark.slow
# The batch, the past and the new tokens.
SIZES = [(1, 0, 1), (2, 0, 5), (1, 6, 1), (3, 7, 1), (3, 2, 4), (2, 9, 6)]


def fused(proto):
    return [node for node in proto.graph.node if node.op_type == "GroupQueryAttention"]


def session_of(proto):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def in_one_buffer(session, feeds, pasts):
    """The outputs of a run in which each past, with NaN in its spare room, is its present too."""
    binding, length = session.io_binding(), feeds[pasts[0]].shape[2]
    room = [(0, 0), (0, 0), (0, 11), (0, 0)]
    buffers = {name: np.pad(feeds[name], room, constant_values=np.nan) for name in pasts}
    given = feeds | buffers | {"past_length": np.array(length)}
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in given.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    first, *presents = (value.name for value in session.get_outputs())
    binding.bind_output(first)
    for present, past in zip(presents, pasts, strict=True):
        binding.bind_ortvalue_output(present, values[past])
    session.run_with_iobinding(binding)
    result = binding.get_outputs()[0].numpy()
    return [result, *(buffer[:, :, : length + result.shape[1]] for buffer in buffers.values())]


def check_run(session, feeds, pasts, expected, tolerance=2e-4):
    feeds = {name: x.contiguous().numpy() for name, x in feeds.items()}
    for results in [session.run(None, feeds), *([in_one_buffer(session, feeds, pasts)] if pasts else [])]:
        found = list(map(torch.from_numpy, results))
        torch.testing.assert_close(found, list(expected), rtol=tolerance, atol=tolerance)


def paddings(batch, total):
    ones, places, rows = torch.ones(batch, total).long(), torch.arange(total), torch.arange(batch)[:, None]
    return (
        ones,
        ones * (places > 2 * rows),
        ones * (places < total - 1 - rows),
        torch.randint(2, (batch, total)),
    )


class Attention(nn.Module):
    def __init__(self, attend, width=8, groups=2):
        super().__init__()
        self.attend, self.width, self.counts = attend, width, [4, groups, groups]
        self.project = nn.Linear(6, sum(self.counts) * width)

    def forward(self, x, past_key, past_value, mask):
        heads = self.project(x).unflatten(2, (-1, self.width)).transpose(1, 2)
        query, key, value = heads.split(self.counts, 1)
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
        return self.attend(query, key, value, mask).transpose(1, 2).flatten(2), key, value

    def example(self, batch=2, past=5, count=3):
        key, value = torch.randn(2, batch, self.counts[1], past, self.width)
        mask = torch.ones(batch, 1, count, past + count, dtype=torch.bool).tril(past)
        return {
            "x": torch.randn(batch, count, 6),
            "past_key": key.clone(),
            "past_value": value.clone(),
            "mask": mask,
        }


def grouped(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


def spelt_out(query, key, value, mask):
    key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
    return (query @ key.mT / math.sqrt(8)).masked_fill(~mask, -1e9).softmax(-1) @ value


def unmasked(query, key, value, mask):
    return grouped(query, key, value, None)


def sloped(query, key, value, mask):
    slopes = torch.arange(1, 5)[:, None, None] * torch.arange(key.shape[2]) / 7
    return grouped(query, key, value, torch.where(mask, slopes, -math.inf))


def tiled(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key.repeat(1, 2, 1, 1), value.repeat(1, 2, 1, 1), mask)


def from_the_first_key(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


@torch.no_grad()
def check_masks(model, proto, pasts=("past_key", "past_value")):
    session = session_of(proto)
    for sizes in SIZES:
        feeds = model.example(*sizes)
        causal = feeds["mask"]
        padded = [
            causal & padding[:, None, None].bool() for padding in paddings(len(causal), causal.shape[3])
        ]
        for mask in *padded, torch.ones_like(causal), torch.rand(causal.shape) < 0.5:
            check_run(session, feeds | {"mask": mask}, pasts, model(**feeds | {"mask": mask}))


@pytest.mark.parametrize(
    ("attend", "opset"),
    [
        (grouped, None),
        (spelt_out, None),
        *(pytest.param(attend, None, marks=slow) for attend in (unmasked, sloped, from_the_first_key)),
        *(pytest.param(attend, opset, marks=slow) for attend in (grouped, spelt_out) for opset in (13, 23)),
    ],
)
def test_any_mask_gives_the_models_result(attend, opset):
    model = Attention(attend).eval()
    proto = roundtrip.to_onnx(model, model.example(), opset=opset, target="onnxruntime", check=False)
    onnx.checker.check_model(proto, full_check=True)
    assert len(fused(proto)) == 1
    check_masks(model, proto)


@slow
@pytest.mark.parametrize(("attend", "width"), [(tiled, 8), (grouped, 4)])
def test_what_the_operator_cannot_take_stays_as_it_is(attend, width):
    model = Attention(attend, width).eval()
    proto = roundtrip.to_onnx(model, model.example(), target="onnxruntime")
    assert proto.graph == roundtrip.to_onnx(model, model.example()).graph
    check_masks(model, proto, ())


@slow
@torch.no_grad()
def test_fixed_sizes():
    model = Attention(grouped).eval()
    example = model.example()
    shapes = {name: tuple(x.shape) for name, x in example.items()}
    proto = roundtrip.to_onnx(model, example, shapes=shapes, target="onnxruntime")
    assert fused(proto)
    check_run(session_of(proto), example, (), model(**example))


@torch.no_grad()
def test_a_query_that_its_rotation_broadcasts():
    def attend(query, key, value, mask):
        shared, angles = query[:1, :, :1], torch.cat([query[:, :1, :, :4]] * 2, -1)
        turned = torch.cat([-shared[..., 4:], shared[..., :4]], -1)
        return grouped(shared * angles.cos() + turned * angles.sin(), key, value, mask)

    model = Attention(attend).eval()
    example = model.example()
    shapes = {name: tuple(x.shape) for name, x in example.items()}
    proto = roundtrip.to_onnx(model, example, shapes=shapes, target="onnxruntime", check=False)
    assert fused(proto)
    check_run(session_of(proto), example, (), model(**example))


@slow
def test_an_empty_batch_is_an_error_and_no_crash():
    model = Attention(grouped).eval()
    session = session_of(roundtrip.to_onnx(model, model.example(), target="onnxruntime"))
    with pytest.raises(Exception, match="Gather"):
        session.run(None, {name: x.numpy() for name, x in model.example(batch=0).items()})


def test_a_loaded_model_keeps_its_target():
    model = Attention(grouped).eval()
    proto = roundtrip.to_onnx(model, model.example(), target="onnxruntime", check=False)
    back = roundtrip.load(proto)
    assert roundtrip.compare(model, back) == []
    assert roundtrip.to_onnx(back, check=False).SerializeToString() == proto.SerializeToString()
    assert not fused(roundtrip.to_onnx(back, target="onnx", check=False))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"target": "tensorrt"}, "`target` is 'tensorrt'"),
        ({"target": "onnxruntime", "opset": 11}, "opset 13"),
    ],
)
def test_bad_requests_are_refused(options, reason):
    with pytest.raises(ExportError, match=reason):
        roundtrip.to_onnx(nn.ReLU(), torch.ones(2), **options)


@slow
def test_the_command_sets_the_target(tmp_path):
    model, paths = Attention(grouped).eval(), [str(tmp_path / name) for name in ("a.onnx", "b.onnx")]
    roundtrip.save(model, paths[0], model.example())
    result = CliRunner().invoke(app, ["edit", *paths, "--target", "onnxruntime"])
    assert result.exit_code == 0, result.output
    assert fused(onnx.load(paths[1]))
    check_masks(model, onnx.load(paths[1]))


@torch.no_grad()
def decoder(kind, **settings):
    sizes = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 32, "initializer_range": 0.2, "pad_token_id": 0}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | settings)).eval()
    ids = torch.randint(50, (2, 3))
    return model, {"input_ids": ids, "attention_mask": torch.ones(2, 6).long(), "cache": model(ids).cache}


@torch.no_grad()
def check_decoder(model, proto, tolerance=2e-4):
    """`model` is a loaded one, which takes any tensors as its past."""
    session, (first, *_) = session_of(proto), model.parameters()
    pasts = [value.name for value in session.get_inputs() if value.name.startswith("past_key_values")]
    _, heads, _, width = next(value.shape for value in session.get_inputs() if value.name in pasts)
    for batch, past, count in SIZES:
        tensors = torch.randn(len(pasts), batch, heads, past, width, dtype=first.dtype)
        for mask in paddings(batch, past + count):
            feeds = {"input_ids": torch.randint(50, (batch, count)), "attention_mask": mask}
            if any(value.name == "position_ids" for value in session.get_inputs()):
                feeds["position_ids"] = torch.randint(20, (batch, count))
            result = model(**feeds, cache=tuple(zip(tensors[::2], tensors[1::2])))
            expected = [result.logits, *(x for pair in result.cache for x in pair)]
            check_run(session, feeds | dict(zip(pasts, tensors)), pasts, expected, tolerance)


@slow
@pytest.mark.parametrize(
    ("kind", "settings", "opset"),
    [
        ("llama", {}, None),
        ("llama", {"num_key_value_heads": 1}, 23),
        ("llama", {"attn_implementation": "eager"}, None),
        ("qwen2", {}, None),
        ("qwen3", {"head_dim": 8}, None),
        ("mistral", {"sliding_window": 4}, None),
        (
            "gemma2",
            {
                "sliding_window": 4,
                "head_dim": 8,
                "attn_implementation": "eager",
                "attn_logit_softcapping": 0.5,
            },
            None,
        ),
        ("gpt2", {}, None),
    ],
)
def test_decoders(kind, settings, opset):
    model, example = decoder(kind, **settings)
    if kind in ("gpt2", "qwen2"):
        example["position_ids"] = torch.arange(3, 6).repeat(2, 1)
    proto = roundtrip.to_onnx(model, copy.deepcopy(example), opset=opset, target="onnxruntime")
    assert len(fused(proto)) == 2
    settings_found = {item.name: item.i for item in fused(proto)[0].attribute}
    assert settings_found.get("local_window_size") == settings.get("sliding_window")
    # No rotation is left spelt out.
    assert not any(node.op_type == "Neg" for node in proto.graph.node)
    back = roundtrip.load(proto)
    assert roundtrip.compare(model, back) == []
    assert roundtrip.verify(model, proto, example).ok
    assert roundtrip.to_onnx(back).SerializeToString() == proto.SerializeToString()
    check_decoder(back, proto)


@slow
def test_a_decoder_without_a_mask():
    model, example = decoder("llama")
    del example["attention_mask"]
    proto = roundtrip.to_onnx(model, example, target="onnxruntime")
    assert len(fused(proto)) == 2
    for count in (1, 4):
        assert roundtrip.verify(model, proto, example | {"input_ids": torch.randint(50, (2, count))}).ok


@slow
def test_plain_masks_take_the_operators_result():
    model, example = decoder("mistral", sliding_window=4)
    proto = roundtrip.to_onnx(model, example, target="onnxruntime", check=False)
    tests = sorted({node.input[0] for node in proto.graph.node if node.op_type == "If"})
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tests)
    session = session_of(proto)
    for batch, past, count in SIZES:
        feeds = {x.name: np.ones((batch, 2, past, 16), np.float32) for x in session.get_inputs()}
        feeds["input_ids"] = np.ones((batch, count), np.int64)
        feeds["attention_mask"] = np.ones((batch, past + count), np.int64)
        feeds["attention_mask"][0, :past] = 0
        assert tests and all(session.run(tests, feeds))


@slow
@pytest.mark.parametrize("precision", ["float16", "int8", "int4"])
def test_a_smaller_copy_computes_what_it_does_without_the_target(precision):
    model, example = decoder("llama", num_hidden_layers=1)
    plain, proto = (
        roundtrip.to_onnx(model, example, precision=precision, target=x) for x in ("onnx", "onnxruntime")
    )
    assert fused(proto)
    pasts = {f"past_key_values.0.{part}": torch.randn(2, 2, 3, 16) for part in ("key", "value")}
    feeds = pasts | {"input_ids": example["input_ids"], "attention_mask": example["attention_mask"]}
    expected = session_of(plain).run(None, {name: x.numpy() for name, x in feeds.items()})
    check_run(session_of(proto), feeds, list(pasts), [torch.from_numpy(x) for x in expected], 2e-2)
    arguments = feeds["input_ids"], feeds["attention_mask"], *pasts.values()
    found, wanted = (roundtrip.load(x)(*arguments) for x in (proto, plain))
    torch.testing.assert_close(found, wanted, rtol=2e-2, atol=2e-2)
