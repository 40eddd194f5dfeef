"""Tokens a second from a decoder's files, at a context of 1,024, on one thread and by CPU time.

Every file runs in a plain onnxruntime session, with IO binding. One with GroupQueryAttention has past and
present in one buffer. The others make a new present in each step.

    python -m benchmarks.decoding [LAYERS]
"""

import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import roundtrip
from benchmarks.isolation import heading, row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, STEPS, SESSIONS, ROUNDS = 1024, 16, 4, 4


class WithTensors(torch.nn.Module):
    """torch's exporter needs the cache as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, pasts):
        cache = DynamicCache(list(zip(pasts[::2], pasts[1::2])))
        logits = self.model(input_ids=ids, attention_mask=mask, cache=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def cache_names(config):
    return [f"{at}.{part}" for at in range(config.num_hidden_layers) for part in ("key", "value")]


@torch.no_grad()
def write_files(model, folder):
    """By tool, the file and whether its past and present can be one buffer."""
    ids, mask = torch.ones(2, 3, dtype=torch.long), torch.ones(2, 8, dtype=torch.long)
    cache, names = model(mask[:, :5]).cache, cache_names(model.config)
    for target in ("onnx", "onnxruntime"):
        example = {"input_ids": ids, "attention_mask": mask, "cache": cache}
        roundtrip.save(model, folder / f"{target}.onnx", example, target=target)
    pasts, dynamic = (
        [x for layer in cache.layers for x in (layer.keys, layer.values)],
        torch.export.Dim.DYNAMIC,
    )
    torch.onnx.export(
        WithTensors(model).eval(),
        (ids, mask, pasts),
        folder / "torch.onnx",
        input_names=["input_ids", "attention_mask", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=[{0: dynamic, 1: dynamic}] * 2 + [[{0: dynamic, 2: dynamic}] * len(names)],
        verbose=False,
    )
    model.save_pretrained(folder / "checkpoint")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "checkpoint")
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    paths = ["-i", folder / "checkpoint", "-o", folder / "genai", "-c", folder / "cache"]
    subprocess.run([*builder, *paths], check=True, capture_output=True)
    return {
        "`torch.onnx.export`": (folder / "torch.onnx", False),
        "`save`": (folder / "onnx.onnx", False),
        '`save(target="onnxruntime")`': (folder / "onnxruntime.onnx", True),
        "onnxruntime-genai's builder": (folder / "genai" / "model.onnx", True),
    }


class Decoder:
    def __init__(self, config, path, shares):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.inputs = {
            x.name for x in self.session.get_inputs() + self.session.get_overridable_initializers()
        }
        shape = 1, config.num_key_value_heads, (CONTEXT + STEPS) * shares, config.head_dim
        self.empty = {name: np.zeros(shape, np.float32) for name in cache_names(config)}
        self.shares = shares

    def step(self, ids, past, cache):
        """The next token, and the cache with `ids` in it."""
        total, binding = past + ids.shape[1], self.session.io_binding()
        feeds = {
            "input_ids": ids,
            "attention_mask": np.ones((1, total), np.int64),
            "past_length": np.array(past),
        }
        feeds["position_ids"] = np.arange(past, total)[None]
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
        for name in self.inputs & feeds.keys():
            binding.bind_ortvalue_input(name, values[name])
        binding.bind_output("logits")
        for name, value in cache.items():
            binding.bind_ortvalue_input(f"past_key_values.{name}", value)
            if self.shares:
                binding.bind_ortvalue_output(f"present.{name}", value)
            else:
                binding.bind_output(f"present.{name}")
        self.session.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        return logits.numpy()[:, -1:].argmax(-1), cache if self.shares else dict(zip(cache, presents))

    def read(self, prompt):
        cache = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in self.empty.items()}
        self.start = self.step(prompt, 0, cache)

    def generate(self):
        (ids, cache), tokens = self.start, []
        for past in range(CONTEXT, CONTEXT + STEPS):
            ids, cache = self.step(ids, past, cache)
            tokens.append(ids.item())
        return tokens


def timed(call, *arguments):
    start = time.process_time()
    result = call(*arguments)
    return time.process_time() - start, result


def report(config, files):
    # Where its weights fall in memory changes a session's speed by a tenth, so each file gets several.
    decoders = [(tool, Decoder(config, *file)) for _ in range(SESSIONS) for tool, file in files.items()]
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=(1, CONTEXT))
    reading, generating, answers = defaultdict(list), defaultdict(list), set()
    for tool, decoder in decoders:
        reading[tool].append(timed(decoder.read, prompt)[0])
    for tool, decoder in decoders * ROUNDS:
        seconds, tokens = timed(decoder.generate)
        generating[tool].append(seconds)
        answers.add(tuple(tokens))
    assert len(answers) == 1, "the tokens differ"
    rates = [STEPS / statistics.median(times) for times in generating.values()]
    heading("file by", "tokens a second", "against torch's", "prompt, s")
    for tool, rate in zip(files, rates):
        row(tool, f"{rate:.0f}", f"{rate / rates[0]:.2f}x", f"{statistics.median(reading[tool]):.2f}")


def main(layers=None):
    warnings.simplefilter("ignore")
    settings = {"num_hidden_layers": int(layers)} if layers else {}
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **settings).eval()
    with tempfile.TemporaryDirectory() as folder:
        report(model.config, write_files(model, Path(folder)))


if __name__ == "__main__":
    main(*sys.argv[1:])
