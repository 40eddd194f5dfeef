"""What people write in `forward` besides calls of layers. A semicolon separates lines."""

# These often follow a layer.
ACTIVATIONS = """
x = x.relu()
x = F.leaky_relu(x, 0.2)
x = F.gelu(x, approximate="tanh")
x = F.elu(x, alpha=0.5, inplace=True)
x = x * torch.sigmoid(x)
x = F.dropout(x, 0.25, self.training)
""".strip().splitlines()

CALLS = """
x = x * 2 + 1
x = 1 - x / 3
x = 0.5 * x * (1 + torch.erf(x / 2**0.5))
x = x * F.relu6(x + 3) / 6
x = x.clamp(min=-0.5, max=0.75)
x = (x * x + 1).sqrt().log()
x = x.tanh().exp() ** 2
x = torch.where(x > 0.1, x, x.sin())
x = x.masked_fill(x < -0.3, 0.5)
x = x.softmax(-1)
x = F.log_softmax(x, dim=1)
x = F.normalize(x, dim=-1, eps=0.1)
x = F.layer_norm(x, x.shape[-1:], eps=0.1)
x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, unbiased=False) + 0.1).sqrt()
x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)
x = x - x.amax(dim=(0, -1), keepdim=True)
x = x.sum(1, keepdim=True)
x = x.mean(dim=(-2, -1))
x = x.max(-1).values
x = x.logsumexp(-1, keepdim=True)
x = x.cumsum(-1)
x = x.sort(dim=-1, descending=True)[0]
x = x.topk(2, dim=-1).values
x = x.gather(-1, x.argmin(-1, keepdim=True))
x = x.transpose(1, -1)
x = x.movedim(1, -1).contiguous()
x = x.flatten(1)
x = x.reshape(x.size(0), -1)
x = x.contiguous().view(len(x), 1, -1)
x = x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2)
x = x.unsqueeze(1).expand(-1, 2, *x.shape[1:])
x = x[..., None].squeeze(-1)
x = x[:, 1:]
x = x[..., ::2]
x = x[:, -1]
x = x[:, [0, 0, -1]]
x = x[..., : (x.shape[-1] + 1) // 2]
x = x.flip(-1).roll(1, 0)
x = x.repeat_interleave(2, dim=-1)
x = torch.cat([x, -x], dim=1)
x = torch.stack([x, x.abs()], dim=-1).sum(-1)
left, right = x.chunk(2, dim=-1); x = torch.cat([-right, left], dim=-1)
x = F.pad(x, (1, 2), value=0.5)
x = F.interpolate(x, scale_factor=2.0)
x = F.avg_pool2d(x, 2)
x = x.tril()
x = x @ x.transpose(-1, -2) / x.shape[-1] ** 0.5
x = torch.einsum("...i,...j->...ij", x, x)
x = F.scaled_dot_product_attention(x, x.cos(), x, is_causal=True)
x = (x @ x.mT * 0.5).softmax(-1) @ x
x = x + torch.arange(x.shape[-1], dtype=x.dtype) / 4
x = x + x.new_ones(x.shape[-1]) / x.size(0)
x = x.double().sin().to(x.dtype)
x = x + (x > 0).to(x.dtype)
x = x + x.detach() * 2
x = x.clone(); x += 1; x.mul_(0.5)
x = x.clone(); x[..., 0] = 0.5
x = x.clone(); x[:, :1] *= 2
x = x + torch.randn_like(x) * 0.1 if self.training else x
x = x * 0.5 if self.training else x - 1
x = x * 2 if torch.is_grad_enabled() else x + 1
x = x.sin() if type(x) is torch.Tensor else x.cos()
x = x[..., x.shape[-1] - 3 :]
x = torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)
x = x * 2 if x.shape[0] > 2 else x - 1
x = F.pad(x, (0, 1)) if x.shape[-1] % 2 else x
x = x.contiguous() if len(x) >= 4 else x
x = x.tanh() if x.flatten()[0] > 0.1 else x + 1
x = x if torch.isfinite(x).all() else torch.zeros_like(x)
x = x if self.training and torch.rand([]) < 0.5 else x.sin()
x = torch.stack([row * 2 - row.mean() for row in x])
x = x + sum(x[at] / (at + 1) for at in range(x.shape[0]))
x = torch.cat([x[..., at : at + 1].sin() * at for at in range(x.shape[-1])], -1)
""".strip().splitlines()

# The ways in which a branch's result meets the value that it started from, `{0}`.
MERGES = [
    "x = x + {0}",
    "x = x * {0}.sigmoid()",
    "x = torch.cat([{0}, x], dim=1)",
    "x = torch.cat([x, {0}], dim=-1)",
    "x = torch.maximum(x, {0})",
    "x = {0} - x.mean()",
]

# A line for `__init__` and one for `forward`, around an attribute called `{0}` and the width `{1}` of `x`.
STATE = [
    ("self.{0} = nn.Parameter(torch.randn({1}))", "x = x * self.{0}"),
    ("self.{0} = nn.Parameter(torch.randn({1}, 3))", "x = x @ self.{0}"),
    ("self.{0} = nn.Parameter(torch.randn(3, {1}).t())", "x = x @ self.{0}"),
    ("self.{0} = nn.Parameter(torch.randn(2, {1}), requires_grad=False)", "x = F.linear(x, self.{0})"),
    ("self.{0} = nn.Parameter(torch.tensor(0.5))", "x = x + self.{0}"),
    ("self.{0} = nn.ParameterList([torch.randn({1}), torch.randn(1)])", "x = x * self.{0}[0] + self.{0}[1]"),
    ("self.{0} = nn.ParameterDict(dict(gain=torch.randn({1})))", "x = x * self.{0}['gain']"),
    ("self.register_buffer('{0}', torch.randn({1}))", "x = x - self.{0}"),
    ("self.register_buffer('{0}', torch.randn({1}), persistent=False)", "x = x + self.{0}"),
    ("self.register_buffer('{0}', torch.randperm({1}))", "x = x[..., self.{0}]"),
    ("self.register_buffer('{0}', torch.rand({1}) > 0.5)", "x = x.masked_fill(self.{0}, 0.25)"),
    ("self.register_buffer('{0}', torch.tensor(3))", "self.{0}.add_(int(self.training)); x = x / self.{0}"),
    (
        "self.register_buffer('{0}', torch.zeros(1))",
        "if self.training: self.{0}.lerp_(x.detach().mean(), 0.25); x = x - self.{0}",
    ),
    (
        "self.register_buffer('{0}', torch.ones(()))",
        "if self.training: self.{0} = self.{0} / 2 + x.detach().abs().mean(); x = x * self.{0}",
    ),
    ("self.register_buffer('{0}', None)", "x = x if self.{0} is None else x + self.{0}"),
    ("self.{0} = torch.randn({1})", "x = x + self.{0}.to(x.dtype)"),
    ("self.{0} = 0.75", "x = x * self.{0}"),
    ("self.{0} = lambda x: F.dropout(x, 0.25, self.training)", "x = self.{0}(x)"),
    (
        "self.{0}, self.{0}_seen = nn.Tanh(), {{}}; "
        "self.{0}.register_forward_hook(lambda m, i, o: self.{0}_seen.update(last=o))",
        "self.{0}(x); x = x + self.{0}_seen['last']",
    ),
    ("self.{0} = nn.Tanh(); self.{0}.register_forward_hook(lambda m, i, o: o * 2)", "x = self.{0}(x)"),
    ("self.{0} = {{}}", "x = x + self.{0}.setdefault('ramp', torch.arange({1}) / 4).to(x.dtype)"),
    ("self.{0} = {{'{1}': 0.5}}", "x = x * self.{0}[str(x.shape[-1])]"),
    ("self.{0} = 0", "self.{0} += 1"),
    ("self.register_buffer('{0}', torch.zeros(1))", "self.{0}.add_(x.detach().mean() / 8); x = x + self.{0}"),
    ("self.{0} = nn.Linear({1}, 2)", ""),
    ("self.{0} = nn.Parameter(torch.randn({1}))", ""),
    ("self.register_buffer('{0}', torch.arange({1}, dtype=torch.int32))", ""),
]

# An `autograd.Function`: the parameters and lines of its `forward`, the lines of its `backward`, and a call.
FUNCTIONS = [
    ("ctx, x", "return x.sin()", "return gradient", "x = {0}.apply(x)"),
    (
        "ctx, x, scale",
        "ctx.scale = scale; return x",
        "return -gradient * ctx.scale, None",
        "x = {0}.apply(x, x.shape[0])",
    ),
    (
        "ctx, x",
        "ctx.save_for_backward(x); return x * x.sigmoid()",
        "(x,) = ctx.saved_tensors; gate = x.sigmoid(); return gradient * gate * (1 + x * (1 - gate))",
        "x = {0}.apply(x)",
    ),
    (
        "ctx, x",
        "ctx.shape = x.shape; y = x.tanh().flatten(1); ctx.save_for_backward(y); return y",
        "return (gradient * (2 - ctx.saved_tensors[0])).reshape(ctx.shape)",
        "x = {0}.apply(x)",
    ),
    (
        "ctx, x",
        "ctx.mark_dirty(x); ctx.mask = x > 0; return x.clamp_(min=0)",
        "gradient = gradient.clone(); gradient[ctx.mask] = 0.5; return gradient",
        "x = {0}.apply(x.clone())",
    ),
    (
        "ctx, x, y",
        "size = y.abs(); ctx.mark_non_differentiable(size); return x + y, size",
        "return gradient * 2, gradient / gradient.numel() if ctx.needs_input_grad[1] else None",
        "x = torch.add(*{0}.apply(x, x.cos()))",
    ),
    ("ctx, x", "return x + 1", "return gradient + torch.rand_like(gradient)", "x = {0}.apply(x)"),
]

# Ways to compute the weight of the layer `{}` in each call.
REPARAMETRISATIONS = [
    "nn.utils.weight_norm({})",
    "nn.utils.spectral_norm({}, n_power_iterations=2)",
    "nn.utils.parametrizations.weight_norm({}, dim=None)",
    "nn.utils.parametrizations.spectral_norm({})",
    "prune.l1_unstructured({}, 'weight', 0.25)",
    "prune.random_unstructured({}, 'bias', 1)",
]

# What a subclass of a stock layer adds to it.
OVERRIDES = [
    ["pass"],
    ["def forward(self, x):", "    return super().forward(x) * 2"],
    ["def train(self, mode=True):", "    return super().train(False)"],
    [
        "def train(self, mode=True):",
        "    for weight in self.parameters() if mode != self.training else ():",
        "        weight.data.neg_()",
        "    return super().train(mode)",
    ],
]

# A custom module's parameters, its result, and the ways to call it.
SIGNATURES = [
    ("x", "x", ["{}(x)"]),
    ("x, scale=2", "x * scale", ["{}(x, scale=0.5)", "{}(x)"]),
    ("x, shift=None", "x if shift is None else x + shift.mean()", ["{}(x, x.sin())", "{}(x)"]),
    ("x, *, flip=False", "-x if flip else x", ["{}(x, flip=True)", "{}(x=x)"]),
    ("x", "x.sum(-1), x", ["{}(x)[1]", "{}(x)[0]"]),
    ("x", "{'out': x, 'width': x.shape[-1]}", ["{}(x)['out']"]),
]

# What a whole model returns.
RESULTS = ["x", "x", "x", "x, x.mean(-1)", "{'scores': x, 'positive': x > 0}", "[x, (x * 2, None)]"]
