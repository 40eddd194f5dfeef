"""The order in which a person would write a `forward`."""

from roundtrip.program.graph import Node, Ref, reads

_VIEWS = frozenset(
    f"Tensor.{name}"
    for name in ("reshape", "view", "transpose", "permute", "flatten", "squeeze", "unsqueeze")
)


def views_at_once(nodes: list[Node], at_hand: set[Ref]) -> list[Node]:
    """Move each view up to the call that makes its tensor. Exporters interleave those of several tensors.

    It may need no other values than the sizes `at_hand`.
    """
    runs: list[list[Node]] = []
    ending_in: dict[Ref, list[Node]] = {}
    for node in nodes:
        needs = reads(node) if type(node.target) is str and node.target in _VIEWS else []
        if needs and needs[0] in ending_in and at_hand.issuperset(needs[1:]):
            run = ending_in.pop(needs[0])
        else:
            runs.append(run := [])
        run.append(node)
        if type(node.out) is Ref:
            ending_in[node.out] = run
    return [node for run in runs for node in run]
