import torch
from torch.autograd.graph import Node


def latest_node_number() -> int:
    """The number of the graph node that this thread made last."""
    return torch.autograd._get_sequence_nr() - 1  # type: ignore[attr-defined, unused-ignore]


def node_number(node: Node) -> int:
    """A graph node's place in the order in which its thread made nodes."""
    return node._sequence_nr()
