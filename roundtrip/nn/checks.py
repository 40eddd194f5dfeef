"""How a loaded model refuses a call that it was not saved for."""

from torch import nn
from torch.overrides import wrap_torch_function

from roundtrip.errors import CallError


@wrap_torch_function(lambda condition: (condition,))  # type: ignore[untyped-decorator]
def require(condition: bool) -> None:
    """A condition on sizes that the original model checked."""
    if not condition:
        raise CallError("the model does not take inputs of this size: the condition in the line above fails.")


def require_length(modules: nn.ModuleList | nn.Sequential, length: int) -> None:
    if len(modules) != length:
        raise CallError(
            f"this list has {len(modules)} modules, but `forward` calls {length}, each in its own way. "
            "Use `roundtrip.edit.drop` and `roundtrip.edit.insert`, which rewrite `forward` too."
        )


def unsaved_call(module: nn.Module, saved: str) -> CallError:
    mode = "train" if module.training else "eval"
    return CallError(
        f"this call of `{type(module).__name__}`, in {mode} mode, was not saved. What was saved: {saved}. "
        "Call it in that way, or save the original again with an example that makes this call."
    )
