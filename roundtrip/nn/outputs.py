"""Replacements for the classes that a saved model returned its results in."""

from collections import OrderedDict, namedtuple
from functools import cache
from typing import Any

from torch.nn.utils.rnn import PackedSequence

from roundtrip._torch import register_mapping


class Output(OrderedDict[str, Any]):
    """Named results, read by attribute, key or position, like the dataclass that they were saved in.

    >>> result = roundtrip.nn.Output(logits=1, hidden=2)
    >>> result.logits, result["hidden"], result[0]
    (1, 2, 1)
    """

    def __getattr__(self, name: str) -> Any:
        # Python and torch look for their protocols in this way, and a field is none of those.
        if name not in self or name.startswith("__"):
            raise AttributeError(f"this output has {list(self)}, and no {name!r}")
        return self[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


register_mapping(Output)


def named_tuple(name: str, fields: dict[str, Any]) -> Any:
    return _tuple_class(name, tuple(fields))(*fields.values())


@cache
def _tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    # Recurrent layers know a packed sequence by its class.
    if (name, fields) == (PackedSequence.__name__, PackedSequence._fields):
        return PackedSequence
    base = namedtuple(name, fields)  # type: ignore[misc]
    return type(name, (base,), {"__reduce__": lambda self: (named_tuple, (name, self._asdict()))})
