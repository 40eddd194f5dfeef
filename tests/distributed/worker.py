"""What each rank runs under torchrun: `worker.py FOLDER`."""

import json
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import roundtrip


def train(model, rank=0, ranks=1):
    """Each rank takes its part of the same batches. Returns its losses."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.002)
    losses = []
    for batch in torch.randn(3, 8, 65, generator=torch.Generator().manual_seed(0)):
        loss = model.train()(batch.chunk(ranks)[rank]).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def sharded(path):
    model, mesh = roundtrip.load(path, device="meta"), init_device_mesh("cpu", (dist.get_world_size(),))
    layers = list(model.children())
    # A group, a module alone, and the root for the rest.
    for part in (layers[:2], layers[2], model):
        fully_shard(part, mesh=mesh)
    return model


def peak_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def main(folder):
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    models = {"ddp": DistributedDataParallel(roundtrip.load(folder / "small.onnx"))}
    models["fsdp"] = sharded(folder / "small.onnx")
    roundtrip.load_shards(models["fsdp"], folder / "small.onnx")
    results = {name: train(model, rank, ranks) for name, model in models.items()}

    large = sharded(folder / "large.onnx")
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_bytes()
    roundtrip.load_shards(large, folder / "large.onnx")
    results["memory"] = peak_bytes() - before
    (folder / f"{rank}.json").write_text(json.dumps(results))
    for name, model in models.items():
        roundtrip.save(model, folder / f"{name}.onnx")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
