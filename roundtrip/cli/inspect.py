"""`roundtrip inspect`."""

from dataclasses import asdict
from typing import Any

import roundtrip
from roundtrip.cli.file_info import opsets_text, read_facts, value_text
from roundtrip.cli.options import Depth, File, Json
from roundtrip.cli.terminal import say, say_json
from roundtrip.progress import progress
from roundtrip.text import table

_LONGEST_METADATA = 80


def inspect(file: File, depth: Depth = None, as_json: Json = False) -> None:
    """Show a file's signature, opset, producer, layers, shapes and parameters, without reading its weights.

    Example: roundtrip inspect model.onnx --depth 2
    """
    facts = read_facts(file)
    if not as_json:
        say(_text(facts))  # At once, since the layers need torch, which takes seconds to import.
    rows, problem = [], None
    with progress("Reading"):
        from roundtrip.api.summary import Summary
        from roundtrip.onnx import io

        with io.read(file):
            pass  # A damaged file is an error.
        # A file whose layers cannot be rebuilt still has a signature and operators to show.
        try:
            rows = roundtrip.summary(file).rows
        except roundtrip.RoundtripError as error:
            problem = str(error)
    rows = [row for row in rows if depth is None or row.path.count(".") < depth]
    if as_json:
        say_json(facts | {"layers": [asdict(row) for row in rows], "problem": problem})
    else:
        say(f"\nThe layers cannot be shown: {problem}" if problem else f"\n{Summary(rows)}")


def _text(facts: dict[str, Any]) -> str:
    rows = [["Opset", opsets_text(facts["opsets"])]]
    rows += [[side.title(), value_text(value)] for side in ("input", "output") for value in facts[f"{side}s"]]
    counts = [f"{count} {name}" for name, count in facts["operators"].items()]
    rows += [["" if at else "Nodes", ", ".join(counts[at : at + 6])] for at in range(0, len(counts), 6)]
    for key, text in facts["metadata"].items():
        rows.append(
            ["Metadata", f"{key}: {text[:_LONGEST_METADATA]}{'...' * (len(text) > _LONGEST_METADATA)}"]
        )
    return table(["Producer", facts["producer"] or "unknown"], rows)
