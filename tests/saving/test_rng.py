"""A random number from outside torch is refused, whatever else runs in the process."""

import threading
from random import random

import pytest
import torch
from numpy.random import rand

import roundtrip


@pytest.mark.parametrize("draw", [random, rand])
def test_an_imported_draw_is_refused_beside_an_idle_thread(draw):
    finished = threading.Event()
    threading.Thread(target=finished.wait).start()
    try:
        with pytest.raises(roundtrip.RoundtripError, match="random number"):
            roundtrip.to_onnx(lambda x: x + draw(), torch.ones(2))
    finally:
        finished.set()
