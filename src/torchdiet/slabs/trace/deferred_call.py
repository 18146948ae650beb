"""Turning one call on lazy tensors into nodes.

Each result gets an opaque op, which makes the model's own call on whole tensors. If a rule applies,
the result is a slab op instead, and the opaque op is kept as its plain form.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchdiet._torch_private.pytree import map_tensors, tensors_in, tree_leaves
from torchdiet.slabs.nodes import Node, OpaqueOp
from torchdiet.slabs.rules import lowering
from torchdiet.slabs.rules.elementwise import elementwise
from torchdiet.slabs.rules.views import lower_view
from torchdiet.slabs.trace.fake_run import CallModes, FakeRun, distinct_tensors
from torchdiet.slabs.trace.lazy import Lazy, View
from torchdiet.slabs.trace.pending import PendingGraph


def name_of(function: Any) -> str:
    """The name of a torch function, such as "dropout". A property's getter has that name."""
    name = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name in ("__get__", "__set__") else name.strip("_")


class DeferredCall:
    """One call of a torch function, which will be carried out later.

    Args:
        run: What the call did on fake tensors.
    """

    def __init__(
        self, function: Any, arguments: Any, run: FakeRun, layer: str, pending: PendingGraph
    ) -> None:
        self.function, self.run, self.layer, self.pending = function, run, layer, pending
        self.name, self.tensors = name_of(function), distinct_tensors(arguments)
        self.nodes = [pending.node_of(tensor) for tensor in self.tensors]
        self.arguments = map_tensors(pending.node_of, arguments)
        self.modes = CallModes.now(pending.device)

    def defer(self) -> Any:
        """What the call returns, with lazy tensors, or `NotImplemented` if it cannot wait.

        A call that waits can modify and view only lazy tensors, except that a norm's rule updates
        its running statistics.
        """
        run = self.run
        lazy = {index for index, tensor in enumerate(self.tensors) if isinstance(tensor, Lazy)}
        if any(result.view_of not in (None, *lazy) for result in run.results):
            return NotImplemented
        if run.written & lazy:
            returns_target = all(result.same_as in run.written for result in run.results)
            return self._in_place() if len(run.written) == 1 and returns_target else NotImplemented
        leaves = [leaf for leaf in tree_leaves(run.returned) if leaf is not None]
        if not leaves or len(leaves) != len(run.results):
            return NotImplemented
        replay = self._replay()
        plain = self._opaque_ops(replay)
        nodes = {index: self._lowered(index, op) for index, op in plain.items()}
        if run.written and not any(node in self.pending.effects for node in nodes.values()):
            return NotImplemented

        def tensor_for(index: int) -> Tensor:
            _, device, _, same_as, view_of = run.results[index]
            if same_as is not None:
                return self.tensors[same_as]
            if view_of is not None:
                return self._view(index, view_of, replay)
            return Lazy.of(nodes[index], device)

        indices = iter(range(len(run.results)))
        return map_tensors(lambda _: tensor_for(next(indices)), run.returned)

    def _replay(self) -> Callable[..., Any]:
        """A function that makes the call on real tensors, one for each of `self.nodes`."""
        function, modes = self.function, self.modes
        bind = lowering.binder(self.arguments, self.nodes)

        def replay(*tensors: Tensor) -> Any:
            args, kwargs = bind(*tensors)
            with modes.restored():
                return function(*args, **kwargs)

        return replay

    def _opaque_ops(self, replay: Callable[..., Any]) -> dict[int, OpaqueOp]:
        """The opaque op for each result that has memory of its own."""
        results = self.run.results
        fresh = {index: result for index, result in enumerate(results) if result.view_of is None}
        grad = any(result.requires_grad for result in results)
        if not fresh:
            return {}
        if len(results) == 1:
            return {0: self._opaque(lambda *t: tensors_in(replay(*t))[0], results[0].like, grad)}
        # One node holds all the results, and a node for each picks its own.
        size = sum(result.like.nbytes for result in fresh.values())
        like = torch.empty(size, dtype=torch.uint8, device="meta")
        joint = (self._opaque(lambda *t: tensors_in(replay(*t)), like, grad),)
        return {
            index: OpaqueOp(
                *(result.like, result.requires_grad, self.layer, joint),
                function=operator.itemgetter(index),
                is_view=True,
            )
            for index, result in fresh.items()
        }

    def _opaque(self, function: Any, like: Tensor, grad: bool, **changes: Any) -> OpaqueOp:
        fields: dict[str, Any] = {
            "operands": tuple(self.nodes),
            "footprint": self.run.footprint,
        } | changes
        op = OpaqueOp(like, grad, self.layer, function=function, name=self.name, **fields)
        for node in op.saves():  # the plain model would not let anyone overwrite these
            while isinstance(plain := node.plain or node, OpaqueOp) and plain.is_view:
                node = plain.operands[0]
            node.may_change = False
        if self.run.is_random:  # later draws depend on this one, even if nothing reads it
            self.pending.effects.append(op)
            self.pending.draws = True
        return op

    def _call_for(self, index: int) -> lowering.Call:
        like, _, grad, _, _ = self.run.results[index]
        default, footprint = self.pending.geometry, self.run.footprint
        if len(results := self.run.results) > 1:  # a slab makes the other results too
            others = sum(r.like.nbytes for r in results if r.view_of is None) - like.nbytes
            footprint = footprint._replace(saved_bytes=footprint.saved_bytes + max(others, 0))
        call = lowering.Call(self.function, like, grad, self.layer, default, footprint, index)
        call.is_in_place, call.device = bool(self.run.written), self.pending.device
        if self.modes.autocast:
            call.autocast = self.modes.autocasting
        return call

    def _lowered(self, index: int, plain: OpaqueOp) -> Node:
        """The node that a rule makes for a result, or else its plain form."""
        run, result = self.run, self.run.results[index]
        rule = lowering.LOWERINGS.get(self.function)
        if run.is_elementwise and (rule is None or len(self.nodes) > 1):  # as `torch.max(a, b)` is
            rule = elementwise
        likes = [result.like, *(node.like for node in self.nodes)]
        if rule is None or run.is_random or result.device != self.pending.device:
            return plain
        if any(like.is_complex() or not like.numel() for like in likes):
            return plain
        args, kwargs = self.arguments
        if (
            node := lowering.lower(rule, call := self._call_for(index), args, dict(kwargs))
        ) is None:
            return plain
        node.plain, node.may_change = plain, plain.may_change
        if call.has_effect:
            self.pending.effects.append(node)
        return node

    def _view(self, index: int, base: int, replay: Callable[..., Any]) -> Tensor:
        """The lazy tensor for result `index`, which is a view of the call's tensor `base`.

        A view can use only the shapes of other tensors, as `broadcast_tensors` does. So they are
        replaced by tensors with no memory, and need not be computed.
        """
        likes, call, name = [node.like for node in self.nodes], self._call_for(index), self.name
        # A view that is taken under `no_grad` reports that it requires a gradient, but passes none.
        is_detached = (
            not self.modes.grad_enabled or self.nodes[base].requires_grad > call.requires_grad
        )

        def of_tensor(tensor: Tensor) -> Tensor:
            tensors = (
                tensor if i == base else tensor.new_empty((), dtype=like.dtype).expand(like.shape)
                for i, like in enumerate(likes)
            )
            return tensors_in(replay(*tensors))[index]

        def of_node(node: Node) -> Node:
            grad = node.requires_grad and not is_detached
            plain = OpaqueOp(call.like, grad, call.layer, (node,), function=of_tensor, name=name)
            plain.is_view, plain.footprint = True, call.footprint
            if name == "as_strided":  # it depends on the layout, and a slab has another
                return plain
            if lowered := lower_view(
                dataclasses.replace(call, requires_grad=grad), node, of_tensor
            ):
                lowered.plain = plain
            return lowered or plain

        owner, device = self.tensors[base], self.run.results[index].device
        assert isinstance(owner, Lazy)
        return Lazy.of(of_node(self.nodes[base]), device, View(owner, of_tensor, of_node))

    def _in_place(self) -> Any:
        """Point the tensor that owns the modified memory at a node with its new values."""
        (index,) = self.run.written
        target, replay, footprint = self.tensors[index], self._replay(), self.run.footprint
        assert isinstance(target, Lazy)
        root, view = target.root()

        def in_place(whole: Tensor, *others: Tensor) -> Tensor:
            replay(*others[:index], view(whole), *others[index:])
            return whole

        old = root.current()
        operands = (old, *self.nodes[:index], *self.nodes[index + 1 :])
        tracked = self.modes.grad_enabled and target.is_floating_point()
        grad = old.requires_grad or (tracked and any(node.requires_grad for node in operands))
        footprint = footprint._replace(
            saved_operands=tuple(i + (i < index) for i in footprint.saved_operands),
            backward_bytes=footprint.backward_bytes + 2 * old.nbytes * (root is not target),
        )
        plain = self._opaque(
            lambda whole, *others: in_place(whole.clone(), *others),
            old.like,
            grad,
            operands=operands,
            footprint=footprint,
            in_place=in_place,
        )
        # A rule cannot write through a view, or hide the change from autograd.
        is_simple = root is target and self.run.results and (tracked or not grad)
        root.point_at(self._lowered(0, plain) if is_simple else plain)
        return map_tensors(lambda _: target, self.run.returned)
