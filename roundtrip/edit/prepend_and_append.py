"""`prepend` and `append`: adding a module before a model's inputs or after its outputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from roundtrip.edit.core import module_tree
from roundtrip.edit.core.account import Account
from roundtrip.edit.core.draft import Draft, as_list, editing
from roundtrip.edit.core.new_modules import NewModule, matching_name, required_by
from roundtrip.edit.core.refusals import Refused, cause_of, listed
from roundtrip.edit.core.tapes import StepPosition, places, substitute, tensors_of
from roundtrip.errors import ExportError
from roundtrip.ir.graph import Struct, Tree, leaves, map_tree
from roundtrip.ir.interface import interface_of
from roundtrip.ir.names import identifier
from roundtrip.ir.program import Interface, TensorSpec
from roundtrip.ir.tape import Dim, ModuleCall, Var
from roundtrip.tracer import Captured, capture
from roundtrip.tracer.containers import tensors_in
from roundtrip.tracer.inputs import named_leaves
from roundtrip.tracer.introspection.parameters import as_call
from roundtrip.tracer.symbolic_sizes import evaluate


def prepend(
    model: nn.Module,
    module: nn.Module,
    *,
    inputs: str | Sequence[str] | None = None,
    name: str | None = None,
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Put a module in front of a model. The new input takes the old one's name, and its dynamic axes.

    Args:
        inputs: The model's inputs that the module makes. By default they are the first ones.
        name: Its name among the model's children, where those are not numbered.
        example: What the new module takes. Without one, that is what the model took until now, or what a
            loaded module takes.

    >>> model = roundtrip.load(roundtrip.to_onnx(nn.Linear(4, 2), shapes=[("batch", 4)]))
    >>> account = roundtrip.edit.prepend(model, nn.Flatten(), example=torch.randn(3, 2, 2))
    >>> model(torch.randn(5, 2, 2)).shape
    torch.Size([5, 2])
    """
    with editing(model, f"prepend {type(module).__name__}", None, dry_run) as draft:
        if interface_of(model) is None and example is not None and isinstance(module, nn.Module):
            draft.examples = [_result_on(module, example)]
        added = NewModule(draft, module, model)
        old = draft.tensor_parameters
        chosen = None if inputs is None else [draft.parameter(item) for item in as_list(inputs)]
        front = _traced(module, example, [old[key] for key in chosen or old])
        chosen = chosen or list(old)[: len(front.tape.outputs)]
        if len(chosen) != len(front.tape.outputs):
            obstacle = f"The new module gives {len(front.tape.outputs)} tensors, for {len(chosen)} inputs"
            raise Refused(obstacle, "Name an input for each in `inputs=`.")
        specs = _new_inputs(front, [old[key] for key in chosen], [s.name for s in old.values()])
        extra = [identifier(spec.name, draft.interface.inputs) for spec in specs[len(chosen) :]]
        new = dict(zip([*chosen, *extra], specs))
        for root in draft.roots:
            _feed(root, added, front, chosen, new)
        draft.interface = replace(draft.interface, inputs=_in_place_of(draft.interface.inputs, chosen, new))
        _adopt(draft, module, name or "preprocess", after=False)
        draft.finish("Give a module that makes what the model takes.")
    return draft.account


def _result_on(module: nn.Module, example: Any) -> Any:
    """An example for a model that was not loaded, from the example for the module before it."""
    shapes = _traced(module, example, []).tape
    like = tensors_in(example)[0]
    return tuple(
        like.new_zeros([_size(dim, shapes.hints) for dim in value.shape or ()], dtype=value.dtype)
        for value in shapes.outputs
    )


def _size(dim: Dim, hints: dict[Any, int]) -> Any:
    return dim if type(dim) is int else evaluate(dim, hints)


def _traced(module: nn.Module, example: Any, old: list[TensorSpec]) -> Captured:
    own = None
    if example is None and interface_of(module) is None:
        own = Interface({key: replace(s, enforced=()) for key, s in zip(required_by(module), old)})
    try:
        return capture(module, [] if example is None else [example], training=False, interface=own)
    except ExportError as error:
        advice = "Pass an `example=` of what it takes." if example is None else "Change it, or the example."
        raise Refused(f"The new module does not run: {cause_of(error)}", advice) from error


def _new_inputs(front: Captured, old: list[TensorSpec], taken: list[str]) -> list[TensorSpec]:
    """The module's inputs. An axis that it passes through keeps the model's declaration."""
    hints = front.tape.hints
    # By symbol: the axis as it is declared, whether that is enforced, and its size in the example.
    passed: dict[Any, tuple[int | str | None, bool, Any]] = {}
    for value, spec in zip(front.tape.outputs, old):
        shape, wanted = value.shape or (), spec.shape or ()
        sizes = [_size(dim, hints) for dim in shape]
        fits = (value.dtype, len(shape)) == (spec.dtype, len(wanted))
        for axis, (dim, was, size) in enumerate(zip(shape, wanted, spec.example or ())):
            is_baked = type(was) is int and axis in spec.enforced
            if dim in hints:
                # An example may well have more rows than a fixed batch.
                fits &= sizes[axis] == was or not (is_baked and axis)
                passed.setdefault(dim, (was, axis in spec.enforced, size))
            elif is_baked:
                fits &= sizes[axis] == was
                passed |= {
                    symbol: (hints.get(symbol), True, hints.get(symbol))
                    for symbol in getattr(dim, "free_symbols", ())
                }
        if not fits:
            given = f"{value.dtype} {tuple(sizes)}"
            obstacle = f"The new module gives {given}, and `{spec.name}` is {spec.dtype} {wanted}"
            raise Refused(obstacle, "Make it give that, or change the model's with `set_shapes` first.")
    assert front.program.interface is not None
    specs, declared = [], leaves(front.program.interface.inputs, TensorSpec)
    for at, (value, spec) in enumerate(zip(front.tape.inputs, declared)):
        name = old[at].name if at < len(old) else identifier(spec.name, taken)
        dims = zip(value.shape or (), spec.shape or (), spec.example or ())
        # The other dynamic axes get their names from the trace.
        axes = [
            passed.get(dim, (own if type(own) is int else None, axis in spec.enforced, size))
            for axis, (dim, own, size) in enumerate(dims)
        ]
        example = tuple(size for _, _, size in axes)
        enforced = tuple(axis for axis, (_, is_enforced, _) in enumerate(axes) if is_enforced)
        specs.append(TensorSpec(name, spec.dtype, tuple(dim for dim, _, _ in axes), example, enforced))
    return specs


def _feed(
    root: ModuleCall, added: NewModule, front: Captured, chosen: list[str], specs: dict[str, TensorSpec]
) -> None:
    """Have the new module compute the chosen arguments of a tape from new inputs."""
    new = {key: Var(spec.dtype, spec.example) for key, spec in specs.items()}
    made = {root.arguments[key]: Var(old.dtype, old.shape) for key in chosen for old in [root.arguments[key]]}
    arguments = _in_place_of(root.arguments, chosen, new)
    substitute(places(root), made)
    root.arguments = arguments
    given = _refilled(front.tape.root.arguments, list(new.values()))
    args, kwargs = as_call(added.module, given)
    call = ModuleCall(added.path, root.training, given, root.state, stock=True, args=args, kwargs=kwargs)
    call.result = _refilled(front.tape.root.result, list(made.values()))
    root.steps.insert(0, call)


def _refilled(tree: Tree, values: list[Var]) -> Tree:
    queue = iter(values)
    return map_tree(lambda leaf: next(queue) if type(leaf) is Var else leaf, tree)


def _in_place_of(items: dict[str, Tree], gone: list[str], new: dict[str, Any]) -> dict[str, Tree]:
    return {key: item for key, item in items.items() if key not in gone or key in new} | new


def append(
    model: nn.Module,
    module: nn.Module,
    *,
    inputs: str | Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    name: str | None = None,
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Put a module after a model. Its results take the places and names of the outputs that it reads.

    After a `cut`, results with the shapes of the outputs that were cut off get those names back.

    Args:
        inputs: The outputs and inputs of the model that the module takes. By default a parameter gets the
            one with its name, as `mask` gets `attention_mask`, and the others get the outputs in order.
        output_names: Other names for its results.
        name: Its name among the model's children, where those are not numbered.

    >>> model = nn.Sequential(nn.Linear(4, 2))
    >>> account = roundtrip.edit.append(model, nn.Softmax(-1), example=torch.randn(3, 4))
    >>> model[1]
    Softmax(dim=-1)
    """
    with editing(model, f"append {type(module).__name__}", example, dry_run) as draft:
        added, interface = NewModule(draft, module, model), draft.interface
        outputs = [spec.name for spec in interface.outputs]
        own = [spec.name for spec in leaves(interface.inputs, TensorSpec)]
        given = _taken_by(module, outputs, own) if inputs is None else as_list(inputs)
        if odd := [item for item in given if item not in (*outputs, *own)]:
            raise Refused(f"The model has no {listed(odd)}", f"Try {listed([*outputs, *own], 'or')}.")
        read = [outputs.index(item) for item in dict.fromkeys(given) if item in outputs]
        for root in reversed(draft.roots):
            results = leaves(root.result, Var)
            if len(results) <= max(read, default=0):
                raise Refused(
                    "The model has other outputs in train mode", "`cut` it to the ones that you need."
                )
            values = dict(zip(own, tensors_of(root.arguments))) | dict(zip(outputs, results))
            call = added.call_on([values[item] for item in given], root)
            root.steps.append(call)
            added.protect_input(StepPosition(call, root.steps, StepPosition(root, [], None)))
            root.result = _with_results(root.result, read, call.result)
        names = _result_names(draft, read, call.result, output_names)
        specs = dict(zip(results, interface.outputs))
        specs |= {x: TensorSpec(name, x.dtype, None) for name, x in zip(names, tensors_of(call.result))}
        new = tuple(specs[value] for value in leaves(draft.roots[0].result, Var))
        draft.interface = replace(interface, outputs=new, cut_off=())
        _adopt(draft, module, name or "postprocess", after=True)
        draft.finish("Give a module that takes what the model makes.")
    return draft.account


def _taken_by(module: nn.Module, outputs: list[str], inputs: list[str]) -> list[str]:
    first, *rest = required_by(module)
    named = [matching_name(first, outputs), *(matching_name(item, [*outputs, *inputs]) for item in rest)]
    spare = [name for name in outputs if name not in named]
    if named.count(None) > len(spare):
        obstacle = f"The new module takes {listed([first, *rest])}, and the model gives {listed(outputs)}"
        raise Refused(obstacle, "Name an output or an input of the model for each in `inputs=`.")
    return [name or spare.pop(0) for name in named]


def _with_results(result: Tree, read: list[int], new: Tree) -> Tree:
    """The model's result, with the new tensors in the places of the outputs that were read."""
    old, made = leaves(result, Var), tensors_of(new)
    if len(read) == len(old) and (len(made) != len(old) or isinstance(new, dict | Struct)):
        return new
    swapped = dict(zip(read, made))
    kept = [swapped.get(at, value) for at, value in enumerate(old) if at not in read or at in swapped]
    return _refilled(result, kept) if len(made) == len(read) else (*kept, *made[len(read) :])


def _result_names(draft: Draft, read: list[int], result: Tree, wanted: Sequence[str] | None) -> list[str]:
    interface = draft.interface
    found = named_leaves(result, "" if isinstance(result, dict | Struct) else "output", Var)
    others = [spec for at, spec in enumerate(interface.outputs) if at not in read]
    taken = {spec.name for spec in leaves((interface.inputs, others), TensorSpec)}
    if wanted is not None:
        names = as_list(wanted)
        if len(set(names) - taken) != len(found) or len(names) != len(found):
            raise Refused(
                f"The new module gives {len(found)} tensors", "Give each a name that is not in use."
            )
        return names
    names = [interface.outputs[at].name for at in read]
    former = [spec for spec in interface.cut_off if spec.name not in taken]
    if len(former) == len(found) and all(_is_like(spec, value) for spec, (_, value) in zip(former, found)):
        names = [spec.name for spec in former]
    for name, _ in found[len(names) :]:
        names.append(identifier(name, {*taken, *names}))
    return names


def _is_like(spec: TensorSpec, value: Var) -> bool:
    return (spec.dtype, len(spec.shape or ())) == (value.dtype, len(value.shape or ()))


def _adopt(draft: Draft, module: nn.Module, name: str, *, after: bool) -> None:
    model = draft.model
    module_tree.put_at_end(model, module, identifier(name, dir(model)), after=after)
    for root in draft.roots:
        root.stock &= isinstance(model, nn.Sequential) and len(root.arguments) == 1
    draft.is_rewritten = True
