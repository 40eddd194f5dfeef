"""`compare`: the differences between two models or files."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import starmap

from torch import nn

from roundtrip.api.compare import attributes, tensors
from roundtrip.api.compare.trees import Structural, Trees, label, same_paths
from roundtrip.api.observe import opened
from roundtrip.api.save import Model
from roundtrip.codegen.attributes import describe_attributes
from roundtrip.codegen.classes import is_current
from roundtrip.codegen.describe import describe
from roundtrip.errors import RoundtripError
from roundtrip.ir.encoding import encode_class_spec
from roundtrip.ir.graph import leaves
from roundtrip.ir.interface import interface_of
from roundtrip.ir.program import Interface, ModuleSpec, Program, TensorSpec, join
from roundtrip.onnx.io import Source
from roundtrip.tracer import capture_calls
from roundtrip.tracer.carried_state import with_attribute_state
from roundtrip.tracer.undo import undoes

__all__ = ["compare"]


@undoes
def compare(a: Model | Source, b: Model | Source) -> list[str]:
    """The differences between two models or files, a sentence each. Empty if they are identical.

    It covers the tree, what is shared, layer types and settings, and each tensor's bits, dtype, memory
    format and `requires_grad`. If either was loaded, it covers what each `forward` does in both modes,
    and the plain attributes that both have. If neither was, it covers their code, hooks and all attributes.
    Devices and modes are left out.

    >>> model = nn.Linear(4, 2)
    >>> back = roundtrip.load(roundtrip.to_onnx(model, torch.randn(3, 4)))
    >>> roundtrip.compare(model, back)
    []
    >>> back.bias.requires_grad = False
    >>> roundtrip.compare(model, back)
    ['bias: requires_grad is True against False']
    """
    models = [opened(a), opened(b)]
    specs: dict[nn.Module, ModuleSpec] = {}
    programs = [describe(model, specs) for model in models]
    found = list(Trees().differences(programs[0].root, programs[1].root))
    known = _strictest(models)
    if known and _transient_buffers(programs[0]) != _transient_buffers(programs[1]):
        # A loaded model has such buffers for the state that the original carries in plain attributes.
        with suppress(RoundtripError):
            trace = partial(capture_calls, training=known.training, interface=known)
            x, y = (with_attribute_state(model, partial(trace, model)).program for model in models)
            if _transient_buffers(x) == _transient_buffers(y):
                found = list(Trees().differences(x.root, y.root))
                if not any(isinstance(difference, Structural) for difference in found):
                    describe_attributes(specs)
                    found += [*_forwards(x, y), *_constants(x, y), *attributes.kept_differences(*programs)]
                return list(map(str, found))
    if not any(isinstance(difference, Structural) for difference in found):
        if known is None:
            found += attributes.differences(models[0], models[1], specs)
        elif all(starmap(is_current, specs.items())) and not any(_forwards(*programs)):
            found += _constants(*programs)
        else:
            found += _traced(models, known)
        if known is not None:
            describe_attributes(specs)
            found += attributes.kept_differences(*programs)
    return list(map(str, found))


def _transient_buffers(program: Program) -> set[str]:
    """Those that are not in the `state_dict`."""
    specs = program.root.walk()
    return {join(path, name) for path, spec in specs for name in spec.non_persistent}


def _strictest(models: list[nn.Module]) -> Interface | None:
    """The signature to trace both on. Saving can have specialised axes, and has found sizes that work."""

    def strictness(interface: Interface) -> tuple[int, ...]:
        specs = leaves(interface.inputs, TensorSpec)
        enforced, sized = sum(len(s.enforced) for s in specs), sum(s.example is not None for s in specs)
        return len(interface.calls), enforced, sized

    return max(filter(None, map(interface_of, models)), key=strictness, default=None)


def _traced(models: list[nn.Module], known: Interface) -> Iterator[str]:
    try:
        a, b = (capture_calls(model, training=False, interface=known).program for model in models)
    except RoundtripError as error:
        yield f"{label('')}: forward cannot be compared: {str(error).splitlines()[0]}"
        return
    yield from _forwards(a, b)
    yield from _constants(a, b)


def _constants(a: Program, b: Program) -> Iterator[str]:
    for path, x, y in same_paths(a.root, b.root):
        for name in x.constants:
            if name in y.constants:
                yield from tensors.differences(join(path, name), x.constants[name], y.constants[name])


def _forwards(a: Program, b: Program) -> Iterator[str]:
    verdicts: dict[tuple[int, int], bool] = {}
    for path, x, y in same_paths(a.root, b.root):
        pair = id(x.class_spec), id(y.class_spec)
        if pair not in verdicts:
            left, right = (side.class_spec and repr(encode_class_spec(side.class_spec)) for side in (x, y))
            verdicts[pair] = left == right
        if not verdicts[pair] or x.layer != y.layer:
            methods = [side.class_spec.methods if side.class_spec else {} for side in (x, y)]
            names = [n for n in methods[0] | methods[1] if repr(methods[0].get(n)) != repr(methods[1].get(n))]
            yield from (f"{label(path)}: {name} differs" for name in names or ["forward"])
