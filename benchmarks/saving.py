"""`save` against torch's two exporters, with a dynamic batch and length."""

import statistics
import time

from benchmarks.isolation import cold, heading, in_turns, measured, row

TOOLS = ("roundtrip", "dynamo=False", "dynamo=True")
MODELS = ("mobilenet_v3_large", "resnet18", "resnet50", "vit_b_16", "bert-base", "gpt2")


def prepared(name):
    """The model and its inputs. torch's exporters need a language model to return plain tensors."""
    from torch import nn

    from tests.models.zoo import FULL_SIZE, SWEEP

    class FirstOutput(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, ids, mask):
            return self.model(input_ids=ids, attention_mask=mask, use_cache=False)[0]

    family = (FULL_SIZE | SWEEP)[name]
    model, example = family.model(), family.inputs(2, 0)
    return (
        (FirstOutput(model).eval(), (*example.values(),))
        if isinstance(example, dict)
        else (model, (example,))
    )


def save(tool, model, inputs, path):
    import torch

    dynamic = {0: "batch"} if inputs[0].is_floating_point() else {0: "batch", 1: "length"}
    names = [f"input_{position}" for position in range(len(inputs))]
    if tool == "roundtrip":
        import roundtrip

        shapes = [[dynamic.get(axis, size) for axis, size in enumerate(x.shape)] for x in inputs]
        roundtrip.save(model, path, inputs, shapes=shapes, input_names=names)
    elif tool == "dynamo=False":
        torch.onnx.export(
            model, inputs, path, input_names=names, dynamic_axes=dict.fromkeys(names, dynamic), dynamo=False
        )
    else:
        options = {"dynamic_shapes": [dynamic] * len(inputs), "external_data": False, "verbose": False}
        torch.onnx.export(model, inputs, path, input_names=names, dynamo=True, **options)


def cost(tool, name, folder):
    model, inputs = prepared(name)
    path = folder / f"{tool}.onnx"
    path.unlink(missing_ok=True)
    return measured(lambda: save(tool, model, inputs, path))[0]


def _cold_seconds(tool, folder):
    seconds = cost(tool, "resnet50", folder).seconds
    cost(tool, "transformers/bert", folder)
    prepared("transformers/gpt2")
    return seconds


def from_cold(folder):
    """Prints the time when only the model has been imported. Returns all that each tool imports."""
    heading("ResNet-50, with the exporter's own imports", "seconds")
    imported = []
    for tool in TOOLS:
        seconds, modules = cold(_cold_seconds, tool, folder)
        row(tool, f"{seconds:.2f}")
        imported += modules
    return imported


def runtime_ratio(name, folder):
    """onnxruntime's time on our file, over its time on the faster of torch's."""
    import onnxruntime
    import torch

    from tests.models.zoo import FULL_SIZE

    example = FULL_SIZE[name].inputs(1, 0)
    inputs = [torch.ones(1, 128, dtype=torch.long)] * 2 if isinstance(example, dict) else [example]
    feeds = {f"input_{position}": x.numpy() for position, x in enumerate(inputs)}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(folder / f"{tool}.onnx", options) for tool in TOOLS]
    best = [float("inf")] * len(TOOLS)
    for at in [*range(len(TOOLS))] * 8:
        start = time.perf_counter()
        sessions[at].run(None, feeds)
        best[at] = min(best[at], time.perf_counter() - start)
    return best[0] / min(best[1:])


def report(folder, rounds):
    """Returns each model's time for us and for the faster of torch's exporters."""
    heading(
        "model", "MiB", "save, s", "extra MiB", *(f"`{tool}`" for tool in TOOLS[1:]), "time in onnxruntime"
    )
    times, against_dynamo = {}, []
    for name in MODELS:
        ours, *theirs = in_turns(cost, TOOLS, name, folder, rounds=rounds).values()
        size = (folder / "roundtrip.onnx").stat().st_size / 2**20
        cells = [f"{cost.seconds:.2f} s, {cost.seconds / ours.seconds:.1f}x" for cost in theirs]
        row(
            name,
            f"{size:.0f}",
            f"{ours.seconds:.2f}",
            f"{ours.peak:.0f}",
            *cells,
            f"{runtime_ratio(name, folder):.2f}",
        )
        times[name] = ours.seconds, min(cost.seconds for cost in theirs)
        against_dynamo.append(theirs[1].seconds / ours.seconds)
    print(f"\nGeometric mean against `dynamo=True`: {statistics.geometric_mean(against_dynamo):.0f}x")
    return times
