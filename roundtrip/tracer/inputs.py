"""From what the user gave (examples, shapes, or a loaded model's own signature) to the inputs of a trace."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch import nn

from roundtrip.codegen.classes import recipe_of
from roundtrip.errors import ExportError
from roundtrip.ir.calls import caches_in
from roundtrip.ir.graph import Struct, Tree, leaves, map_tree
from roundtrip.ir.interface import interface_of
from roundtrip.ir.names import identifier
from roundtrip.ir.program import Interface, TensorSpec
from roundtrip.ir.tape import Dim, Var
from roundtrip.tracer.caches import as_cache_object, cache_names, unwindowed
from roundtrip.tracer.containers import counters, flattened, from_tree, tensors_in, with_tensors
from roundtrip.tracer.example_sizes import guesses
from roundtrip.tracer.introspection.parameters import by_name, parameters_of
from roundtrip.tracer.symbolic_sizes import Specialisation, SymbolicSizes, axis_symbol
from roundtrip.tracer.tracer import Tracer

Shape = Sequence[int | str | None]
Shapes = Sequence[Shape | None] | Mapping[str, Shape | None]
Dtypes = Sequence[torch.dtype | None] | Mapping[str, torch.dtype]


@dataclass
class Inputs:
    # By parameter: a tree of `TensorSpec`s and literals.
    trees: dict[str, Tree]
    # The example's own objects, if there is one.
    objects: dict[str, Any] | None = None
    # The (input, axis) pairs that the user has asked to be dynamic.
    promised: set[tuple[int, int]] = field(default_factory=set)
    # The fixed axes that an earlier save has already decided whether to enforce.
    decided: set[tuple[int, int]] = field(default_factory=set)

    @property
    def specs(self) -> list[TensorSpec]:
        return leaves(self.trees, TensorSpec)

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The example's own, in the order of the specs."""
        return tensors_in(self.objects)

    def with_specs(self, specs: list[TensorSpec]) -> "Inputs":
        queue = iter(specs)
        return replace(
            self, trees=map_tree(lambda x: next(queue) if type(x) is TensorSpec else x, self.trees)
        )

    def with_named_axes_tied(self) -> "Inputs | None":
        """With the axes that the user gave one name held to one size, if there are any."""
        specs = self.specs
        names = {(at, axis): (specs[at].shape or ())[axis] for at, axis in self.promised}
        counts = Counter(names.values())
        shared = [place for place, name in names.items() if name and counts[name] > 1]
        for at, axis in shared:
            specs[at] = replace(specs[at], enforced=tuple(sorted({*specs[at].enforced, axis})))
        return self.with_specs(specs) if shared else None

    def dims(self) -> tuple[list[tuple[Dim, ...]], dict[sympy.Symbol, int]]:
        """Each input's shape in symbols, and each symbol's size in the example.

        Runtimes let axes of one name differ, so they share a symbol only if the model checks them.
        """
        named: dict[str, sympy.Symbol] = {}
        hints: dict[sympy.Symbol, int] = {}
        shapes = []
        for position, spec in enumerate(self.specs):
            shape: list[Dim] = []
            for axis, (dim, size) in enumerate(zip(spec.shape or (), spec.example or ())):
                symbol = axis_symbol(position, axis)
                if isinstance(dim, str) and axis in spec.enforced:
                    symbol = named.setdefault(dim, symbol)
                # A size of 0 takes other paths everywhere, and says nothing about the rest.
                shape.append(size if isinstance(dim, int) or size == 0 else symbol)
                if shape[-1] is symbol and hints.setdefault(symbol, size) != size:
                    sizes = f"{hints[symbol]} and {size}"
                    raise ExportError(f"the axis {dim!r} has the sizes {sizes} in the example.")
            shapes.append(tuple(shape))
        return shapes, hints

    def filled(self, tensors: Iterable[torch.Tensor]) -> dict[str, Any]:
        """The arguments by parameter, with these tensors in them."""
        queue = iter(tensors)
        if self.objects is None:
            return from_tree(self.trees, lambda x: next(queue) if type(x) is TensorSpec else x)  # type: ignore[no-any-return]
        return with_tensors(self.objects, lambda _: next(queue))  # type: ignore[no-any-return]

    def proxies(self, tracer: Tracer) -> tuple[dict[str, Any], list[Var]]:
        dims = self.dims()[0]
        self._settle_caches(tracer.sizes, dims)
        shapes = (tuple(map(tracer.sizes.simplify, shape)) for shape in dims)
        values = [Var(spec.dtype, shape, wrappers=spec.wrappers) for spec, shape in zip(self.specs, shapes)]
        objects = self.filled(map(tracer.proxy_for, values))
        # A cache that counts its own length would keep the example's count at every other length.
        for name, count, tensors in counters(objects):
            for dim in (dim for tensor in tensors for dim in tracer.value(tensor).shape or ()):
                if count > 1 and tracer.sizes.hint(dim) == count:
                    tracer.sizes.specialise(
                        dim, Specialisation(f"the example's `{name}` holds that size as a plain number")
                    )
        return objects, values

    def _settle_caches(self, sizes: SymbolicSizes, dims: list[tuple[Dim, ...]]) -> None:
        """The weights fix a cache's heads and their width. Its layers have one batch and one length."""
        why = Specialisation("a cache has the sizes of its layers", by_layer=True)
        shapes = {id(spec): shape for spec, shape in zip(self.specs, dims)}
        for cache in caches_in(self.trees):
            firsts: dict[Any, tuple[Dim, ...]] = {}
            for shape in (
                shapes[id(spec)] for spec in leaves(cache, TensorSpec) if len(spec.shape or ()) == 4
            ):
                sizes.specialise(sympy.Tuple(shape[1], shape[3]), why)
                first = firsts.setdefault(tuple(map(sizes.hint, shape[::2])), shape)
                for a, b in zip(first[::2], shape[::2]):
                    sizes.equate(a, b, why)


def split_example(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple is positional arguments, a mapping is keywords, and anything else is the one argument."""
    if isinstance(example, Mapping):
        return (), {name: unwindowed(item) for name, item in example.items()}
    return tuple(map(unwindowed, example if type(example) is tuple else [example])), {}


def candidates(
    model: nn.Module,
    known: Interface | None,
    examples: Sequence[Any],
    shapes: Shapes | None,
    dtypes: Dtypes | None,
    failures: Sequence[Exception] = (),
    method: str = "forward",
) -> Iterator[Inputs]:
    """The inputs to trace on. Where sizes are guessed, each of the `failures` leads to another try."""
    if examples:
        inputs = _from_examples(model, examples, method)
        inputs = _inherit(inputs, known.inputs, len(examples) == 1 and shapes is None) if known else inputs
    elif known:
        inputs = Inputs(known.inputs, _with_cache_objects(model, known.inputs))
    elif shapes is not None:
        inputs = _from_shapes(model, shapes, method)
    else:
        raise ExportError("this model does not know its inputs. Pass an example, or `shapes`.")
    if known and len(old := leaves(known.inputs, TensorSpec)) == len(inputs.specs):
        fixed = [
            (at, axis) for at, s in enumerate(old) for axis, d in enumerate(s.shape or ()) if type(d) is int
        ]
        inputs.decided = {(at, axis) for at, axis in fixed if old[at].example is not None}
    specs = inputs.specs
    for position, dtype in _per_input(dtypes, specs, "dtypes"):
        specs[position] = replace(specs[position], dtype=dtype)
    given = dict(_per_input(shapes, specs, "shapes"))
    for position, shape in _with_shared_names(given, specs).items():
        specs[position] = _declare(specs[position], shape, has_example=bool(examples))
        inputs.promised |= {(position, axis) for axis, dim in enumerate(shape) if type(dim) is not int}
    if examples:
        # One name for axes of two sizes is most likely a mistake, and `dims` raises on it.
        tied = [replace(specs[at], enforced=tuple(range(len(shape)))) for at, shape in given.items()]
        Inputs({"": tied}).dims()
    if unknown := [spec.name for spec in specs if spec.shape is None]:
        raise ExportError(f"the rank of `{unknown[0]}` is not known. Pass an example, or `shapes`.")
    yield from map(inputs.with_specs, guesses(specs, lambda sized: inputs.with_specs(sized).dims(), failures))


def named_leaves(
    tree: Tree, name: str, kind: type[Any], cache: str = "past_key_values"
) -> list[tuple[str, Any]]:
    """The leaves of one type, each named after the way to it: `state_0`, `batch_image`, `present.0.key`."""
    if names := cache_names(tree, cache):
        return list(zip(names, leaves(tree, kind)))
    parts = (
        tree.fields
        if type(tree) is Struct
        else dict(enumerate(tree))
        if type(tree) in (tuple, list)
        else tree
    )
    if not isinstance(parts, dict):
        return [(name, tree)] if isinstance(tree, kind) else []
    paths = (("_".join(filter(None, [name, str(key)])), part) for key, part in parts.items())
    return [leaf for path, part in paths for leaf in named_leaves(part, path, kind, cache)]


def _with_cache_objects(model: nn.Module, trees: dict[str, Tree]) -> dict[str, Any] | None:
    """Arguments for the original of a loaded model, whose own code needs a cache to be an object."""
    if not caches_in(trees) or any(recipe_of(type(module)) for module in model.modules()):
        return None

    def blank(leaf: Any) -> Any:
        return torch.empty((1,) * len(leaf.shape or ()), device="meta") if type(leaf) is TensorSpec else leaf

    config = getattr(model, "config", None)
    return {name: as_cache_object(item, config) for name, item in from_tree(trees, blank).items()}


def specs_of(arguments: dict[str, Any]) -> Any:
    return flattened(arguments, lambda x: TensorSpec("", x.dtype, (None,) * x.ndim, tuple(x.shape)))


def _from_examples(model: nn.Module, examples: Sequence[Any], method: str) -> Inputs:
    """They are all of one form."""
    calls = [by_name(model, *split_example(example), method) for example in examples]
    # An axis that is traced at size 0, as an empty cache's, would take no other.
    calls.sort(key=lambda call: any(0 in x.shape for x in tensors_in(call)))
    found = [specs_of({name: call.get(name) for name in calls[0]}) for call in calls]
    inputs = Inputs(found[0], calls[0])
    specs = [replace(spec, name=name) for name, spec in named_leaves(found[0], "", TensorSpec)]
    if len(examples) > 1:
        # Axes that vary together share a name.
        names: dict[tuple[int, ...], str] = {}
        for position, same_input in enumerate(zip(*(leaves(tree, TensorSpec) for tree in found))):
            shape: list[int | str] = []
            for axis, sizes in enumerate(zip(*(other.example for other in same_input))):
                name = axis_name(specs[position].name, axis, names.values())
                shape.append(names.setdefault(sizes, name) if len(set(sizes)) > 1 else sizes[0])
            specs[position] = replace(specs[position], shape=tuple(shape))
            inputs.promised |= {(position, axis) for axis, dim in enumerate(shape) if type(dim) is str}
    return inputs.with_specs(specs)


def axis_name(input_name: str, axis: int, taken: Any) -> str:
    return "batch" if axis == 0 and "batch" not in taken else identifier(f"{input_name}_{axis}", set(taken))


def _inherit(inputs: Inputs, known: dict[str, Tree], axes_too: bool) -> Inputs:
    """Keep a loaded model's names, and the declared axes that the example agrees with."""
    old, specs = leaves(known, TensorSpec), inputs.specs
    if list(known) != list(inputs.trees) or len(old) != len(specs):
        return inputs
    for position, (was, spec) in enumerate(zip(old, specs)):
        specs[position] = spec = replace(spec, name=was.name, wrappers=was.wrappers)
        sizes = spec.example or ()
        if axes_too and was.shape is not None and len(was.shape) == len(sizes):
            shape = [None if type(dim) is int and dim != n else dim for dim, n in zip(was.shape, sizes)]
            specs[position] = replace(spec, shape=tuple(shape), enforced=was.enforced)
    return inputs.with_specs(specs)


def _from_shapes(model: nn.Module, shapes: Shapes, method: str) -> Inputs:
    weights = (p.dtype for p in model.parameters() if p.is_floating_point())
    blank = TensorSpec("", next(weights, torch.get_default_dtype()), None)
    if isinstance(shapes, Mapping):
        parameters = parameters_of(model, method)
        if not any(p.kind is p.VAR_KEYWORD for p in parameters) and (
            odd := set(shapes) - {p.name for p in parameters}
        ):
            raise ExportError(
                f"`shapes` names {sorted(odd)}, but `{method}` takes {[p.name for p in parameters]}."
            )
    named = by_name(
        model, *(((), dict(shapes)) if isinstance(shapes, Mapping) else (tuple(shapes), {})), method
    )
    # An input that a loaded part of the model knows by name has the dtype that it has there.
    inner = leaves([known.inputs for known in map(interface_of, model.modules()) if known], TensorSpec)
    dtypes = {spec.name: spec.dtype for spec in inner}
    return Inputs({name: replace(blank, name=name, dtype=dtypes.get(name, blank.dtype)) for name in named})


def _per_input(given: Any, specs: list[TensorSpec], what: str) -> list[tuple[int, Any]]:
    names = [spec.name for spec in specs]
    if isinstance(given, Mapping):
        if odd := [name for name in given if name not in names]:
            raise ExportError(f"`{what}` names {odd}, but the inputs are {names}.")
        return [(names.index(name), item) for name, item in given.items() if item is not None]
    if given is not None and len(given) != len(specs):
        raise ExportError(f"`{what}` has {len(given)} entries, but needs one for each of the inputs {names}.")
    return [(position, item) for position, item in enumerate(given or ()) if item is not None]


def _with_shared_names(given: dict[int, Shape], specs: list[TensorSpec]) -> dict[int, Shape]:
    """An axis that is fixed in one input is fixed in the others that have its name."""
    for position, shape in given.items():
        if not isinstance(shape, tuple | list) or not all(d is None or type(d) in (int, str) for d in shape):
            name = specs[position].name
            raise ExportError(f"the shape of `{name}` is {shape!r}. Give a tuple of ints, names and None.")
    pairs = (pair for at, shape in given.items() for pair in zip(specs[at].shape or (), shape))
    fixed: dict[Any, int] = {old: new for old, new in pairs if type(old) is str and type(new) is int}
    others = {
        position: [fixed.get(dim, dim) for dim in spec.shape]
        for position, spec in enumerate(specs)
        if spec.shape and not fixed.keys().isdisjoint(spec.shape)
    }
    return others | given


def _declare(spec: TensorSpec, shape: Shape, has_example: bool) -> TensorSpec:
    sizes = None
    if spec.example is not None and len(spec.example) == len(shape):
        sizes = tuple(dim if type(dim) is int else size for dim, size in zip(shape, spec.example))
    elif has_example:
        raise ExportError(
            f"`{spec.name}` is declared as {tuple(shape)}, but the example has shape {spec.example}. "
            "Give one entry for each of its axes."
        )
    if baked := [
        axis for axis in spec.enforced if spec.shape and tuple(shape[axis : axis + 1]) != (spec.shape[axis],)
    ]:
        raise ExportError(
            f"axis {baked[0]} of `{spec.name}` is baked into this model. "
            "Use `roundtrip.edit.set_shapes` first."
        )
    return replace(spec, shape=tuple(shape), example=sizes)
