import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.export.judge import agrees, drawn, pick
from tests.export.nn.helpers import images, perturbed


@drawn
def test_batch_and_instance_norm(data):
    axes, kind = pick(data, 1, 2, 3), pick(data, "Batch", "Instance")
    settings = {name: pick(data, True, False) for name in ("affine", "track_running_stats")}
    layer = getattr(nn, f"{kind}Norm{axes}d")(2, eps=pick(data, 1e-2, 0.3), **settings)
    agrees(perturbed(layer), images(data, axes, low=2))


def test_batch_norm_stays_a_node():
    model = perturbed(nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)))
    assert agrees(model, [torch.randn(1, 2, 3, 3)])[17] == ["Conv", "BatchNormalization"]


@drawn
def test_group_norm(data):
    layer = nn.GroupNorm(pick(data, 1, 2, 3), 6, eps=1e-2, affine=pick(data, True, False))
    agrees(perturbed(layer), images(data, pick(data, 0, 1, 2), channels=6))


@drawn
def test_layer_and_rms_norm(data):
    shape, affine = pick(data, (4,), (3, 4)), pick(data, True, False)
    layer = perturbed(nn.LayerNorm(shape, 1e-3, affine, bias=pick(data, True, False)))
    rms = perturbed(nn.RMSNorm(shape, pick(data, None, 0.1), affine))
    examples = [torch.randn(n, 3, 4) for n in (2, 5, 1)]
    found = agrees(lambda x: (layer(x), rms(x), F.layer_norm(x, x.shape)), examples)
    assert "LayerNormalization" in found[17] and "RMSNormalization" in found[23]


def test_half_precision_norms_do_not_overflow():
    x = (torch.randn(2, 8) * 1000).half()
    agrees(lambda x: (F.layer_norm(x, [8]), F.rms_norm(x, [8]), F.normalize(x)), [x], since=11)


@drawn
def test_local_response_norm(data):
    layer = nn.LocalResponseNorm(pick(data, 1, 2, 3, 4, 7), 0.5, pick(data, 0.75, 1), 2)
    agrees(layer, images(data, pick(data, 2, 1, 3), channels=5))


@drawn
def test_cross_map_norm(data):
    agrees(nn.CrossMapLRN2d(pick(data, 1, 2, 3, 5, 9), 0.5, 1.5, 2), images(data, 2, channels=6), since=9)


@drawn
def test_weight_norm(data):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2), dim=pick(data, 0, 1, 2, None))
    agrees(perturbed(layer), images(data, 1, low=2))


@drawn
def test_lengths_and_distances(data):
    p, dim = pick(data, 2, 1, 0, 3.5, math.inf), pick(data, 0, 1, -1)

    def all_of_them(x, y):
        cosines = F.cosine_similarity(x, y, dim), F.cosine_similarity(x, y[0], dim)
        return (
            F.normalize(x, p, dim),
            F.normalize(x * 0),
            F.pairwise_distance(x, y, p),
            F.pdist(x, p),
            cosines,
        )

    agrees(all_of_them, [(torch.randn(n, 4), torch.randn(n, 4)) for n in (3, 5, 1)], since=9)
