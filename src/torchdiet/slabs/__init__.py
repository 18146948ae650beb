"""Exact training of a 2D or 3D network, a slab of slices at a time.

A slice of a convolution's result depends on only a few slices of its input. So an activation need
not exist whole: its readers can compute the slices that they need, use them, and drop them. A call
of a `slabwise` model has three stages, which `driver.py` runs in one short function. Start there.

    wrapper.py     `slabwise`, and the module that it returns
    driver.py      trace, plan, execute
    trace/         1. runs the model's own `forward` without values, and gets a graph
    plan/          2. chooses what to store whole, and how thick the slabs are
    execute/       3. runs the steps, with a backward that recomputes each slab
    rules/         how each kind of operation is computed in slabs; a new rule goes here
    protocols.py   `Rule` and `Reduction`, which are all that stages 2 and 3 know of the rules
    graph.py       what the trace produces, made of the nodes in `nodes.py`
    order.py       the order in which those nodes run
    steps.py       the list of steps that the planner prices and the executor runs
    sweep.py       what one step does for each slab
    geometry.py    where a slab lies in its volume

Glossary:

    volume        A tensor that is cut into slabs, usually (B, C, D, H, W) or (B, C, H, W).
    slab          Consecutive slices of a volume, along the input's longest axis.
    reach         The input slices that a slab of a result depends on.
    halo          The part of the reach that overlaps the neighbouring slabs.
    slab op       An operation that has a rule, and so can be computed in slabs.
    opaque op     Any other operation. It is computed whole, under ordinary autograd.
    plain form    The opaque op that a slab op would be without its rule.
    reduction     A small result that is accumulated from slabs, such as a norm's mean or a loss.
    sweep         One pass along a volume, slab by slab, in forward or in backward.
    store policy  Which slab ops get a whole tensor for their values, and which for their gradients.
    graph break   A line of the model that needs values, so that the graph so far must be computed.

A worked example. Tracing two convolutions gives this graph. The given nodes are the input, the two
weights and the two biases.

    >>> import torch
    >>> from torch import nn
    >>> from torchdiet.slabs.trace.tracer import graph_of
    >>> net = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 2, 3, padding=1))
    >>> graph = graph_of(net, torch.empty(1, 1, 64, 16, 16))
    >>> print(graph)
    %0: 1×1×64×16×16 = given()
    %1: 8×1×3×3×3 = given()
    %2: 8 = given()
    %3: 1×8×64×16×16 = Convolution(%0, %1, %2)
    %4: 1×8×64×16×16 = Slicewise(%3)
    %5: 2×8×3×3×3 = given()
    %6: 2 = given()
    %7: 1×2×64×16×16 = Convolution(%4, %5, %6)

Suppose that the planner stores only the output, %7. Then there is one forward sweep. For slices 16
to 24 of the output, it needs a halo of one slice of %3 and %4, and of two slices of the input:

    >>> from torchdiet.slabs.geometry import Span
    >>> from torchdiet.slabs.steps import StorePolicy, steps_of
    >>> output = frozenset(graph.results)
    >>> sweep = steps_of(graph, StorePolicy(values=output, gradients=output))[-1].forward
    >>> for action in sweep.actions(Span(16, 24), graph):
    ...     print(f"{type(action).__name__} %{graph.nodes.index(action.node)}: {action.span}")
    Read %0: Span(start=14, stop=26)
    Compute %3: Span(start=15, stop=25)
    Compute %4: Span(start=15, stop=25)
    Compute %7: Span(start=16, stop=24)

Only 10 of the 64 slices of %3 and %4 exist at a time. The price is that the halo is computed twice,
and that the backward sweep computes each slab again.
"""

from torchdiet.importing import on_first_use

__getattr__ = on_first_use(__name__)
