"""torchvision's detection helpers, which branch and loop in Python on how many boxes there are."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from roundtrip.nn.control import scan
from roundtrip.tracer.builtin_patches import shadow
from roundtrip.tracer.run import EXTRA_PATCHES
from roundtrip.tracer.tracer import Tracer
from roundtrip.tracer.undo import redirect


def _batched_nms(
    _: Any, boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float
) -> Any:
    """Move the classes apart and suppress once, as torchvision does whenever it is traced."""
    largest = torch.cat([boxes.flatten(), boxes.new_full((1,), -torch.inf)]).max()
    moved = boxes + (idxs.to(boxes.dtype) * (largest + 1)).unsqueeze(1)
    return torch.ops.torchvision.nms(moved, scores, iou_threshold)


def _decode(_: Any, coder: Any, codes: torch.Tensor, boxes: list[torch.Tensor]) -> Any:
    return coder.decode_single(codes.flatten(1), torch.cat(boxes)).unflatten(1, (-1, 4))


def _box_by_box(original: Callable[..., Any], maps: torch.Tensor, boxes: torch.Tensor, *rest: Any) -> Any:
    """Scan a function of all boxes over one box at a time, so that its own loop has a known length."""

    def body(one_map: torch.Tensor, box: torch.Tensor) -> Any:
        found = original(one_map[None], box[None], *rest)
        return tuple(rows[0] for rows in (found if isinstance(found, tuple) else [found]))

    results = scan(body, [], [maps, boxes])
    return results if results[1:] else results[0]


def _pasted(original: Callable[..., Any], masks: torch.Tensor, boxes: torch.Tensor, *rest: Any) -> Any:
    """With one box more, since a scan over no boxes would not know the image's size."""
    masks, boxes = (torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in (masks, boxes))
    return _box_by_box(original, masks, boxes, *rest)[:-1]


def _with_plain_box(original: Callable[..., Any], mask: torch.Tensor, box: torch.Tensor, *rest: Any) -> Any:
    return original(mask, box.tolist(), *rest)


_DETECTION = "torchvision.models.detection"
_SUBSTITUTES: dict[tuple[str, ...], Callable[..., Any]] = {
    ("torchvision.ops", "batched_nms"): _batched_nms,
    ("torchvision.ops.boxes", "batched_nms"): _batched_nms,
    (f"{_DETECTION}._utils", "BoxCoder", "decode"): _decode,
    (f"{_DETECTION}.roi_heads", "heatmaps_to_keypoints"): _box_by_box,
    (f"{_DETECTION}.roi_heads", "paste_mask_in_image"): _with_plain_box,
    (f"{_DETECTION}.transform", "paste_masks_in_image"): _pasted,
}


def _without_counting_boxes(tracer: Tracer) -> None:
    for (module, *classes, name), substitute in _SUBSTITUTES.items():
        home: Any = sys.modules.get(module)
        home = getattr(home, classes[0], None) if classes else home
        if original := getattr(home, name, None):
            redirect(home, name, partial(substitute, original))


def _with_symbolic_builtins(tracer: Tracer) -> None:
    """To find out that these files need them would take a trace each."""
    for name in ("transform", "_utils", "roi_heads"):
        if home := sys.modules.get(f"{_DETECTION}.{name}"):
            shadow(vars(home), {"len", "min", "max", "int", "float"})


EXTRA_PATCHES.extend([_without_counting_boxes, _with_symbolic_builtins])
