"""A loaded model against the torch model that its file was made from."""

from benchmarks.isolation import fresh, heading, measured, row
from benchmarks.saving import prepared, save

MODELS = ("mobilenet_v3_large", "resnet50", "vit_b_16", "bert-base")


def ratios(name, tool, folder):
    """The loaded model's time over the original's, forward and for a training step, and its memory."""
    import torch

    import roundtrip

    model, inputs = prepared(name)
    save(tool, model, inputs, folder / "running.onnx")
    models = model, roundtrip.load(folder / "running.onnx")

    def kept_for_backward(model):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = model(*inputs)
        return sum(sizes.values()), output

    def ratio(step, rounds):
        times = [
            [measured(lambda model=model: step(model))[0].seconds for model in models] for _ in range(rounds)
        ]
        original, loaded = map(min, zip(*times))
        return loaded / original

    with torch.no_grad():
        forward = ratio(lambda model: model(*inputs), 7)
    training = ratio(lambda model: model.train()(*inputs).sum().backward(), 4)
    return forward, training, kept_for_backward(models[1])[0] / kept_for_backward(model)[0]


def report(folder):
    heading("model", "file by", "forward", "training step", "memory kept for backward")
    for name in MODELS:
        for tool in ("roundtrip", "dynamo=False"):
            row(name, f"`{tool}`", *(f"{ratio:.2f}" for ratio in fresh(ratios, name, tool, folder)))
