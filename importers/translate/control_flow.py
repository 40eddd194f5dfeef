"""If, Loop and Scan as calls of `cond`, `loop` and `scan`, with their graphs as nested functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from roundtrip.errors import UnsupportedError
from roundtrip.importers.frontend import shape_arithmetic
from roundtrip.importers.translate.proxy import Known, TensorProxy, proxy_for
from roundtrip.ir.graph import Block
from roundtrip.onnx.dtypes import HOLDING_DTYPES
from roundtrip.onnx.graph import Node

if TYPE_CHECKING:
    from roundtrip.importers.translate.translator import Translator


def translate(translator: Translator, node: Node, inputs: list[Any]) -> None:
    {"If": _cond, "Loop": _loop, "Scan": _scan}[node.op_type](translator, node, inputs)


def _cond(translator: Translator, node: Node, inputs: list[Any]) -> None:
    numbers = inputs[0].known.numbers
    condition = inputs[0] if numbers is None else shape_arithmetic.as_list(numbers)[0]
    branches = [_block(translator, node, name) for name in ("then_branch", "else_branch")]
    translator.recorder.emit(translator.fresh(node.outputs), "cond", [condition, *branches], {})


def _loop(translator: Translator, node: Node, inputs: list[Any]) -> None:
    count, keep_going, *state = map(translator.whole, inputs, node.inputs)
    recorder = translator.recorder
    if keep_going is None:
        keep_going = proxy_for(Known(recorder, None, torch.bool, (), numbers=True))
    body = _block(translator, node, "body")
    keywords = _empty_outputs(node, 1 + len(state))
    # Paddle makes every variable loop state, whether or not anything reads it.
    pairs = zip(node.graphs["body"].inputs[2:], node.outputs)
    dead = {index for index, pair in enumerate(pairs) if not any(v.is_read for v in pair)}

    def kept(items: Sequence[Any], first: int) -> tuple[Any, ...]:
        return tuple(item for index, item in enumerate(items, -first) if index not in dead)

    body = Block(kept(body.inputs, 2), body.nodes, kept(body.output, 1))
    recorder.emit(
        kept(translator.fresh(node.outputs), 0), "loop", [body, count, keep_going, *kept(state, 0)], keywords
    )


def _scan(translator: Translator, node: Node, inputs: list[Any]) -> None:
    if node.version >= 9:
        results = _scan_once(translator, node, inputs)
    elif inputs[0] is not None:
        raise UnsupportedError(
            "Scan with `sequence_lens` was removed in opset 9. Convert the file to a newer opset."
        )
    else:  # Before opset 9, every input and output had a leading batch axis.
        recorder = translator.recorder
        with recorder.block() as nodes:
            rows = [proxy_for(Known(recorder, recorder.ref())) for _ in inputs[1:]]
            output = recorder.lower(tuple(_scan_once(translator, node, rows)))
        body = Block(recorder.lower(tuple(rows)), tuple(nodes), output)
        results = _call(translator, "scan", [body, [], inputs[1:]], {}, len(node.outputs))
    for value, result in zip(node.outputs, results):
        translator.define(value, result)


def _scan_once(translator: Translator, node: Node, inputs: list[Any]) -> list[TensorProxy]:
    def setting(*names: str) -> dict[int, int]:
        return {index: item for name in names for index, item in enumerate(node.attributes.get(name, ()))}

    def arranged(x: TensorProxy, target: str, *args: Any) -> TensorProxy:
        return _call(translator, target, [x, *args], {})[0]

    kept = len(inputs) - node.attributes["num_scan_inputs"]
    state, scanned = inputs[:kept], inputs[kept:]
    for index, axis in setting("scan_input_axes").items():
        scanned[index] = arranged(scanned[index], "Tensor.movedim", axis, 0) if axis else scanned[index]
    for index, backwards in setting("scan_input_directions", "directions").items():
        scanned[index] = arranged(scanned[index], "Tensor.flip", 0) if backwards else scanned[index]
    body = _block(translator, node, "body")
    results = _call(translator, "scan", [body, state, scanned], _empty_outputs(node, kept), len(node.outputs))
    state, rows = results[:kept], results[kept:]
    for index, backwards in setting("scan_output_directions").items():
        rows[index] = arranged(rows[index], "Tensor.flip", 0) if backwards else rows[index]
    for index, axis in setting("scan_output_axes").items():
        rows[index] = arranged(rows[index], "Tensor.movedim", 0, axis) if axis else rows[index]
    return state + rows


def _call(
    translator: Translator, target: str, args: Sequence[Any], keywords: dict[str, Any], count: int = 0
) -> list[TensorProxy]:
    recorder = translator.recorder
    refs = tuple(recorder.ref() for _ in range(count or 1))
    recorder.emit(refs if count else refs[0], target, args, keywords)
    return [proxy_for(Known(recorder, ref)) for ref in refs]


def _block(translator: Translator, node: Node, name: str) -> Block:
    with translator.recorder.block() as nodes:
        inputs, results = translator.graph(node.graphs[name])
        output = translator.recorder.lower(tuple(results))
    return Block(inputs, tuple(nodes), output)


def _empty_outputs(node: Node, carried: int) -> dict[str, Any]:
    """The types of the stacked outputs after zero iterations. As in onnxruntime, an unknown size is 0."""
    rows = node.graphs["body"].outputs[carried:]
    dtypes = [HOLDING_DTYPES.get(value.code, torch.float32) for value in rows]
    shapes = [tuple(size if type(size) is int else 0 for size in value.known_shape or ()) for value in rows]
    return {"empty": list(zip(dtypes, shapes))} if rows else {}
