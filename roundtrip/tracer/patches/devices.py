"""Device queries and autocast: a model is traced as on its own device, and recorded to run on any."""

from typing import Any

import torch

from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.run import EXTRA_PATCHES
from roundtrip.tracer.tensor_queries import handles
from roundtrip.tracer.tracer import Tracer
from roundtrip.tracer.undo import redirect


def _device_of(tracer: Tracer, x: torch.Tensor) -> torch.device:
    real = tracer.value(x).tensor
    return tracer.device if real is None or real.is_meta else real.device


@handles("is_cuda is_mps is_xpu is_xla is_meta is_cpu")
def on_device(tracer: Tracer, function: Any, x: torch.Tensor) -> bool:
    return bool(function.__self__.__name__ == f"is_{_device_of(tracer, x).type}")


@handles("get_device")
def device_index(tracer: Tracer, function: Any, x: torch.Tensor) -> int:
    index = _device_of(tracer, x).index
    return -1 if index is None else index


@handles("device")
def device(tracer: Tracer, function: Any, *args: Any, **kwargs: Any) -> Any:
    if function is torch.device:
        return function(*args, **kwargs)
    return tracer.lend(_device_of(tracer, args[0]), args[0])


@handles("cuda xpu")
def moved(tracer: Tracer, function: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ == tracer.device.type:
        return tracer.call(torch.Tensor.to, (x, tracer.device), {})
    return tracer.call(function, (x, *args), kwargs)


def _watch_autocast(tracer: Tracer) -> None:
    """Note what each `autocast` asks for. torch's own state forgets that where the device is absent."""
    make = torch.autocast.__init__
    enter: Any = torch.autocast.__enter__

    def making(
        region: Any, device_type: str, dtype: Any = None, enabled: bool = True, *rest: Any, **more: Any
    ) -> None:
        make(region, device_type, dtype, enabled, *rest, **more)
        region.is_asked_for = enabled

    def entering(region: Any) -> Any:
        is_on = getattr(region, "is_asked_for", region._enabled)
        tracer.autocasts[torch_state.autocast_depth() :] = [(region.device, is_on and region.fast_dtype)]
        return enter(region)

    tracer.autocasts = [("", False)] * torch_state.autocast_depth()
    redirect(torch.autocast, "__init__", making)
    redirect(torch.autocast, "__enter__", entering)


EXTRA_PATCHES.append(_watch_autocast)
