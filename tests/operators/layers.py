"""Drawing for the operators of neural networks, with a check of their gradients."""

import numpy as np
import torch

from tests.operators.drawing import is_float
from tests.operators.runner import bind_node, check, make_node, run_onnxruntime, to_torch

MICROSOFT = "com.microsoft"


def real(case, *shape):
    """float32 values with no ties."""
    return case.random.standard_normal(shape).astype("f")


def maybe(case, value):
    return value if case.pick(False, True) else None


def some(case, count, low, high):
    return [case.integer(low, high) for _ in range(count)]


def revised(case, **attributes):
    """Those of the attributes that the revision has."""
    return {name: value for name, value in attributes.items() if name in case.schema.attributes}


def window(case, rank):
    """A window's attributes, and spatial sizes that it fits in."""
    kernel, strides = some(case, rank, 1, 4), some(case, rank, 1, 3)
    automatic = ["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"] * ("auto_pad" in case.schema.attributes)
    auto_pad = case.pick("NOTSET", *automatic)
    # onnxruntime refuses or ignores dilations with automatic padding.
    dilated = "dilations" in case.schema.attributes and not auto_pad.startswith("SAME")
    dilations = some(case, rank, 1, 2) if dilated else [1] * rank
    before = [case.integer(0, size - 1) for size in kernel]
    pads = before + case.pick(before, [case.integer(0, size - 1) for size in kernel])
    sizes = [(size - 1) * dilation + case.integer(1, 4) for size, dilation in zip(kernel, dilations)]
    padding = {"pads": pads} if auto_pad == "NOTSET" else {}
    settings = revised(case, strides=strides, dilations=dilations, auto_pad=auto_pad, **padding)
    return settings | {"kernel_shape": kernel}, sizes


def check_trainable(case, *inputs, learning=None, outputs=1, **settings):
    """Check the results, and then that they survive other precisions and have gradients.

    `learning` has the positions of the inputs that gradients must reach: by default every float one.
    """
    case.check(*inputs, outputs=outputs, **settings)
    attributes = {name: value for name, value in settings.items() if name not in ("judge", "rtol", "atol")}
    node = make_node(case.operator, inputs, outputs, **attributes)
    rule, inputs = bind_node(node, case.opset), inputs[: len(node.input)]
    floats = [index for index, value in enumerate(inputs) if value is not None and is_float(value.dtype)]
    learning = floats if learning is None else learning
    for dtype in (torch.float32, case.pick(torch.float16, torch.bfloat16, torch.float64)):
        tensors = [to_torch(value) for value in inputs]
        for index in learning:
            tensors[index] = tensors[index].to(dtype).requires_grad_()
        result = rule(*tensors)[0]
        assert result.dtype == dtype
        gradients = torch.autograd.grad(result.sum(), [tensors[index] for index in learning])
        assert all(gradient.isfinite().all() for gradient in gradients)


def check_microsoft(operator, *inputs, **settings):
    check(operator, list(inputs), 1, domain=MICROSOFT, **{"judge": run_onnxruntime} | settings)


def scalar(value, dtype="f"):
    return np.array(value, dtype)


def stored(case, dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(case.random.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def scales(case, *shape):
    return np.asarray(case.random.uniform(0.01, 0.05, shape), "f")
