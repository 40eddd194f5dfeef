"""Finding the file's tensor for each of a model's own, while the model runs.

A layer gets the weights of the file's layer that saw the same input. Where several did, as with a query and
a key, names and order give the first guess. A wrong one shows when the next layer's input is new to the
file, and the model runs again with the next guess.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from roundtrip.api.load_weights.weight_uses import Use, state_of

Option = TypeVar("Option")


class WeightMismatch(Exception):
    """With the guesses so far, the model is not the file's."""


@dataclass
class WeightSource:
    """The tensors of the file's model, and the calls that used them."""

    tensors: dict[str, Tensor]
    uses: list[Use]


class Guesses:
    """The option taken at each choice. They are tried in order, the latest choice first."""

    def __init__(self) -> None:
        self._taken: list[tuple[int, int]] = []
        self._next, self._stopped = 0, False

    def choose(self, options: Sequence[Option]) -> Option:
        if self._stopped:
            return options[0]
        if self._next == len(self._taken):
            self._taken.append((0, len(options)))
        self._next += 1
        return options[min(self._taken[self._next - 1][0], len(options) - 1)]

    def stop(self) -> None:
        """Take the first option from here on: if this run fails, an earlier guess is to blame."""
        self._stopped = True

    def advance(self) -> bool:
        """Change the latest guess that has an alternative. False if none has."""
        self._next, self._stopped = 0, False
        while self._taken:
            index, count = self._taken.pop()
            if index + 1 < count:
                self._taken.append((index + 1, count))
                return True
        return False


class Attempt:
    """One run's assignment of tensors to the model's names."""

    def __init__(self, model: nn.Module, source: WeightSource, guesses: Guesses) -> None:
        self.assigned: dict[str, Tensor] = {}
        # How many tensors were assigned before the first one that could not be, and why it could not.
        self.obstacle: tuple[int, str] | None = None
        # How far the names bear out the assignment.
        self.kinship = 0
        self._given: dict[str, Tensor] = {}
        self._model, self._source, self._guesses = model, source, guesses
        self._own = state_of(model)
        self._unmatched_uses = list(source.uses)
        self._unassigned = dict.fromkeys(name for use in source.uses for name in use.weights.values())
        # The bias that the file's last layer had beyond the model's.
        self._extra_bias: str | None = None

    def handle(self, use: Use) -> dict[str, Tensor]:
        wanted = {key: name for key, name in use.weights.items() if name not in self._given}
        try:
            if wanted:
                self._match(wanted, use)
        except WeightMismatch as mismatch:
            # The file may have left the layer out, as its result is not used. If it is, the NaNs will show.
            self.obstacle = self.obstacle or (len(self.assigned), str(mismatch))
            self._guesses.stop()
            for name in set(wanted.values()) - self._given.keys():
                own = self._own[name]
                self._given[name] = torch.full_like(own, torch.nan) if own.is_floating_point() else own
        return self._given

    def is_whole(self) -> bool:
        """False if a tensor got NaNs though a weight of its size is left. An `argmax` would hide those."""
        lacking = {self._own[name].numel() for name in self._given.keys() - self.assigned.keys()}
        left = (self._source.tensors[name] for name in self._unassigned)
        return not any(isinstance(x, nn.Parameter) and x.numel() in lacking for x in left)

    def _match(self, wanted: dict[Any, str], use: Use) -> None:
        first = next(iter(wanted.values()))
        if use.input and use.input.magnitudes.isnan().any():
            raise WeightMismatch(f"`{first}` is given NaN")
        alike = [other for other in self._unmatched_uses if self._fits(use, other)]
        # Exporters compute some inputs beforehand.
        same = [other for other in alike if _same_input(use, other)] or [u for u in alike if not u.input]
        extra_bias, self._extra_bias = self._extra_bias, None
        if same:
            same.sort(key=lambda other: not self._has_already(wanted, other))
            same.sort(key=lambda other: -max(_similarity(first, name) for name in other.weights.values()))
            self._take_layer(wanted, self._guesses.choose(same), use)
        elif use.function == "batch_norm":
            self._pass_through(wanted, extra_bias)
        elif use.function == "_weight_norm" and len(wanted) == 2:
            self._split_weight(first, list(wanted.values())[1], use)
        elif alike and use.input and use.function not in ("add", "sub", "mul", "div", "cat"):
            raise WeightMismatch(f"no layer of the file sees the input that `{first}` does")
        else:
            for name in wanted.values():
                self._take_tensor(name, use)

    def _fits(self, use: Use, other: Use) -> bool:
        shared = use.weights.keys() & other.weights.keys()
        shapes = (
            self._own[use.weights[key]].shape == self._source.tensors[other.weights[key]].shape
            for key in shared
        )
        # A tensor that the file lacks can only be a scale or a bias that did nothing.
        missing = (self._own[name].ndim <= 1 for key, name in use.weights.items() if key not in shared)
        return use.function == other.function and bool(shared) and all(shapes) and all(missing)

    def _has_already(self, wanted: dict[Any, str], other: Use) -> bool:
        """Whether these are tables that the model computes by itself, and the file has the same."""
        pairs = ((self._own[wanted[key]], other.weights[key]) for key in wanted.keys() & other.weights.keys())
        return all(
            not (isinstance(own, nn.Parameter) or own.is_meta)
            and own.equal(self._source.tensors[name].to(own))
            for own, name in pairs
        )

    def _take_layer(self, wanted: dict[Any, str], other: Use, use: Use) -> None:
        self._unmatched_uses.remove(other)
        for key, name in wanted.items():
            if key in other.weights:
                self._unassigned.pop(other.weights[key], None)
                self.kinship += _similarity(name, other.weights[key])
                self._assign(name, self._source.tensors[other.weights[key]])
            else:
                self._assign(name, torch.full_like(self._own[name], name.endswith(("weight", "gamma"))))
        self._extra_bias = next((name for key, name in other.weights.items() if key not in use.weights), None)

    def _pass_through(self, wanted: dict[Any, str], extra_bias: str | None) -> None:
        """The exporter folded this BatchNorm into the layer before. All that it can still add is the bias."""
        names = {name.rpartition(".")[2]: name for name in wanted.values()}
        mismatch = WeightMismatch(f"the file has no norm that fits `{next(iter(wanted.values()))}`")
        if not {"running_mean", "running_var"} <= names.keys():
            raise mismatch
        norm = self._model.get_submodule(names["running_var"].rpartition(".")[0])
        ones = torch.ones_like(self._own[names["running_var"]])
        bias = self._source.tensors[extra_bias].to(ones) if extra_bias else ones * 0
        if bias.shape != ones.shape:
            raise mismatch
        self._unassigned.pop(extra_bias or "", None)
        values = {"weight": ones, "bias": bias, "running_var": ones - getattr(norm, "eps", 1e-5)}
        values["running_mean"] = ones * 0 if "bias" in names else -bias
        for role, name in names.items():
            self._assign(name, values.get(role, self._own[name]))

    def _split_weight(self, direction: str, length: str, use: Use) -> None:
        """The exporter multiplied out `weight_norm`. The product is its own direction."""
        self._take_tensor(direction, use)
        weight, shape = self.assigned[direction], self._own[length].shape
        self._assign(length, weight.square().sum_to_size(shape).sqrt())

    def _take_tensor(self, name: str, use: Use) -> None:
        """For a call that the file spells in another way."""
        own, near = self._own[name], [other for other in self._source.uses if _same_input(use, other)]
        if use.is_product and use.input and own.ndim > 1 and not near:
            raise WeightMismatch(f"no layer of the file sees the input that `{name}` does")
        beside = {item for other in near for item in other.weights.values()}
        # A Linear's weight is outputs by inputs, and a plain product's is the other way round.
        linears = [other for other in self._source.uses if other.function == "linear"]
        linear = {item for other in linears for item in other.weights.values()}
        options: list[tuple[str, Tensor]] = []
        for other in sorted(self._unassigned, key=lambda x: (x not in beside, -_similarity(name, x))):
            transposed = use.is_product and (other in linear) != (use.function == "linear")
            options += [(other, tensor) for tensor in _views(self._source.tensors[other], own, transposed)]
        if not isinstance(own, nn.Parameter):
            # Masks and tables are the model's own to compute, and exporters fold them into other shapes.
            options.insert(sum(other == name for other, _ in options[:1]), ("", own.clone()))
        if not options:
            hint = "" if use.is_product else ". The exporter may have stored only what is computed from it"
            raise WeightMismatch(
                f"the file has no tensor left that fits `{name}`, of shape {tuple(own.shape)}{hint}"
            )
        other, tensor = self._guesses.choose(options)
        self._unassigned.pop(other, None)
        self.kinship += _similarity(name, other)
        self._assign(name, tensor)

    def _assign(self, name: str, tensor: Tensor) -> None:
        self.assigned[name] = self._given[name] = tensor.detach().to(self._own[name])


def _same_input(use: Use, other: Use) -> bool:
    return use.input.matches(other.input) if use.input and other.input else use.input is other.input


def _views(tensor: Tensor, like: Tensor, transposed_first: bool) -> list[Tensor]:
    """The ways in which a tensor can be one of this shape, give or take a transpose and axes of size 1."""
    # At a fixed batch, exporters store a class token once for each row.
    if tensor.numel() > like.numel() > 0 and tensor.shape[0] * like.numel() == tensor.numel():
        tensor = tensor[0] if (tensor == tensor[0]).all() else tensor
    if tensor.numel() != like.numel() or tensor.is_floating_point() != like.is_floating_point():
        return []
    plain = tensor.squeeze()
    ways = [plain, plain.T] if plain.ndim == 2 else [plain]
    ways = ways[::-1] if transposed_first else ways
    return [way.reshape(like.shape) for way in ways if way.shape == like.squeeze().shape]


def _similarity(one: str, other: str) -> int:
    """How many names two paths end in alike, beyond the tensor's own."""
    pairs = zip(one.split(".")[-2::-1], other.split(".")[-2::-1])
    return (one == other) + len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
