"""Every family comes back identical, and agrees with onnxruntime at a new size."""

import pytest

from tests.models.sweep import check
from tests.models.zoo import SWEEP

QUICK = ("torchvision/squeezenet1_1", "transformers/bert", "transformers/gpt2", "transformers/llama")


@pytest.mark.parametrize("name", QUICK)
def test_a_common_family_keeps_its_axes_dynamic(name):
    assert check(name) == "batch and size"


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SWEEP if name not in QUICK])
def test_family(name):
    check(name)
