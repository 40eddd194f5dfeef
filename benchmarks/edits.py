"""How each edit's time grows with ten times the layers, on a loaded model of narrow residual blocks.

python -m benchmarks.edits [--blocks 1000] [--rounds 1]
"""

import argparse

import torch
from torch import nn

import roundtrip
from benchmarks.isolation import heading, measured, row
from roundtrip import edit

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.relu, self.second = nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.second(self.relu(self.norm(self.first(x)))).view(2, WIDTH)


class Tower(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.stem = nn.Linear(4, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(blocks)))
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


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
    "set_shapes": lambda m: edit.set_shapes(m, [("batch", 4)]),
    "fuse": edit.fuse,
    "unfuse": edit.unfuse,
}


def seconds(change, file):
    model = roundtrip.load(file, fuse=change is edit.unfuse)
    return measured(lambda: change(model))[0].seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blocks", type=int, default=1000, help="of the smaller model; each has five nodes")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    sizes = (options.blocks, 10 * options.blocks)
    files = [roundtrip.to_onnx(Tower(size).eval(), torch.randn(2, 4), shapes=[(2, 4)]) for size in sizes]
    heading("edit", *(f"{len(file.graph.node):,} nodes, s" for file in files), "growth")
    for name, change in EDITS.items():
        small, large = (min(seconds(change, file) for _ in range(options.rounds)) for file in files)
        row(name, f"{small:.3f}", f"{large:.3f}", f"{large / small:.1f}x")


if __name__ == "__main__":
    main()
