"""Constants that lie along a changed axis: grids, strides, anchors, masks and position tables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.edit.core.tapes import function_of, reads_of, unaliased
from roundtrip.edit.sizes import formulas
from roundtrip.edit.sizes.ambiguity import FOLLOW, KEEP
from roundtrip.edit.sizes.expression import Op, olds, rejoined, shown
from roundtrip.edit.sizes.formulas import GridBlock
from roundtrip.edit.sizes.propagation import Axes, Propagation, ShapeMismatch
from roundtrip.ir.interpreter import Interpreter
from roundtrip.ir.tape import Step, Var

_FEWEST_CHANNELS = 4


def evaluated(p: Propagation, value: Var) -> Tensor | None:
    """A constant's entries, if it has any."""
    interpreter = Interpreter(p.problem.constants)

    def compute(wanted: Var) -> None:
        if wanted.tensor is None and wanted not in interpreter.known:
            if wanted.shape is None:
                interpreter.known[wanted] = p.number(wanted).old
            elif wanted.step is None or wanted.step.writes:
                raise ValueError("it is not made in one go")
            else:
                for read in reads_of(wanted.step):
                    compute(read)
                interpreter.step(wanted.step)
        if any(reader.writes and unaliased(reader.writes) is wanted for reader in p.problem.readers[wanted]):
            raise ValueError("it is changed in place")

    try:
        with torch.no_grad():
            compute(value)
    except (ValueError, RuntimeError):
        return None
    tensor = interpreter.read(value)
    return None if tensor.is_meta or tensor.is_complex() else tensor.detach()


def fit(p: Propagation, value: Var, wanted: Axes, *, broadcasts: bool = True) -> None:
    """If this is a constant that has to line up with changed axes, plan to rebuild it."""
    own = p.axes(value)
    if not own or not p.is_constant(value):
        return
    axes = tuple(
        new if new.varies and new.old == old.old else old for old, new in zip(own, wanted[-len(own) :])
    )
    changed = [size for size in axes if size.varies]
    if broadcasts and all(size.old == 1 for size in changed):
        # Over a single cell, only the grids of the other levels tell a grid from a bias.
        like = next((t for t in p.tables[::-1] if t.is_grid and t.use == _use(p)), None)
        if like is None or [s.varies or s.old for s in like.axes] != [s.varies or s.old for s in axes]:
            return
    if changed:
        p.tables.append(Table(p, value, axes))
        if isinstance(p.place.step, Step):
            p.assume_shape(value, axes)


def _use(p: Propagation) -> str:
    return function_of(p.place.step) if isinstance(p.place.step, Step) else "return"


class Table:
    def __init__(self, p: Propagation, value: Var, axes: Axes) -> None:
        self.place, self.value, self.axes, self.use = p.place, value, axes, _use(p)
        self.recipe: Any = None
        self.note = ""
        self.lookup = self._lookup(p)
        self.source = self.lookup.args[0] if self.lookup else value
        self.name = unaliased(self.source).name or "a constant"
        self._axes = axes[:-1] if self.lookup else axes
        if (tensor := evaluated(p, self.source)) is None:
            raise ShapeMismatch(f"has a constant of shape {shown(axes)}, whose values are not known")
        self.tensor = tensor
        self.blocks: list[GridBlock] = []
        self._walk(self.blocks.append)
        earlier = [block for table in p.tables if table.use == self.use for block in table.blocks]
        self.formulas: list[Op | None] = []
        for block in self.blocks:
            alike = (b for b in earlier[::-1] if b.slopes and b.changed == block.changed)
            like = next((b for b in alike if len(b.axes) == len(block.axes)), None)
            is_affine = formulas.find_slopes(block, like)
            if is_affine and not all(formulas.units(block, axis, p.picture) for axis in block.changed):
                block.slopes = {}
            self.formulas.append(
                None if block.slopes else formulas.triangular(block) or formulas.sinusoidal(block)
            )
            earlier.append(block)
        self.is_grid = any(bool(slope.any()) for block in self.blocks for slope in block.slopes.values())
        self.has_formula = all(block.slopes or found for block, found in zip(self.blocks, self.formulas))
        changed = [size for size in axes if size.varies]
        if not self.has_formula and (self.lookup or changed[2:] or not tensor.is_floating_point()):
            raise self._unknown()

    def _unknown(self) -> ShapeMismatch:
        return ShapeMismatch(
            f"has the constant `{self.name}` of shape {shown(self.axes)}, which follows no known formula"
        )

    def _lookup(self, p: Propagation) -> Step | None:
        """An embedding of fixed positions needs other positions, and keeps its weight."""
        step = unaliased(self.value).step
        is_lookup = step is not None and step.target == "F.embedding" and not self.axes[-1].varies
        return step if is_lookup and not p.picture else None

    def _walk(self, leaf: Callable[[GridBlock], Any]) -> Any:
        """Take flattened and concatenated axes apart, and put what `leaf` makes of each block together."""
        is_float = self.tensor.is_floating_point()
        slack = 8 * max(torch.finfo(self.tensor.dtype).eps / 4, 1.2e-7) if is_float else 0.0

        def visit(data: Tensor, axes: Axes) -> Any:
            axes = tuple(map(rejoined, axes))
            for at, size in enumerate(axes):
                if size.varies and size.factors:
                    inner = (*axes[:at], *size.factors, *axes[at + 1 :])
                    last = at + len(size.factors) - 1
                    return Op("Tensor.flatten", visit(data.reshape(olds(inner)), inner), at, last)
                if size.varies and size.parts:
                    pieces = zip(data.split(olds(size.parts), at), size.parts)
                    made = [visit(x, (*axes[:at], part, *axes[at + 1 :])) for x, part in pieces]
                    return Op("torch.cat", made, at)
            return leaf(GridBlock(data, axes, slack)) if any(size.varies for size in axes) else data

        return visit(self.tensor.cpu().double(), self._axes)

    def plan(self, p: Propagation) -> None:
        """Choose how to rebuild it, now that all of the model's constants have been seen."""
        p.return_to(self.place)
        made = self._by_formula(p) if self.has_formula else self._resampled(p)
        queue = iter(made)
        self.recipe = self._walk(lambda _: next(queue))
        if self.lookup:
            rows = p.axes(self.lookup.args[1])[0].old
            longest = max(size.new for size in self._axes if size.varies)
            if p.problem.is_static and int(self.tensor.max()) + longest - max(olds(self._axes)) >= rows:
                raise ShapeMismatch(f"has a table of only {rows} positions")

    def _by_formula(self, p: Propagation) -> list[Any]:
        self.note = "rebuilt"
        rest = self._box_sizes(p)
        made: list[Any] = []
        for block, formula in zip(self.blocks, self.formulas):
            chosen = {}
            for axis in block.slopes:
                units = dict(formulas.units(block, axis, p.picture))
                unit = next(iter(units))
                if len(units) > 1 and p.picture:
                    unit = "share" if _is_normalised(p) else unit
                elif len(units) > 1 and block.axes[axis].old > 1:
                    readings = [(KEEP if name == "cells" else FOLLOW, name) for name in units]
                    unit = p.choose(f"step of {self.name}", readings, shapes_depend=False)
                chosen[axis] = unit, units[unit]
            made.append(formula or formulas.affine(block, chosen, rest))
        return made

    def _box_sizes(self, p: Propagation) -> Any:
        """The factor for entries that are the same in every cell, which may be in proportion to the size."""
        found = [block.base[block.is_flat] for block in self.blocks if block.slopes]
        values = torch.cat([torch.zeros(0), *found]).abs().unique()
        values = values[(values != 0) & values.isfinite()]
        if not values.numel() or bool((values == 1).all()):
            return 1
        if not (p.picture and any(table.is_grid for table in p.tables)):
            sizes = [size for size in (*self.axes, *p.inputs) if size.varies]
            ratios = [(size, float(values[0]) ** power) for size in sizes for power in (1, -1)]
            if len(values) == 1 and any(abs(size.old - ratio) < 1e-3 for size, ratio in ratios):
                p.suspect(f"value of {self.name}")
            return 1
        height, width = p.picture

        def share_round(*scales: float) -> float:
            scaled = torch.stack([values * scale for scale in scales])
            return float(((scaled - scaled.round()).abs() < 2e-3).any(0).double().mean())

        if _is_normalised(p):
            factors = [width.old / width, height.old / height]
            in_pixels, as_share = share_round(width.old, height.old), share_round(100)
            order = [FOLLOW, KEEP] if in_pixels > as_share else [KEEP, FOLLOW]
            is_clear = in_pixels != as_share or not in_pixels
        else:
            factors = [width / width.old, height / height.old]
            order = [KEEP, FOLLOW]
            is_clear = share_round(8) == 1 or not share_round(100 / width.old, 100 / height.old)
        is_paired = self.axes[-1].is_constant and self.axes[-1].old in (2, 4)
        readings = [(label, label) for label in order]
        label = p.choose(f"box sizes in {self.name}", readings, is_presumed=is_clear, shapes_depend=False)
        if _is_normalised(p):
            kept = "size in pixels" if label == FOLLOW else "share of the picture"
            self.note += f", with boxes of the same {kept}"
        if label == KEEP:
            return 1
        if not is_paired:
            if factors[0].formula or factors[0].new != factors[1].new:
                raise self._unknown()
            return factors[0]
        if any(factor.formula for factor in factors):
            raise ShapeMismatch(f"has boxes in `{self.name}` that can be rebuilt only for a fixed size")
        return Op("Tensor.new_tensor", self.blocks[0].base, factors * (self.axes[-1].old // 2))

    def _resampled(self, p: Propagation) -> list[Any]:
        if not p.problem.is_static:
            raise ShapeMismatch(f"has the table `{self.name}`, which can only be resampled to a fixed size")
        changed = [size for size in self.axes if size.varies]
        channels = max((size.old for size in self.axes if not size.varies), default=1)
        is_embedding = self.use in ("add", "iadd") and channels >= _FEWEST_CHANNELS
        if changed[1:] and (not p.picture or any(size.factors or size.parts for size in changed)):
            raise self._unknown()
        is_usual = bool(p.picture) and is_embedding and all(map(formulas.looks_learnt, self.blocks))
        is_shorter = all(
            block.axes[a].new <= block.axes[a].old for block in self.blocks for a in block.changed
        )
        labels = ["interpolate", *(["slice"] if is_shorter else [])]
        label = p.choose(
            f"table {self.name}",
            [(label, label) for label in labels],
            is_presumed=is_usual,
            unprovable=() if is_usual else tuple(labels),
            shapes_depend=False,
        )
        self.note = "sliced" if label == "slice" else "interpolated"
        if label == "slice":
            return [block.data[tuple(slice(size.new) for size in block.axes)] for block in self.blocks]
        return [_interpolated(block, bool(p.picture)) for block in self.blocks]


def _is_normalised(p: Propagation) -> bool:
    """Whether the model's grid runs from 0 to 1, and not in cells or pixels."""
    return any(
        [name for name, _ in formulas.units(block, axis, p.picture)] == ["share"]
        for table in p.tables
        for block in table.blocks
        for axis in block.slopes
    )


def _interpolated(block: GridBlock, is_picture: bool) -> Tensor:
    """Bicubic with antialiasing over a picture, as timm resamples position tables, and else linear."""
    data = block.data
    for axis in block.changed:
        rows = data.movedim(axis, -1)
        size = (1, block.axes[axis].new)
        mode = "bicubic" if is_picture else "bilinear"
        flat = F.interpolate(rows.reshape(1, -1, 1, rows.shape[-1]), size, mode=mode, antialias=is_picture)
        data = flat.reshape(*rows.shape[:-1], -1).movedim(-1, axis)
    return data
