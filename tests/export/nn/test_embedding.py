import torch
import torch.nn.functional as F
from torch import nn

from tests.export.judge import agrees, drawn, pick
from tests.export.nn.helpers import perturbed


@drawn
def test_embedding(data):
    layer = nn.Embedding(9, 4, padding_idx=pick(data, None, 2))
    dtype, rank = pick(data, torch.int64, torch.int32), pick(data, 0, 1, 2)
    assert agrees(layer, [torch.randint(9, [n] * rank, dtype=dtype) for n in (2, 5, 1)])[7] == ["Gather"]


@drawn
def test_embedding_bag(data):
    mode, has_end = pick(data, "sum", "mean", "max"), pick(data, False, True)
    layer = perturbed(
        nn.EmbeddingBag(4, 3, mode=mode, include_last_offset=has_end, padding_idx=pick(data, None, 1))
    )
    bags = [[0, 2, 2, 7], [0, 1, 4, 5, 9, 9], [0, 1]]
    examples = [
        (torch.randint(4, [bounds[-1]]), torch.tensor(bounds if has_end else bounds[:-1])) for bounds in bags
    ]
    if pick(data, False, True):
        examples = [(torch.randint(4, [n, n + 1]), None) for n in (2, 4, 1)]
    if mode == "sum":
        examples = [(ids, offsets, torch.randn(ids.shape)) for ids, offsets in examples]
    agrees(layer, examples, since=11)


@drawn
def test_one_hot(data):
    classes = pick(data, 6, -1)
    agrees(
        lambda x: F.one_hot(x, classes),
        [torch.randint(5, [n, 2]) for n in (3, 4, 1)],
        since=11 if classes < 0 else 7,
    )
