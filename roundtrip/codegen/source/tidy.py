"""The methods of each class of a standalone model, rewritten to read well. What they compute is the same."""

import re
from dataclasses import replace
from functools import partial

import torch

from roundtrip.codegen.attributes import reading_attributes
from roundtrip.codegen.classes import Recipe, recipe_for
from roundtrip.codegen.source.heads import name_heads, with_whole_calls
from roundtrip.codegen.source.repeats import with_methods
from roundtrip.codegen.source.roles import RoleFinder
from roundtrip.codegen.source.simplify import simplified
from roundtrip.codegen.source.variants import share_classes
from roundtrip.codegen.source.writer import SourceWriter
from roundtrip.codegen.statements import body_lines
from roundtrip.ir.functions import ASSIGN, CHECKPOINT, WITH_BACKWARD
from roundtrip.ir.graph import NO_REGION, Attr, CallNode, ForwardGraph, leaves, walk
from roundtrip.ir.program import ModuleSpec, Program

_WRITES = re.compile(
    r"(torch|F|Tensor)\..*[^_]_|.*setitem.*|torch\.ops\..*"
    r"|.*\.(__)?i(add|sub|mul|matmul|(true|floor)?div|mod|pow|and|x?or|.shift).*"
)

# A class's name, and the lines of its methods.
Code = tuple[str, list[str]]


def class_code(program: Program) -> dict[ModuleSpec, Code]:
    """For each custom module. This changes the Program's specs to fit, so they must be the caller's own."""
    root = program.root
    specs = [spec for _, spec in root.walk()]
    graphs = {id(g): g for spec in specs if spec.class_spec for g in spec.class_spec.all_graphs}
    nodes = [node for graph in graphs.values() for node in walk(graph.nodes)]
    is_functional = not any(map(_has_effects, nodes)) and not any(s.settings.get("inplace") for s in specs)
    # An author's names and containers stay. Those of another tool's file were made up at load.
    is_imported = program.interface is not None and program.interface.names is not None
    is_imported = is_imported and not any(map(_passes_keywords, specs))
    if is_imported and is_functional:
        for spec in specs:
            code = None if any(spec.reads.values()) else spec.class_spec
            if code and len(code.all_graphs) == len(code.graphs) == 1:
                spec.class_spec = replace(code, graphs=(with_whole_calls(code.graphs[0], spec),))
        name_heads(root)
    recipes = {spec: _recipe(spec, is_functional, is_imported) for spec in specs if spec.class_spec}
    if is_imported:
        _drop_unused_constants(recipes)
    share_classes(recipes, keep_names=not is_imported)
    finder = RoleFinder(recipes, renames=is_imported)
    for spec, recipe in recipes.items():
        for graph in recipe.class_spec.graphs:
            if id(graph.nodes) not in finder.roles:
                finder.analyse(spec, graph, [])

    def body(graph: ForwardGraph, lists: dict[str, int], ending: str = "return {}") -> list[str]:
        return body_lines(graph, lists, ending, partial(SourceWriter, finder.roles.get(id(graph.nodes), {})))

    written: dict[str, list[str]] = {}
    found = {}
    for spec, recipe in recipes.items():
        if recipe.text not in written:
            renamed = replace(recipe, class_spec=finder.renamed(recipe.class_spec))
            written[recipe.text] = renamed.methods(body)
            renamed.parse(written[recipe.text])
        found[spec] = recipe.class_spec.name, written[recipe.text]
    return found


def _recipe(spec: ModuleSpec, is_functional: bool, is_imported: bool) -> Recipe:
    recipe = recipe_for(spec)
    code = reading_attributes(recipe.class_spec, recipe.attributes)
    if is_functional:
        code = replace(code, graphs=tuple(simplified(graph, spec) for graph in code.graphs))
        code = with_methods(code, spec) if is_imported and len(code.graphs) == 1 else code
    return replace(recipe, class_spec=code, attributes={})


def _drop_unused_constants(recipes: dict[ModuleSpec, Recipe]) -> None:
    """Those whose values are now in the code."""
    used = {id(spec.find(path)) for spec, recipe in recipes.items() for path in recipe.class_spec.paths}
    for spec in recipes:
        for name in [name for name in spec.non_persistent if id(spec.buffers[name]) not in used]:
            if (tensor := spec.buffers[name]) is not None and tensor.numel() <= 1:
                del spec.buffers[name]


def _passes_keywords(spec: ModuleSpec) -> bool:
    """Whether it names a custom module's parameters, as only code that an edit brought in does."""
    nodes = [node for g in (spec.class_spec.all_graphs if spec.class_spec else ()) for node in walk(g.nodes)]
    callees = [spec.find(node.target.path) for node in nodes if type(node.target) is Attr and node.kwargs]
    return any(callee.class_spec for callee in callees)


def _is_device(item: object) -> bool:
    return isinstance(item, torch.device) or (
        isinstance(item, str) and item.startswith(("cpu", "cuda", "mps"))
    )


def _has_effects(node: CallNode) -> bool:
    """Whether it writes to a tensor, changes how gradients flow, or moves to another device."""
    if node.region != NO_REGION or node.target in (ASSIGN, CHECKPOINT, WITH_BACKWARD):
        return True
    arguments = leaves((node.args, node.kwargs), object) if node.target != "onnx_op" else []
    if node.target in ("Tensor.cpu", "Tensor.cuda") or any(map(_is_device, arguments)):
        return True
    is_write = type(node.target) is str and _WRITES.fullmatch(node.target)
    return bool(is_write or node.kwargs.get("inplace") or "out" in node.kwargs)
