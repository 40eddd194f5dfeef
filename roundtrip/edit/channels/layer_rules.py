"""How channels pass through layers, and what each axis of a layer's weights is for."""

from itertools import chain
from typing import Any

from roundtrip.edit.channels.axes import Axis, Obstacle, joined, product
from roundtrip.edit.channels.shape_rules import windowed
from roundtrip.edit.channels.ties import Axes, Ties, swapped, ties
from roundtrip.edit.core.tapes import function_of
from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Var

_POOLS = ("max", "avg", "lp", "adaptive_max", "adaptive_avg")


@ties("linear")
def linear(t: Ties, x: Var, weight: Var, bias: Var | None = None) -> Axes | None:
    if len(t[weight]) != 2:
        return None
    return (*t[x][:-1], project(t, t[x][-1], weight, bias))


def project(t: Ties, given: Axis, weight: Var, bias: Var | None) -> Axis:
    made = t.use(t[weight][0], "makes")
    t.use(t[weight][1], "reads", given)
    t.along(made, bias, "shifts")
    t.layer(made, weight)
    t.set(weight, in_features=given.new_size, out_features=made.new_size)
    return made


@ties("bilinear")
def bilinear(t: Ties, a: Var, b: Var, weight: Var, bias: Var | None = None) -> Axes:
    made = project(t, t[a][-1], weight, bias)
    t.use(t[weight][2], "reads", t[b][-1])
    t.set(weight, in1_features=t[a][-1].new_size, in2_features=t[b][-1].new_size)
    return (*t.broadcast(t[a][:-1], t[b][:-1]), made)


@ties("embedding")
def embedding(t: Ties, ids: Var, weight: Var, *args: Any, **kwargs: Any) -> Axes:
    return (*t[ids], _looked_up(t, weight))


@ties("embedding_bag")
def embedding_bag(t: Ties, ids: Var, weight: Var, *args: Any, **kwargs: Any) -> Axes:
    t.lock([ids, args, kwargs], t.why)
    return t.fixed(t.shape[0]), _looked_up(t, weight)


def _looked_up(t: Ties, weight: Var) -> Axis:
    rows, made = t[weight]
    rows.lock(Obstacle(t.step, "looks its rows up by number"))
    t.layer(t.use(made, "makes"), weight)
    t.set(weight, embedding_dim=made.new_size)
    return made


@ties("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def conv(t: Ties, x: Var, weight: Var, bias: Var | None = None, *args: Any, **kwargs: Any) -> Axes:
    step, rank = t.step, len(t[weight]) - 2
    given, made = t[x][-rank - 1], t.axis(t.shape[-rank - 1])
    # The weight's first axis has all the channels of one side. Its second has one group of the other's.
    whole, part, *kernel = t[weight]
    transposed = "transpose" in step.target
    first, second = (given, made) if transposed else (made, given)
    groups = second.size // part.size
    for axis in kernel:
        axis.lock(t.why)
    t.tie(whole, first)
    t.along(made, bias, "shifts")
    t.layer(made, weight)
    t.set(weight, in_channels=given.new_size, out_channels=made.new_size)
    if groups == given.size > 1:
        t.tie(made, product(given, t.fixed(made.size // groups), t.why))
        part.lock(t.why)
        t.use(whole, "makes")
        t.set(weight, groups=given.new_size)
        if len(step.args) > 6:
            t.rewrite(
                [given], lambda: (step.target, (*step.args[:6], given.new_size(), *step.args[7:]), kwargs)
            )
        else:
            t.rewrite([given], lambda: (step.target, step.args, step.kwargs | {"groups": given.new_size()}))
    else:
        t.use(whole, "reads" if transposed else "makes")
        t.use(part, "makes" if transposed else "reads")
        why = Obstacle(step, f"(groups={groups}) needs a multiple of {groups}")
        if groups > 1:
            first.keep_even(groups, why)
        if groups > 1 and weight.tensor is not None:
            own = t.weights[id(weight.tensor)]
            own.grouped = own.grouped or (second, groups)
            t.tie(own.grouped[0], second).keep_even(groups, why)
        else:
            t.tie(second, product(Axis(groups, why), part, why))
    return (*t[x][: -rank - 1], made, *windowed(t, x, rank))


@ties(" ".join(f"{kind}_pool{rank}d" for kind in _POOLS for rank in (1, 2, 3)))
def pool(t: Ties, x: Var, *args: Any, **kwargs: Any) -> list[Axes]:
    rank = int(t.step.target[-2])
    return [(*t[x][:-rank], *windowed(t, x, rank))] * 2


@ties("interpolate")
def interpolate(t: Ties, x: Var, *args: Any, **kwargs: Any) -> Axes:
    return (*t[x][:2], *windowed(t, x, len(t[x]) - 2))


@ties("pad")
def pad(t: Ties, x: Var, pad: Any, mode: str = "constant", value: Any = None) -> Axes:
    step, axes, shape = t.step, list(t[x]), x.shape or ()
    # For each axis that gains channels of a constant: those before its own, and those after.
    margins: dict[int, list[Axis]] = {}
    for at, amounts in enumerate(zip(pad[::2], pad[1::2])):
        if all(type(amount) is int and not amount for amount in amounts):
            continue
        own, is_plain = axes[-1 - at], all(type(n) is int and n >= 0 for n in (*amounts, shape[-1 - at]))
        if mode == "constant" and is_plain and not own.is_locked:
            before, after = margins[at] = [Axis(amount) for amount in amounts]
            axes[-1 - at] = joined([before, own, after])
        else:
            own.lock(t.why)
            axes[-1 - at] = t.fixed(t.shape[-1 - at])
    if not margins:
        t.windows.append((step, len(pad) // 2))

    def amounts_now() -> tuple[Any, ...]:
        return tuple(margins[i // 2][i % 2].new_size() if i // 2 in margins else n for i, n in enumerate(pad))

    t.set(None, padding=amounts_now)
    t.rewrite(chain(*margins.values()), lambda: (step.target, (x, amounts_now(), mode, value), {}))
    return tuple(axes)


@ties("grid_sample")
def grid_sample(t: Ties, x: Var, grid: Var, *args: Any, **kwargs: Any) -> Axes:
    for axis in (*t[x][2:], t[grid][-1]):
        axis.lock(t.why)
    return (t.tie(t[x][0], t[grid][0]), t[x][1], *t[grid][1:-1])


@ties("batch_norm instance_norm")
def batch_norm(
    t: Ties,
    x: Var,
    running_mean: Var | None = None,
    running_var: Var | None = None,
    weight: Var | None = None,
    bias: Var | None = None,
    *args: Any,
    **kwargs: Any,
) -> Axes | None:
    if not t.step.target.startswith("F."):
        return None  # torch's own spelling has the weights in another order.
    channels = t[x][1]
    for shift, scale in ((running_mean, running_var), (bias, weight)):
        t.along(channels, shift, "shifts")
        t.along(channels, scale)
    t.mixers += [(t.step, axis) for axis in t[x][2:]]
    t.set(weight, num_features=channels.new_size)
    return t[x]


@ties("layer_norm rms_norm")
def layer_norm(t: Ties, x: Var, normalized_shape: Any, *args: Any, **kwargs: Any) -> Axes:
    step, axes = t.step, t[x][-len(normalized_shape) :]
    weight, bias = [*args, kwargs.get("weight"), None][0], [*args[1:2], kwargs.get("bias")][0]
    for value, role in ((weight, None), (bias, "shifts")):
        for own, axis in zip(t[value] if type(value) is Var else (), axes):
            t.use(own, role, axis)  # type: ignore[arg-type]
    t.mixers += [(step, axis) for axis in axes]

    def shape() -> tuple[Any, ...]:
        return tuple(axis.new_size() if axis.is_changed else old for axis, old in zip(axes, normalized_shape))

    t.set(weight, normalized_shape=shape)
    t.rewrite(axes, lambda: (step.target, (x, shape(), *args), kwargs))
    return t[x]


@ties("group_norm")
def group_norm(
    t: Ties, x: Var, num_groups: int, weight: Var | None = None, bias: Var | None = None, *_: Any, **__: Any
) -> Axes:
    step, channels = t.step, t[x][1]
    t.along(channels, weight)
    t.along(channels, bias, "shifts")
    t.set(weight, num_channels=channels.new_size)
    if num_groups == channels.size and step.args[1:]:
        t.set(weight, num_groups=channels.new_size)
        t.rewrite([channels], lambda: (step.target, (x, channels.new_size(), *step.args[2:]), step.kwargs))
    else:
        channels.keep_even(
            num_groups, Obstacle(step, f"(num_groups={num_groups}) needs a multiple of {num_groups}")
        )
        t.mixers.append((step, channels))
    return t[x]


@ties("local_response_norm")
def local_response_norm(t: Ties, x: Var, *args: Any, **kwargs: Any) -> Axes:
    t.mixers.append((t.step, t[x][1]))
    return t[x]


@ties("weight_norm")
def weight_norm(t: Ties, direction: Var, length: Var, dim: int = 0) -> Axes:
    t.mixers += [(t.step, axis) for place, axis in enumerate(t[direction]) if place != dim]
    return t.broadcast(t[direction], t[length])


@ties("prelu")
def prelu(t: Ties, x: Var, weight: Var) -> Axes:
    if t[weight] and t[weight][0].size > 1:
        t.along(t[x][1], weight)
        t.set(weight, num_parameters=t[x][1].new_size)
    return t[x]


@ties("glu")
def glu(t: Ties, x: Var, dim: int = -1) -> Axes:
    half = t.axis(t.shape[dim])
    t.tie(t[x][dim], product(t.fixed(2), half, t.why))
    return swapped(t[x], dim, half)


@ties("lstm gru rnn_tanh rnn_relu")
def recurrent(t: Ties, x: Var, *args: Any) -> list[Axes]:
    # A packed sequence has its batch sizes before the state, and no `batch_first` at the end.
    packed = len(t[x]) == 2
    state, weights, has_biases, depth, _, _, both_ways = args[packed:][:7]
    states, sides = leaves(state, Var), 2 if both_ways else 1
    # With a projection, an LSTM's output is narrower than its cells.
    output, cells = t[states[0]][-1], t[states[-1]][-1]
    each = len(weights) // (depth * sides)
    projects = each == 3 + 2 * has_biases
    if not projects:
        t.tie(output, cells)
    given = t[x][-1]
    t.set(weights[0], input_size=given.new_size, hidden_size=cells.new_size)
    for at in range(depth * sides):
        own = weights[at * each : (at + 1) * each]
        _gates(t, given if at < sides else joined([output] * sides), output, cells, own[: each - projects])
        if projects:
            t.use(t[own[-1]][0], "makes", output)
            t.use(t[own[-1]][1], "reads", cells)
            t.set(weights[0], proj_size=output.new_size)
            t.layer(output, own[-1])
    t.layer(cells, weights[0])
    for axis in (*t[x][:-1], *(axis for value in states for axis in t[value][:-1])):
        axis.lock(t.why)
    return [(*t[x][:-1], joined([output] * sides)), *(t[value] for value in states)]


@ties("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(t: Ties, x: Var, state: Any, *weights: Any) -> list[Axes]:
    states = leaves(state, Var)
    hidden = t.tie(*(t[value][-1] for value in states))
    _gates(t, t[x][-1], hidden, hidden, weights)
    t.layer(hidden, weights[0])
    t.set(weights[0], input_size=t[x][-1].new_size, hidden_size=hidden.new_size)
    return [(t.tie(t[x][0], t[value][0]), hidden) for value in states]


def _gates(t: Ties, given: Axis, fed_back: Axis, cells: Axis, weights: Any) -> None:
    gates = product(t.fixed({"lstm": 4, "gru": 3}.get(function_of(t.step).split("_")[0], 1)), cells, t.why)
    for weight, read in zip(weights, (given, fed_back)):
        t.use(t[weight][0], "makes", gates)
        t.use(t[weight][1], "reads", read)
    for bias in weights[2:]:
        t.along(gates, bias, "shifts")
