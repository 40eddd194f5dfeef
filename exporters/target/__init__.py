"""`target="onnxruntime"`: rewrites of a lowered graph that use that runtime's own operators."""

from typing import Literal, get_args

from roundtrip.errors import ExportError

Target = Literal["onnx", "onnxruntime"]

# The lowest opset for onnxruntime's operators. From here on, Softmax works along one axis.
LOWEST_OPSET = 13


def check_target(target: object, opset: int | None) -> None:
    if target is not None and target not in get_args(Target):
        raise ExportError(f'`target` is {target!r:.60}. Give "onnxruntime", or "onnx" for any runtime.')
    if target == "onnxruntime" and isinstance(opset, int) and opset < LOWEST_OPSET:
        raise ExportError(
            f'`target="onnxruntime"` needs opset {LOWEST_OPSET} or later. Give that, or `target="onnx"`.'
        )
