import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.export.judge import agrees, drawn, pick

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")


@drawn
def test_losses_between_tensors(data):
    how = {"reduction": pick(data, "mean", "sum", "none")}
    flag, margin, weight = pick(data, False, True), pick(data, 1.0, 0.4), pick(data, None, torch.rand(4))

    def all_of_them(x, y):
        odds, signs = y.sigmoid(), y.sign()
        return (
            F.l1_loss(x, y, weight=odds if flag else None, **how),
            F.mse_loss(x, y, weight=odds if flag else None, **how),
            F.huber_loss(x, y, delta=margin, **how),
            F.smooth_l1_loss(x, y, beta=1 - margin, **how),
            F.binary_cross_entropy(x.sigmoid(), odds, weight, **how),
            F.binary_cross_entropy_with_logits(x, odds, weight, pos_weight=weight, **how),
            F.multilabel_soft_margin_loss(x, odds, weight, **how),
            F.kl_div(x, y.relu(), log_target=flag, **how),
            F.kl_div(x, odds, reduction="batchmean"),
            F.poisson_nll_loss(x.abs(), y.relu() * 3, log_input=flag, full=True, **how),
            F.soft_margin_loss(x, signs, **how),
            F.margin_ranking_loss(x, y, signs, margin, **how),
            F.hinge_embedding_loss(x, signs, margin, **how),
            F.cosine_embedding_loss(x, y, signs[:, 0], margin - 0.8, **how),
            F.triplet_margin_loss(x, y, odds, margin, swap=flag, **how),
            F.gaussian_nll_loss(x, y, odds, full=flag, **how),
        )

    agrees(all_of_them, [(torch.randn(n, 4), torch.randn(n, 4)) for n in (3, 5, 1)], since=11)


@drawn
def test_losses_over_classes(data):
    how = {"reduction": pick(data, "mean", "sum", "none"), "weight": pick(data, None, torch.rand(4))}
    smoothing, ignored, space = pick(data, 0.0, 0.2), pick(data, -100, 1), pick(data, (), (2, 3))

    def all_of_them(x, classes):
        return (
            F.nll_loss(x, classes, ignore_index=ignored, **how),
            F.cross_entropy(x, classes, ignore_index=ignored, label_smoothing=smoothing, **how),
            F.cross_entropy(x, (x * x).softmax(1), label_smoothing=smoothing, **how),
            None if space else F.multi_margin_loss(x, classes.clamp(0), 2, **how),
        )

    choices = torch.tensor([0, 2, 3, ignored])
    examples = [(torch.randn(n, 4, *space), choices[torch.randint(4, (n, *space))]) for n in (3, 8, 1)]
    agrees(all_of_them, examples, since=11)


@drawn
def test_triplet_loss_with_a_distance_of_its_own(data):
    distance = pick(data, None, nn.CosineSimilarity())
    layer = nn.TripletMarginWithDistanceLoss(distance_function=distance, swap=pick(data, False, True))
    agrees(layer, [tuple(torch.randn(3, n, 4)) for n in (2, 5, 1)])
