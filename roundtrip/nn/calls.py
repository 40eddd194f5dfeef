"""What surrounds a loaded model's calls: each form's fixed sizes, and the handling of cache objects."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from roundtrip.nn.caches import is_cache, is_named, read_cache, with_cache
from roundtrip.nn.checks import FixedSizes, InputNames, fields_of, matches
from roundtrip.nn.scripting import InputChecks

# One way to call a method. By parameter, a pattern for `matches` and a text for `has_kinds`; the rules
# for `FixedSizes`; and by parameter, the dtype and shape of a cache's keys and values in each layer.
Form = tuple[dict[str, Any], dict[str, str], list[Any], dict[str, Any]]


def kinds_of(tensors: Iterable[tuple[int, torch.dtype]]) -> str:
    """These ranks and dtypes as text. All floats count as one type, since a model can be converted."""
    names = (
        f"{rank}d {'float' if dtype.is_floating_point else 'complex' if dtype.is_complex else dtype}"
        for rank, dtype in tensors
    )
    return ", ".join(names).replace("torch.", "")


def tensors_of(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value := fields_of(value), dict):
        # A caller may give the keys in any order.
        yield from tensors_of([value[key] for key in sorted(value, key=str)])
    elif isinstance(value, tuple | list):
        for part in value:
            yield from tensors_of(part)


def has_kinds(value: Any, kinds: str) -> bool:
    """Whether the tensors in an argument have the saved ranks and types."""
    return kinds_of((x.ndim, x.dtype) for x in tensors_of(value)) == kinds


class Keywords(dict[str, Any]):
    """A call's keywords, which carry its cache object from the hook before the call to the one after."""

    cache: Any = None


class SavedForms:
    """A forward pre-hook that holds each form of a call to its own fixed sizes, and unpacks a cache."""

    def __init__(self, method: str, forms: list[Form]) -> None:
        self.method, self.forms = method, forms

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = inspect.signature(getattr(module, self.method)).bind(*args, **kwargs)
        bound.apply_defaults()
        given, defaults = bound.arguments, {n: p.default for n, p in bound.signature.parameters.items()}
        cache = None
        if name := next((name for name, item in given.items() if is_cache(item)), None):
            cache, given[name] = given[name], read_cache(given[name])
            # An encoder's cache is filled by the first call, so tensors of length 0 cannot stand for it.
            if not (given[name] or self._fitting(given, defaults) or is_named(cache, "EncoderDecoderCache")):
                given[name] = self._empty_cache(name, given)
        fitting = self._fitting(given, defaults)
        exact = [form for form in fitting if all(has_kinds(given.get(n), k) for n, k in form[1].items())]
        for form in exact or fitting:
            FixedSizes(form[2])(module, (), given)
        if cache is None:
            return args, kwargs
        keywords = Keywords(bound.kwargs)
        keywords.cache = cache
        return bound.args, keywords

    def _fitting(self, given: dict[str, Any], defaults: dict[str, Any]) -> list[Form]:
        return [
            form
            for form in self.forms
            if all(
                matches(item, form[0][name]) if name in form[0] else matches(item, defaults[name])
                for name, item in given.items()
                if name in form[0] or defaults[name] is not inspect.Parameter.empty
            )
        ]

    def _empty_cache(self, name: str, given: dict[str, Any]) -> Any:
        layers = next((form[3][name] for form in self.forms if name in form[3]), None)
        if not layers or (x := next(tensors_of(list(given.values())), None)) is None:
            return None
        return tuple(
            tuple(x.new_zeros(x.shape[0], shape[1], 0, shape[3], dtype=dtype) for dtype, shape in layer)
            for layer in layers
        )


class CacheUpdate:
    """A forward hook that updates the cache object that was passed, and returns it in the result."""

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
        return with_cache(result, kwargs.cache) if isinstance(kwargs, Keywords) else result


class HookedMethod:
    """Runs those two hooks around a method other than `forward`, which torch has no hooks for."""

    def __init__(self, model: nn.Module, forms: SavedForms) -> None:
        self.model, self.forms = model, forms

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return MethodType(getattr(type(self.model), self.forms.method), self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self.forms(self.model, args, kwargs)
        return CacheUpdate()(self.model, args, kwargs, self.__wrapped__(*args, **kwargs))


def hook_calls(model: nn.Module, method: str, forms: list[Form]) -> None:
    if method == "forward":
        model.register_forward_pre_hook(SavedForms(method, forms), with_kwargs=True)
        model.register_forward_hook(CacheUpdate(), with_kwargs=True)
    else:
        vars(model)[method] = HookedMethod(model, SavedForms(method, forms))


OWN_HOOKS = (InputNames, FixedSizes, InputChecks, SavedForms, CacheUpdate)


def is_own_hook(hook: Any) -> bool:
    return isinstance(getattr(hook, "__self__", hook), OWN_HOOKS)
