"""`capture_calls`: traces each form of `forward` and each further method, and makes one Program of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from roundtrip.errors import ExportError
from roundtrip.ir.graph import Tree, map_tree
from roundtrip.ir.interface import interface_of
from roundtrip.ir.members import is_method_name
from roundtrip.ir.program import Interface, SavedCall, TensorSpec
from roundtrip.tracer.capture import Captured, capture
from roundtrip.tracer.inputs import Dtypes, Shapes, specs_of, split_example
from roundtrip.tracer.introspection.parameters import by_name, parameters_of
from roundtrip.tracer.to_program.class_specs import build_class_specs
from roundtrip.tracer.traced_model import as_module
from roundtrip.tracer.tracer import Refusal

# By name, an example for each method, or a list of them.
Methods = Mapping[str, Any]


def capture_calls(
    model: Any,
    examples: Sequence[Any] = (),
    shapes: Shapes | None = None,
    dtypes: Dtypes | None = None,
    training: bool | None = None,
    interface: Interface | None = None,
    methods: Methods | None = None,
    method: str = "forward",
    **options: Any,
) -> Captured:
    """Like `capture`, whose result it gives for the first example, with the other calls in `further`.

    A loaded model keeps the calls that it was saved with. `methods` replace its methods, and examples
    replace the forms of its `forward`, unless they are all of its graph's form.
    """
    module = as_module(model)
    known = interface or interface_of(module)
    if known and method != "forward":
        known = interface = _of_method(known, method)
    groups = _by_form(module, method, examples)
    wanted: list[tuple[str, list[Any], dict[str, Tree]]] = [(method, g, {}) for g in [*groups.values()][1:]]
    if known and known.calls:
        keeps_forms = groups.keys() <= {_form(module, method, known.inputs)}
        for call in known.calls:
            if keeps_forms if call.method == method else methods is None and hasattr(module, call.method):
                wanted.append((call.method, [], call.inputs))
    for name, given in _checked(module, methods or {}).items():
        wanted += [(name, group, {}) for group in _by_form(module, name, given).values()]
    examples = next(iter(groups.values()), ())
    traces = [
        partial(capture, module, examples, shapes, dtypes, training, interface, method=method, **options)
    ]
    for name, group, inputs in wanted:
        own = Interface(inputs, training=known.training if known else True)
        trace = partial(capture, module, group, training=training, interface=own, method=name, **options)
        traces.append(partial(_in_call, name, group, trace))
    first, *further = calls = [trace() for trace in traces]
    left = {key: change for call in calls for key, change in call.left.items()}
    for each, trace in zip(calls, traces):
        if not left.keys() <= each.left.keys():
            trace(left_by_others=left)
    assert first.program.interface is not None
    first.program.interface = replace(first.program.interface, calls=())
    return merge_calls(first, further) if further else first


def _of_method(known: Interface, method: str) -> Interface | None:
    """A loaded model's interface, with the first call of this method as the graph's."""
    calls = tuple(call for call in known.calls if call.method == method)
    return (
        Interface(
            calls[0].inputs,
            (),
            known.opset,
            known.metadata,
            known.training,
            calls=calls[1:],
            target=known.target,
        )
        if calls
        else None
    )


def merge_calls(first: Captured, further: list[Captured]) -> Captured:
    """Give the Program of the first call the code of the others too."""
    everything = [first, *further]
    roots = [root for each in everything for root in (each.tape.root, *each.others)]
    build_class_specs(
        first.traced, roots, {step for each in everything for step in each.dropped}, first.modes
    )
    for each in further:
        first.traced.assigned |= each.traced.assigned
    assert first.program.interface is not None
    calls = tuple(SavedCall(each.traced.method, each.inputs.trees) for each in further)
    trains = all(each.trains for each in everything)
    first.program.interface = replace(first.program.interface, calls=calls, training=trains)
    first.further = [replace(each, program=first.program, is_graph=False) for each in further]
    return first


def _in_call(method: str, examples: list[Any], trace: Callable[..., Captured], **options: Any) -> Captured:
    try:
        return trace(**options)
    except Refusal as refusal:
        given = "a further example" if examples else "another call that it was saved with"
        refusal.subject += f", in {given}" if method == "forward" else f", in the method `{method}`"
        if not examples and method != "forward":
            refusal.advice += "\nGive `methods` new examples, or `methods={}` to leave them out."
        raise


def _checked(module: nn.Module, methods: Methods) -> dict[str, list[Any]]:
    if not isinstance(methods, Mapping):
        raise ExportError('`methods` has to give an example for each name, as in `{"encode": x}`.')
    for name, given in methods.items():
        method = getattr(module, name, None) if isinstance(name, str) else None
        if isinstance(method, nn.Module) or not callable(method):
            raise ExportError(
                f"`methods` names {name!r}, which is no method of `{type(module).__name__}`. "
                "For a submodule, write a method that calls it, or save it alone."
            )
        if not is_method_name(name):
            advice = "Give its examples in `examples`." if name == "forward" else "Give it another name."
            raise ExportError(f"cannot save the method `{name}`: every module needs that name. {advice}")
        if type(given) is list and not given:
            raise ExportError(f"`methods` has no example for `{name}`. Give one, or a list of them.")
    return {name: given if type(given) is list else [given] for name, given in methods.items()}


def _by_form(module: nn.Module, method: str, examples: Sequence[Any]) -> dict[str, list[Any]]:
    """Examples that differ only in their sizes are of one form."""
    groups: dict[str, list[Any]] = {}
    for example in examples:
        named = by_name(module, *split_example(example), method)
        groups.setdefault(_form(module, method, specs_of(named)), []).append(example)
    return groups


def _form(module: nn.Module, method: str, inputs: dict[str, Tree]) -> str:
    """To pass a parameter's default is the same as to leave it out."""
    defaults = {p.name: p.default for p in parameters_of(module, method)}
    kinds = map_tree(lambda x: (x.dtype, len(x.shape or ())) if type(x) is TensorSpec else x, inputs)
    return repr(sorted((n, repr(x)) for n, x in kinds.items() if repr(x) != repr(defaults.get(n, ...))))
