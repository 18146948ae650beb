"""The buffer to which sweeps add the slabs of a gradient."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from torchdiet.slabs.execute.gradients import WholeGradient
from torchdiet.slabs.geometry import Geometry, Span
from torchdiet.slabs.nodes import Node

LENGTH = 9
spans = st.sets(st.integers(0, LENGTH), min_size=2, max_size=2).map(lambda s: Span(*sorted(s)))


@given(st.lists(spans, min_size=1, max_size=5))
def test_slabs_add_up_in_any_order_and_leave_zeros_in_the_gaps(spans):
    expected = torch.zeros(2, 3, 4, LENGTH)
    geometry = Geometry.of(expected.shape)
    gradient = WholeGradient(Node(expected.to("meta"), True, geometry=geometry), expected.device)
    for span in spans:
        part = torch.randn_like(geometry.slab(expected, span))
        geometry.slab(expected, span).add_(part)
        gradient.add(span, part)
    assert torch.equal(gradient.take(), expected)
    assert gradient.take() is None
