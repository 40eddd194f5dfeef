"""Counting n-grams of token ids."""

import torch
from torch import Tensor

from roundtrip.importers.operators.common import expect
from roundtrip.importers.registry import imports


@imports("TfIdfVectorizer")
def tf_idf(
    tokens: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int],
    weights: list[float] | None,
) -> Tensor:
    expect("mode", mode, ("TF", "IDF", "TFIDF"))
    rows = torch.atleast_2d(tokens).long()
    counts = []
    # The pool holds the 1-grams, then the 2-grams and so on.
    for length, (start, end) in enumerate(zip(ngram_counts, [*ngram_counts[1:], None]), 1):
        grams = rows.new_tensor(pool_int64s[start:end]).view(-1, length)
        skips = (
            range(max_skip_count + 1 if length > 1 else 1)
            if min_gram_length <= length <= max_gram_length
            else ()
        )
        counts.append(_occurrences(rows, grams, [skip + 1 for skip in skips]))
    scores = torch.cat(counts, 1)
    scores = scores.clamp(max=1) if mode == "IDF" else scores
    scores = scores * scores.new_tensor(weights) if weights and mode != "TF" else scores
    result = scores.new_zeros(len(rows), max(ngram_indexes) + 1).index_add(
        1, rows.new_tensor(ngram_indexes), scores
    )
    return result if tokens.ndim == 2 else result[0]


def _occurrences(rows: Tensor, grams: Tensor, strides: list[int]) -> Tensor:
    """How often each n-gram is in each row, with its tokens any of these distances apart."""
    found = rows.new_zeros(len(rows), len(grams), dtype=torch.float32)
    for stride in strides:
        span = (grams.shape[1] - 1) * stride + 1
        if span <= rows.shape[1] and found.numel():
            windows = rows.unfold(1, span, 1)[..., ::stride]
            distinct, ids = torch.cat([grams, windows.flatten(0, 1)]).unique(dim=0, return_inverse=True)
            seen = ids[len(grams) :].view(windows.shape[:2])
            tally = found.new_zeros(len(rows), len(distinct)).scatter_add(1, seen, found.new_ones(seen.shape))
            found = found + tally[:, ids[: len(grams)]]
    return found
