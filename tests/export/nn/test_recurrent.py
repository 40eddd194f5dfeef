from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.export.judge import agrees, drawn, pick

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def recurrent(data):
    kinds = [nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")]
    kind = pick(data, *kinds, partial(nn.LSTM, proj_size=2))
    flags = {name: pick(data, True, False) for name in ("bias", "batch_first", "bidirectional")}
    return kind(3, 4, num_layers=pick(data, 2, 1), **flags).eval()


@drawn
def test_layers(data):
    layer, has_batch = recurrent(data), pick(data, True, False)
    examples = [torch.randn(a, b, 3) if has_batch else torch.randn(a, 3) for a, b in [(2, 5), (4, 3), (1, 1)]]
    if pick(data, True, False):
        with torch.no_grad():
            examples = [(x, layer(torch.randn_like(x))[1]) for x in examples]
    agrees(layer, examples, since=9 if layer.proj_size else 7)


@drawn
def test_cells(data):
    kind = pick(data, nn.LSTMCell, nn.GRUCell, nn.RNNCell, partial(nn.RNNCell, nonlinearity="relu"))
    cell = kind(3, 4, bias=pick(data, True, False))
    agrees(lambda x: cell(x, cell(x)), [torch.randn(n, 3) for n in (2, 5, 1)])


@drawn
def test_packed_sequences(data):
    layer, total, changed = recurrent(data), pick(data, None, 9), pick(data, False, True)

    def tagger(x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y, state = layer(packed._replace(data=packed.data * 2) if changed else packed)
        return pad_packed_sequence(y, layer.batch_first, -1.0, total), state

    batches = [(6, [2, 5, 3]), (7, [7, 1, 4, 6]), (1, [1])]
    examples = [(torch.randn(len(lengths), steps, 3), torch.tensor(lengths)) for steps, lengths in batches]
    assert ("Compress" in agrees(tagger, examples, since=11)[20]) == changed
