"""One file gives the tokens of greedy `generate`: in onnxruntime, and loaded, with tuples or a cache."""

import copy

import onnxruntime
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, EncoderDecoderCache

import roundtrip
from tests.models.zoo import perturbed

# Whisper takes sound of one length.
pytestmark = pytest.mark.filterwarnings("ignore:axis 2 of `input_features` is fixed")
SMALL = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
GREEDY = {"do_sample": False, "num_beams": 1, "eos_token_id": None, "pad_token_id": 0}


def ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def decoded(step, prompt, past, steps):
    tokens = new = prompt
    for _ in range(steps):
        logits, past = step(new, past, torch.ones_like(tokens))
        new = logits[:, -1:].argmax(-1)
        tokens = torch.cat([tokens, new], 1)
    return tokens.tolist()


@torch.no_grad()
def check_decoder(model, prompt, folder, steps=12, filled=3):
    cache = model(ones(2, filled)).cache
    example = {"input_ids": ones(2, 2), "cache": cache, "attention_mask": ones(2, filled + 2)}
    roundtrip.save(model, folder / "m.onnx", example)
    session, back = onnxruntime.InferenceSession(folder / "m.onnx"), roundtrip.load(folder / "m.onnx")
    names = [f"{at}.{part}" for at in range(len(cache.layers)) for part in ("key", "value")]
    assert [value.name for value in session.get_outputs()] == ["logits", *(f"present.{n}" for n in names)]
    _, heads, _, width = cache.layers[0].keys.shape
    empty = [torch.zeros(len(prompt), heads, 0, width)] * len(names)

    def in_runtime(new, past, mask):
        feeds = {f"past_key_values.{name}": x.numpy() for name, x in zip(names, past, strict=True)}
        results = session.run(None, feeds | {"input_ids": new.numpy(), "attention_mask": mask.numpy()})
        logits, *past = map(torch.from_numpy, results)
        return logits, past

    def with_tuples(new, past, mask):
        result = back(new, cache=tuple(zip(past[::2], past[1::2])), attention_mask=mask)
        return result.logits, [x for pair in result.cache for x in pair]

    def with_object(new, past, mask):
        expected = model(new, cache=copy.deepcopy(past), attention_mask=mask)
        result = back(new, cache=past, attention_mask=mask)
        assert result.cache is past
        assert past.get_seq_length() == mask.shape[1]
        torch.testing.assert_close(list(past), list(expected.cache), rtol=1e-4, atol=1e-4)
        return result.logits, past

    expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=steps, **GREEDY)
    for step, past in (
        (in_runtime, empty),
        (with_tuples, empty),
        (with_object, DynamicCache(config=model.config)),
    ):
        assert decoded(step, prompt, past, steps) == expected.tolist()
    return example


def small_decoder(kind, **settings):
    config = AutoConfig.for_model(kind, initializer_range=0.5, **SMALL, **settings)
    return perturbed(AutoModelForCausalLM.from_config(config)).eval()


@pytest.mark.parametrize(
    ("kind", "settings"), [("gpt2", {}), pytest.param("llama", LLAMA, marks=pytest.mark.slow)]
)
def test_small_random_decoders(kind, settings, tmp_path):
    check_decoder(small_decoder(kind, **settings), torch.randint(99, (3, 4)), tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings", "filled"),
    [
        ("mistral", {}, 2),
        pytest.param("gemma2", {"head_dim": 8}, 9, marks=pytest.mark.slow),
    ],
)
def test_a_decoder_goes_past_its_sliding_window(kind, settings, filled, tmp_path):
    model = small_decoder(kind, sliding_window=6, **LLAMA, **settings)
    example = check_decoder(model, torch.randint(99, (3, 4)), tmp_path, filled=filled)
    assert roundtrip.verify(model, tmp_path / "m.onnx", example).ok


@pytest.mark.download
def test_a_pretrained_decoder(tmp_path):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    check_decoder(model, torch.tensor([[464, 3139, 286, 4881, 318]]), tmp_path, steps=20)


@torch.no_grad()
def check_encoder_decoder(model, example, source, prompt, folder, steps=8):
    """The graph is a step of decoding. The first step, which runs the encoder, is a further call."""
    name, batch = model.main_input_name, len(example)
    first = {name: example, "decoder_input_ids": ones(batch, 3), "use_cache": True}
    result = model(**first)
    encoded = (result.encoder_last_hidden_state,)
    later = {
        "encoder_outputs": encoded,
        "decoder_input_ids": ones(batch, 2),
        "cache": result.cache,
        "use_cache": True,
    }
    roundtrip.save(model, folder / "m.onnx", examples=[later, first])
    session, back = onnxruntime.InferenceSession(folder / "m.onnx"), roundtrip.load(folder / "m.onnx")
    inputs = {value.name for value in session.get_inputs()}
    assert {"past_key_values.0.decoder.key", "past_key_values.0.encoder.value"} <= inputs
    outputs = [value.name for value in session.get_outputs()]

    def in_loaded(new, past, _):
        nonlocal encoded
        given = {name: source} if new is prompt else {"encoder_outputs": encoded}
        result = back(decoder_input_ids=new, cache=past, use_cache=True, **given)
        encoded = (result.encoder_last_hidden_state,)
        return result.logits, result.cache

    def in_runtime(new, past, mask):
        if new is prompt:
            logits, past = in_loaded(new, None, mask)
            sides = past._asdict().items()
            layers = [(f"{at}.{side}", layer) for side, part in sides for at, layer in enumerate(part)]
            return logits, {
                f"{n}.{field}": x.numpy() for n, layer in layers for field, x in layer._asdict().items()
            }
        feeds = {f"past_key_values.{key}": x for key, x in past.items()}
        feeds |= {"decoder_input_ids": new.numpy(), "encoder_outputs_0": encoded[0].numpy()}
        results = dict(zip(outputs, session.run(None, feeds)))
        return torch.from_numpy(results["logits"]), {key: results[f"present.{key}"] for key in past}

    # Whisper's own `generate` adds rules for language and timestamps around this one.
    model.generation_config = transformers.GenerationConfig()
    settings = {name: source, "decoder_input_ids": prompt, "decoder_start_token_id": int(prompt[0, 0])}
    expected = transformers.GenerationMixin.generate(
        model, max_new_tokens=steps, **settings, **GREEDY
    ).tolist()
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    for step, past in (in_loaded, None), (in_loaded, cache), (in_runtime, None):
        assert decoded(step, prompt, past, steps) == expected
    assert cache.get_seq_length() == prompt.shape[1] + steps - 1
    return expected


def test_a_small_t5(tmp_path):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    model = perturbed(
        transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=99, **sizes))
    ).eval()
    check_encoder_decoder(model, torch.randint(99, (2, 5)), torch.randint(99, (3, 7)), ones(3, 1), tmp_path)


@pytest.mark.slow
def test_a_small_whisper(tmp_path):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    settings = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(
        vocab_size=99, d_model=16, num_mel_bins=8, max_source_positions=10, init_std=0.5, **settings, **tokens
    )
    model = perturbed(transformers.WhisperForConditionalGeneration(config)).eval()
    check_encoder_decoder(model, torch.randn(2, 8, 20), torch.randn(3, 8, 20), ones(3, 2), tmp_path)


@pytest.mark.download
def test_t5_small_translates(tmp_path):
    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small").eval()
    tokeniser = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    source = tokeniser("translate English to German: The house is wonderful.", return_tensors="pt").input_ids
    [tokens] = check_encoder_decoder(model, ones(2, 5), source, ones(1, 1) * 0, tmp_path, steps=6)
    assert tokeniser.decode(tokens, skip_special_tokens=True) == "Das Haus ist wunderbar."


@pytest.mark.download
def test_whisper_tiny(tmp_path):
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
    # English, to be transcribed without timestamps.
    prompt, sound = torch.tensor([[50258, 50259, 50359, 50363]]), torch.randn(2, 80, 3000) / 2
    check_encoder_decoder(model, sound, sound[:1], prompt, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("mistral", {"sliding_window": 4})])
@torch.no_grad()
def test_one_file_prefills_decodes_and_gives_a_loss(kind, settings):
    model, ids = small_decoder(kind, **LLAMA, **settings), torch.randint(99, (2, 6))
    examples = [ids, {"input_ids": ids[:, :1], "cache": model(ids).cache}, {"input_ids": ids, "labels": ids}]
    proto = roundtrip.to_onnx(model, examples=examples)
    back, prompt = roundtrip.load(proto), torch.randint(1, 99, (3, 2))

    def step(new, past, _):
        result = back(new, cache=past)
        return result.logits, result.cache

    expected = model.generate(prompt, max_new_tokens=9, **GREEDY).tolist()
    for past in (None, DynamicCache(), DynamicCache(config=model.config)):
        assert decoded(step, prompt, past, 9) == expected
    torch.testing.assert_close(back(prompt, labels=prompt).loss, model(prompt, labels=prompt).loss)
    assert roundtrip.compare(model, back) == []
    assert roundtrip.to_onnx(back).SerializeToString() == proto.SerializeToString()
