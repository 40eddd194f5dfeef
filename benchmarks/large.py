"""Decoders of Llama 2's sizes in bfloat16: 7B is saved and loaded whole, and 13B is loaded by shard.

It needs 15 GiB of memory and 26 GiB of disk: python -m benchmarks.large [FOLDER]
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import roundtrip
from benchmarks.isolation import fresh, heading, measured, preload, row

SIZES = {"7B": (32, 32, 11008), "13B": (40, 40, 13824)}
RANKS = 4
IDS = torch.tensor([[1, 2, 3], [4, 5, 6]])


def decoder(size, make):
    from transformers import LlamaConfig, LlamaForCausalLM

    layers, heads, inner = SIZES[size]
    config = LlamaConfig(
        hidden_size=128 * heads, num_hidden_layers=layers, num_attention_heads=heads, intermediate_size=inner
    )
    config.use_cache = False
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    weights = {name: nn.Parameter(make(x.shape)) for name, x in model.named_parameters()}
    model.load_state_dict(weights, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()


def first_rows(model):
    local = (getattr(x, "to_local", x.detach)().detach() for x in model.parameters())
    return [x.flatten()[:8].tolist() for x in local]


def save_whole(path):
    noise = (0.02 * torch.randn(2**27 + 2**12)).bfloat16()
    model = decoder(
        "7B", lambda shape: noise[torch.randint(2**12, ()) :][: shape.numel()].view(shape).clone()
    )
    cost, _ = measured(lambda: roundtrip.save(model, path, IDS))
    with torch.no_grad():
        return cost, model(IDS[:1, :1]).logits.tolist()


def load_whole(path):
    cost, model = measured(lambda: roundtrip.load(path))
    with torch.no_grad():
        return cost, model(IDS[:1, :1]).logits.tolist()


def save_mapped(path):
    """The weights are zeros in sparse files, apart from their first numbers."""

    def mapped(shape):
        with tempfile.NamedTemporaryFile(dir=path.parent) as file:
            file.truncate(2 * shape.numel())
            weight = torch.from_file(file.name, size=shape.numel(), dtype=torch.bfloat16)
        weight[:8] = torch.randn(8)
        return weight.view(shape)

    roundtrip.save(model := decoder("13B", mapped), path, IDS, check=False)
    return first_rows(model)


def load_shard(path):
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)

    def load():
        model = roundtrip.load(path, device="meta")
        for block in (*model.model.layers, model):
            fully_shard(block)
        roundtrip.load_shards(model, path)
        return model

    cost, model = measured(load)
    return cost, first_rows(model)


def mebibytes(folder):
    return sum(file.stat().st_size for file in Path(folder).iterdir()) / 2**20


def main(parent=None):
    preload(["transformers", "torch._dynamo", "roundtrip.api.save", "roundtrip.api.load"])
    heading("step", "file, GiB", "seconds", "peak / file")
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        saving, expected = fresh(save_whole, path := Path(folder, "model.onnx"))
        loading, found = fresh(load_whole, path)
        assert found == expected
        size = mebibytes(folder)
        row(
            "save 7B, with the model itself",
            f"{size / 1024:.1f}",
            f"{saving.seconds:.0f}",
            f"{1 + saving.peak / size:.2f}",
        )
        row("load 7B", f"{size / 1024:.1f}", f"{loading.seconds:.0f}", f"{loading.peak / size:.2f}")
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        expected = fresh(save_mapped, path := Path(folder, "model.onnx"))
        loading, found = fresh(load_shard, path)
        assert found == expected
        size = mebibytes(folder)
        row(
            f"load 13B, as one of {RANKS} ranks",
            f"{size / 1024:.1f}",
            f"{loading.seconds:.0f}",
            f"{loading.peak / size:.2f}",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
