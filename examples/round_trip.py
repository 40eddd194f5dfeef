"""Save a small transformer, load it, and check it against the original and against onnxruntime."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import roundtrip


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1000, 32)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(2))
        self.head = nn.Linear(32, 3)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1))


model, tokens = Classifier().eval(), torch.randint(1000, (3, 20))
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "classifier.onnx"
    roundtrip.save(model, path, torch.randint(1000, (2, 8)))
    back = roundtrip.load(path)
    print(roundtrip.summary(back))
    print("Differences from the original:", roundtrip.compare(model, back))
    print("Equal outputs at a new size:", torch.equal(back(tokens), model(tokens)))
    print(roundtrip.verify(model, path, tokens))
