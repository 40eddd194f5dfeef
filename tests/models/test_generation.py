"""A decoder saved with its key-value cache generates the same tokens in onnxruntime, and once loaded."""

import onnxruntime
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import roundtrip
from tests.models.zoo import perturbed

pytestmark = pytest.mark.filterwarnings("ignore:axis . of `cache_0_0` is fixed")
SMALL = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def check_generation(model, prompt, folder, steps=12):
    with torch.no_grad():
        cache = model(torch.ones(2, 3, dtype=torch.long)).cache
    example = {
        "input_ids": torch.ones(2, 2).long(),
        "cache": cache,
        "attention_mask": torch.ones(2, 5).long(),
    }
    roundtrip.save(model, folder / "m.onnx", example)
    session, back = onnxruntime.InferenceSession(folder / "m.onnx"), roundtrip.load(folder / "m.onnx")
    names = [
        "input_ids",
        *(value.name for value in session.get_inputs() if "cache" in value.name),
        "attention_mask",
    ]
    empty = [
        x.new_zeros(len(prompt), x.shape[1], 0, x.shape[3]) for c in cache.layers for x in (c.keys, c.values)
    ]

    def in_runtime(new, past, mask):
        feeds = {name: x.numpy() for name, x in zip(names, [new, *past, mask], strict=True)}
        logits, *past = map(torch.from_numpy, session.run(None, feeds))
        return logits, past

    def in_loaded(new, past, mask):
        result = back(new, cache=tuple(zip(past[::2], past[1::2])), attention_mask=mask)
        return result.logits, [x.detach() for pair in result.cache for x in pair]

    settings = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
    for step in (in_runtime, in_loaded):
        tokens, new, past = prompt, prompt, empty
        for _ in range(steps):
            logits, past = step(new, past, torch.ones_like(tokens))
            new = logits[:, -1:].argmax(-1)
            tokens = torch.cat([tokens, new], 1)
        assert tokens.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("kind", "settings"), [("gpt2", {}), ("llama", {"intermediate_size": 48, "num_key_value_heads": 2})]
)
def test_small_random_decoders(kind, settings, tmp_path):
    config = AutoConfig.for_model(kind, initializer_range=0.5, **SMALL, **settings)
    check_generation(
        perturbed(AutoModelForCausalLM.from_config(config)).eval(), torch.randint(99, (3, 4)), tmp_path
    )


@pytest.mark.download
def test_a_pretrained_decoder(tmp_path):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    check_generation(model, torch.tensor([[464, 3139, 286, 4881, 318]]), tmp_path, steps=20)
