import os

import pytest
import torch
from hypothesis import HealthCheck, settings

_always = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", max_examples=15, derandomize=True, **_always)
settings.register_profile("long", max_examples=int(os.environ.get("EXAMPLES", 500)), **_always)
settings.load_profile("quick")
# Tests run one process a core.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
