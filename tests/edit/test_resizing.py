"""`resize` and `prune`."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from roundtrip import edit
from tests.edit.judging import assert_same_outputs, assert_sound, refused, run, zeroed
from tests.edit.zoo import conv, get, images, sequences, tokens, varied, vectors

# A model, a layer, and a smaller and a larger size. No norm mixes these channels.
ROUTES = [
    ("mlp", "0", 7, 15),
    ("cnn", "0", 5, 11),
    ("cnn", "4", 4, 9),
    ("resnet", "stem", 5, 10),
    ("resnet", "blocks.2.second", 7, 13),
    ("joined", "stem", 3, 9),
    ("split", "stem", 9, 15),
    ("split", "left", 6, 11),
    ("grouped", "0", 8, 20),
    ("grouped", "2", 4, 12),
    ("grouped", "5", 4, 10),
    ("mobile", "stem", 7, 14),
    ("mobile", "squeeze", 1, 6),
    ("gated", "stem", 10, 20),
    ("gated", "both", 8, 14),
    ("unet", "down", 8, 24),
    ("attention", "qkv", 24, 60),
    ("attention", "stem", 5, 9),
    ("language", "blocks.1.query", 8, 16),
    ("language", "blocks.1.key", 9, 15),
    ("vision", "encoder.layers.0.linear1", 9, 30),
    ("recurrent", "stem", 5, 9),
    ("recurrent", "lstm", 4, 8),
    ("recurrent", "gru", 3, 9),
]


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("origin", ["ours", "torch"])
@pytest.mark.parametrize(("name", "path", "size"), [route[:3] for route in ROUTES])
def test_shrinking_equals_zeroing(name, path, size, origin):
    (model, x), (old, _) = get(name, origin), get(name, origin)
    edit.resize(model, path, size)
    assert count(model) < count(old)
    assert_same_outputs(model, zeroed(old, model), x)
    assert_sound(model, x)


@pytest.mark.parametrize(("name", "path", "size"), [(*route[:2], route[3]) for route in ROUTES])
def test_growing_keeps_the_outputs_and_new_channels_learn(name, path, size):
    (model, x), (old, _) = get(name, "original"), get(name, "original")
    edit.resize(model, path, size)
    assert_same_outputs(model, old, x)
    grown = {name: p.detach().clone() for name, p in model.named_parameters() if p.ndim > 1}
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(4):
        model(torch.cat([x, x.flip(-1)])).sin().sum().backward()
        optimiser.step()
    layer = next(name for name in grown if name.startswith(f"{path}."))
    is_new = ~torch.isin(grown[layer], old.get_parameter(layer))
    # A ReLU may have silenced some.
    assert (model.get_parameter(layer) != grown[layer])[is_new].float().mean() > 0.5


def test_the_least_important_channels_go():
    model, x = get("cnn")
    with torch.no_grad():
        model[1].weight[2] = model[1].bias[2] = model[4].weight[:, 5] = 0
    old = copy.deepcopy(model)
    edit.resize(model, "0", 6)
    assert torch.equal(model[0].weight, old[0].weight[[0, 1, 3, 4, 6, 7]])
    assert_same_outputs(model, old, x)


def test_the_given_channels_stay():
    (model, _), (old, _) = get("joined"), get("joined")
    edit.resize(model, "stem", keep=[6, 1])
    assert torch.equal(model.stem.weight, old.stem.weight[[6, 1]])
    assert torch.equal(model.norm.running_var, old.norm.running_var[[6, 1, *range(8, 14), 20, 15]])


def test_given_channels_have_to_suit_the_groups():
    model, _ = get("grouped")
    with refused(model, r"(?s)groups=4.*Try keep=\[0, 4, 8, 12\]"):
        edit.resize(model, "0", keep=[0, 1, 2, 3])
    with refused(model, "distinct channels from 0 to 15"):
        edit.resize(model, "0", keep=[0, 16])


@pytest.mark.parametrize("origin", ["ours", "torch"])
@pytest.mark.parametrize(
    ("name", "size"), [("language", 7), ("vision", 12), ("vision", 20), ("two heads", 6)]
)
def test_through_norms_that_mix(name, size, origin):
    model, x = get(name, origin)
    account = edit.resize(model, "stem", size)
    assert (
        len(next(model.stem.parameters()).t() if name == "language" else next(model.stem.parameters()))
        == size
    )
    assert any("mixed" in note for note in account.notes) == (size == 20)
    assert_sound(model, x)


@pytest.mark.parametrize("origin", ["ours", "torch"])
@pytest.mark.parametrize(("name", "size"), [("vision", 32), ("vision", 48), ("two heads", 24)])
def test_growing_to_a_multiple_is_exact_through_norms(name, size, origin):
    (model, x), (old, _) = get(name, origin), get(name, origin)
    assert not any("mixed" in note for note in edit.resize(model, "stem", size).notes)
    assert_same_outputs(model, old, x)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(3):
        sum(y.sin().sum() for y in run(model, x)).backward()
        optimiser.step()
    assert len(next(model.stem.parameters()).unique(dim=0)) == size


def test_tied_weights_stay_tied():
    model, _ = get("language")
    edit.resize(model, "stem", 8)
    assert model.head.weight is model.stem.weight
    assert model.stem.embedding_dim == model.head.in_features == 8


class Scaled(nn.Module):
    """Its code works with the sizes that it finds."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(6, 8), nn.Linear(6, 8)

    def forward(self, x):
        query = self.query(x)
        return (query @ self.key(x).mT / math.sqrt(query.size(-1))).softmax(-1) @ x


class Asserting(nn.Linear):
    def forward(self, x):
        assert x.shape[-1] == 8
        return super().forward(x)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.wide, self.head = conv(3, 8), conv(8, 14), conv(14, 2)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.wide(x) + F.pad(x, (0, 0, 0, 0, 2, 4)))


class Cached(Scaled):
    def forward(self, x):
        return self.query(x) @ torch.cat([torch.empty(0), self.key(x)], -2).mT


class Bagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.head = nn.EmbeddingBag(11, 8), nn.Linear(8, 2)

    def forward(self, ids):
        x = self.bag(ids)
        return self.head(x.gather(0, x.argsort(0)))


class Mirrored(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 8)

    def forward(self, x):
        return self.encoder(x).tanh() @ self.encoder.weight


ODD = [
    (Mirrored, vectors, "encoder"),
    (Bagged, tokens, "bag"),
    (Scaled, sequences, "query"),
    (Cached, sequences, "query"),
    (Padded, images, "stem"),
    (lambda: nn.Sequential(nn.Linear(6, 8), Asserting(8, 2)), vectors, "0"),
    (lambda: nn.Sequential(nn.Linear(6, 8), nn.Unflatten(1, (4, 2)), nn.Conv1d(4, 2, 1)), vectors, "0"),
]


@pytest.mark.parametrize(("make", "inputs", "path"), ODD)
def test_users_own_code(make, inputs, path):
    old, x = varied(make()), inputs(2)
    for size in (4, 10):
        edit.resize(model := copy.deepcopy(old), path, size, example=x)
        assert_same_outputs(model, old if size == 10 else zeroed(old, model), x)
    edit.prune(model, 0.5)
    assert_sound(model, x)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.core = nn.Linear(6, 8), nn.Transformer(8, 2, 1, 1, 8, batch_first=True)

    def forward(self, x):
        return self.core(self.stem(x), self.stem(x))


def test_a_whole_stock_transformer():
    model, x = Translator().eval(), sequences(2)
    edit.resize(model, "stem", 4, example=x)
    assert type(model.core) is nn.Transformer
    assert_sound(model, x)


@pytest.mark.parametrize("origin", ["original", "torch"])
@pytest.mark.parametrize("name", ["resnet", "split", "grouped", "mobile", "unet", "attention", "recurrent"])
def test_pruning_equals_zeroing(name, origin):
    (model, x), (old, _) = get(name, origin), get(name, origin)
    edit.prune(model, 0.3)
    assert 0.4 < count(model) / count(old) < 0.7
    assert_same_outputs(model, zeroed(old, model), x)
    assert_sound(model, x)


def test_prune_skips_what_it_is_told_to():
    model, _ = get("resnet")
    edit.prune(model, 0.5, skip=["stem", "blocks.2.first"])
    assert model.stem.out_channels == 8
    assert [block.first.out_channels for block in model.blocks] == [3, 3, 6]


def test_prune_takes_whole_heads():
    model, _ = get("vision")
    edit.prune(model, 0.25)
    attention = model.encoder.layers[0].self_attn
    assert (attention.num_heads, attention.head_dim) == (3, 4)


def test_prune_keeps_the_memory_format():
    model, _ = get("resnet")
    edit.prune(model.to(memory_format=torch.channels_last), 0.3)
    assert model.blocks[0].first.weight.stride(1) == 1


def test_large_weights_shrink_like_small_ones():
    old = nn.Sequential(nn.Linear(6, 500), nn.Linear(500, 700), nn.Linear(700, 2)).double()
    edit.prune(model := copy.deepcopy(old), 0.3, example=(x := vectors(2).double()))
    squares = (old[1].weight.square().sum(1) + old[1].bias.square()) * old[2].weight.square().sum(0)
    assert torch.equal(model[1].bias, old[1].bias[squares.topk(490).indices.sort().values])
    assert_same_outputs(model, zeroed(old, model), x)
