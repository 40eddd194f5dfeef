"""BatchNorm that an exporter has folded away comes back, and goes again."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import roundtrip
from roundtrip import edit
from tests.edit.judging import assert_same_outputs, assert_sound, refused, unchanged


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False), nn.BatchNorm2d(4)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 2, 1), nn.ReLU(), nn.Conv2d(2, 4, 1))
        self.shortcut = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y * self.gate(y).sigmoid() + self.shortcut(x)).relu()


def with_statistics(model):
    for norm in model.modules():
        if hasattr(norm, "running_var"):
            for tensor in filter(lambda x: x is not None, (norm.weight, norm.bias, *[*norm.buffers()][:2])):
                tensor.data.uniform_(0.3, 2)
    return model.eval()


def network():
    stem = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU())
    return with_statistics(nn.Sequential(stem, Block(), nn.Conv2d(4, 5, 1)))


def images(count=4):
    return torch.randn(count, 3, 8, 8)


def exported(model, **options):
    file, axes = io.BytesIO(), {"x": {0: "batch"}}
    torch.onnx.export(model, (images(),), file, dynamo=False, input_names=["x"], dynamic_axes=axes)
    return roundtrip.load(file.getvalue(), **options)


def norms_of(model):
    return [path for path, module in model.named_modules() if isinstance(module, nn.BatchNorm2d)]


@pytest.mark.parametrize("fuse", [False, True])
def test_the_norms_come_back_where_they_were_and_fold_again(fuse):
    original, x = network(), images(12)
    model = exported(original, fuse=fuse)
    before = copy.deepcopy(model.state_dict())
    assert sum(row.has_folded_norm for row in roundtrip.summary(model).rows) == 4
    with unchanged(model):
        assert "norms restored: 4" in edit.restore_norms(model, [x], dry_run=True).notes
    edit.restore_norms(model, DataLoader(TensorDataset(x, torch.zeros(12)), batch_size=5))
    assert [path.removesuffix(".layer") for path in norms_of(model)] == norms_of(original)
    assert "restore_norms" not in str(roundtrip.summary(model))
    assert_same_outputs(model, original, images())
    # The statistics are those of all the batches, so train mode gives the same on them.
    assert_same_outputs(copy.deepcopy(model).train(), original, x)
    sizes = model[1].conv2.weight.square().mean((1, 2, 3)).sqrt()
    assert 0.1 < sizes.max() / 2 < sizes.min()
    assert_sound(model, images())
    edit.fold_norms(model.eval())
    torch.testing.assert_close(model.state_dict(), before)


def test_the_names_in_the_file_follow():
    model, x = exported(network()), images()
    wanted = copy.deepcopy(model)
    edit.cut(wanted, end="/1/conv2/Conv_output_0")
    for change in (lambda: edit.restore_norms(model, x), lambda: edit.fold_norms(model)):
        change()
        edit.cut(part := copy.deepcopy(model), end="/1/conv2/Conv_output_0")
        assert_same_outputs(part, wanted, x)


def test_frozen_layers_stay_frozen():
    model, x = exported(network()), images()
    edit.freeze(model, "0")
    edit.restore_norms(model, [x])
    norm = model.train().get_submodule(norms_of(model)[0])
    assert not norm.training and not norm.weight.requires_grad and model[1].bn2.training
    edit.fold_norms(model)
    assert not norms_of(model) and not any(p.requires_grad for p in model[0].parameters())


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (nn.ConvTranspose1d(4, 6, 3, groups=2), nn.BatchNorm1d(6), (5, 4, 3)),
        (nn.Conv3d(4, 6, 1, bias=False), nn.BatchNorm3d(6, affine=False), (5, 4, 2, 2, 2)),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (5, 4)),
    ],
)
def test_each_kind_of_layer(layer, norm, shape):
    original, x = with_statistics(nn.Sequential(layer, norm, nn.Tanh())), torch.randn(shape)
    layer.weight.data[:2] = 0
    edit.fold_norms(model := copy.deepcopy(original), example=x)
    assert type(model[1]) is nn.Identity
    assert_same_outputs(model, original, x)
    edit.restore_norms(model, [x], layers="0")
    assert type(model[1]) is type(norm)
    assert_same_outputs(model, original, torch.randn(shape))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(4, 4, 1) for _ in range(5))
        self.norms = nn.ModuleList(nn.BatchNorm1d(4, track_running_stats=at != 2) for at in range(5))
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        read_twice = self.layers[0](x)
        x = self.norms[0](read_twice) + read_twice
        x = self.norms[1](self.layers[1](x)) + self.layers[1].weight.sum()
        x = self.norms[2](self.layers[2](x))
        x = self.norms[3](self.layers[3](x)) + self.norms[3](self.layers[4](x))
        return self.norms[4](self.linear(x))


def test_a_norm_stays_where_folding_would_be_wrong():
    model, x = Awkward().eval(), torch.randn(2, 4, 4)
    with torch.no_grad():
        model.train()(x)
    original = copy.deepcopy(model.eval())
    assert "norms folded: 0" in edit.fold_norms(model, example=x).notes
    assert_same_outputs(model, original, x)


def test_convolutions_before_another_norm_get_none():
    patches = [nn.Conv2d(3, 4, 2, 2), nn.Flatten(2), nn.LayerNorm(16), nn.Unflatten(2, (4, 4))]
    model = nn.Sequential(*patches, nn.Conv2d(4, 4, 1), nn.ReLU(), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1))
    assert "norms restored: 0" in edit.restore_norms(model, [images()]).notes


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "no batch"),
        ([images(), torch.ones(2, 5)], {}, "fails on batch 1"),
        ([images() * torch.nan], {}, "NaN"),
        ([images()], {"layers": "1.gate"}, "takes no BatchNorm"),
    ],
)
def test_refusals(batches, options, message):
    model = network()
    edit.fold_norms(model, example=images())
    with refused(model, message):
        edit.restore_norms(model, batches, **options)


def trainable(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def test_biases_that_train_alone_go_on_training():
    model = exported(network())
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name.endswith("bias")
    before = trainable(model)
    edit.restore_norms(model, [images()])
    assert len(trainable(model)) == len(before) and "1.bn2.bias" in trainable(model)
    edit.fold_norms(model)
    assert trainable(model) == before


class Blur(nn.Module):
    def __init__(self):
        super().__init__()
        taps = torch.tensor([1.0, 2, 1])
        self.register_buffer("taps", (taps[:, None] * taps / 16).repeat(3, 1, 1, 1))

    def forward(self, x):
        return torch.conv2d(x, self.taps, torch.zeros(3), groups=3)


@pytest.mark.parametrize("had_norm", [False, True])
def test_a_constant_filter_stays_one(had_norm):
    layers = Blur(), nn.BatchNorm2d(3) if had_norm else nn.Identity(), nn.ReLU(), nn.Conv2d(3, 2, 1)
    model, x = exported(original := with_statistics(nn.Sequential(*layers))), images()
    edit.restore_norms(model, [x])
    assert [p.shape for p in model.parameters() if p.requires_grad] == [
        p.shape for p in original.parameters()
    ]
    edit.fold_norms(model)
    assert_same_outputs(model, original, x)
    assert (3, 1, 3, 3) not in [parameter.shape for parameter in model.parameters()]


def test_tied_filters_stay_tied():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 3, 3), nn.ReLU(), nn.Conv2d(3, 2, 1)
    model = nn.Sequential(*layers).eval()
    model[2].weight = model[0].weight
    assert "norms restored: 0" in edit.restore_norms(model, [images()]).notes
    assert "norms folded: 0" in edit.fold_norms(model).notes
    assert model[2].weight is model[0].weight


class NormAnd(nn.BatchNorm2d):
    def __init__(self, step):
        super().__init__(4, eps=0.1)
        self.step, self.act = step, nn.PReLU(4)

    def forward(self, x):
        return self.step(self, super().forward, x)


@pytest.mark.parametrize(
    ("step", "folds"),
    [
        (lambda self, norm, x: self.act(norm(x)) * 2, True),
        (lambda self, norm, x: norm(self.act(x)), False),
        (lambda self, norm, x: norm(x) + x, False),
        (lambda self, norm, x: norm(x) * self.weight[0], False),
        (lambda self, norm, x: nn.functional.batch_norm(x, self.running_mean, self.running_var), False),
    ],
)
def test_of_a_subclass_only_the_norm_goes(step, folds):
    original, x = with_statistics(nn.Sequential(nn.Conv2d(3, 4, 1), NormAnd(step))), images()
    edit.fold_norms(model := copy.deepcopy(original), example=x)
    assert bool(norms_of(model)) != folds and "1.act.weight" in model.state_dict()
    assert_same_outputs(model, original, x)
    assert_same_outputs(roundtrip.load(roundtrip.to_onnx(model)), original, x)


def test_a_layer_is_known_by_its_base_class_and_not_by_its_name():
    class Conv2d(nn.Sequential):
        pass

    class Pointwise(nn.Conv2d):
        pass

    model = with_statistics(nn.Sequential(Conv2d(Pointwise(3, 4, 1), nn.BatchNorm2d(4)), nn.Conv2d(4, 2, 1)))
    expected = model(x := torch.randn(2, 3, 5, 5))
    assert "Pointwise" in str(roundtrip.summary(model, x))
    assert "norms folded: 1" in edit.fold_norms(model, example=x).notes
    torch.testing.assert_close(model(x), expected)


def test_the_first_batch_gives_the_sizes_where_none_can_be_guessed():
    class Patches(nn.Sequential):
        def forward(self, x):
            return super().forward(x.reshape(-1, 3, 13, 11))

    file, x = io.BytesIO(), torch.randn(4, 3, 11, 13)
    original = with_statistics(Patches(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1)))
    torch.onnx.export(original, (x,), file, dynamo=False, input_names=["x"], dynamic_axes={"x": [0, 2, 3]})
    model = roundtrip.load(file.getvalue())
    with pytest.raises(roundtrip.RoundtripError, match="Pass `example=`"):
        edit.fold_norms(model)
    edit.restore_norms(model, [x])
    assert len(norms_of(model)) == 1
    torch.testing.assert_close(model(x), original(x))
