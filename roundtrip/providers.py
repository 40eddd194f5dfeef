"""The registry through which a lower package calls a higher one. `roundtrip/__init__.py` fills it in."""

from functools import cache
from pkgutil import resolve_name
from typing import Any

# Each as "module:name", so that it is imported on first use.
PROVIDERS: dict[str, str] = {}


@cache
def provided(name: str) -> Any:
    return resolve_name(PROVIDERS[name])
