"""The strategies for models and opsets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch
from hypothesis import reject
from hypothesis import strategies as st
from torch import nn

from roundtrip.codegen.statements import indent
from roundtrip.exporters.pipeline import DEFAULT_OPSET
from roundtrip.onnx.schemas import OLDEST_OPSET
from roundtrip.testing import idioms
from roundtrip.testing.call_forms import with_call_forms
from roundtrip.testing.cases import IMPORTS, Case, Layer, execute
from roundtrip.testing.layer_strategies import STOCK, Draw, LayerMaker, ranks_of, stock_layer
from roundtrip.testing.module_drafts import DraftStep, ModuleDraft
from roundtrip.testing.runtime_gaps import newest_opset
from roundtrip.testing.seeded_run import run

Item = TypeVar("Item")

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# Real models are mostly these, so they meet each other often enough to be fused, tied and recognised.
_ACTIVATIONS = (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.LeakyReLU, nn.Hardswish)
_COMMON = (nn.Linear, nn.Conv2d, nn.Conv1d, nn.BatchNorm2d, nn.BatchNorm1d, nn.LayerNorm, nn.Dropout)
_TRIES = 4


def opsets() -> st.SearchStrategy[int]:
    """Every opset that `save` writes and onnxruntime loads. It shrinks to the default.

    >>> from hypothesis import find
    >>> find(roundtrip.testing.opsets(), lambda opset: True)
    20
    """
    return st.just(DEFAULT_OPSET) | st.integers(OLDEST_OPSET, newest_opset())


def models(
    layers: Sequence[type[nn.Module] | LayerMaker] | None = None,
    *,
    extra: Sequence[LayerMaker] = (),
    dtypes: Sequence[torch.dtype] = _DTYPES,
    max_steps: int = 5,
) -> st.SearchStrategy[Case]:
    """Small models with inputs: layers, containers, custom modules, branches, sharing, ties and buffers.

    Args:
        layers: The stock classes to build from. By default all.
        extra: Your own layers, each as a function of Hypothesis's `draw` and the tensor that the layer
            will get. It returns a `Layer`. One that does not suit the tensor is left out.
        dtypes: The types of the weights and inputs. The first is drawn most.
        max_steps: A bound on the size. A step is a layer, a line or two of `forward`, or a container.

    >>> from hypothesis import find
    >>> case = find(roundtrip.testing.models([nn.Linear]), lambda case: True)
    >>> back = roundtrip.testing.assert_roundtrip(case.model, case.inputs)
    """
    stock: list[Sequence[Any]] = [_COMMON, _ACTIVATIONS, STOCK, STOCK, STOCK] if layers is None else [layers]
    pools = [pool for pool in [*stock, *[extra] * len(stock)] if pool]

    @st.composite
    def cases(draw: Draw) -> Case:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return _ModelWriter(draw, pools, max_steps, {}).case(dtypes)

    return cases()


@dataclass
class _ModelWriter:
    """Writes one model."""

    draw: Draw
    pools: Sequence[Sequence[Any]]
    steps_left: int
    foreign: dict[str, Any]

    def pick(self, items: Sequence[Item]) -> Item:
        return self.draw(st.sampled_from(items))

    def one_in(self, odds: int) -> bool:
        return self.draw(st.integers(1, odds)) == odds

    def case(self, dtypes: Sequence[torch.dtype]) -> Case:
        shapes, declared = self.shapes()
        draft = ModuleDraft([torch.randn(shape) for shape in shapes], execute(IMPORTS, {}), count(1))
        classes, model, arguments = self.root(draft)
        dtype = self.pick(dtypes) if self.one_in(4) else dtypes[0]
        lines = [*classes, f"torch.manual_seed({self.draw(st.integers(0, 99))})", f"model = {model}.eval()"]
        # Fresh norms are all ones and zeros, which would hide a swap of two of their tensors.
        lines += ["for tensor in model.state_dict().values():", "    if tensor.is_floating_point():"]
        lines += [
            "        tensor += torch.rand_like(tensor) / 4",
            "    elif tensor.ndim == 0:",
            "        tensor += 2",
        ]
        lines += [f"model.to({dtype})"] * (dtype != torch.float32)
        if self.one_in(8):
            lines += ["for weight in list(model.parameters())[::2]:", "    weight.requires_grad = False"]
        if self.one_in(8):
            lines += ["for weight in model.parameters():", "    if weight.ndim == 4:"]
            lines += ["        weight.data = weight.data.contiguous(memory_format=torch.channels_last)"]
        typed = "" if dtype == torch.float32 else f", dtype={dtype}"
        examples = [f"({''.join(a.format(shape, typed) + ',' for a in arguments)})" for shape in shapes]
        options = self.pick(["{}", f"dict(shapes={[declared] * len(arguments)})", "dict(examples=others)"])
        lines += [f"inputs = {examples[0]}", f"others = [{', '.join(examples[1:])}]", f"options = {options}"]
        if model == "Model()" and self.one_in(3):
            subclass, more = with_call_forms(self.draw, "Model", "x, mask" if arguments[1:] else "x")
            rest = (line.replace("model = Model()", "model = Calls()") for line in lines[len(classes) :])
            lines = [*classes, *subclass, *rest, *more]
        case = Case.from_source(lines, self.foreign)
        if not _works(case, [axis for axis, size in enumerate(declared) if isinstance(size, str)]):
            reject()
        return case

    def shapes(self) -> tuple[list[tuple[int, ...]], tuple[int | str, ...]]:
        """The example's shape, then others that differ along the dynamic axes; and those axes by name."""
        rank = self.pick([2, 3, 4, 4, 3, 5])
        sizes = [4, 3, 2, 6, 5, 1] if rank < 5 else [3, 2, 1]
        shape = (self.pick([2, 1, 3]), *(self.pick(sizes) for _ in range(rank - 1)))
        dynamic = self.pick([[0], [], [0], [0, 1], [0, *range(2, rank)], [rank - 1]])
        larger = tuple(size + (axis in dynamic) for axis, size in enumerate(shape))
        # Sizes of 1 are where traced code most often takes another path.
        ones = dynamic[: self.pick([1, 1, rank])]
        single = tuple(1 if axis in ones else size for axis, size in enumerate(shape))
        declared = tuple(f"axis{axis}" if axis in dynamic else size for axis, size in enumerate(shape))
        return list(dict.fromkeys([shape, larger, single])), declared

    def root(self, draft: ModuleDraft) -> tuple[list[str], str, list[str]]:
        """The classes, the expression that makes the model, and a template for each of its inputs."""
        arguments, parameters = ["torch.randn({}{})"], "x"
        if self.one_in(4):
            made = self.pick([self.sequential, self.plain_layer])(draft)
            if made and draft.attempt(made.step("child")):
                return made.classes, made.source, arguments
        if self.one_in(8):
            table = Layer(nn.Embedding, 5, self.pick([4, 3]))
            if draft.attempt(DraftStep(["x = self.table(x.long().abs() % 5)"], [f"self.table = {table}"])):
                draft.steps.forward[-1], arguments = "x = self.table(x)", ["torch.randint(5, {0})"]
        elif self.one_in(6):
            draft.steps.forward.append("x = x * mask")
            arguments, parameters = [*arguments, "torch.randn({}{}) > 0"], "x, mask"
        self.fill(draft, 4)
        return draft.as_class("Model", parameters, self.pick(idioms.RESULTS)), "Model()", arguments

    def fill(self, draft: ModuleDraft, odds: int) -> None:
        """Add one step, and go on with odds of `odds - 1` to one."""
        kinds = [self.layer] * 6 + [self.call] * 3 + [self.state] * 2 + [self.child] * 3
        kinds += [self.branch, self.branch, self.repeat, self.share, self.tie, self.region]
        kinds += [self.function, self.reparametrisation]
        while True:
            self.steps_left -= 1
            any(self.pick(kinds)(draft) for _ in range(_TRIES))
            if self.steps_left <= 0 or self.draw(st.integers(1, odds)) == 1:
                return

    def drawn_layer(self, draft: ModuleDraft, kind: Any) -> "_Child":
        layer = (partial(stock_layer, kind) if isinstance(kind, type) else kind)(self.draw, draft.x.clone())
        self.foreign |= layer.foreign()
        draft.names |= layer.foreign()
        return _Child(repr(layer), [layer.call], [])

    def layer(self, draft: ModuleDraft) -> bool:
        """A layer of any kind, after a change of rank if it needs one."""
        kind = self.pick(self.pick(self.pools))
        if (ranks := ranks_of(kind) if isinstance(kind, type) else ()) and draft.x.ndim not in ranks[:-1]:
            rank = self.pick(ranks)
            if rank < draft.x.ndim:
                draft.attempt(DraftStep([f"x = x.flatten({rank - 1})"]))
            elif rank > draft.x.ndim:
                draft.attempt(DraftStep([f"x = x[:, {'None, ' * (rank - draft.x.ndim)}...]"]))
        # A loss gives a scalar, and the steps after it need an axis.
        suffix = ".reshape(-1, 1)" if kind.__name__.endswith("Loss") else ""
        added = any(self.add(draft, self.drawn_layer(draft, kind), suffix) for _ in range(_TRIES))
        if added and self.one_in(4):
            draft.attempt(DraftStep([self.pick(idioms.ACTIVATIONS)]))
        return added

    def add(self, draft: ModuleDraft, child: "_Child | None", suffix: str = "") -> bool:
        name = draft.name("layer")
        if child and draft.attempt(child.step(name, suffix)):
            draft.calls[name] = [call + suffix for call in child.calls]
            return True
        return False

    def call(self, draft: ModuleDraft) -> bool:
        return draft.attempt(DraftStep(self.pick(idioms.CALLS).split("; ")))

    def state(self, draft: ModuleDraft) -> bool:
        name = draft.name("state")
        init, forward = (line.format(name, draft.x.shape[-1]) for line in self.pick(idioms.STATE))
        return draft.attempt(DraftStep(forward.split("; ") if forward else [], [init]))

    def function(self, draft: ModuleDraft) -> bool:
        """An `autograd.Function`."""
        name = draft.name("Function")
        parameters, forward, backward, call = self.pick(idioms.FUNCTIONS)
        once = ["@torch.autograd.function.once_differentiable"] * self.one_in(4)
        body = ["@staticmethod", f"def forward({parameters}):", *indent(forward.split("; ")), ""]
        body += [
            "@staticmethod",
            *once,
            "def backward(ctx, gradient, *others):",
            *indent(backward.split("; ")),
        ]
        source = [f"class {name}(torch.autograd.Function):", *indent(body), ""]
        return draft.attempt(DraftStep([call.format(name)], [], source))

    def reparametrisation(self, draft: ModuleDraft) -> bool:
        """A layer whose weight is computed in each call, alone or in a stock container."""
        if (layer := self.plain_layer(draft)) is None or not re.match(r"nn\.(Linear|Conv)", layer.source):
            layer = _Child(f"nn.Linear({draft.x.shape[-1]}, 3)", ["{}(x)"], [])
        source = self.pick(["{}", "nn.Sequential({})"]).format(self.pick(idioms.REPARAMETRISATIONS))
        if "'bias'" in source and "bias=False" in layer.source:
            return False
        return self.add(draft, _Child(source.format(layer.source), layer.calls, []))

    def child(self, draft: ModuleDraft) -> bool:
        return self.add(
            draft, self.pick([self.sequential, self.custom, self.custom, self.fused, self.subclass])(draft)
        )

    def plain_layer(self, draft: ModuleDraft) -> "_Child | None":
        """A layer that takes `x` as it is, and gives one tensor."""
        for _ in range(2 * _TRIES):
            child = self.drawn_layer(draft, self.pick(self.pick(self.pools)))
            if child.calls == ["{}(x)"] and draft.inner().attempt(child.step("child")):
                return child
        return None

    def sequential(self, draft: ModuleDraft) -> "_Child":
        inner = draft.inner()
        items: list[str] = []
        while not items or (self.steps_left > 0 and self.draw(st.integers(0, 2))):
            self.steps_left -= 1
            nested = self.steps_left > 0 and self.one_in(5)
            item = self.custom(inner, plain=True) if nested else self.plain_layer(inner)
            items.append(item.source if item and self.add(inner, item) else "nn.Identity()")
        return _Child(f"nn.Sequential({', '.join(items)})", ["{}(x)"], inner.steps.classes)

    def custom(self, draft: ModuleDraft, plain: bool = False) -> "_Child":
        inner, name = draft.inner(), draft.name("Block")
        if self.steps_left > 0:
            self.fill(inner, 2)
        parameters, result, calls = idioms.SIGNATURES[0] if plain else self.pick(idioms.SIGNATURES)
        return _Child(f"{name}()", calls, inner.as_class(name, parameters, result))

    def fused(self, draft: ModuleDraft) -> "_Child | None":
        activation = Layer(self.pick(_ACTIVATIONS))
        layer = self.plain_layer(draft)
        return layer and _Child(f"roundtrip.nn.Fused({layer.source}, {activation})", layer.calls, [])

    def subclass(self, draft: ModuleDraft) -> "_Child | None":
        # CrossMapLRN2d has a custom backward, which is kept only as part of the stock layer.
        if (layer := self.plain_layer(draft)) is None or "CrossMap" in layer.source:
            return None
        name, (base, arguments) = draft.name("Special"), layer.source.split("(", 1)
        body = self.pick(idioms.OVERRIDES)
        return _Child(f"{name}({arguments}", layer.calls, [f"class {name}({base}):", *indent(body), ""])

    def branch(self, draft: ModuleDraft) -> bool:
        name = draft.name("skip")
        if self.steps_left <= 0 or not draft.attempt(DraftStep([f"{name} = x"])):
            return False
        self.fill(draft, 2)
        merges = [*(self.pick(idioms.MERGES) for _ in range(2)), idioms.MERGES[-1]]
        return any(draft.attempt(DraftStep([merge.format(name)])) for merge in merges)

    def repeat(self, draft: ModuleDraft) -> bool:
        """A loop over a list or a dict of like modules."""
        child, name = (
            self.custom(draft) if self.draw(st.booleans()) else self.plain_layer(draft),
            draft.name("blocks"),
        )
        if child is None:
            return False
        container, items = self.pick(
            [
                (f"nn.ModuleList({child.source} for _ in range(2))", ""),
                (f"nn.ModuleList([{child.source}] * 2)", ""),
                (f"nn.ModuleDict(dict(first={child.source}, second={child.source}))", ".values()"),
            ]
        )
        loop = [f"for block in self.{name}{items}:", f"    x = {child.calls[0].format('block')}"]
        return draft.attempt(DraftStep(loop, [f"self.{name} = {container}"], child.classes))

    def share(self, draft: ModuleDraft) -> bool:
        """Call a child again: as it is, under a second name, or from inside a container."""
        if not draft.calls:
            return self.layer(draft) and self.share(draft)
        child, alias = self.pick(list(draft.calls)), draft.name("again")
        init, path = self.pick(
            [
                ([], child),
                ([f"self.{alias} = self.{child}"], alias),
                ([f"self.{alias} = nn.ModuleList([self.{child}])"], f"{alias}[0]"),
            ]
        )
        return draft.attempt(DraftStep([f"x = {self.pick(draft.calls[child]).format(f'self.{path}')}"], init))

    def tie(self, draft: ModuleDraft) -> bool:
        """Two layers with one weight, or one weight read outside its layer."""
        first, second, width = draft.name("first"), draft.name("second"), draft.x.shape[-1]
        init = [f"self.{name} = nn.Linear({width}, {width})" for name in (first, second)]
        if self.draw(st.booleans()):
            return draft.attempt(DraftStep([f"x = self.{first}(x) @ self.{first}.weight"], init[:1]))
        init.append(f"self.{second}.weight = self.{first}.weight")
        return draft.attempt(DraftStep([f"x = self.{second}(self.{first}(x).tanh())"], init))

    def region(self, draft: ModuleDraft) -> bool:
        """A layer that runs only in one mode, without gradients, or under autocast."""
        if (child := self.plain_layer(draft)) is None:
            return False
        step = child.step(draft.name("inside"))
        head, *after = self.pick(
            [
                ["if self.training:"],
                ["if not self.training:"],
                ["with torch.no_grad():"],
                ["with torch.autocast('cpu', torch.bfloat16):", "x = x.float()"],
            ]
        )
        return draft.attempt(DraftStep([head, *indent(step.forward), *after], step.init))


def _works(case: Case, dynamic: list[int]) -> bool:
    """Steps were tried one by one, in float32, without gradients, and at sizes close to each other."""
    try:
        run(case.model, case.inputs, training=True)
        for axis in dynamic:
            run(case.model, tuple(x.repeat_interleave(7, axis) for x in case.inputs))
        results = [run(case.model, inputs).tensors for inputs in (case.inputs, *case.others)]
    except (RuntimeError, ValueError, LookupError, AssertionError):
        return False
    return all(x.isfinite().all() for tensors in results for x in tensors)


@dataclass
class _Child:
    """The expression that makes a module, the ways to call it, and the classes that it needs."""

    source: str
    calls: list[str]
    classes: list[str]

    def step(self, name: str, suffix: str = "") -> DraftStep:
        call = self.calls[0].format(f"self.{name}")
        return DraftStep([f"x = {call}{suffix}"], [f"self.{name} = {self.source}"], self.classes)
