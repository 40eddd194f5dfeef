"""Running a model with real tensors without changing its weights, its attributes or the RNGs."""

from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, GetSetDescriptorType
from typing import Any

import torch
from torch import nn
from torch.overrides import handle_torch_function

from roundtrip import _torch
from roundtrip.ir.functions import RANDOM
from roundtrip.ir.graph import leaves, map_tree
from roundtrip.nn.control import scan
from roundtrip.nn.vectorised import vmap
from roundtrip.tracer.caches import keep_every_position
from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.model_state import ModelState
from roundtrip.tracer.patches.control_flow import scan_trees, without_compiler
from roundtrip.tracer.patches.transformer_encoder import may_drop_padding
from roundtrip.tracer.patches.vmap import as_one_call
from roundtrip.tracer.rng import Generators
from roundtrip.tracer.tracer import IN_PLACE
from roundtrip.tracer.undo import FunctionMode, on_exit, redirect

# Calls with these in their names may draw random numbers too.
_MAY_DRAW = ("attention", "lstm", "gru", "rnn_", "onnx_op")
_UPDATES_STATISTICS = ("batch_norm", "instance_norm", "moving_avg")
_GRADIENT_HOOKS = ("register_hook", "register_post_accumulate_grad_hook")


class RealRun(FunctionMode):
    """Make one inside an `@undoes` function. Under it, writes to the model's tensors go to copies."""

    def __init__(self, state: ModelState) -> None:
        on_exit(state.restore)
        self.generators = Generators(state)
        self.draws = _PrivateDraws()
        self._own = {id(tensor) for tensor, _ in state.tensors}
        self._own_memory = {torch_state.storage_id(tensor) for tensor, _ in state.tensors}
        # By storage, all of it as a vector; and by identity, what has been assigned to a tensor's `data`.
        self._copies: dict[int, torch.Tensor] = {}
        self._rebound: dict[int, torch.Tensor] = {}
        for device in {tensor.device for tensor, _ in state.tensors}:
            if device.type == getattr(torch.accelerator.current_accelerator(), "type", None):
                _seed_for_now(device)
        without_compiler()
        keep_every_position()
        as_one_call()
        redirect(nn.TransformerEncoder, "forward", partial(_encode, nn.TransformerEncoder.forward))
        for module in state.modules:
            vars(module).pop("_compiled_call_impl", None)

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        return self.execute(func, name, args, kwargs, written_arguments(name, args, kwargs))

    def execute(self, func: Any, name: str, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
        if args and id(args[0]) in self._own:
            if name == "set data":
                self._rebound[id(args[0])] = self._rebound.get(id(args[1]), args[1])
            if name in _GRADIENT_HOOKS:
                return torch.utils.hooks.RemovableHandle(nn.Module()._forward_hooks)
            if name in ("set data", "set grad"):
                return None
            if "requires_grad" in name:
                return func(*args, **kwargs)
        for tensor in written:
            self._copy(self._rebound.get(id(tensor), tensor))
        given = args
        if self.has_copies:
            args, kwargs = map_tree(self.current, (args, kwargs))
        has_body = any(type(arg) is FunctionType or type(arg) is partial for arg in args)
        if func in _EAGER or (has_body and func is not vmap):
            # A mode is off while it handles a call, and has to be on in the bodies of control flow.
            func, args = _EAGER.get(func, func), [self._inside(x) if callable(x) else x for x in args]
        if may_draw(name):
            with self.draws:
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        return given[0] if given and result is args[0] else result

    @property
    def has_copies(self) -> bool:
        return bool(self._copies or self._rebound)

    def current(self, item: Any) -> Any:
        """What one of the model's tensors, or a view of one, holds in this run."""
        if not isinstance(item, torch.Tensor):
            return item
        tensor = self._rebound.get(id(item), item)
        if (copy := self._copies.get(torch_state.storage_id(tensor))) is not None:
            tensor = copy.view(tensor.dtype).as_strided(
                tensor.shape, tensor.stride(), tensor.storage_offset()
            )
        return item if tensor is item else tensor.detach().requires_grad_(item.requires_grad)

    def _copy(self, tensor: torch.Tensor) -> None:
        if (memory := torch_state.storage_id(tensor)) in self._own_memory and memory not in self._copies:
            length = tensor.untyped_storage().nbytes() // tensor.itemsize
            self._copies[memory] = tensor.detach().as_strided((length,), (1,), 0).clone()

    def _inside(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with self:
                return function(*args)

        return call


@cache
def _own_name(func: Any) -> str:
    if isinstance(func, torch_state.OPERATOR_TYPES):
        return str(func).removesuffix(".default")
    return getattr(func, "__name__", "")


def name_of(func: Any) -> str:
    """The bare name of a function or a property, and "set data" for assigning to one."""
    owner: Any = getattr(func, "__self__", None)
    if type(owner) in (GetSetDescriptorType, property):
        name = getattr(owner, "fget", owner).__name__
        return name if func.__name__ == "__get__" else f"set {name}"
    return _own_name(func)


@cache
def may_draw(name: str) -> bool:
    return bool(RANDOM.search(name)) or "." in name or any(part in name for part in _MAY_DRAW)


@cache
def _is_in_place(name: str) -> bool:
    return IN_PLACE.search(f".{name}") is not None and name != "requires_grad_"


def written_arguments(name: str, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call may write into."""
    if kwargs.get("out") is not None:
        return leaves(kwargs["out"], torch.Tensor)
    if _is_in_place(name) or kwargs.get("inplace") is True:
        return leaves(args[0] if args else next(iter(kwargs.values())), torch.Tensor)
    if name.startswith("embedding") and kwargs.get("max_norm") is not None:
        return [args[1]]
    is_frozen = kwargs.get("training") is False or kwargs.get("use_input_stats") is False
    if not is_frozen and name.endswith(("_norm", "_quant")) and any(x in name for x in _UPDATES_STATISTICS):
        return [x for x in leaves((args[1:], kwargs), torch.Tensor) if not isinstance(x, nn.Parameter)]
    return []


class _PrivateDraws(_torch.TorchDispatchMode):
    """Draws from a generator of its own, since another thread may be using torch's."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = 0
        self._generator = torch.Generator().manual_seed(0)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or else the first call imports the compiler.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags and (seeded := _with_generator(func)):
            self.count += 1
            device = kwargs.get("device") or next((x.device for x in leaves(args, torch.Tensor)), "cpu")
            if torch.device(device).type == "cpu" and not leaves((args, kwargs), torch.Generator):
                return seeded(*args, **kwargs | {"generator": self._generator})
        return func(*args, **kwargs)


@cache
def _with_generator(operator: Any) -> Any:
    """The overload that takes the same arguments and a generator."""

    def parameters(overload: Any) -> set[tuple[str, str]]:
        return {(argument.name, str(argument.type)) for argument in overload._schema.arguments}

    wanted, packet = parameters(operator) | {("generator", "Optional[Generator]")}, operator.overloadpacket
    overloads = [operator, *(getattr(packet, name) for name in packet.overloads())]
    found = next((overload for overload in overloads if parameters(overload) == wanted), None)
    if found is None and packet.__name__.endswith("_like"):
        return partial(_draw_like, getattr(torch, packet.__name__.removesuffix("_like")))
    return found


def _draw_like(
    draw: Callable[..., torch.Tensor], x: torch.Tensor, *bounds: Any, generator: Any, **options: Any
) -> torch.Tensor:
    """In torch 2.9, `randn_like` and its kin take no generator."""
    result = torch.empty_like(x, **options)
    return result.copy_(draw(*map(int, bounds), x.shape, generator=generator, dtype=result.dtype))


def _seed_for_now(device: torch.device) -> None:
    """Seed an accelerator's global generator for this run, since its fused kernels take no other."""
    home = torch.get_device_module(device)
    on_exit(partial(home.set_rng_state, home.get_rng_state(device), device))
    home.set_rng_state(torch.Generator(device).manual_seed(0).get_state(), device)


def _encode(
    forward: Callable[..., Any],
    encoder: nn.TransformerEncoder,
    src: torch.Tensor,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: bool | None = None,
) -> Any:
    """torch would leave its nested-tensor path under a mode, so this counts as one call."""
    args = encoder, src, mask, src_key_padding_mask, is_causal
    if not torch.is_grad_enabled() and may_drop_padding(encoder, src, mask, src_key_padding_mask):
        return handle_torch_function(forward, (src,), *args)
    return forward(*args)


def _while_loop(test: Callable[..., Any], step: Callable[..., Any], state: Any, extra: Any) -> Any:
    state = [torch.as_tensor(item) for item in state]
    while test(*state, *extra):
        state = _torch.tree_leaves(step(*state, *extra))
    return tuple(state)


# torch's own versions of these trace their functions.
_EAGER: dict[Any, Callable[..., Any]] = {
    _torch.cond_op: lambda test, then, otherwise, operands: (then if test else otherwise)(*operands),
    _torch.while_loop_op: _while_loop,
    _torch.scan_op: partial(scan_trees, scan),
}
