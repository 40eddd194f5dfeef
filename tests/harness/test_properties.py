"""The quick, seeded run of every property."""

import pytest

from tests.harness.properties import PROPERTIES

EXAMPLES = {"round_trip": 120, "foreign_graph": 40, "nothing_is_left_changed": 30}


@pytest.mark.parametrize("name", PROPERTIES)
def test_it_holds(name):
    wanted, seed = EXAMPLES.get(name, 8), 0
    while wanted:
        wanted -= PROPERTIES[name].try_seed(seed, shrink=True)
        seed += 1
        assert seed < 2000, "nearly every example is discarded"
