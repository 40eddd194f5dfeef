"""NaN in reductions and orderings, and integers that doubles cannot hold, at each opset."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F

import roundtrip
from tests.export.judge import agree, agrees, export, operators

# Each call, and the lowest opset that has to work when the first axis is dynamic.
ON_INTEGERS = {
    "x.sum(), x.sum(0), x.sum(-1, keepdim=True), x[None].sum((0, 1)), x.int().sum(0)": 7,
    "x[x > 2**63 - 2].sum(), x[:0].sum(0), x[x > 2**63 - 2].prod(), x[:0].prod(0)": 10,
    "x.prod(1), x[:, :4].prod(1, keepdim=True), x.int().prod(1)": 7,
    "x.prod(), x.prod(0), x.cumprod(0), x.cumsum(0)": 9,
    "x @ x.T, torch.einsum('ab->b', x), x[0].dot(x[0]), x.int() @ x.int().T": 9,
    "x**5, x**0, 2 ** (x % 80 - 9), (-6) ** (x % 80), (x % 9) ** 25": 7,
    "x ** x.flip(1), 3 ** (x % 80), (x % 5 - 2) ** x, (x % 99).int() ** (x % 50).int(), x[0] ** x": 9,
    "x < x[:, :1], x >= x + 1, x > 2**60 + 1, x <= -(2**60), x < 5, x == x[:, :1]": 7,
    "x.maximum(x + 1), x.clamp(-(2**60) - 1, 2**60 + 1), x.relu(), F.hardtanh(x, -3, 2**30 + 1)": 7,
    "x.max(1), x.min(0), x.amax(), x.argmin(), x.cummax(1)": 9,
    "F.pad(x, (1, 2), value=2**30 + 1), F.pad(x, (1, -1)), F.pad(x.int(), (0, 1), value=2**30 + 1)": 7,
    "F.pad(x, (1, 2), 'reflect'), F.pad(x, (1, 2), 'replicate')": 11,
    "x.sort(stable=True), x.sort(descending=True, stable=True), x.topk(2)[0], x.median(1)[0]": 9,
    "x.sort(dim=0, stable=True), x.int().sort(dim=0, stable=True)": 10,
    "F.max_pool2d(x[None], (1, 2)), F.max_pool2d(x[None], 3, 2, 1, return_indices=True)": 11,
    "x * 0 + (x[0, 0] % 2**30).item() ** 2, x * 0 + 3 ** (x.size(0) + 33)": 9,
}
ON_FLOATS = {
    "x.max(), x.min(), x.amax(1), x.amin(0, True), x.aminmax(dim=1), x[0, 0].max()": 7,
    "x.max(1), x.min(0, True), x.argmax(), x.argmin(), x.argmax(0), x.argmin(-1, True)": 7,
    "x.norm(math.inf, 1), x.norm(-math.inf, 0), torch.linalg.matrix_norm(x, 1)": 7,
    "x.sort(stable=True), x.argsort(descending=True, stable=True), x.kthvalue(4)[0]": 9,
    "x.topk(2)[0], x.topk(4, largest=False)[0]": 9,
    "x.T[:, :1].T.sort(stable=True)": 7,
    "x.sort(dim=0, stable=True), x.median(), x.median(0)[0], x.nanmedian(), x.nanmedian(0, True)[0]": 11,
    "x.median(1)[1] * x.isnan().any(1), x.median(1, True)[0], x.nanmedian(1)[0]": 11,
    "x.clamp(-9, 9).quantile(0.3, 1), x.quantile(x.new_tensor([0, 0.5]), 0, True, interpolation='lower')": 11,
    "x.cummax(1), x.cummin(0)": 9,
    "x.unique(return_counts=True), x.unique()[x.unique(return_inverse=True)[1]]": 11,
    "x.scatter_reduce(1, x.isinf().long(), x.flip(1), 'amax')": 18,
    "x.scatter_reduce(1, x.isinf().long(), x.flip(1), 'amin', include_self=False)": 18,
}


def compiled(calls):
    return eval(f"lambda x: ({calls},)", {"torch": torch, "F": F, "math": math})


def among(values, rows, dtype):
    return torch.tensor(values, dtype=dtype)[torch.randint(len(values), (rows, 7))]


@pytest.mark.parametrize("calls", ON_INTEGERS)
def test_large_integers_are_exact(calls):
    large = [2**53 + 1, 2**60, 2**60 + 1, 2**60 + 2, 2**63 - 3, 3**39, 2**32 - 1, 2**31]
    values = [*large, *[-n for n in large], -3, -1, 1, 7]
    examples = [among(values, rows, torch.int64) for rows in (3, 1, 5)]
    # A product of odd numbers does not overflow to 0.
    agrees(compiled(calls), [*examples, among(values, 4, torch.int64) | 1], ON_INTEGERS[calls])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("calls", ON_FLOATS)
def test_nan_is_ordered_as_in_torch(calls, dtype):
    if "quantile" in calls and dtype == torch.float16:
        pytest.skip("torch has no such kernel")
    info = torch.finfo(dtype)
    values = [math.inf, -math.inf, info.max, info.min, 0.0, 1.0, -2.5]
    examples = [among(values + [math.nan] * nans, rows, dtype) for rows, nans in [(3, 1), (40, 1), (4, 9)]]
    examples += [among(values, 5, dtype), among([math.nan], 1, dtype)]
    agrees(compiled(calls), examples, ON_FLOATS[calls])


@pytest.mark.parametrize(
    ("calls", "wanted"),
    [
        ("x.amax(1)", "torch.amax"),
        ("x.argmax(-1)", "torch.argmax"),
        ("x.argmin(0)", "torch.argmin"),
        ("x.min(0, True)[0]", "torch.amin"),
        ("(e := (x - x.amax(1, True)).exp()) / e.sum(1, True)", "torch.softmax"),
    ],
)
def test_the_nodes_that_keep_nan_load_as_one_call(calls, wanted):
    proto = export(compiled(calls), torch.randn(3, 4))
    del proto.metadata_props[:]
    source = inspect.getsource((loaded := roundtrip.load(proto)).forward)
    assert wanted in source and "abs" not in source
    agree(proto, loaded, [among([math.nan, math.inf, 1, 2, 3, 4, 5], 9, torch.float32)])


def test_integers_and_counts_need_no_more_nodes():
    def function(x):
        return x.max(1), x.sort(), (x > 0).sum(1), x.to(torch.uint8).sum()

    found = operators(export(function, torch.ones(2, 3, dtype=torch.int64)))
    assert set(found) == {"ReduceMax", "ArgMax", "Shape", "TopK", "Greater", "Cast", "ReduceSum"}


@pytest.mark.parametrize("opset", [7, 8, 9, 10])
def test_token_ids_and_masks_save_at_old_opsets(opset):
    embedding = torch.nn.Embedding(50, 4)

    def function(ids, mask):
        shifted = F.pad(ids, (1, -1), value=1).clamp(max=40)
        kept = (ids > 2) & (mask > 0) & (ids != shifted)
        return (embedding(shifted) * kept[..., None]).sum(1) / mask.sum(1, keepdim=True), ids.argmax(-1)

    proto = export(function, torch.randint(50, (2, 5)), torch.ones(2, 5, dtype=torch.int64), opset=opset)
    agree(proto, function, [torch.randint(50, (3, 8)), torch.randint(2, (3, 8))])


def test_what_doubles_would_round_is_refused():
    with pytest.raises(roundtrip.RoundtripError, match="doubles would round it"):
        export(lambda x: F.avg_pool1d(x, 2), torch.ones(2, 4, dtype=torch.int64))
