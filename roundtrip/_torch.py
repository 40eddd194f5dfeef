"""Every private name of torch. Each is looked up on first use, and one that is missing is named in the error.

`load` needs none of them: the functions at the end do without what they cannot find. The exception is the
state that every `nn.Module` is made of, such as `_modules`, which is read where it is needed.
"""

from contextlib import suppress
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import torch

from roundtrip.errors import RoundtripError

if TYPE_CHECKING:
    from torch.fx.experimental.sym_node import SymNode as SymNode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv as ShapeEnv
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_PLACES = {
    "torch": (
        "_pack_padded_sequence _pad_packed_sequence _shape_as_tensor UntypedStorage._cdata "
        "_nested_tensor_from_mask_left_aligned Tensor._make_wrapper_subclass Tensor._version "
        "Tensor._backward_hooks Tensor._post_accumulate_grad_hooks _grouped_mm"
    ),
    "torch._C": (
        "DisableTorchFunction _PreserveDispatchKeyGuard _TorchDispatchModeKey _disabled_torch_function_impl "
        "_is_alias_of _is_fwd_grad_enabled _set_fwd_grad_enabled _set_grad_enabled "
        "_len_torch_function_stack _pop_torch_function_stack _get_dispatch_stack_at "
        "_len_torch_dispatch_stack _pop_torch_dispatch_stack _get_dispatch_mode _unset_dispatch_mode "
        "_autograd._pop_saved_tensors_default_hooks _autograd._top_saved_tensors_default_hooks "
        "_nn.pad_sequence"
    ),
    "torch.ops": "aten.add.Tensor._schema",
    "torch._dispatch.python": "enable_python_dispatcher",
    "torch._higher_order_ops.cond": "cond_op",
    "torch._higher_order_ops.scan": "scan_op",
    "torch._higher_order_ops.while_loop": "while_loop_op",
    "torch._ops": "OpOverload OpOverloadPacket",
    "torch._subclasses.fake_tensor": (
        "FakeTensor FakeTensorMode DataDependentOutputException DynamicOutputShapeException"
    ),
    "torch.fx.experimental.sym_node": "SymNode",
    "torch.fx.experimental.symbolic_shapes": (
        "GuardOnDataDependentSymNode ShapeEnv ShapeEnv._maybe_evaluate_static"
    ),
    "torch.nn": "Module._call_impl",
    "torch.utils.checkpoint": "_checkpoint_without_reentrant_generator",
    "torch.nn._reduction": "legacy_get_string",
    "torch.nn.modules._functions": "CrossMapLRN2d",
    "torch.utils._python_dispatch": "TorchDispatchMode",
    "torch.utils._pytree": (
        "tree_flatten tree_flatten_with_path tree_leaves tree_map_only tree_unflatten "
        "_broadcast_to_and_flatten"
    ),
    "torch.utils._sympy.functions": "FloorDiv Max Min TruncToInt",
    "torch.utils._sympy.numbers": "int_oo",
    "torch.utils._sympy.value_ranges": "ValueRanges",
}
# Here each goes by the last part of its name, without the underscore.
_PATHS = {
    name.rpartition(".")[2].lstrip("_"): f"{module}:{name}"
    for module, names in _PLACES.items()
    for name in names.split()
}


class MissingInTorch(RoundtripError):
    """This torch lacks a private name that roundtrip needs."""


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(name)
    try:
        found = globals()[name] = resolve_name(_PATHS[name])
    except (ImportError, AttributeError) as error:
        path = _PATHS[name].replace(":", ".")
        raise MissingInTorch(
            f"roundtrip needs `{path}` for this, which torch {torch.__version__} lacks. Your model is not "
            "the cause, and `load` still works. Upgrade roundtrip, or use a torch from 2.9 to 2.16."
        ) from error
    return found


def require_all() -> None:
    """Look them all up before a trace, in which a missing one would seem to be the model's fault."""
    for name in _PATHS.keys() - globals().keys():
        __getattr__(name)


def control_flow_compiler() -> tuple[Any, str] | None:
    """The module and name of what compiles `torch.cond`. Older versions call `torch.compile` in place."""
    with suppress(ImportError, AttributeError):
        resolve_name("torch._higher_order_ops.utils:_hop_compile_and_call")
        return resolve_name("torch._higher_order_ops.utils"), "_hop_compile_and_call"
    return None


def mask_check() -> tuple[Any, str]:
    """The module and name of what `nn.TransformerEncoder` asks whether all padding is at the end."""
    return torch, "_nested_tensor_from_mask_left_aligned"


def vmap_entry() -> tuple[Any, str]:
    """The module and name of what each function that `torch.vmap` has made calls."""
    return resolve_name("torch._functorch.apis"), "vmap_impl"


def checkpoint_generator_name() -> str:
    """The function in `torch.utils.checkpoint` that sets up a non-reentrant region."""
    name = "_checkpoint_without_reentrant_generator"
    return f"{name}_impl" if hasattr(resolve_name("torch.utils.checkpoint"), f"{name}_impl") else name


def operator_schemas(name: str) -> list[Any]:
    """The schemas of a native operator on tensors, or none if this torch does not expose them."""
    with suppress(AttributeError):
        found = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
        return [x for x in found if torch._C._dispatch_has_kernel(f"{x.name}.{x.overload_name}".rstrip("."))]
    return []


def register_mapping(cls: type) -> None:
    """Let `torch.compile`, `vmap` and their like look inside a subclass of dict."""
    with suppress(ImportError, AttributeError):
        resolve_name("torch.utils._pytree:register_pytree_node")(
            cls,
            lambda items: (list(items.values()), list(items)),
            lambda values, keys: cls(zip(keys, values)),
        )


def gather_weights(layer: torch.nn.RNNBase) -> None:
    """Update a recurrent layer's own list of its weights. Without this, its next call does."""
    with suppress(AttributeError):
        layer._init_flat_weights()


def may_have_global_hooks() -> bool:
    names = ("_global_forward_hooks", "_global_forward_pre_hooks")
    return any(getattr(torch.nn.modules.module, name, True) for name in names)


def byte_product() -> Any:
    """The product of two int8 matrices as int32, or None."""
    return getattr(torch, "_int_mm", None)
