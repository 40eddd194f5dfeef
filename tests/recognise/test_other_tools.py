"""peft, torch-pruning and `torch.compile` on loaded models, fused or not."""

from functools import cache

import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import roundtrip
from tests.recognise.judging import exported, perturbed, run_onnxruntime
from tests.recognise.test_nesting import Block, Language, language_file, residual_network, text

pytestmark = pytest.mark.parametrize("fuse", [False, True])


@cache
def language():
    return language_file(perturbed(Language([Block(), Block()])), dynamo=False)


@cache
def residual():
    file = exported(residual_network(), torch.randn(2, 3, 6, 6))
    # As torch's newer exporter writes it, with the number of channels.
    [flatten] = (node for node in file.graph.node if node.op_type == "Flatten")
    flatten.CopyFrom(helper.make_node("Reshape", [*flatten.input, "shape"], flatten.output, flatten.name))
    file.graph.initializer.append(helper.make_tensor("shape", TensorProto.INT64, [2], [-1, 4]))
    return file


def assert_saves(model, *inputs):
    file = roundtrip.to_onnx(model)
    [scores] = run_onnxruntime(file, {item.name: x.numpy() for item, x in zip(file.graph.input, inputs)})
    torch.testing.assert_close(torch.from_numpy(scores), model.eval()(*inputs), rtol=1e-4, atol=1e-4)


def test_lora_trains_merges_and_saves(fuse):
    import peft

    model, inputs = roundtrip.load(language(), fuse=fuse), text()
    before = model(*inputs)
    targets = ["qkv", "mlp.1.layer" if fuse else "mlp.1"]
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets))
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    assert len(trained) == 8
    adapted(*inputs).square().mean().backward()
    torch.optim.SGD(trained, 0.5).step()
    tuned = adapted(*inputs)
    assert not tuned.allclose(before, atol=1e-3)

    merged = adapted.merge_and_unload()
    torch.testing.assert_close(merged(*inputs), tuned, rtol=1e-4, atol=1e-4)
    assert_saves(merged, *inputs)


def test_torch_pruning_halves_the_channels(fuse):
    import torch_pruning as tp

    model, x = roundtrip.load(residual(), fuse=fuse), torch.randn(2, 3, 6, 6)
    importance = tp.importance.GroupMagnitudeImportance()
    tp.pruner.BasePruner(model, x, importance, pruning_ratio=0.5, ignored_layers=[model[-1]]).step()
    assert {layer.out_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)} == {2}
    assert_saves(model, x)


def test_compiling_gives_one_graph_and_the_same_gradients(fuse):
    model, inputs = roundtrip.load(language(), fuse=fuse).train(), text()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    gradients = [
        torch.autograd.grad(one(*inputs).sum(), list(model.parameters())) for one in (compiled, model)
    ]
    torch.testing.assert_close(*gradients)
