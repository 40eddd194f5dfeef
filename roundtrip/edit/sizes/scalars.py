"""Numbers in arithmetic that may be a size, such as the 5 in `x.sum(1) / 5`."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from roundtrip.edit.core.tapes import function_of, tensors_of, unaliased
from roundtrip.edit.sizes.ambiguity import FOLLOW, KEEP
from roundtrip.edit.sizes.expression import Op, Size, computed, factors_of
from roundtrip.edit.sizes.propagation import Propagation
from roundtrip.edit.sizes.tables import evaluated
from roundtrip.ir.graph import map_tree
from roundtrip.ir.tape import Step, Var

_SCALING = frozenset("mul rmul imul div truediv itruediv idiv true_divide".split())  # noqa: SIM905
_ARITHMETIC = _SCALING | frozenset(
    "add radd iadd sub rsub isub rdiv rtruediv floordiv floor_divide mod remainder fmod clamp clip clamp_min "  # noqa: SIM905
    "clamp_max minimum maximum eq ne lt le gt ge where masked_fill full_like fill".split()
)
_PRODUCTS = ("matmul", "bmm", "mm", "einsum", "baddbmm", "scaled_dot_product_attention")
# Formulas are full of these, so they count only where they are a size itself.
_COMMON = (0.5, 2)
_FORMULAS: list[Callable[[Size], Size]] = [
    lambda n: n,
    lambda n: 1 / n,
    lambda n: n - 1,
    lambda n: n + 1,
    lambda n: n * n,
    lambda n: n / 2,
    lambda n: n // 2,
    lambda n: 2 / n,
    lambda n: 1 / (n - 1),
    lambda n: 2 / (n - 1),
    lambda n: (n - 1) / 2,
    lambda n: n / (n - 1),
    lambda n: computed("math.sqrt", n),
    lambda n: 1 / computed("math.sqrt", n),
    lambda n: computed("math.log", n),
]
# A box's (width, height, width, height) is the longest.
_MOST_ELEMENTS = 4


def check_scalars(p: Propagation) -> None:
    """Find scalars that may be sizes. They affect no shape, so this runs once the shapes are settled."""
    for place in p.touched:
        p.return_to(place)
        step = place.step
        name, given = function_of(step), [x for x in tensors_of(step.args) if not p.is_constant(x)]
        if not given or not any(x in p.counts for x in given):
            continue
        if name == "scaled_dot_product_attention" and type(scale := step.kwargs.get("scale")) is float:
            if (new := _reading(p, step, given[0], scale)) is not scale:
                p.rewrite(step.target, *step.args, **step.kwargs | {"scale": new})
        elif name in _ARITHMETIC:
            old = step.args, step.kwargs
            args, kwargs = map_tree(lambda leaf: _reading(p, step, given[0], leaf), old)  # noqa: B023
            if (args, kwargs) != old:
                p.rewrite(step.target, *args, **kwargs)


def _reading(p: Propagation, step: Step, x: Var, leaf: Any) -> Any:
    numbers, slack = [leaf], max(1e-6, torch.finfo(x.dtype).eps if x.dtype.is_floating_point else 0)
    if type(leaf) is Var and leaf.shape is not None and p.is_constant(leaf):
        is_table = any(table.value is leaf for table in p.tables)
        tensor = None if is_table or math.prod(leaf.shape) > _MOST_ELEMENTS else evaluated(p, leaf)
        numbers = [] if tensor is None else tensor.flatten().tolist()
    if not numbers or any(type(n) not in (int, float) or not math.isfinite(n) for n in numbers):
        return leaf
    options = [[n] if abs(n) in (0, 1) else list(_origins(p, step, x, n, slack)) for n in numbers]
    if not all(options) or all(abs(n) in (0, 1) for n in numbers):
        return leaf
    p.stores_sizes |= type(leaf) is Var
    # Coordinates come as (x, y), and axes as (height, width).
    ways = [
        [found[(turn + (at + 1) * (len(numbers) > 1)) % len(found)] for at, found in enumerate(options)]
        for turn in range(max(map(len, options)))
    ]
    subject = f"{function_of(step)} {', '.join(f'{n:g}' for n in numbers)}"
    new = p.choose(subject, [(KEEP, numbers), *((FOLLOW, way) for way in ways)], shapes_depend=False)
    if new is numbers or type(leaf) is not Var:
        return leaf if new is numbers else new[0]
    return Op("Tensor.reshape", Op("Tensor.new_tensor", leaf, new), leaf.shape)


def _origins(p: Propagation, step: Step, x: Var, number: float, slack: float) -> Iterator[Size]:
    """The sizes, and simple functions of them, that had this value."""
    axes, counts, name = p.axes(x), p.counts.get(x, []), function_of(step)
    if _is_stride(p, name, x, number) or _scales_attention(p, step, x, number):
        return
    near = [size for size in (*counts[::-1], *axes, *factors_of(axes), *p.inputs) if size.varies]
    trials = [(formula, near) for formula in _FORMULAS]
    if abs(number) in _COMMON:
        trials = [(formula, [*counts, *p.inputs]) for formula in _FORMULAS[:2]]
    else:
        trials[0] = _FORMULAS[0], [*near, *p.known(round(abs(number)))]
        trials += [(formula, near) for formula in _multiples(name, abs(number), near, slack)]
    found: dict[Any, Size] = {}
    # Offer only the simplest formula that fits.
    for formula, sizes in trials:
        results = (formula(size) for size in sizes if min(size.at) > 1 and size.varies)
        if found := {size.at: size for size in results if math.isclose(size.old, abs(number), rel_tol=slack)}:
            break
    yield from (size if number > 0 else size * -1 for size in found.values())
    source = unaliased(x).step
    is_total = source and function_of(source) == "sum" and counts != p.counts.get(source.args[0])
    if is_total and counts and not found and name in _SCALING:
        # The count may have been folded into another factor.
        count = counts[-1]
        yield count * (number / count.old) if "div" in name else (number * count.old) / count


def _multiples(name: str, number: float, near: list[Size], slack: float) -> Iterator[Callable[..., Size]]:
    """A count of elements is a multiple of a size. 255 and the powers of ten are units."""
    whole = round(exact := max(number, 1 / number))
    is_unit = whole in (127, 255, 32768) or math.log10(whole).is_integer()
    if name in _SCALING and not is_unit and math.isclose(whole, exact, rel_tol=slack):
        for old in sorted({size.old for size in near if size.old > 3 and whole % size.old == 0})[::-1]:
            yield lambda n, factor=whole // old: 1 / (n * factor) if number < 1 else n * factor


def _is_stride(p: Propagation, name: str, x: Var, number: float) -> bool:
    """A detector takes cells to pixels by the ratio of two sizes, which is the same at any resolution."""
    cells = [size for size in factors_of(p.axes(x)) if size.varies]
    is_ratio = any((cell * number).at == side.at for cell in cells for side in p.picture)
    return is_ratio and "mul" in name and any(table.is_grid for table in p.tables)


def _scales_attention(p: Propagation, step: Step, x: Var, number: float) -> bool:
    """Whether it is the root of a head's width, next to the product of queries and keys."""
    source = unaliased(x).step
    widths = []
    if source and function_of(source) in _PRODUCTS:
        widths += [p.axes(value)[-1] for value in tensors_of(source.args)[:1]]
    later = [step, *p.problem.readers[step.result]]
    later += [reader for one in later[1:] for v in tensors_of(one.result) for reader in p.problem.readers[v]]
    if any(function_of(reader) in _PRODUCTS for reader in later):
        widths += p.axes(x)[-2:]
    powers = (0.5, 0.25) if "div" in function_of(step) else (-0.5, -0.25)
    return any(
        math.isclose(width.old**power, number, rel_tol=1e-3)
        for width in widths
        for power in powers
        if width.is_constant and width.old
    )
