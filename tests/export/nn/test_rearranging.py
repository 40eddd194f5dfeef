import torch
import torch.nn.functional as F

from tests.export.judge import NEWEST, drawn, pick
from tests.export.nn.helpers import agrees, images, ints, runnable


@drawn(7, 11, 19, NEWEST)
def test_pad(data, opset):
    axes, mode = pick(data, 1, 2, 3), pick(data, "constant", "reflect", "replicate", "circular")
    sizes, value = ints(data, -1, 3, 2 * axes), pick(data, None, 1.5) if mode == "constant" else None

    def pad(x):
        return F.pad(x, sizes, mode, value)

    agrees(pad, runnable(pad, images(data, axes, low=pick(data, 5, 3))), opset)


@drawn(11, 19)
def test_pad_by_a_free_amount(data, opset):
    mode = pick(data, "constant", "reflect", "replicate", "circular")
    examples = [torch.randn(1, 2, n) for n in (6, 8, 11)]
    agrees(lambda x: F.pad(x, (-x.shape[2] % 4, 8 - x.shape[2]), mode), examples, opset)


@drawn(7, 11, NEWEST)
def test_shuffles(data, opset):
    factor = pick(data, 2, 3, 1)

    def all_of_them(x):
        large = F.pixel_shuffle(x, factor)
        return large, F.pixel_unshuffle(large + 1, factor), F.channel_shuffle(x, factor)

    agrees(all_of_them, images(data, 2, channels=2 * factor**2), opset)


@drawn(7, 11, 18)
def test_unfold_and_fold(data, opset):
    settings = ints(data, 1, 3, 2), ints(data, 1, 2, 2), ints(data, 0, 2, 2), ints(data, 1, 3, 2)

    def there_and_back(x):
        blocks = F.unfold(x, *settings)
        return blocks, F.fold(blocks, x.shape[-2:], *settings)

    examples = images(data, 2, low=5)[: 1 if opset < 11 else None]
    agrees(there_and_back, pick(data, examples, [x[0] for x in examples]), opset)
