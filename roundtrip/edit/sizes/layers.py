"""Size rules for calls in which a changed axis meets a constant, another tensor or a literal size."""

from typing import Any

from roundtrip.edit.channels import tensor_rules
from roundtrip.edit.channels.ties import RULES as CHANNEL_RULES
from roundtrip.edit.core.tapes import function_of, sizes_in, tensors_of
from roundtrip.edit.sizes.ambiguity import FOLLOW, KEEP, SCALE
from roundtrip.edit.sizes.expression import Op, Size, olds, total
from roundtrip.edit.sizes.indices import position
from roundtrip.edit.sizes.propagation import RULES, Axes, Propagation, rule
from roundtrip.edit.sizes.tables import fit
from roundtrip.ir.tape import Var

# The ONNX operators whose second input has positions or sizes.
_BY_POSITION = (
    *("Gather", "Scatter", "GridSample", "ReverseSequence", "Compress", "Pad", "Slice", "Tile", "Expand"),
    *("Col2Im", "CenterCropPad", "AffineGrid", "DFT"),
)


def _common(p: Propagation, values: list[Var]) -> Axes:
    """The axes that these are broadcast to, or agree in."""
    shapes = [p.axes(value) for value in values]
    rank = max(map(len, shapes))
    return tuple(
        max((shape[axis] for shape in shapes if -axis <= len(shape)), key=lambda s: (s.old, s.varies))
        for axis in range(-rank, 0)
    )


def elementwise(p: Propagation, *args: Any, **kwargs: Any) -> None:
    if given := tensors_of((args, kwargs)):
        axes = _common(p, given)
        for value in dict.fromkeys(given):
            fit(p, value, axes)


RULES |= {
    name: elementwise
    for name, function in CHANNEL_RULES.items()
    if function in (tensor_rules.elementwise, tensor_rules.where)
}


@rule("cat concat concatenate")
def cat(p: Propagation, tensors: Any, dim: int = 0) -> Axes | None:
    axes = _common(p, tensors)
    dim %= len(axes)
    if any(len(p.axes(value)) != len(axes) for value in tensors):
        return None
    parts = [p.axes(value)[dim] for value in tensors]
    for value, part in dict(zip(tensors, parts)).items():
        fit(p, value, (*axes[:dim], part, *axes[dim + 1 :]), broadcasts=False)
        # A few learnt tokens go in front. Zeros behind may fill up to a length.
        is_sized = part.old > 1 and (p.known(part.old) or value is tensors[-1])
        if is_sized and p.is_constant(value) and any(size.varies for size in parts):
            p.suspect(f"constant of {part.old} joined on")
    if not any(size.varies for size in (*axes, *parts)):
        return None
    made = p.inferred()[0]
    return (*made[:dim], total(parts), *made[dim + 1 :])


@rule("stack")
def stack(p: Propagation, tensors: Any, dim: int = 0) -> None:
    axes = _common(p, tensors)
    for value in dict.fromkeys(tensors):
        fit(p, value, axes, broadcasts=False)


@rule("scaled_dot_product_attention")
def attention(
    p: Propagation, query: Var, key: Var, value: Var, attn_mask: Any = None, *_: Any, **__: Any
) -> None:
    if attn_mask is not None:
        fit(p, attn_mask, (*p.axes(query)[:-1], p.axes(key)[-2]))


@rule("multi_head_attention_forward")
def multi_head(p: Propagation, query: Var, key: Var, *args: Any, **kwargs: Any) -> None:
    if (mask := kwargs.get("attn_mask")) is not None:
        fit(p, mask, (*p.axes(mask)[:-2], p.axes(query)[0], p.axes(key)[0]))


@rule("return")
def outputs(p: Propagation, results: list[Var]) -> None:
    """A detector may return its priors beside what it predicts for them."""
    changed = {size.old: size for value in results for size in p.axes(value) if size.varies and size.old > 1}
    for value in filter(p.is_constant, results):
        fit(p, value, tuple(changed.get(size.old, size) for size in p.axes(value)))


def _resized(p: Propagation, given: Axes, stated: list[Any]) -> list[Any]:
    """A size to resize to may be another tensor's, a multiple of the input's, or the author's own."""
    if not p.shapes or any(type(item) is not int for item in stated):
        return stated
    found = [
        run
        for shape in p.shapes.values()
        for start in range(len(shape))
        if olds(run := shape[start : start + len(stated)]) == tuple(stated)
        and any(size.varies for size in run)
    ]
    # A layer's setting cannot be computed from the input, so its author may have copied the size there.
    p.stores_sizes |= bool(found and p.place.caller and p.place.caller.step.stock)
    scaled = [size * item // size.old for size, item in zip(given, stated)]
    readings: list[tuple[str, Any]] = [(FOLLOW, list(run)) for run in found]
    readings += [(SCALE if found else FOLLOW, scaled)] if any(size.varies for size in given) else []
    chosen: list[Any] = p.choose(f"resize to {'x'.join(map(str, stated))}", [*readings, (KEEP, stated)])
    return chosen


def _check_scales(p: Propagation, given: Axes, scales: list[Any]) -> None:
    """Before opset 11 a size can only be written as its ratio to the input's."""
    scales = scales * len(given) if len(scales) == 1 else scales
    for size, scale in zip(given, scales):
        if size.varies and type(scale) is float and not (scale * 4).is_integer():
            p.suspect(f"resize by {scale:g}")
            return


@rule("interpolate")
def interpolate(p: Propagation, x: Var, size: Any = None, *rest: Any, **kwargs: Any) -> None:
    given = p.axes(x)[2:]
    if size is None:
        _check_scales(p, given, sizes_in(rest[0] if rest else kwargs.get("scale_factor")))
        return
    stated = list(size) if type(size) in (tuple, list) else [size] * len(given)
    if (new := _resized(p, given, stated)) != stated:
        p.rewrite(p.call.target, x, tuple(new), *rest, **kwargs)


@rule("onnx_op")
def operator(p: Propagation, name: str, *inputs: Any, **attributes: Any) -> None:
    changed = [size for value in tensors_of(inputs) for size in p.axes(value) if size.varies]
    if name in ("Resize", "Upsample"):
        given = p.axes(inputs[0])
        given = tuple(given[axis] for axis in attributes.get("axes") or range(len(given)))
        if len(inputs) < 4 and type(inputs[-1]) is list:
            _check_scales(p, given, inputs[-1])
        elif type(stated := inputs[-1]) is list:
            same = [size.varies is False and p.number(n).old == size.old for size, n in zip(given, stated)]
            start = min(same.index(False) if False in same else len(same) - 1, 2)
            end = len(stated) - (start == 1 and len(stated) > 3 and same[-1])
            if (new := _resized(p, given[start:end], stated[start:end])) != stated[start:end]:
                sizes = [*stated[:start], *new, *stated[end:]]
                p.rewrite(p.call.target, name, *inputs[:-1], sizes, **attributes)
    elif name == "TopK" and type(inputs[-1]) is list:
        axis = attributes.get("axis", -1)
        if type(count := position(p, inputs[1][0], p.axes(inputs[0])[axis], "top")) is Size:
            p.rewrite(p.call.target, name, inputs[0], [count], **attributes)
        # Its own rule looks at values, and so cannot run on shapes alone.
        p.call = Op("Tensor.topk", inputs[0], count, axis)
    elif changed and name.startswith(_BY_POSITION) and all(map(p.is_constant, inputs[1:2])):
        p.suspect(f"arguments of {name}")


@rule("opaque_op")
def opaque(p: Propagation, *args: Any, **kwargs: Any) -> list[Axes]:
    return p.by_old_sizes(tensors_of(args))


def _check_padding(p: Propagation, x: Var, stride: Any, padding: Any) -> None:
    """TensorFlow's "same" padding is even at some sizes, and then looks like any other."""
    if not p.problem.draft.interface.pads_by_size:
        return
    given = p.axes(x)[2:]
    strides, pads = ((sizes_in(item) * len(given))[: len(given)] for item in (stride, padding))
    for size, step, pad in zip(given, strides, pads):
        is_strided = size.varies and type(step) is int and step > 1
        if is_strided and pad and (size.formula or (size.new - size.old) % step):
            p.suspect(f"padding {pad} of {size.old}")
            return


@rule("conv1d conv2d conv3d")
def convolution(
    p: Propagation,
    x: Var,
    weight: Var,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    *_: Any,
    **__: Any,
) -> None:
    _check_padding(p, x, stride, padding)


@rule(" ".join(f"{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)))
def pool(
    p: Propagation, x: Var, kernel_size: Any, stride: Any = None, padding: Any = 0, *_: Any, **__: Any
) -> None:
    """Exporters write adaptive pooling as the plain kind, with a kernel that follows from the size."""
    name, result = function_of(p.place.step), p.place.step.result
    rank = int(name[-2])
    given, kernel = p.axes(x)[-rank:], (sizes_in(kernel_size) * rank)[:rank]
    _check_padding(p, x, stride or kernel_size, padding)
    if type(result) is not Var or any(sizes_in(padding)) or not any(size.varies for size in given):
        return
    made, strides = olds(p.axes(result)[-rank:]), (sizes_in(stride or kernel_size) * rank)[:rank]
    tiles = all(
        type(k) is int and k * n == size.old and (n == 1 or s == k)
        for k, s, n, size in zip(kernel, strides, made, given)
    )
    is_global = any(size.varies and n == 1 < size.old for size, n in zip(given, made))
    p.stores_sizes |= tiles and is_global
    if tiles and (is_global or name.startswith("avg") or max(kernel) > 3):
        readings = [(KEEP, "kernel"), (FOLLOW, "output")]
        subject = f"pool by {'x'.join(map(str, kernel))}"
        if p.choose(subject, readings, is_presumed=max(kernel) <= 2 and not is_global) == "output":
            p.rewrite(f"F.adaptive_{name}", x, made)


@rule(" ".join(f"adaptive_{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)))
@rule("fold affine_grid as_strided unfold tensor_split linspace eye one_hot fft ifft rfft irfft")
def with_sizes(p: Propagation, *args: Any, **kwargs: Any) -> None:
    name = function_of(p.place.step)
    for item in sizes_in(args, {key: item for key, item in kwargs.items() if key != "dim"}):
        if type(item) is int and item > 3 and p.known(item):
            p.suspect(f"{name} with {item}")
            return
