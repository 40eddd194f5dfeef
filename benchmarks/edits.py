"""How the time of edits and other calls grows with ten times the layers, on a loaded model of narrow blocks.

python -m benchmarks.edits [--blocks 1000] [--rounds 1] [--only NAME ...]
"""

import argparse
import gc
import time

import torch
from torch import nn

import roundtrip
from benchmarks.isolation import heading, row
from roundtrip import edit

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.relu, self.second = nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH)
        # Keeps the sum of thousands of blocks within float16.
        self.second.weight.data *= 0.01

    def forward(self, x):
        return x + self.second(self.relu(self.norm(self.first(x)))).view(2, WIDTH)


class Tower(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.stem = nn.Linear(4, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(blocks)))
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x, gain):
        return self.head(self.blocks(self.stem(x * gain)))


def example():
    return torch.randn(2, 4), torch.ones(1)


def middle(model):
    return f"blocks.{len(model.blocks) // 2}"


EDITS = {
    "replace_head": lambda m: edit.replace_head(m, 10),
    "drop a block": lambda m: edit.drop(m, middle(m)),
    "drop every norm": lambda m: edit.drop(m, [f"blocks.{at}.norm" for at in range(len(m.blocks))]),
    "insert": lambda m: edit.insert(m, nn.Dropout(), after=middle(m)),
    "replace by type": lambda m: edit.replace(m, nn.BatchNorm1d, nn.Tanh()),
    "cut": lambda m: edit.cut(m, start="blocks.1", end=middle(m)),
    "tap every block": lambda m: edit.tap(m, [f"blocks.{at}" for at in range(len(m.blocks))]),
    "freeze": lambda m: edit.freeze(m, up_to=middle(m)),
    "unfreeze": lambda m: edit.unfreeze(m),
    "resize": lambda m: edit.resize(m, "stem", 20),
    "prune": lambda m: edit.prune(m, 0.3),
    "set_shapes": lambda m: edit.set_shapes(m, [("batch", 4), (1,)]),
    "fuse": edit.fuse,
    "unfuse": edit.unfuse,
    "prepend": lambda m: edit.prepend(m, nn.Tanh()),
    "append": lambda m: edit.append(m, nn.Softmax(-1)),
    "bind": lambda m: edit.bind(m, gain=2.0),
    "fold_norms": edit.fold_norms,
    "restore_norms": lambda m: edit.restore_norms(
        m, [example()], layers=[f"blocks.{at}.second" for at in range(len(m.blocks))]
    ),
    "trace": lambda m: roundtrip.trace(m, [example()]),
    "float16": lambda m: roundtrip.to_onnx(m, precision="float16"),
    "int8": lambda m: roundtrip.to_onnx(m, precision="int8"),
    "int8, calibrated": lambda m: roundtrip.to_onnx(m, precision="int8", calibration=[example()]),
    "int4": lambda m: roundtrip.to_onnx(m, precision="int4"),
}
NAMES = [*EDITS, "verify"]


def seconds(name, file):
    """Processor time, which other work on the machine disturbs less."""
    model = roundtrip.load(file, fuse=name == "unfuse")
    gc.collect()
    start = time.process_time()
    roundtrip.verify(model, file) if name == "verify" else EDITS[name](model)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blocks", type=int, default=1000, help="of the smaller model; each has five nodes")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    options = parser.parse_args()
    torch.set_num_threads(1)
    sizes = (options.blocks, 10 * options.blocks)
    files = [roundtrip.to_onnx(Tower(size).eval(), example(), shapes=[(2, 4), (1,)]) for size in sizes]
    heading("edit", *(f"{len(file.graph.node):,} nodes, s" for file in files), "growth")
    for name in options.only:
        small, large = (min(seconds(name, file) for _ in range(options.rounds)) for file in files)
        row(name, f"{small:.3f}", f"{large:.3f}", f"{large / small:.1f}x")


if __name__ == "__main__":
    main()
