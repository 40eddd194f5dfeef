"""Drawn networks whose channels are joined, split and regrouped in many ways, and mixed by no norm."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.edit.zoo import varied

SIDE = 2


class Step(nn.Module):
    def __init__(self, formula, *layers):
        super().__init__()
        self.formula, self.layers = formula, nn.ModuleList(layers)

    def forward(self, a, b):
        return self.formula(a, b, *self.layers)


class Network(nn.Module):
    """Each step reads two earlier values, and the head reads those that no step does."""

    def __init__(self, rng):
        super().__init__()
        self.stem, self.steps, self.wiring = nn.Conv2d(3, _width(rng), 1), nn.ModuleList(), []
        widths, unused = [self.stem.out_channels], {0}
        for _ in range(rng.randint(2, 7)):
            a, b = rng.choice([*unused, rng.randrange(len(widths))]), rng.randrange(len(widths))
            self.steps.append(step := _step(rng, widths[a], widths[b]).eval())
            self.wiring.append((a, b))
            results = step(*(torch.zeros(1, widths[at], SIDE, SIDE) for at in (a, b)))
            unused.discard(a)
            for result in results if isinstance(results, tuple) else [results]:
                unused.add(len(widths))
                widths.append(result.shape[1])
        self.ends = sorted(unused)
        self.head = nn.Linear(SIDE**2 * sum(widths[at] for at in unused), 3)

    def forward(self, x):
        values = [self.stem(x)]
        for step, (a, b) in zip(self.steps, self.wiring):
            results = step(values[a], values[b])
            values += results if isinstance(results, tuple) else [results]
        return self.head(torch.cat([values[at] for at in self.ends], 1).flatten(1))


def network(rng):
    """A model and an input. `rng` is a `random.Random`."""
    torch.manual_seed(0)
    return varied(Network(rng)), torch.randn(2, 3, SIDE, SIDE)


def _width(rng):
    return rng.choice([4, 6, 8, 12, 16])


def _step(rng, n, m):
    """One for inputs of `n` and `m` channels."""
    g, cut = rng.choice([d for d in (1, 2, 2, 3, 4) if n % d == 0]), rng.randint(1, max(n - 1, 1))
    made = g * rng.randint(2, 4)

    def apply(a, b, layer):
        return layer(a)

    steps = [
        lambda: Step(apply, nn.Conv2d(n, _width(rng), 3, padding=1)),
        lambda: Step(apply, nn.Conv2d(n, made, 1, groups=g)),
        lambda: Step(apply, nn.ConvTranspose2d(n, made, 1, groups=g)),
        lambda: Step(apply, nn.Conv2d(n, n * rng.randint(1, 2), 1, groups=n)),
        lambda: Step(apply, nn.Sequential(nn.BatchNorm2d(n), nn.PReLU(n))),
        lambda: Step(apply, nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(4 * n, 16, 1), nn.PixelShuffle(2))),
        lambda: Step(lambda a, b, f: a + f(b), nn.Conv2d(m, n, 1)),
        lambda: Step(lambda a, b, f: a * f(b.mean((2, 3))).sigmoid().view(-1, n, 1, 1), nn.Linear(m, n)),
        lambda: Step(lambda a, b, f: f(a.permute(0, 2, 3, 1)).tanh().permute(0, 3, 1, 2), nn.Linear(n, made)),
        lambda: Step(lambda a, b, f: f(a.flatten(1)).view(-1, made, 2, 2), nn.Linear(4 * n, 4 * made)),
        lambda: Step(lambda a, b: torch.cat([a, b], 1)),
        lambda: Step(lambda a, b: torch.cat([a, b, a], 1)),
        lambda: Step(lambda a, b: torch.stack([a, a.cos()], 2).flatten(1, 2)),
        lambda: Step(lambda a, b: a.reshape(-1, g, n // g, 2, 2).transpose(1, 2).reshape(a.shape)),
        lambda: Step(lambda a, b: a.chunk(g, 1)),
        lambda: Step(lambda a, b: a + F.pad(b, (0, 0, 0, 0, 0, n - m))),
    ]
    if n > 1:
        steps.append(lambda: Step(lambda a, b: a.split([cut, n - cut], 1)))
        steps.append(lambda: Step(lambda a, b: (a[:, cut:], a[:, :cut].sin())))
    if n % 2 == 0:
        steps.append(lambda: Step(lambda a, b: F.glu(a, 1)))
        steps.append(lambda: Step(lambda a, b: a[:, ::2] - a[:, 1::2]))
    return rng.choice(steps)()
