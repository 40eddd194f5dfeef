"""Records the torch calls that rules make on proxies, as the nodes of a Program."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from roundtrip import budget
from roundtrip.importers.frontend.number_proxy import NumberProxy, calculate
from roundtrip.importers.patterns.layer import RecognisedLayer
from roundtrip.importers.registry import Untraceable
from roundtrip.importers.translate import torch_calls
from roundtrip.importers.translate.proxy import Known, Opaque, TensorProxy, proxy_for
from roundtrip.ir import functions
from roundtrip.ir.graph import LITERAL_TYPES, Attr, Block, CallNode, Ref, Tree

# A rule that makes more calls than this reads better, and saves better, as one call of itself.
MOST_CALLS = 10
# These take no tensor but create none either, so they get no `device` argument.
_NOT_FACTORIES = {"promote_types", "can_cast", "result_type", "broadcast_shapes"}


class Recorder(TorchFunctionMode):
    """`dtype` is the model's own float type. Where a call names it, it follows `model.to(dtype)`."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.nodes: list[CallNode] = []
        self.layers: dict[RecognisedLayer, str] = {}
        # By name, in the order of first use.
        self.tensors: dict[str, torch.Tensor] = {}
        self._dtype = dtype
        self._serial = count()
        self._computed: Any = {}
        self._template: Attr | None = None
        self.begin(None, ())

    def begin(self, origin: Any, inputs: Sequence[Any]) -> None:
        """Start on a node of the file, which has these inputs."""
        self._origin, self._calls, self._template = origin, 0, None
        self._inputs = [item.known for item in inputs if type(item) is TensorProxy]

    @contextmanager
    def block(self) -> Iterator[list[CallNode]]:
        """Record into a nested function."""
        outer = self.nodes, self._computed, self._origin, self._inputs
        self.nodes, self._computed = [], ChainMap({}, self._computed)
        yield self.nodes
        self.nodes, self._computed, self._origin, self._inputs = outer
        self._calls, self._template = 0, None

    def ref(self) -> Ref:
        return Ref(str(next(self._serial)))

    def hold(self, tensor: torch.Tensor) -> Attr:
        name = f"constant{len(self.tensors)}"
        self.tensors[name] = tensor
        return Attr(name)

    def emit(self, out: Tree, target: str | Attr, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        budget.spend(budget.CALL_STEPS)
        given, named = tuple(map(self.lower, args)), {key: self.lower(item) for key, item in kwargs.items()}
        self.nodes.append(CallNode(out, target, given, named, origin=self._origin))

    def pure(self, target: str, *args: Any) -> Ref:
        """A call on literals, numbers and references, which is made only once."""
        given = tuple([arg.ref if type(arg) is NumberProxy else arg for arg in args])
        key = (target, given, *map(type, given))
        if (found := self._computed.get(key)) is None:
            budget.spend(budget.CALL_STEPS)
            found = self._computed[key] = self.ref()
            self.nodes.append(CallNode(found, target, given, {}, origin=self._origin))
        return found  # type: ignore[no-any-return]

    def read(self, target: str, tensor: TensorProxy, *args: Any) -> Ref:
        return self.pure(target, self.lower(tensor), *args)

    def device_of(self, known: Known | None) -> Ref:
        sources = [item.ref or item.source for item in ([known] if known else []) + self._inputs]
        # A constant that the file shares between many nodes would tie their modules together.
        source = next((item for item in sources if type(item) is Ref), None)
        return self.pure("Tensor.device", source or self._own_template())

    def lower(self, item: Any) -> Tree:
        """An argument as it is written in a node."""
        kind = type(item)
        if kind is TensorProxy:
            return item.known.ref or self._from_numbers(item.known)
        if item is self._dtype and item is not None:
            same = (known.ref for known in self._inputs if known.dtype is item and type(known.ref) is Ref)
            return self.pure("Tensor.dtype", next(same, None) or self._own_template())
        if kind in LITERAL_TYPES or kind in (Ref, Attr, Block):
            return item
        if kind is NumberProxy or isinstance(item, Opaque):
            return item.ref
        if isinstance(item, list | tuple):
            budget.spend(budget.ITEM_STEPS * len(item))
            return (list if kind is list else tuple)(map(self.lower, item))
        if kind is dict:
            budget.spend(budget.ITEM_STEPS * len(item))
            return {key: self.lower(part) for key, part in item.items()}
        if kind is slice:
            return slice(*map(self.lower, (item.start, item.stop, item.step)))
        if isinstance(item, torch.Tensor):
            return self.hold(item)
        raise Untraceable

    def call(self, target: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = torch_calls.short_name(target)
        in_place = name.endswith("_") and not target.startswith("operator.")
        # Gradients are off inside a custom `autograd.Function`, whose backward would be lost.
        if in_place or "out" in kwargs or kwargs.get("inplace") or not torch.is_grad_enabled():
            raise Untraceable
        if name in ("to", "type_as") and len(args) == 2 and not kwargs:
            wanted = args[1].known.dtype if type(args[1]) is TensorProxy else args[1]
            if wanted is not None and wanted is args[0].known.dtype:
                return args[0]
        self._calls += 1
        if self._calls > MOST_CALLS:
            raise Untraceable
        if (nesting := torch_calls.results(target, args, kwargs)) is not None:
            return self._unpacked(nesting, target, args, kwargs)
        known = Known(self, self.ref(), *torch_calls.result_type(target, args, kwargs))
        self.emit(known.ref, target, torch_calls.with_literals(target, args), kwargs)
        return proxy_for(known)

    def call_layer(self, layer: RecognisedLayer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        budget.spend(budget.MODULE_STEPS)
        name = self.layers.setdefault(layer, f"layer{len(self.layers)}")
        return self._unpacked(layer.returns, Attr(name), args, kwargs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if type(func) is RecognisedLayer:
            return self.call_layer(func, args, kwargs)
        if func is torch.sym_max or func is torch.sym_min:
            return calculate("max" if func is torch.sym_max else "min", *args)
        tensors = _tensors_in((*args, *kwargs.values()))
        traced = any(type(item) is TensorProxy for item in tensors)
        if tensors and not traced:
            return func(*args, **kwargs)
        if (target := functions.name_of(func)) is None:
            raise Untraceable
        if not traced:
            if torch_calls.short_name(target) in _NOT_FACTORIES:
                return func(*args, **kwargs)
            if kwargs.get("device") is None:
                kwargs = kwargs | {"device": self.device_of(None)}
        return self.call(target, args, kwargs)

    def _unpacked(self, nesting: Any, target: str | Attr, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = self._proxies(nesting)
        self.emit(self.lower(result), target, args, kwargs)
        return result

    def _proxies(self, nesting: Any) -> Any:
        if nesting is None:
            return proxy_for(Known(self, self.ref()))
        return getattr(nesting, "_make", tuple)(map(self._proxies, nesting))

    def _from_numbers(self, known: Known) -> Ref:
        values = self.lower(known.numbers)
        key = ("torch.tensor", str(values), known.dtype)
        if key not in self._computed:
            made = self.ref()
            self.emit(made, "torch.tensor", [values], {"dtype": known.dtype, "device": self.device_of(known)})
            self._computed[key] = made
        return self._computed[key]  # type: ignore[no-any-return]

    def _own_template(self) -> Attr:
        """An empty buffer, there to follow `model.to()` for a node that reads no tensor which does."""
        if self._template is None:
            self._template = self.hold(_TEMPLATE.new_empty(0, dtype=self._dtype))
        return self._template


_TEMPLATE = torch.empty(0)


def _tensors_in(items: Sequence[Any]) -> list[torch.Tensor]:
    found = []
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif type(item) is list or type(item) is tuple:
            found += _tensors_in(item)
    return found
