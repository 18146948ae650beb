"""The order in which nodes run. It is that of the model's code, with two exceptions."""

from collections.abc import Sequence

from torchdiet.slabs.nodes import Node, OpaqueOp, SlabOp, needed_by


def running_order(nodes: list[Node], effects: Sequence[Node]) -> list[Node]:
    """The nodes with the checks first and the collectives last, and otherwise as they are."""
    first, last = _checks(nodes, effects), _collectives(nodes)
    return sorted(nodes, key=lambda node: 1 if node in last else -1 if node in first else 0)


def _checks(nodes: list[Node], effects: Sequence[Node]) -> set[Node]:
    """The checks and all that they need, so that a bad label is found before any layer runs."""
    first: set[Node] = set()
    for check in (node for node in nodes if isinstance(node, OpaqueOp) and node.is_check):
        needed = needed_by(check.operands)
        if not any(node in effects or _overwrites(node) for node in needed):  # those cannot move
            first.update([check, *needed])
    return first


def _overwrites(node: Node) -> bool:
    return isinstance(node, OpaqueOp) and node.is_view and node.in_place is not None


def _collectives(nodes: list[Node]) -> set[Node]:
    """The collectives and all that needs them.

    Ranks must start their collectives in the same order. DistributedDataParallel starts one when
    some gradients are complete, and which sweep completes them depends on the rank's plan. If the
    loss's collectives come after every sweep, then in backward they come before every sweep.
    """
    last: set[Node] = set()
    if any(isinstance(node, SlabOp) for node in nodes):
        for node in nodes:
            is_collective = isinstance(node, OpaqueOp) and node.is_collective
            if is_collective or not last.isdisjoint((*node.operands, *node.volumes)):
                last.add(node)
    return last
