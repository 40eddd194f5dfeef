"""Edits that are made on a model's Program, and then carried over to its own modules."""

from collections.abc import Callable

from torch import nn

from roundtrip.codegen.build import ModuleBuilder
from roundtrip.edit.core.draft import Draft
from roundtrip.ir.program import ModuleSpec, Program


def modules_by_spec(draft: Draft) -> dict[ModuleSpec, nn.Module]:
    return {spec: draft.captured.modules[path] for path, spec in draft.captured.program.root.walk()}


def regroup(draft: Draft, change: Callable[[Program], None]) -> dict[ModuleSpec, nn.Module]:
    """Give the model the tree and the code of the changed Program. Returns each spec's module."""
    model, program, builder = draft.model, draft.captured.program, ModuleBuilder()
    old = modules_by_spec(draft)
    change(program)
    if program.root not in old:
        old[program.root], model.__class__ = model, builder.class_of(program.root)
    builder.modules |= old
    for _, spec in program.root.walk():
        module = builder.module(spec)
        module._modules.clear()
        for name, child in spec.children.items():
            module._modules[name] = None if child is None else builder.module(child)
        if spec in old:
            draft.rewrite(module, spec, builder)
        else:
            module.training = model.training
    return builder.modules
