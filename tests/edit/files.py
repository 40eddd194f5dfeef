"""Small models as torch's exporters write them."""

import io
import warnings

import onnx
import onnxruntime
import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU())
        self.blocks = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + torch.tanh(block(x)) * 0.5
        return (self.head(x.mean((2, 3))) / 2).softmax(-1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, bias):
        scores = self.query(x) @ self.key(x).transpose(1, 2) + bias
        return x + scores.softmax(-1) @ self.value(x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds, self.encoder = nn.Embedding(20, 8), nn.Embedding(2, 8), Layer()

    def forward(self, input_ids, attention_mask, token_type_ids):
        bias = (1.0 - attention_mask[:, None].float()) * -1e4
        return self.encoder(self.words(input_ids) + self.kinds(token_type_ids), bias)


class Pool(nn.Module):
    def forward(self, hidden, attention_mask):
        weights = attention_mask[..., None].to(hidden.dtype)
        return (hidden * weights).sum(1) / weights.sum(1)


def exported(model, inputs, outputs, axes, dynamo=False, opset=17):
    """`inputs` are by name. `axes` are the dynamic ones of each input."""
    options = {"input_names": list(inputs), "output_names": outputs, "dynamo": dynamo, "verbose": False}
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            program = torch.onnx.export(
                model, (*inputs.values(),), dynamic_shapes=[axes] * len(inputs), **options
            )
            proto = program.model_proto
        else:
            options |= {"dynamic_axes": dict.fromkeys(inputs, axes), "opset_version": opset}
            torch.onnx.export(model, (*inputs.values(),), file := io.BytesIO(), **options)
            proto = onnx.load_from_string(file.getvalue())
    proto.metadata_props.add(key="author", value="someone")
    return proto


def classifier(dynamo=False):
    model = Classifier().eval()
    return model, exported(model, {"image": torch.rand(2, 3, 6, 6)}, ["scores"], {0: "n"}, dynamo)


def sentences(batch=2, length=5):
    mask = (torch.arange(length) < torch.arange(2, 2 + batch)[:, None]).long()
    return {
        "input_ids": torch.randint(20, (batch, length)),
        "attention_mask": mask,
        "token_type_ids": mask * 0,
    }


def encoder():
    model = Encoder().eval()
    return model, exported(model, sentences(), ["last_hidden_state"], {0: "n", 1: "length"})


def ran(proto, inputs):
    """Each output by name, from onnxruntime."""
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    results = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return {output.name: torch.from_numpy(x) for output, x in zip(session.get_outputs(), results)}


def every_tensor(proto, inputs):
    """What onnxruntime computes under each name in a file."""
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    outputs = {output.name for output in copy.graph.output}
    for name in (name for node in copy.graph.node for name in node.output if name not in outputs):
        copy.graph.output.add(name=name)
    return ran(copy, inputs)


def names(ports):
    return [port.name for port in ports]
