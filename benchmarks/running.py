"""A loaded model against the torch model that its file was made from."""

from functools import partial

from benchmarks.isolation import best_in_turns, fresh, heading, row
from benchmarks.saving import prepared, save

MODELS = ("mobilenet_v3_large", "resnet50", "vit_b_16", "bert-base")


def ratios(name, tool, folder):
    """The loaded model's time and peak memory over the original's, forward and for a training step."""
    import torch

    import roundtrip
    from benchmarks.activations import peak_bytes

    model, inputs = prepared(name)
    save(tool, model, inputs, folder / "running.onnx")
    models = model, roundtrip.load(folder / "running.onnx")

    def compared(step, rounds):
        steps = [partial(step, model) for model in models]
        times, sizes = best_in_turns(steps, rounds), list(map(peak_bytes, steps))
        return times[1] / times[0], sizes[1] / sizes[0]

    def train(model):
        model.train()(*inputs).sum().backward()
        model.zero_grad()

    with torch.no_grad():
        forward = compared(lambda model: model(*inputs), 15)
    return *forward, *compared(train, 7)


def report(folder):
    heading("model", "file by", "forward", "its memory", "training step", "its memory")
    for name in MODELS:
        for tool in ("roundtrip", "dynamo=False"):
            row(name, f"`{tool}`", *(f"{ratio:.2f}" for ratio in fresh(ratios, name, tool, folder)))
