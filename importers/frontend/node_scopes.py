"""Name scopes: what a node's name and metadata say about the module that it came from."""

import re
import zlib
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from roundtrip.onnx.graph import Graph, Node, Value

Path = tuple[str, ...]
_DEEPEST = 24
FOLDED = "pkg.onnxscript.optimizer.folded_from"
_TENSORFLOWS_OWN = re.compile(r"((Stateful)?PartitionedCall|Tensordot|batchnorm)(_\d+)?")


class NodeScope(NamedTuple):
    path: Path
    # "modules": torch's dynamo exporter gave the true path. "calls": its older exporter listed the modules
    # being called, and numbered repeated calls. "scopes": name scopes, which are not all modules.
    kind: str
    # The class at each depth of the path, from the root on, where the file has them.
    classes: tuple[str, ...] = ()


def place_of(node: Node) -> NodeScope | None:
    if node.place is ...:
        namespace = node.notes.get("namespace") if node.notes else None
        if namespace is not None:
            node.place = _from_namespace(namespace.rpartition("/")[0])
        else:
            scope, slash, _ = node.name.partition(";")[0].rpartition("/")
            node.place = _from_name(scope + slash) if slash else None
    return node.place  # type: ignore[no-any-return]


def common_scope(nodes: Iterable[Node]) -> NodeScope | None:
    """The innermost scope that holds all the nodes that have one."""
    scopes = list(dict.fromkeys(filter(None, map(place_of, nodes))))
    if len(scopes) < 2:
        return scopes[0] if scopes else None
    path = common_path(scope.path for scope in scopes)
    return NodeScope(path, scopes[0].kind, scopes[0].classes[: len(path) + 1])


def split_path(text: str) -> Path:
    """The names in a dotted path. Past a depth that no model has, the rest is one name."""
    return tuple(filter(None, re.split(r"[./]+", text, maxsplit=_DEEPEST)))


def common_path(paths: Iterable[Path]) -> Path:
    return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths)))


def same_module(one: Value, other: Value) -> bool:
    """False if the file says that two values were computed by different torch modules."""
    first, second = (place_of(node) if (node := value.producer) else None for value in (one, other))
    return not first or not second or "scopes" in (first.kind, second.kind) or first.path == second.path


def restore_names(graph: Graph) -> None:
    """torch's dynamo exporter names a folded constant after an operation, but notes what it came from."""
    noted = {value for node in graph.nodes for value in node.inputs if value and value.notes}
    if not (folded := [value for value in noted if value.constant is not None]):
        return
    made = (value for node in graph.nodes for value in node.outputs)
    computed = {value.name for value in (*graph.inputs, *made)}
    for value in folded:
        if value.notes and (source := value.notes.pop(FOLDED, "")):
            names = set(re.findall(r"'(?!val_\d+')([^', ]+)'", source)) - computed
            dotted = [name for name in names if "." in name]
            value.name = dotted[0] if len(dotted) == 1 else f"val_{zlib.crc32(source.encode())}"
            value.weight &= bool(names)


@lru_cache(maxsize=4096)
def _from_namespace(namespace: str) -> NodeScope | None:
    """From ": pkg.Net/blocks.0: pkg.Block/blocks.0.fc: torch.nn.Linear"."""
    levels = dict(level.partition(": ")[::2] for level in namespace.split("/"))
    if not namespace.startswith(": "):
        return None
    path = split_path(next(reversed(levels)))
    classes = (levels.get(".".join(path[:depth]), "").rpartition(".")[2] for depth in range(len(path) + 1))
    return NodeScope(path, "modules", tuple(classes))


@lru_cache(maxsize=4096)
def _from_name(scope: str) -> NodeScope:
    """From "/blocks/blocks.0/fc/", where a list that was itself called is named twice."""
    path: list[str] = []
    above: list[str] = []
    for level in scope.split("/"):
        names = [name for name in level.split(".") if name]
        path += names[len(above) :] if len(names) > len(above) and names[: len(above)] == above else names
        above = names
    if scope.startswith("/") or "//" in scope:
        return NodeScope(split_path(".".join(path)), "calls")
    return NodeScope(
        split_path(".".join(name for name in path if not _TENSORFLOWS_OWN.fullmatch(name))), "scopes"
    )
