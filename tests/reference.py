"""Writes docs/reference.md from the docstrings: python -m tests.reference"""

import inspect
import re
from pathlib import Path

import roundtrip
from roundtrip import errors

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"


def public_names():
    """Each public module, with its functions and classes by name."""
    for module in (roundtrip, roundtrip.edit, roundtrip.nn, roundtrip.nn.functional, roundtrip.testing):
        items = {name: getattr(module, name) for name in module.__all__}
        yield module, {name: item for name, item in items.items() if not inspect.ismodule(item)}
    yield (
        errors,
        {
            name: item
            for name, item in vars(errors).items()
            if getattr(item, "__base__", None) is errors.RoundtripError
        },
    )


def _signature(item):
    if inspect.isclass(item) and issubclass(item, Exception | dict):
        return ""
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values()]
    return str(inspect.Signature(plain))


def _markdown(docstring):
    paragraphs = []
    for text in docstring.split("\n\n"):
        if text.startswith(">>>"):
            text = f"```pycon\n{text}\n```"
        elif re.match(r"(Args|Raises):\n", text):
            text = re.sub(r"\n    (\*?\w+):", r"\n- `\1`:", text.replace(":\n", ":\n\n", 1)).replace(
                "\n      ", "\n"
            )
        paragraphs.append(text)
    return "\n\n".join(paragraphs)


def page():
    parts = ["# Reference", "Made from the docstrings by `python -m tests.reference`."]
    for module, items in public_names():
        parts += [f"## `{module.__name__}`", _markdown(inspect.getdoc(module))]
        for name, item in items.items():
            parts += [
                f"### `{name}`",
                f"`{name}{_signature(item)}`" if _signature(item) else "",
                _markdown(inspect.getdoc(item)),
            ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
