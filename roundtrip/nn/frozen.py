"""Read-only containers, for the attributes whose values are written into a loaded model's `forward`."""

from typing import Any, NoReturn

from roundtrip.errors import CallError


def _refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
    kind = "list" if isinstance(self, list) else "config" if isinstance(self, Config) else "dict"
    raise CallError(
        f"this {kind} is read-only, since `forward` would not follow a change. "
        "Change it on the original model and save that again, or work on a `.copy()`."
    )


class FrozenList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> Any:
        return type(self), (list(self),)


class FrozenDict(dict[Any, Any]):
    __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __setitem__(self, key: Any, item: Any) -> None:
        # Libraries such as peft make sure of a setting by assigning it.
        if key not in self or repr(self[key]) != repr(item):
            _refuse(self)

    def __reduce__(self) -> Any:
        return type(self), (dict(self),)


class Config(FrozenDict):
    """The fields of a config, a dataclass or a `Namespace`, read by attribute or key. It is read-only.

    >>> config = roundtrip.nn.Config(hidden_size=8, labels=["cat", "dog"])
    >>> config.hidden_size, config["labels"]
    (8, ['cat', 'dog'])
    """

    __setattr__ = FrozenDict.__setitem__
    __delattr__ = _refuse

    def __getattr__(self, name: str) -> Any:
        # Python and torch look for their protocols in this way, and a field is none of those.
        if name not in self or name.startswith("_"):
            raise AttributeError(f"this config has no {name!r}")
        return self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]

    def to_dict(self) -> dict[str, Any]:
        """A copy in plain dicts and lists."""
        return {name: _thawed(item) for name, item in self.items()}


def _thawed(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _thawed(part) for key, part in item.items()}
    return list(map(_thawed, item)) if isinstance(item, list) else item
