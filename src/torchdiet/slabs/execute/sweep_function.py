"""The sweeps of one slab op, as one `autograd.Function`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchdiet.measure.layers import attributed_to
from torchdiet.slabs.execute.gradients import WholeGradient
from torchdiet.slabs.execute.slab import Values, compute_slab
from torchdiet.slabs.geometry import Span, channels_last
from torchdiet.slabs.graph import Graph
from torchdiet.slabs.nodes import Node
from torchdiet.slabs.steps import Step

Cutter = Callable[[int, int], list[Span]]


@dataclass
class SweepRunner:
    """Runs the sweeps of one step. It holds no tensor, since autograd keeps it until backward."""

    step: Step
    graph: Graph
    thickness: tuple[int, int]  # forward, backward
    gradients: Mapping[Node, WholeGradient]
    cut: Cutter

    def run(self, values: Values, tracked: Values, tokens: Values) -> dict[Node, Tensor]:
        """Run forward, and record backward. Returns the tensors of the op and of its reduction.

        Args:
            values: The tensors to read and to save, some of which may be copies.
            tracked: The tensors that gradients go to.
        """
        node, sweep = self.step.node, self.step.backward
        if sweep is None:
            with torch.no_grad():
                volume, reduced = self.forward(values)
        else:
            inputs = [*map(tracked.get, sweep.differentiated), *map(tokens.get, sweep.sinks)]
            volume, reduced = SlabSweep.apply(self, values, *inputs)
        return {node: volume} | ({} if reduced is None else {self.graph.reductions[node]: reduced})

    def forward(self, values: Values) -> tuple[Tensor, Tensor | None]:
        """The op's volume, which has no memory unless it is stored, and the op's reduction."""
        graph, node, sweep = self.graph, self.step.node, self.step.forward
        like, reader = node.like, graph.reductions.get(node)
        if not self.step.is_stored:
            volume = torch.empty((), dtype=like.dtype, device=graph.device).expand(like.shape)
        elif graph.is_internal(node):
            volume = node.geometry.empty(like, graph.device)
        else:  # other code may count on the plain model's strides, as `view` does
            volume = torch.empty_like(like, device=graph.device)
        if sweep is None:
            return volume.detach(), None
        accumulator = reader.reduction.start(graph.device) if reader else None
        for span in self.cut(graph.length(node), self.thickness[0]):
            slab, _ = compute_slab(sweep, span, graph, values)
            if self.step.is_stored:
                node.geometry.slab(volume, span).copy_(slab)
            if accumulator:
                accumulator.add(slab)
            del slab  # or it would live on while the next one is computed
        return volume.detach(), accumulator.result() if accumulator else None

    def backward(
        self, values: Values, gradient: Tensor | None, from_reduction: Callable[..., Tensor] | None
    ) -> dict[Node, Tensor]:
        """Add to the whole gradients of the sinks, and return the gradients of the operands.

        Args:
            gradient: The whole gradient of the op, if it has one.
            from_reduction: Gives the gradient that a slab gets through the op's reduction.
        """
        graph, sweep = self.graph, self.step.backward
        assert sweep is not None
        operands = {node: values[node] for node in sweep.differentiated}
        spans = self.cut(graph.length(sweep.target), self.thickness[1])
        sums: dict[Node, Tensor] = {}

        # This is a function so that one slab's tensors are freed before the next is computed.
        def differentiate(span: Span) -> None:
            slab, leaves = compute_slab(sweep, span, graph, values)
            if from_reduction is None:
                assert gradient is not None
                incoming = channels_last(sweep.target.geometry.slab(gradient, span))
            else:
                incoming = from_reduction(slab.detach())
                if gradient is not None:
                    incoming += sweep.target.geometry.slab(gradient, span)
            wanted = [*leaves.values(), *operands.values()]
            parts = torch.autograd.grad(slab, wanted, incoming.to(slab.dtype), allow_unused=True)
            for sink, part in zip(leaves, parts, strict=False):
                if part is not None:  # the halos of neighbouring slabs overlap, so the parts add up
                    self.gradients[sink.node].add(sink.span, part)
            for node, part in zip(operands, parts[len(leaves) :], strict=True):
                if part is not None and len(spans) == 1:
                    sums[node] = part
                elif part is not None:
                    if node not in sums:
                        wide = torch.promote_types(part.dtype, torch.float32)
                        sums[node] = torch.zeros_like(operands[node], dtype=wide)
                    sums[node] += part

        for span in spans:
            differentiate(span)
        return sums


class SlabSweep(torch.autograd.Function):
    """Saves only the whole tensors of `Step.saves`, and recomputes everything between them."""

    @staticmethod
    def forward(ctx: Any, runner: SweepRunner, values: Values, *_operands_and_tokens: Any) -> Any:
        volume, reduced = runner.forward(values)
        ctx.runner = runner
        ctx.set_materialize_grads(False)
        saved = (volume if node is runner.step.node else values[node] for node in runner.step.saves)
        ctx.save_for_backward(reduced, *(tensor.detach() for tensor in saved))
        return volume, reduced

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, reduced_gradient: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a slabwise model has no second derivative; for create_graph=True, use the "
                "model that it wraps"
            )
        runner: SweepRunner = ctx.runner
        step, sweep = runner.step, runner.step.backward
        assert sweep is not None
        try:
            reduced, *saved = ctx.saved_tensors
        except RuntimeError as error:
            error.add_note(
                f"slabwise computes {step.node.layer} again in backward, so the model's inputs and "
                "weights must not change until then, and this backward can run only once unless "
                "retain_graph=True."
            )
            raise
        values = {node: tensor.detach() for node, tensor in zip(step.saves, saved, strict=True)}
        for node in sweep.differentiated:
            values[node].requires_grad_()
        sums, from_reduction = {}, None
        if reduced_gradient is not None:
            reduction = runner.graph.reductions[step.node].reduction
            from_reduction = reduction.gradient(reduced, reduced_gradient)
        if gradient is not None or from_reduction is not None:
            with without_autocast(runner.graph.device), attributed_to(step.node.layer):
                sums = runner.backward(values, gradient, from_reduction)
        return None, None, *map(sums.get, sweep.differentiated), *[None] * len(sweep.sinks)


def without_autocast(device: torch.device) -> torch.autocast:
    """Turn autocast off. Tracing has recorded the type that autocast chose for each node."""
    known = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type if known else "cpu", enabled=False)
