"""Ways of writing a `forward` that are common in research code."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import roundtrip
from roundtrip.errors import CallError, ExportError


class Model(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code, self.gru, self.chosen = code, nn.GRU(1, 2), nn.Parameter(torch.tensor([0.0, 1.0]))
        self.unregistered = [nn.BatchNorm1d(1), nn.BatchNorm1d(1)]

    def forward(self, x):
        return self.code(self, x)


def saved(code, x):
    model = Model(code).eval()
    data = roundtrip.to_onnx(model, x).SerializeToString()
    return model, roundtrip.load(data), data


def in_runtime(data, x):
    return torch.from_numpy(onnxruntime.InferenceSession(data).run(None, {"x": x.numpy()})[0])


def diagonal_doubled(m, x):
    rows, y = list(range(x.size(0))), x.clone()
    y[rows, :, rows] = 2 * x[rows, :, rows]
    return y if type([]) is list and isinstance(rows, list) else None


Long = torch.LongTensor


def through_aliases(m, x):
    Float = torch.cuda.FloatTensor if x.is_cuda else torch.FloatTensor
    boxes = Float(x[..., :2].shape)
    boxes[...] = x[..., :2] + torch.arange(2).type(Float)
    return boxes * isinstance(x, Float) * (Float == torch.FloatTensor) + Long(x.size(0), 1, 2).fill_(3)


def grid(m, x):
    lines = np.meshgrid(np.linspace(-1, 1, x.size(2)), np.linspace(0.1, x.size(1), x.size(1), endpoint=False))
    return torch.from_numpy(np.stack(lines, axis=-1))


IDIOMS = {
    "range as an index": lambda m, x: x[range(len(x)), x[:, :, 0].argmax(1)],
    "list of a range": diagonal_doubled,
    "tensor of a range": lambda m, x: x[torch.LongTensor(range(1, len(x)))] * torch.tensor(range(x.size(2))),
    "elements of a shape": lambda m, x: x.view(-1, x.shape[1:].numel()) / torch.Size([*x.shape]).numel(),
    "sizes in a message": lambda m, x: (ValueError("%d by %.1f" % x.shape[1:]), x + 1)[1],  # noqa: UP031
    "numpy grid": grid,
    "numpy arithmetic": lambda m, x: torch.from_numpy(
        3 / (np.arange(x.size(1))[:, None] + 1) - np.linspace(0, 1, x.size(2)).reshape(1, -1) * x.size(0)
    ),
    "repeated list": lambda m, x: torch.cat(len(x) * [x[:1]]) + torch.stack([x[:, 0]] * x.size(1), dim=-2),
    "typed constructor": lambda m, x: x + torch.FloatTensor(x.size(0), 1, x.size(2)).fill_(2),
    "constructor of a size": lambda m, x: x * torch.Tensor(x.size()).fill_(isinstance(x, torch.Tensor)),
    "constructor under another name": through_aliases,
    "list of sizes": lambda m, x: torch.LongTensor([x.size(0), x.size(2)]),
    "list of tensors": lambda m, x: torch.Tensor([x.max(), 1]) + torch.tensor([x.min(), x.max()]),
    "accumulator": lambda m, x: torch.FloatTensor([1]).add_(x.max()),
    "resize": lambda m, x: x.data.new().resize_as_(x).fill_(3) + x.clone().resize_(*x.shape),
    "init": lambda m, x: x + nn.init.constant_(torch.empty(x.size(2)), 2),
    "numpy mask": lambda m, x: torch.from_numpy(np.triu(np.ones(x.shape[1:]), k=1).astype("uint8")),
    "numpy range": lambda m, x: x + torch.tensor(np.arange(x.size(2)), dtype=x.dtype),
    "through numpy": lambda m, x: torch.from_numpy(x.detach().cpu().numpy()) + torch.Tensor(x.data.numpy()),
    "numpy on a setting": lambda m, x: x[:, np.nonzero(m.chosen.data.cpu().numpy())[0]],
    "list of lengths": lambda m, x: m.gru(
        pack_padded_sequence(x[..., :1], torch.ones_like(x[:, 0, 0]).long().tolist(), batch_first=True)
    )[1],
    "pool one axis": lambda m, x: F.avg_pool2d(x, (x.size(1), 1)),
    "pool into halves": lambda m, x: F.max_pool2d(x, (x.size(1) // 2, x.size(2) // 2)),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_keeps_all_axes_dynamic(name):
    model, back, data = saved(IDIOMS[name], torch.rand(2, 4, 6))
    x = torch.rand(3, 7, 5)
    assert torch.equal(back(x), model(x))
    torch.testing.assert_close(in_runtime(data, x), model(x))


def test_a_layer_that_is_made_in_each_call_draws_the_same_weights():
    model, back, _ = saved(lambda m, x: nn.Linear(3, 2)(x), x := torch.rand(2, 3))
    results = [(torch.manual_seed(0), each(x))[1] for each in (model, back)]
    assert torch.equal(*results)


def test_norms_in_a_plain_list_keep_their_own_statistics():
    def code(m, x):
        return m.unregistered[1](m.unregistered[0](x) * 3 + 1)

    model, back, data = saved(code, x := torch.rand(4, 1))
    assert roundtrip.to_onnx(back).SerializeToString() == data
    assert torch.equal(back(x), model(x))
    kept = [tensor.tolist() for tensor in vars(back).values() if isinstance(tensor, torch.Tensor)]
    assert all(norm.running_mean.tolist() in kept for norm in model.unregistered)


def test_a_weight_that_numpy_reads_has_to_stay_as_it_is():
    _, back, _ = saved(IDIOMS["numpy on a setting"], x := torch.rand(2, 4, 6))
    back.chosen.data.fill_(1)
    with pytest.raises(CallError):
        back(x)
    with pytest.raises(ExportError, match="values out of torch"):
        saved(lambda m, x: x * m.chosen.sum() * float(m.chosen.data.numpy().sum()), x)


def test_arithmetic_in_numpy_is_refused():
    with pytest.raises(ExportError, match="values out of torch"):
        saved(lambda m, x: torch.from_numpy(x.detach().numpy() * 2), torch.rand(3))
    with pytest.raises(ExportError, match="values out of torch"):
        saved(lambda m, x: (x, x.detach().numpy()), torch.rand(3))


def test_axes_that_broadcasting_ties_are_each_read_for_themselves():
    _, _, data = saved(
        code := lambda m, x: x + torch.arange(x.size(1)).repeat(x.size(0), 1), torch.rand(3, 3, 3)
    )
    torch.testing.assert_close(in_runtime(data, x := torch.rand(1, 3, 3)), code(None, x))
