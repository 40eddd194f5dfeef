import torch
import torch.nn.functional as F

from tests.export.judge import agrees, drawn, pick
from tests.export.nn.helpers import images, ints, runnable


@drawn
def test_pad(data):
    axes, mode = pick(data, 1, 2, 3), pick(data, "constant", "reflect", "replicate", "circular")
    sizes, value = ints(data, -1, 3, 2 * axes), pick(data, None, 1.5) if mode == "constant" else None

    def pad(x):
        return F.pad(x, sizes, mode, value)

    agrees(pad, runnable(pad, images(data, axes, low=pick(data, 5, 3))))


@drawn
def test_pad_by_a_dynamic_amount(data):
    mode = pick(data, "constant", "reflect", "replicate", "circular")
    examples = [torch.randn(1, 2, n) for n in (6, 8, 11)]
    agrees(lambda x: F.pad(x, (-x.shape[2] % 4, 8 - x.shape[2]), mode), examples, since=11)


@drawn
def test_shuffles(data):
    factor = pick(data, 2, 3, 1)

    def all_of_them(x):
        large = F.pixel_shuffle(x, factor)
        return large, F.pixel_unshuffle(large + 1, factor), F.channel_shuffle(x, factor)

    agrees(all_of_them, images(data, 2, channels=2 * factor**2))


@drawn
def test_unfold_and_fold(data):
    settings = ints(data, 1, 3, 2), ints(data, 1, 2, 2), ints(data, 0, 2, 2), ints(data, 1, 3, 2)

    def there_and_back(x):
        blocks = F.unfold(x, *settings)
        return blocks, F.fold(blocks, x.shape[-2:], *settings)

    examples = images(data, 2, low=5)
    agrees(there_and_back, pick(data, examples, [x[0] for x in examples]), since=11 if examples[1:] else 7)
