"""Torch calls as text, by family. The letters are tensors, described in `arguments`; `z` is complex."""

import math

import torch
from torch import nn
from torch.nn.utils import rnn

EXAMPLE = (7, 9)
# The dynamic axes, by their sizes in the example.
LABELS = {7: "rows", 9: "columns", 15: "length"}


def arguments(rows, columns, seed):
    generator = torch.Generator().manual_seed(seed)
    shape = (rows, columns, 3)

    def among(values, size=shape):
        return torch.tensor(values)[torch.randint(len(values), size, generator=generator)]

    return {
        # Floats with no ties, a matrix and a vector.
        "x": torch.randn(shape, generator=generator),
        "y": torch.randn(shape, generator=generator),
        "m": torch.randn(shape[1:], generator=generator),
        "v": torch.randn(3, generator=generator),
        # Floats with ties and halves, and those that need care.
        "h": among([n / 2 for n in range(-7, 8)]),
        "s": among([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -2.5]),
        "t": among([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, 0.1]),
        "w": among([math.inf, -math.inf, 0.0, 1.0, -2.5]),
        # Integers, divisors and masks.
        "i": among(range(-9, 10)),
        "j": among([-4, -3, -1, 1, 2, 5]),
        "p": among([True, False]),
        "q": among([True, False]),
        # Places on an axis of 3: any, counted from either end, and with no repeats.
        "g": among(range(3)),
        "k": among(range(-3, 3), (columns,)),
        "u": torch.rand(shape, generator=generator).argsort(),
        # Channels over one, two and three axes, and a positive number for each channel.
        "a": torch.randn(rows, 4, columns + 6, generator=generator),
        "b": torch.randn(rows, 4, columns + 6, 6, generator=generator),
        "c": torch.randn(rows, 4, columns + 6, 2, 3, generator=generator),
        "e": torch.rand(4, generator=generator) + 0.5,
    }


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def fill(*sizes):
    """A weight."""
    return torch.linspace(-1, 2, math.prod(sizes)).sin().view(sizes)


def about(draws, mean):
    """Whether many random numbers have that mean. The tolerance is ten standard deviations."""
    return (draws.float().mean() - mean).abs() < 0.1


def noise(x, value=0.0):
    return x.new_full((x.size(0), 10_000), value)


def recurrent(kind, x):
    layer = LAYERS[kind]
    return layer(x[0]) if kind.endswith("Cell") else layer(x)


def packed(x):
    lengths = torch.arange(x.size(1), 0, -1).clamp(max=x.size(0))
    return rnn.pad_packed_sequence(LAYERS["GRU"](rnn.pack_padded_sequence(x, lengths))[0])


LAYERS = {kind: getattr(nn, kind)(3, 2) for name in ("LSTM", "GRU", "RNN") for kind in (name, f"{name}Cell")}
LAYERS |= {f"relu{end}": getattr(nn, f"RNN{end}")(3, 2, nonlinearity="relu") for end in ("", "Cell")}
HELPERS = {function.__name__: function for function in (put, fill, about, noise, recurrent, packed)}
HELPERS |= {
    "real": lambda z: torch.view_as_real(z.resolve_conj()),
    "attend": nn.MultiheadAttention(3, 3).eval(),
}

FAMILIES = {
    "arithmetic": """
        x + y, 2 + x, x.add(i, alpha=3), p + q, x - 1, 1 - x, torch.rsub(x, y, alpha=2), i.sub(j)
        x * y, p * q, i * 0.5, x / y, i / j, 2 / x, x.to(torch.int8) * 50
        i // j, i % j, -7 // j, 7 % j, i.fmod(j), i.div(j, rounding_mode="trunc")
        (i * 2**55 + 1) // j, (i * 2**55 + 1).fmod(j)
        h // 2, h.div(j, rounding_mode="trunc")
        h // 0.1, h // j, h % j, h.fmod(-1.5), h.div(0.3, rounding_mode="floor")
        s // t, s % t
        x**2, 2**x, x.abs() ** y, i**2, i**j, i**0.5, x.float_power(2)
        torch.maximum(x, v), torch.minimum(i, j), x.max(y), x.min(other=v), p.maximum(q)
        s.maximum(t), s.minimum(t), s.fmax(t), s.fmin(t)
        x.clamp(-0.5, 0.5), i.clamp(-2, 3), x.clamp(y, v), i.clamp(max=1.5), x.clamp(1, -1)
        s.clamp(min=0), s.clamp_max(0), s.clamp_min(-1), s.clamp(-1, 1)
        x.addcmul(y, v, value=2), x.addcdiv(y, v), x.lerp(y, 0.3), x.lerp(y, v), x.ldexp(j)
        x.hypot(y), s.hypot(t), (x * 1e30).hypot(y), x.copysign(y), x.copysign(-0.0)
        x.atan2(y), s.atan2(t), x.logaddexp(y), s.logaddexp(t), h.xlogy(t)
        torch.special.xlog1py(h, t), torch.special.xlog1py(i, 2)
        i << 3, i >> 1, i << j.abs(), i >> j.abs(), i >> 63, 1 << g
    """,
    "promotion": """
        i.int() + i.sum(), i.int() + x.sum(), x.half() * x.sum(), i.to(torch.uint8) + i.to(torch.int8)
        x.double() + y, p + 1, p * 1.5, i.int() * i.size(0), i * (i.size(0) / 2), x.half() * 1e-9 * 1e9
        i > 0.5, i.int() == x.sum(), torch.where(p, i, x), torch.where(p, 1, 0.5), torch.cat([i, x])
        i.short().sum(), p.sum(0), p.cumsum(0), i.sqrt(), i.sum(dtype=torch.float64), i.mean(dtype=x.dtype)
    """,
    "elementwise": """
        x.abs(), -x, +x, i.neg(), h.sign(), i.sign(), x.square(), x.reciprocal(), x.sqrt(), x.rsqrt()
        x.exp(), x.log(), x.log2(), x.log10(), x.exp2(), x.sigmoid(), x.deg2rad(), x.rad2deg()
        x.sin(), x.cos(), (h / 3).tan(), x.asin(), x.acos(), x.atan(), x.sinh(), x.cosh(), x.tanh()
        x.asinh(), x.acosh(), (h / 4).atanh(), x.erf(), x.erfc(), torch.special.ndtr(x), h.sinc()
        (x * 1e-9).expm1() * 1e9, s.expm1(), (x * 1e-9).log1p() * 1e9, s.log1p()
        (x * 9).lgamma(), h.lgamma(), s.lgamma(), i.lgamma()
        (x.abs() * 9).digamma(), h.digamma(), s.digamma()
        (h * 2).erfc().log(), torch.special.erfcx(h * 2), torch.special.log_ndtr(x * 9)
        h.floor(), h.ceil(), h.trunc(), h.frac(), h.round(), i.round(), (h * 10).round(decimals=-1)
        (h / 4).logit(), h.logit(0.1), s.nan_to_num(), s.nan_to_num(1, 2, 3)
        s.angle(), i.angle(), p.angle(), s.sign()
    """,
    "logic": """
        h < 1, h > j, h <= 1, h >= j, h == 1, h != j, i == j, i < j, i >= j, p == q, p > q
        s == t, s != t, s <= t, s >= t, s.isnan(), s.isinf(), s.isfinite(), s.isposinf(), s.isneginf()
        p & q, p | q, p ^ q, ~p, ~i, h.logical_and(i), h.logical_or(p), h.logical_xor(i), h.logical_not()
        i & j, i | 3, i ^ j
        h.signbit(), i.isnan(), s.isclose(t, equal_nan=True), x.isclose(y, 0.5, 0.1), torch.isin(i, j)
        torch.where(p, s, t), x.where(p, 0), p.where(q, ~p), x.masked_fill(p, -math.inf), h.heaviside(x)
        x.tril(), x.triu(1), p.tril(-1), i.triu(i.size(0) - 3)
    """,
    "sizes": """
        x.size(0) + x.size(1), x.size(0) - 9, 9 - x.size(1), x.numel(), -x.size(0), math.prod(x.shape)
        (x.size(0) - 9) // 2, (x.size(0) - 9) % 4, x.size(1) // -2, x.size(1) % -3, 7 // x.size(0)
        x / math.sqrt(x.size(1)), x * x.size(1) ** -0.5, x * (x.size(0) / x.size(1)), x.size(0) ** 2
        math.ceil(x.size(0) / 3), math.floor(x.size(0) * 0.7), int(x.size(1) * -1.5), round(x.size(0) / 2)
        max(x.size(0), x.size(1)), min(x.size(0), 3), abs(x.size(0) - 3), x * math.log2(x.size(1))
        x * i.sum().item(), x + x.max().item(), x.size(0) * 1.5 // 2, torch._shape_as_tensor(x)
        torch.zeros(g.sum().item()), i[0, 0].tolist()
    """,
    "creation": """
        (x * 3).long(), x.double(), h.bool(), x.type_as(i), p.to(x), x.clone(), x.detach(), x.contiguous()
        torch.zeros(x.shape), torch.ones(x.size(0), 2, dtype=torch.bool), torch.full((x.size(1),), x.size(0))
        x.new_zeros(x.size(0)), i.new_ones(size=x.shape), x.new_full((2, x.size(1)), 3), torch.zeros(70, 70)
        torch.zeros_like(i), torch.ones_like(p), torch.full_like(x, 2), torch.empty_like(x).fill_(x.sum())
        x.new_empty(x.shape).copy_(v), torch.empty(x.shape).zero_(), m.clone().fill_diagonal_(2)
        x.new(x.size()).fill_(2), i.new(x.size(0), 2).zero_(), x.new([1, 2]), i.new((4, 5)), x.new()
        torch.tensor([x.size(0), 2]), torch.tensor(x.size(1)), x.new_tensor([[x.size(0)], [1]])
        torch.arange(x.size(0)), torch.arange(1, x.size(1) + 1, 2), torch.arange(x.size(0), 0, -1)
        torch.arange(0, x.size(1), 0.3), torch.arange(x.size(0), dtype=x.dtype), torch.arange(1, 9000, 2)
        torch.linspace(-1, 1, x.size(1)), torch.linspace(0, x.size(0), 4), torch.logspace(0, 1, x.size(1))
        torch.linspace(-3, 17.5, x.size(1), dtype=i.dtype)
        torch.logspace(e[0], 3.5, k.numel(), dtype=i.dtype)
        torch.eye(x.size(0)), torch.eye(x.size(0), 3, dtype=torch.int32)
    """,
    "shapes": """
        x.view(-1), x.view(x.size(0), -1), x.reshape(x.size(1), x.size(0), 3), x.view(-1, 3).view_as(x)
        x.flatten(), x.flatten(1), x.flatten(0, 1), x.flatten(1).unflatten(1, (3, -1)), x.ravel()
        x.unsqueeze(-1), x.unsqueeze(1).squeeze(1), v[None].squeeze(), torch.atleast_3d(m), x.squeeze(2)
        x.permute(2, 0, 1), x.transpose(0, -1), m.t(), m.T, x.mT, x.movedim(0, -1), x.transpose(0, 1).mT
        v.expand(x.size(0), -1), v.expand_as(x), x[:, :1].expand(-1, 2, -1), torch.broadcast_tensors(x, v)
        torch.meshgrid(k, k[1:], indexing="ij"), torch.meshgrid(v, m[:, 0], indexing="xy")
        x.repeat(2, 1, 1, 2), v.repeat(x.size(0)), x.tile(2), x.repeat_interleave(2, 1), x.sum_to_size(1, 3)
        m.repeat_interleave(k.abs(), 0), torch.repeat_interleave(k.abs())
        x.flip(0, -1), m.fliplr(), m.flipud(), x.rot90(), x.rot90(3, (1, 2))
        x.roll(1, 0), x.roll((-7, 2), (1, 2)), x.roll(4), x.roll(x.size(0), 1), x.roll(k[0], 1)
        x.unfold(2, 2, 1), x.flatten(1).unfold(1, 3, 2), x.diagonal(), x.diagonal(-1, 1, 2), m.diag(1)
        x.as_strided((x.size(0), 2, 2), (x.size(1) * 3, 1, 1)), torch.as_strided(m * 2, (2,), (1,), 1)
        x.diag_embed(), x.diag_embed(-1, 0, 2), v.diag(2), torch.linalg.diagonal(x), m.diagflat()
    """,
    "joining": """
        torch.cat([x, y], 1), torch.cat([x, torch.tensor([]), y], dim=-1), torch.stack([x, y], -1)
        torch.hstack([x, y]), torch.vstack([m, v]), torch.dstack([m, m]), torch.column_stack([m, k])
        x.split(2, -1), x.split_with_sizes([2, 1], 2), torch.split(x, [1, 2], 2)
        x.split([1, x.size(0) - 1]), x.chunk(2, 2), x.unbind(-1)
        torch.cat([x, y]).chunk(2), x.tensor_split(3, 1), x.tensor_split([1, 2]), x.dsplit(3), x.hsplit([1])
        torch.cat(x.flatten().chunk(3)), x.vsplit([1])
        x.diff(), x.diff(2, 0, y, y), p.diff(), torch.block_diag(m, v, m)
        torch.cartesian_prod(v, m[:, 0])
    """,
    "indexing": """
        x[0], x[-1], x[:, -1, 1], x[..., None, 1:], x[1:, :-1], x[None, ..., 0], x[:, 3:1], x[True]
        x[..., ::2], x[1::2, -3::2], x[x.size(0) // 2 :], x[:, x.size(1) - 1], x[..., k[0]]
        x[..., k], x[..., [2, -1]], x[..., g], m[torch.arange(m.size(0)), k], x[0, :, k]
        x[[0, -1], :, [1, 2]], x[k[:, None] % 1, :, g[0]]
        x[p], x[p[..., 0]], x[:, p[0]], x[p[:, 0, 0], :, 1], x[p[..., 0], [1]], x.masked_select(p[0])
        x.select(1, -1), x.narrow(2, 1, 2), x.narrow(1, -1, 1), x.index_select(-1, k.abs() % 3), x.take(k)
        x.gather(2, g), x.gather(-1, g[:1, :, :2]), x.take_along_dim(g[:1], 2)
        x[x[..., 0] > 9].flatten(), (x[x > 1][:, None] * y[y > 1]).view(-1, 1).T, x[p[:, 0, 0]].flatten(0, 1)
        (x[x > 1][:, None] * y[y > 1]).T.unsqueeze(0).flatten(0, 1), x[1:].flatten(1).flatten(), x[1:].mean(0)
        x[x[..., 0] > 1].softmax(-1), x[x[..., 0] > 1] @ m.T, x[x[..., 0] > 1].max(1), x[x > 2].sort()[0]
        x[x[..., 0] > 1].argmax(1), F.linear(x[x[..., 0] > 1], m), x[x[..., 0] > 1].cumsum(0)
        x[x > 2].flip(0)
        h.nonzero(), torch.where(p), i.nonzero(as_tuple=True)
    """,
    "scattering": """
        put(x, at[0], 1), put(x, at[:, -1], v), put(x, at[1:, :, 1], y[1:, :, 0]), put(x, at[...], m)
        put(x, at[:, 3:1], 0), put(x, at[-2:1], 0), put(x, at[None, :1, -1], v), put(i, at[..., 1:2], 2.5)
        put(x, at[::2, :, 1:], 7), put(x, at[x.size(0) // 2 :], 0), put(x, at[..., k[0]], 0)
        put(x, p, 0), put(x, p[..., 0], v), put(x, p, y[p]), put(x, at[:, p[0]], 1), put(p, q, True)
        put(x, at[..., u[0, 0]], y), put(m, at[torch.arange(m.size(0)), k], 5), put(x, at[[0], :, [-1]], 2)
        v.index_put((k,), m[:, 0], accumulate=True), m.index_put((k * 0, k), v[0], True), v.put(u[0, 0], v)
        x.slice_scatter(y[..., ::2], 2, step=2), x.select_scatter(m, 0, -1), x.masked_scatter(p, y)
        x.index_copy(2, u[0, 0], y), x.index_fill(2, k, 1), m.diagonal_scatter(m.diagonal() * 2)
        x.index_add(2, g[0, 0], y, alpha=2), x.scatter_add(2, g, y), g.flatten().bincount(minlength=2)
        x.scatter(2, u[..., :2], torch.cat([y, y], 1)), x.scatter_add(2, g[:1, :, :2], y)
        x.sum().scatter(0, k[0] * 0, y.sum()), v.scatter(0, k[0] % 3, v), v[0].scatter_add(-1, k * 0, m[:, 0])
        v[0].index_add(0, k[:1] * 0, v[1]), v[0].index_copy(0, k[0] * 0, v[1]), v[0].cummax(0)
        v[0].unfold(0, 1, 1), v[0].median(0)
        v[0].index_reduce(0, k[0] * 0, v[1], "prod"), v[0].index_select(0, k[:1] * 0), v[0].gather(0, k * 0)
        x.scatter(2, u, y), x.scatter(-1, g[..., :1], 2), p.scatter(2, u[..., :2], q)
        [x.scatter_reduce(2, g, y, how, include_self=False) for how in ("sum", "prod", "mean", "amin")]
        i.scatter_reduce(2, g, j, "mean"), x.index_reduce(2, g[0, 0], y, "amax")
    """,
    "reductions": """
        x.sum(), x.sum(-1), x.sum((0, 2), keepdim=True), torch.sum(input=x, axis=1), i.sum(0), j.prod(2)
        x.mean(), x.mean([0, -1]), x.amax(1), i.amin((0, 1)), x.max(), x.max(1), h.min(-1, True), p.max(0)
        h.argmax(), h.argmin(0), i.argmax(-1, keepdim=True), x.aminmax(dim=0), m.trace()
        w.amax(1), w.min(), w.max(2), w.argmin(0)
        p.any(), p.all(1), h.any(-1, True), h.count_nonzero(1), s.nansum(1), s.nanmean(0)
        x[p].sum(), x[p].mean(), q[p].all(), q[p].any()
        x[: x.size(0) // 2].mean(), torch.pdist(x.flatten(1)).mean()
        F.l1_loss(v.repeat(x.size(0) // 2).reshape(-1, 1), v[:1])
        x.var(), x.std(-1), x.var(0, False, True), torch.var_mean(x, 2), torch.std_mean(x, correction=0)
        x.logsumexp(1), (x * 200).logsumexp(-1), x.masked_fill(p, -math.inf).logsumexp(2)
        x.norm(), x.norm(1, 0), x.norm(3, (0, 1), True), h.norm(0, 2), x.norm(math.inf), x.dist(y)
        torch.linalg.norm(x, dim=1), torch.linalg.vector_norm(x, -1, 2), torch.linalg.matrix_norm(x)
        torch.cdist(x, y), torch.cdist(m, m, 1), x.renorm(2, 0, 1.5), x.norm(x.size(0), 2)
        x.cumsum(1), i.cumsum(-1), x.cumprod(0), x.logcumsumexp(1), h.cummax(1), i.cummin(0)
        torch.trapezoid(x, y), torch.trapezoid(i, dx=2, dim=0), torch.cumulative_trapezoid(x, k, dim=1)
    """,
    "sorting": """
        x.topk(2), x.topk(1, 0, largest=False), x.sort(), x.sort(1, descending=True), x.msort()
        h.sort(dim=1, stable=True), i.argsort(dim=0, descending=True, stable=True), w.sort()[0]
        i.sort(stable=True), s.sort(stable=True), i.nanmedian(1)[0]
        x.kthvalue(2), x.median(), x.median(1, keepdim=True), x.quantile(0.3, 1), x.quantile(v.sigmoid())
        torch.searchsorted(h.sort()[0], h), torch.bucketize(h, torch.arange(3.0), right=True)
        g.unique_consecutive(), torch.unique_consecutive(h[p].sign(), True, True)
        i.unique(), h.unique(return_inverse=True, return_counts=True), g[0].unique(dim=0)
        torch.unique_consecutive(p[:, :2, :1], True, True, 0), g.unique_consecutive(dim=-1), s.nanmedian()
        g.unique(dim=-1, return_counts=True), x.kthvalue(g[0, 0, 0] + 1)
    """,
    "products": """
        x @ v, x @ m.T, v @ v, m.mm(m.T), x.bmm(y.mT), m.mv(v), i @ j.mT, v.outer(m[:, 0]), x.inner(m)
        v.addmm(m.T, m), v.addmm(m.T, m, beta=2, alpha=3), v.baddbmm(x.mT, y), v.addbmm(x.mT, y), m.addr(k, v)
        (x.mT @ x + torch.eye(3)).flip(1).inverse(), torch.linalg.solve(m.T @ m + torch.eye(3), v)
        torch.linalg.vecdot(x, y), torch.linalg.cross(x, y), x.cross(y, 2), m.kron(x), (m.T @ m / 9).det()
        (torch.eye(20).roll(1, 0) * 9 + fill(20, 20) * v[0].tanh()).inverse()
        torch.linalg.cholesky(x.mT @ x + torch.eye(3))
        torch.linalg.cholesky(m.T @ m + torch.eye(3), upper=True)
        torch.linalg.solve_triangular((x.mT @ x).abs() + 1, m.T, upper=False)
        torch.linalg.solve_triangular((m.T @ m).tanh(), x, upper=True, left=False, unitriangular=True)
        torch.slogdet((x.mT @ x + torch.eye(3)).flip(1)), torch.logdet(m.T @ m + torch.eye(3))
        torch.logdet(torch.eye(300) * (v[0].abs() + 2)), torch.linalg.slogdet(m.T @ m * 0)
        (v[:, None, None] * v[:, None] * v).fill_diagonal_(2)
        torch.einsum("abc,adc->abd", x, y), torch.einsum("...c,bc", x, m), torch.einsum("abc->ca", x)
        torch.einsum("abc,bc,c->a", x, m, v), torch.einsum("cc", m.T @ m), torch.einsum("b,c->cb", m[:, 0], v)
        torch.einsum("abc,abc->c", x, y[:1]), torch.tensordot(x, m), torch.tensordot(x, y, ([0], [0]))
    """,
    "activations": """
        x.relu(), F.relu6(x * 5), F.hardtanh(x), F.leaky_relu(x), F.prelu(a, e), F.rrelu(x), F.elu(x)
        F.selu(x), F.celu(x), F.gelu(x), F.silu(x), F.mish(x), F.hardsigmoid(x), F.hardswish(x), F.glu(a, 1)
        F.softplus(x), F.logsigmoid(x), F.softsign(x), F.tanhshrink(x), F.softshrink(x), F.hardshrink(x)
        F.threshold(x, 0.5, 2), x.softmax(1), x.log_softmax(0), F.softmin(x, 2), i.relu(), F.relu6(i)
        F.dropout(x, training=False), torch.dropout(x, 0.5, False), F.dropout2d(b, training=False)
        F.alpha_dropout(x), torch.feature_dropout(b, 0.5, False), precise_log_softmax(x, 1)
    """,
    "randomness": """
        about(torch.rand(noise(x).shape), 0.5), about(torch.randn(99, 999), 0), x.new_zeros(1)
        about(torch.rand_like(noise(x)), 0.5), about(torch.randn_like(noise(x)) ** 2 / 2, 0.5)
        about(noise(x).uniform_(1, 2), 1.5), about(noise(x).normal_(2), 2), about(noise(x).exponential_(), 1)
        about(torch.normal(noise(x, 3)), 3), about(noise(x, 0.2).bernoulli(), 0.2)
        about(noise(x).bernoulli_(0.8), 0.8), about(torch.randint(1, 4, noise(x).shape), 2)
        about(torch.randint_like(noise(x), 3), 1), torch.randperm(x.size(0)).sort()[0]
        about(torch.multinomial(v * 0 + 1, 9000, True), 1), torch.multinomial(x[0].abs(), 3).sum(1)
        about(torch.poisson(torch.rand_like(noise(x))), 0.5), about(torch.poisson(noise(x, 1)) == 0, 0.37)
        about(global_random("numpy.uniform", (1, 2), noise(x).shape).float(), 1.5)
        about(global_random("numpy.normal", (2, 1), noise(x).shape).float(), 2)
        about(global_random("numpy.binomial", (2, 0.3), noise(x).shape), 0.6)
        global_random("random.randint", (3, 3)) * x, global_random("random.random", ()).floor() + x
        about(global_random("numpy.beta", (1, 3), noise(x).shape).float(), 0.25)
        about(noise(x).random_(2, 5), 3), about(torch.binomial(noise(x, 4), noise(x, 0.25)), 1)
        about(torch._standard_gamma(noise(x, 0.3)), 0.3), about(torch._standard_gamma(noise(x, 2)) < 1, 0.26)
        about(torch._sample_dirichlet(torch.stack([noise(x, 3), noise(x, 1)], -1))[..., 0], 0.75)
        F.gumbel_softmax(x).sum(-1), about(F.dropout(noise(x, 1)), 1)
    """,
    "layers": """
        F.linear(x, m), F.linear(m, m, m[:, 0]), F.bilinear(x, y, fill(2, 3, 3))
        F.conv1d(a, fill(2, 4, 3)), F.conv_transpose2d(b, fill(4, 2, 3, 3), stride=2)
        torch.convolution(a, fill(4, 4, 3), e, [2], [1], [1], False, [0], 1), F.conv_tbc(x, fill(1, 3, 3), v)
        F.embedding(g, fill(3, 2)), torch.embedding(fill(3, 2), g), F.embedding_bag(g[0], fill(3, 2))
        F.one_hot(g, 3), F.scaled_dot_product_attention(x, y, y), attend(x, y, y)
        F.batch_norm(b, e, e), torch.batch_norm(a, e, e, e, e, False, 0.1, 0.1, False), F.instance_norm(b)
        torch.native_batch_norm(a, e, e, None, None, True, 0.1, 0.1)
        torch.native_layer_norm(x, [3], v, None, 0.1)
        torch.native_group_norm(a, e, e, *a.shape, 2, 0.1)
        F.group_norm(b, 2, e), F.layer_norm(x, [3], v), F.rms_norm(x, [3]), F.local_response_norm(b, 3)
        torch._weight_norm(m, m[:, :1]), F.normalize(x), F.pairwise_distance(x, y), F.cosine_similarity(x, y)
        F.pdist(m), torch.cdist(x, fill(30, 3)), torch.cdist(x, y + 9, compute_mode="use_mm_for_euclid_dist")
        [recurrent(kind, x) for kind in ("LSTM", "GRU", "RNN", "relu")], packed(x)
        [recurrent(kind, x) for kind in ("LSTMCell", "GRUCell", "RNNCell", "reluCell")]
    """,
    "pooling": """
        F.max_pool1d(a, 2), F.max_pool2d(b, 3, 2, 1), F.max_pool3d(c, 2, ceil_mode=True)
        F.avg_pool1d(a, 2), F.avg_pool2d(b, 3, 2, 1, True), F.avg_pool3d(c, 2)
        F.lp_pool1d(a, 2, 2), F.lp_pool2d(b, 2, 2), F.lp_pool3d(c, 2, 2)
        F.max_unpool1d(*F.max_pool1d(a, 2, return_indices=True), 2, output_size=a.shape)
        F.max_unpool2d(*F.max_pool2d(b, 2, return_indices=True), 2, output_size=b.shape)
        F.max_unpool3d(*F.max_pool3d(c, 2, return_indices=True), 2, output_size=c.shape)
        F.adaptive_avg_pool1d(a, 3), F.adaptive_avg_pool2d(c, 1), F.adaptive_avg_pool3d(c, 2)
        F.adaptive_max_pool1d(a, 3), F.adaptive_max_pool2d(b, 1), F.adaptive_max_pool3d(c, 2)
        F.adaptive_max_pool1d(a, 3, True), F.adaptive_max_pool2d(b, 4, True)
        F.adaptive_max_pool3d(c, 1, True), F.fractional_max_pool2d(b * 0 + 1, 2, 3)
        F.fractional_max_pool2d(b, (3, 2), (3, 4), None, True, b[..., 0, :2].sigmoid())
        F.fractional_max_pool2d(b, 2, output_ratio=(0.5, 0.7), _random_samples=b[..., 0, :2].sigmoid())
        F.fractional_max_pool3d(c, (2, 1, 1), (4, 1, 2), _random_samples=c[..., 0, 0, :].sigmoid())
    """,
    "images": """
        F.pad(b, (1, 2, 0, 1)), torch.constant_pad_nd(i, (1, -1), 3), F.pad(p, (1, 1)), F.pixel_shuffle(b, 2)
        F.pixel_unshuffle(b[:, :, :6].expand(-1, -1, 6, -1), 2), F.channel_shuffle(b, 2)
        F.fold(F.unfold(b, 2), b.shape[2:], 2), F.interpolate(b, (5, 8), mode="bilinear")
        F.grid_sample(b, F.affine_grid(b[:, :2, 0, :3], b.shape))
        ops.nms(torch.cat([m[:, :2], m[:, :2] + 2], 1), m[:, 2], 0.3)
        ops.roi_align(b, F.pad(m.abs(), (2, 0)), 2), ops.roi_pool(b, F.pad(m.abs(), (2, 0)), 2)
        ops.deform_conv2d(b, b[:, :2], fill(3, 4, 1, 1))
    """,
    "losses": """
        F.l1_loss(x, y), F.mse_loss(x, y), F.huber_loss(x, y), F.smooth_l1_loss(x, y), F.kl_div(x, y.abs())
        F.nll_loss(m, k % 3), F.cross_entropy(m, k % 3), F.multi_margin_loss(m, k % 3)
        F.soft_margin_loss(x, y), F.cosine_embedding_loss(i[0], j[0], k), F.tanhshrink(i), F.softsign(i)
        F.ctc_loss(x.log_softmax(2), g[0] % 2 + 1, k * 0 + x.size(0), k % 4, reduction="none")
        F.ctc_loss(x.log_softmax(2), (k % 2)[k > 0], k * 0 + x.size(0), (k > 0).long(), 2, "mean", True)
        F.binary_cross_entropy(x.sigmoid(), p.float()), F.binary_cross_entropy_with_logits(x, p.float())
        F.multilabel_soft_margin_loss(m[:, :1], m[:, 1:2], v), F.poisson_nll_loss(x, y)
        F.margin_ranking_loss(x, y, h), F.multilabel_margin_loss(m, i[0] % 4 - 1)
        [F.multilabel_margin_loss(x[at], g[at] - 1, reduction="none") for at in (0, (0, 0))]
        F.gaussian_nll_loss(x, y, h.exp()), F.hinge_embedding_loss(x, j), F.cosine_embedding_loss(m, m + 1, k)
        F.triplet_margin_loss(x, y, h), F.triplet_margin_with_distance_loss(x, y, h)
    """,
    "complex": """
        real(z.reshape(-1)), real(z.flatten(1).unflatten(1, (3, -1))), real(z.unsqueeze(0).squeeze(0))
        real(z.permute(2, 0, 1).transpose(0, 1)), real(torch.cat([z, -z])), real(torch.stack([z, z.neg()]))
        real(z.chunk(2, 2)[1]), real(z.split(1, 2)[1]), real(z.unbind(2)[1]), real(z.narrow(2, 1, 2)[0])
        real(z.flip(0).roll(1, 1).clone().detach()), real(z.sum(0).mean(0)), real(z.contiguous().view(-1))
        real(z[None].expand(2, -1, -1, -1).repeat(1, 1, 1, 2)), z.real, z.imag, real(z.conj() + z), z.angle()
        real(torch.view_as_complex(b[..., :2])), real(torch.polar(x, y).exp()), z.abs(), real(z * z / (z - 9))
        real(z.movedim(0, 1).swapaxes(0, 2).select(0, 1).t().T.mT.data.tril().triu(-1)), real(z[0].diagonal())
        real(z.index_select(2, k % 3).cumsum(0).tile(2).repeat_interleave(2, 0)), real(z.gather(2, g))
        real(z[0, 0].broadcast_to(2, 3)), real(z.log() + z.reciprocal()), real(F.pad(z, (1, 0), value=2.0))
        real(z @ z.mT), real(z.matmul(z[0, 0])), real(z.bmm(z.mT)), real(z[0].mm(z[0].T).mv(z[0, :, 0]))
        real(z[0, 0].outer(z[0, 0]).kron(z[0])), real(z[0, 0].dot(z[0, 0])), real(torch.tensordot(z, z[0]))
        real(torch.einsum("abc,dbc->ad", z, z)), real(F.linear(z, z[0], z[0, :, 0]))
        real(F.conv1d(z, z)), real(F.conv2d(z[None], z[None, :, :1, :1], z[0, 0, :1]))
        real(F.conv3d(z[None], z[None, None, :1, :1])), real(F.conv_transpose1d(z, z[0, :, None]))
        real(F.conv_transpose2d(z, z[:, None, :1])), real(F.conv_transpose3d(z[None], z[None, None, :1, :1]))
        real(put(z, at[..., 0], 2j)), real(torch.where(p, z, y).masked_fill(q, 1)), real(z.clone().copy_(y))
        real(torch.zeros(3, dtype=z.dtype) + torch.ones(3, dtype=z.dtype) + z.new_zeros(3) + z.new_ones(3))
        real(torch.zeros_like(z) + torch.ones_like(z) + torch.empty_like(z).copy_(z)), real(x.cfloat())
        real(torch.empty(3, dtype=z.dtype).copy_(v) + z.new_empty(3).copy_(v))
        real(torch.fft.fftshift(z)), real(torch.fft.ifftshift(z, 1)), torch.fft.fftshift(x, (0, 2))
        real(torch.fft.fft(x)), real(torch.fft.ifft(z)), real(torch.fft.rfft(x)), torch.fft.irfft(z)
        real(torch.fft.fft2(x)), real(torch.fft.ifft2(z)), real(torch.fft.rfft2(x)), torch.fft.irfft2(z)
        real(torch.fft.fftn(x)), real(torch.fft.ifftn(z)), real(torch.fft.rfftn(x)), torch.fft.irfftn(z)
        torch.fft.hfft(z), torch.fft.hfft2(z, norm="ortho"), torch.fft.hfftn(x, norm="forward")
        real(torch.fft.ihfft(x)), real(torch.fft.ihfft2(x)), real(torch.fft.ihfftn(x, norm="forward"))
        torch.istft(torch.stft(a[:, 0], 4, return_complex=True), 4), torch.stft(a[0], 4, return_complex=False)
    """,
    "control": """
        torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), onnx_op("Softsign", x, opset=13)
        torch.while_loop(lambda n: n.sum() < 99, lambda n: (n * 2,), (x.abs() + 1,))
        torch.stack([row.sin() for row in x])
        scan(lambda total, row: (total + row, total * row), y[0], x), torch.vmap(torch.outer, 1)(x[0], m)
    """,
    "experts and quantisers": """
        torch.histc(i.float(), 4, -3, 5), F.conv1d(x.flatten(0, 1)[None], y, groups=x.size(0))
        torch._grouped_mm(a[..., 0].repeat(2, 1), fill(2, 4, 4), torch.arange(1, 3).int() * a.size(0))
        torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 15)
        torch.fake_quantize_per_channel_affine(a, e, e.int(), 1, -128, 127)
    """,
}
