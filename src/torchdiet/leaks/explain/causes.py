"""The known causes of leaks: the test for each, with its advice directly below.

The search finds a holder without knowing why it grows. `examine` then decides the kind of holder,
and `advice` picks the cause among those of that kind. Both judge by how the memory is held. They
never read the user's source.

To add a cause, add one `if` that returns its advice to the function for its kind, such as
`_collection_advice`. The first test that matches wins. If the test needs a fact that `Evidence`
lacks, add a field and fill it in `examine`. Then add an example to `tests/leaks/test_causes.py`.
"""

import collections
import functools
import itertools
import queue
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import LBFGS

from torchdiet._torch_private.module_tables import BUFFER_TABLE, HOOK_TABLES
from torchdiet.display.units import KiB
from torchdiet.leaks.explain.chained_graphs import ChainKind
from torchdiet.leaks.explain.heap import TORCH_KINDS, Rank
from torchdiet.leaks.explain.introspection import attributes_of, has_method, is_a
from torchdiet.leaks.explain.names import name_of
from torchdiet.leaks.explain.step_marks import StepMarks
from torchdiet.leaks.findings import SAVED, VIEW, FindingKind, Source
from torchdiet.leaks.watch.trends import Rates

_LRU_CACHE: Any = type(functools.lru_cache(print))
_SMALL_RESULTS = 64 * KiB  # a round guess: more than a batch's losses and labels, less than logits


class Evidence(NamedTuple):
    """What is known about a holder.

    Attributes:
        kind: The kind of finding, as `Finding.kind` describes it.
        path: The objects that lead from a variable's scope to the holder, which is the last.
        link: If the holder is the newest link of a chain, the kind of that chain.
        in_cycle: Whether only a reference cycle keeps the holder alive.
        name: The holder's name in the report.
        sources: The bytes that the holder gains, by line and route, largest first.
        rates: All that the holder gains per step.

    The last three fields are empty while holders are being grouped. `make_finding` fills them in.
    """

    kind: FindingKind
    path: Sequence[Any] = ()
    link: ChainKind | None = None
    in_cycle: bool = False
    name: str = ""
    sources: Sequence[Source] = ()
    rates: Rates = Rates()

    @property
    def is_computed_from_chain(self) -> bool:
        """Whether the holder reaches a chain but is not a link of it, like the loss of an RNN."""
        return self.kind == "chain" and self.link is None


def examine(marks: StepMarks, at: int) -> Evidence:
    """Decide the kind of the holder at this position of the heap."""
    path = marks.heap.path(at)
    if link := marks.links.get(marks.node_of(at)):
        return Evidence("chain", path, link)
    if marks.heap.kinds[at] in TORCH_KINDS:
        return Evidence("swelling" if marks.growth.spans(marks.own[at]) else "chain", path)
    return Evidence("bounded" if _capacity(path) else "collection", path)


def settle(holder: Evidence) -> Evidence:
    """Decide, once its growth is known, whether a holder only gathers results for a library."""
    if holder.kind not in ("collection", "swelling") or not holder.path:
        return holder
    # The objects that a library's loop was handed, such as the model, outlive the loop.
    is_local = holder.path[0].rank is Rank.LIBRARY_LOCALS and holder.name.count(".") < 2
    is_local &= not holder.name.startswith("self.")
    is_local &= not any(is_a(item, nn.Module) for item in holder.path)
    is_small = holder.rates.nbytes < _SMALL_RESULTS and not holder.rates.nodes
    return holder._replace(kind="collected") if is_local and is_small else holder


def advice(holder: Evidence) -> str:
    """What the user should change."""
    if holder.in_cycle:
        return _cycle_advice(holder)
    if holder.kind == "collected":
        return "None is needed. The library gathers these small results, and then lets them go."
    if holder.kind in ("collection", "swelling") and any(map(_is_metric, holder.path[-5:])):
        detach = " Detach what you give it, or it keeps graphs too." if holder.rates.nodes else ""
        return (
            "It is the state of a metric, which keeps every batch until you call its `reset()`. "
            f"Reset it after each epoch. If you do, this growth ends there.{detach}"
        )
    if holder.kind == "collection":
        return _collection_advice(holder)
    if holder.kind == "chain":
        return _chain_advice(holder)
    if holder.kind == "swelling":
        return (
            "It gets larger at every step, as with `torch.cat([old, new])`. Keep a running sum or "
            "only the last rows, or write the rows to disk."
        )
    if holder.kind == "bounded":
        capacity = _capacity(holder.path)
        return f"None is needed if all of its {capacity:,} items fit. Otherwise make it shorter."
    return (
        "Fix any other finding first: an in-place operation on a view hides what it saves, so this "
        "may be part of that one's graph. Then look for references that Python cannot see, such as "
        "a hook on a graph node or a C++ extension. Remove lines from the step until the growth "
        "stops."
    )


def _collection_advice(holder: Evidence) -> str:
    """The causes for a holder that gains items, such as a list."""
    if holder.name.endswith(HOOK_TABLES):
        return (
            "A hook is registered at each step, and none is removed. Register it once, or call "
            "`remove()` on the handle that registering returns."
        )
    keeps_views = bool(holder.sources) and holder.sources[0].route == VIEW
    if keeps_views and not holder.rates.nodes:
        return "A slice keeps the whole tensor that it was cut from. Store `slice.clone()`."
    if keeps_views:
        return (
            "A slice keeps the whole tensor that it was cut from, and that tensor's graph. Store "
            "`slice.detach().clone()`."
        )
    if any(source.route.startswith(SAVED) for source in holder.sources):
        return (
            "Each item keeps its graph, which saw no backward, or one with `retain_graph=True`. "
            "Store `tensor.detach()` or `tensor.item()`, or compute it under `torch.no_grad()`. "
            "`.cpu()` and `.clone()` do not let the graph go."
        )
    if holder.rates.nodes:
        return (
            "Each item keeps its graph's nodes. Store `tensor.item()` or `tensor.detach()`, and "
            "empty the holder when you have used what is in it."
        )
    return (
        "Empty it when you have used what is in it, bound it with `deque(maxlen=...)`, or keep "
        "only what you need, such as `tensor.item()`."
    )


def _chain_advice(holder: Evidence) -> str:
    """The causes for a tensor whose graph reaches back through every step."""
    if holder.is_computed_from_chain:
        return (
            "Its graph reaches back through every step. Find the value that one step hands to the "
            "next, and `detach()` it. That changes the gradient, which then stops at the cut."
        )
    if is_a(holder.path[-2], Tensor) and name_of(holder.path).text.endswith(".grad"):
        return (
            "`backward(create_graph=True)` gives `.grad` a graph, and each step adds to it. Use "
            "`torch.autograd.grad`, or set the gradients to None after each step, as `zero_grad()` "
            "does."
        )
    if _is_buffer(holder.path):
        return (
            "The buffer is updated with gradients on, so its graph reaches back through every "
            "step, and backward does not cut it. Update it under `torch.no_grad()`, or from "
            "detached values."
        )
    if holder.link == "sum":
        return (
            "Each sum is a graph node that holds the sum before it and the new term's graph. Add "
            "`loss.detach()` or `loss.item()`. To accumulate gradients, call backward on each term."
        )
    return (
        "It is computed from its own earlier value, so its graph reaches back through every step. "
        "`detach()` it between steps. That changes the gradient, which then stops at the cut. If "
        "you need no gradient, use `torch.no_grad()`."
    )


def _cycle_advice(holder: Evidence) -> str:
    """The causes for memory that a reference cycle keeps alive."""
    if holder.kind != "cycle":  # that kind is for cycles which the garbage collector does free
        return (
            "The graph refers to a tensor that refers to the graph, and the garbage collector "
            "cannot break a cycle inside autograd. Keep `tensor.detach()` there, or use "
            "`ctx.save_for_backward`."
        )
    if holder.name.startswith("ctx."):
        return (
            "An output on `ctx` refers back to `ctx`, and only the garbage collector frees a "
            "cycle. Use `ctx.save_for_backward(output)`."
        )
    return (
        "Only the garbage collector frees a cycle, and it does not run when a device fills up. "
        "Break the cycle, with `weakref` or by deleting the reference when you are done."
    )


def _is_metric(item: Any) -> bool:
    """Whether an object works like a metric of torchmetrics, Ignite or MONAI."""
    gives_a_score = has_method(item, "compute") or has_method(item, "aggregate")
    return gives_a_score and has_method(item, "reset")


def _is_buffer(path: Sequence[Any]) -> bool:
    """Whether the last object of a path is a buffer of a module on the path."""
    tables = [attributes_of(item).get(BUFFER_TABLE) for item in path if is_a(item, nn.Module)]
    return any(item is table for item, table in itertools.product(path[-2:], tables))


def _capacity(path: Sequence[Any]) -> int | None:
    """The most items that the last object of a path will hold, or None if no limit is known.

    The known limits are those of L-BFGS, `deque`, `queue.Queue` and `functools.lru_cache`.
    """
    # The longest path is: optimizer, its `__dict__`, `state`, one parameter's dict, the list.
    for owner, table in itertools.product(path[-6:], path[-3:]):
        if is_a(owner, LBFGS) and table is (fields := attributes_of(owner)).get("state"):
            return fields["param_groups"][0]["history_size"]
    if is_a(path[-1], collections.deque):
        if (most := vars(collections.deque)["maxlen"].__get__(path[-1])) is not None:
            return most
        for owner in path[-3:-1]:
            if is_a(owner, queue.Queue) and type(n := attributes_of(owner).get("maxsize")) is int:
                return n if n > 0 else None
    return next((c.cache_info().maxsize for c in path[-2:] if type(c) is _LRU_CACHE), None)
