import inspect

import pytest

import roundtrip
from tests import reference

FUNCTIONS = {
    f"{module.__name__}.{name}": item
    for module, items in reference.public_names()
    for name, item in items.items()
    if inspect.isfunction(item) and module is not roundtrip.nn.functional
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_has_an_example(name):
    assert ">>> " in FUNCTIONS[name].__doc__


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run python -m tests.reference"
