"""The fused observer and fake quantiser of `torch.ao`, which its default settings for training use."""

from typing import Any

import torch

from roundtrip.tracer.tracer import EXTENSIONS, Tracer


def _observe_and_quantise(
    tracer: Tracer,
    input: torch.Tensor,
    observer_on: torch.Tensor,
    fake_quant_on: torch.Tensor,
    running_min: torch.Tensor,
    running_max: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> Any:
    tracer.on_mode_use()
    if tracer.frame.call.training:
        state = observer_on, fake_quant_on, running_min, running_max, scale, zero_point
        settings = averaging_const, quant_min, quant_max, ch_axis, per_row_fake_quant, symmetric_quant
        return tracer.call(torch.fused_moving_avg_obs_fake_quant, (input, *state, *settings), {})
    with tracer:
        if observer_on:
            raise tracer.refusal(
                "its observer is on, so each call in eval mode moves its scale",
                "Call `model.apply(torch.ao.quantization.disable_observer)` first.",
            )
        if not fake_quant_on:
            return input.clone()
        if per_row_fake_quant:
            return torch.fake_quantize_per_channel_affine(
                input, scale, zero_point, ch_axis, quant_min, quant_max
            )
        return torch.fake_quantize_per_tensor_affine(input, scale, zero_point, quant_min, quant_max)


def _refuse_conversion(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    raise tracer.refusal(
        "it computes with torch's quantised tensors",
        "Save the model from before `convert`, or the float model.",
    )


EXTENSIONS.update(dict.fromkeys((torch.quantize_per_tensor, torch.quantize_per_channel), _refuse_conversion))
EXTENSIONS[torch.fused_moving_avg_obs_fake_quant] = _observe_and_quantise
