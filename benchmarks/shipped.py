"""Our file against torch's two, in onnxruntime and in OpenVINO, by CPU time on one thread.

python -m benchmarks.shipped
"""

import logging
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import onnx
import onnxruntime
import torch
import torchvision
import transformers
from onnxruntime.transformers.optimizer import optimize_model

import roundtrip
from benchmarks.isolation import heading, row

WIDTH, HEADS = 256, 4
SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 2, "intermediate_size": 512}
TOOLS = ("roundtrip", "dynamo=False", "dynamo=True")


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


def text(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, vocab_size=500, use_cache=False, **SIZES, **settings)
    ids = torch.randint(0, 500, (2, 128))
    mask = (torch.arange(128) < torch.tensor([[128], [100]])).long()
    return FirstOutput(transformers.AutoModel.from_config(config)), (ids, mask)


def vit():
    return FirstOutput(transformers.ViTModel(transformers.ViTConfig(**SIZES))), (torch.randn(2, 3, 224, 224),)


# Each with the optimiser's name for its kind.
MODELS = {
    "BERT": (partial(text, "bert"), "bert"),
    "BERT, eager": (partial(text, "bert", attn_implementation="eager"), "bert"),
    "Llama": (partial(text, "llama", num_key_value_heads=2), "gpt2"),
    "ViT": (vit, "vit"),
    "ResNet-18": (lambda: (torchvision.models.resnet18(), (torch.randn(2, 3, 96, 96),)), None),
}


def export(tool, model, inputs, path, opset):
    names = ["x", "mask"][: len(inputs)]
    axes = {0: "batch"} if inputs[0].is_floating_point() else {0: "batch", 1: "length"}
    if tool == "roundtrip":
        shapes = [[axes.get(axis, size) for axis, size in enumerate(x.shape)] for x in inputs]
        roundtrip.save(model, path, inputs, shapes=shapes, input_names=names, opset=opset)
    elif tool == "dynamo=False":
        # It writes nothing newer than opset 20.
        options = {"dynamic_axes": dict.fromkeys(names, axes), "opset_version": 20}
        torch.onnx.export(model, inputs, path, input_names=names, dynamo=False, **options)
    else:
        options = {"dynamic_shapes": [axes] * len(inputs), "external_data": False, "verbose": False}
        torch.onnx.export(model, inputs, path, input_names=names, opset_version=opset, **options)


def in_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return partial(onnxruntime.InferenceSession(path, options).run, None)


def in_openvino(path):
    # The package would import its converter, which sends telemetry.
    sys.modules["openvino.tools.ovc"] = None
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    return core.compile_model(core.read_model(path), "CPU", settings).create_infer_request().infer


def checked(runtime, path, feeds, expected):
    run = runtime(path)
    torch.testing.assert_close(torch.as_tensor(run(feeds)[0]), expected, rtol=1e-3, atol=1e-3)
    return run


def ratio(runtime, paths, feeds, expected, rounds=100):
    """The time of the first file over that of the fastest other that gives the right result."""
    runs = [checked(runtime, paths[0], feeds, expected)]
    for path in paths[1:]:
        try:
            runs.append(checked(runtime, path, feeds, expected))
        except Exception as error:
            print(f"{path.name} fails {runtime.__name__}: {error!r:.200}", file=sys.stderr)
    best = [float("inf")] * len(runs)
    for at in [*range(len(runs))] * rounds:
        start = time.process_time()
        runs[at](feeds)
        best[at] = min(best[at], time.process_time() - start)
    return f"{best[0] / min(best[1:]):.2f}"


def fusions(path, kind):
    """How many Attention, EmbedLayerNorm, SkipLayerNorm and Gelu nodes onnxruntime's optimiser makes."""
    found = optimize_model(str(path), kind, HEADS, WIDTH).get_fused_operator_statistics()
    parts = ("Attention", "Embed", "Skip", "Gelu")
    return [sum(count for name, count in found.items() if part in name) for part in parts]


def report(folder):
    heading("model", "opset", "nodes", "torch's", "onnxruntime", "OpenVINO", "fusions", "the most of torch's")
    for name, (make, kind) in MODELS.items():
        torch.manual_seed(0)
        model, inputs = make()
        feeds = dict(zip(("x", "mask"), (x.numpy() for x in inputs)))
        expected = model.eval()(*inputs).detach()
        for opset in (20, 23) if name in ("BERT", "Llama", "ViT") else (20,):
            paths = [folder / f"{name}-{tool}-{opset}.onnx" for tool in TOOLS]
            for tool, path in zip(TOOLS, paths):
                export(tool, model, inputs, path, opset)
            ours, *theirs = [len(onnx.load(path).graph.node) for path in paths]
            times = [ratio(runtime, paths, feeds, expected) for runtime in (in_onnxruntime, in_openvino)]
            fused = ["", ""]
            if kind and opset == 20:
                own, *others = [fusions(path, kind) for path in paths]
                fused = [", ".join(map(str, counts)) for counts in (own, map(max, *others))]
            row(name, opset, ours, min(theirs), *times, *fused)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    onnxruntime.set_default_logger_severity(4)
    with tempfile.TemporaryDirectory() as temporary:
        report(Path(temporary))
