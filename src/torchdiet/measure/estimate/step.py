"""One step of training or inference, and the copy of it that an estimate runs."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchdiet._torch_private.fake_tensors import FakeTensor
from torchdiet._torch_private.pytree import tensors_in
from torchdiet.measure.estimate.simulation import Simulation
from torchdiet.measure.graphs.walk import follow_graphs, leaf_of
from torchdiet.measure.layers import layer_names


@dataclass
class ModelStep:
    """Everything that a step touches, in one object, so that one deep copy covers all of it."""

    model: Callable[..., Any]
    inputs: tuple[Any, ...]
    target: Any
    loss: Callable[[Any, Any], Tensor] | None
    optimizer: torch.optim.Optimizer | None

    def variables(self) -> list[Tensor]:
        """The inputs, the target and the parameters. A prediction must not rely on their values."""
        return tensors_in([self.inputs, self.target, self._all_parameters()])

    def layers(self) -> list[nn.Module]:
        """The model, the loss and all their submodules, as far as those are modules."""
        return [layer for module in self._all_modules() for layer in module.modules()]

    def _all_modules(self) -> list[nn.Module]:
        return _modules_of(self.model) + _modules_of(self.loss or own_loss(self.model))

    def _groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer else []

    def _all_parameters(self) -> list[Tensor]:
        parameters = [list(module.parameters()) for module in self._all_modules()]
        return tensors_in([parameters, [group["params"] for group in self._groups()]])

    def _optimizer_state(self) -> list[Any]:
        return list(self.optimizer.state.values()) if self.optimizer else []

    def copy_into(self, simulation: Simulation) -> "ModelStep":
        """A deep copy in which each tensor is replaced by a stand-in on the simulated device."""
        stand_ins = {id(tensor): simulation.stand_in(tensor) for tensor in self.variables()}
        # Code may branch on a buffer or a step count, so those keep their values if they are small.
        attributes = [vars(layer) for layer in self.layers()]
        for tensor in tensors_in([attributes, self._optimizer_state()]):
            if id(tensor) not in stand_ins:
                stand_ins[id(tensor)] = simulation.stand_in(tensor, keep_values=True)
        simulation.attribution.assign("parameters", stand_ins)

        step = copy.deepcopy(self, stand_ins)
        simulation.attribution.assign("optimizer", step._optimizer_state())
        simulation.attribution.assign("inputs", [step.inputs, step.target])
        for model in _modules_of(step.model):
            simulation.attribution.layer_names = layer_names(model)
        for group in step._groups():
            # With real CUDA parameters an optimizer defaults to `foreach`, which allocates the
            # temporaries of all parameters at once. With fake ones it would not.
            undecided = group.get("foreach", False) is None and not group.get("fused")
            if undecided and simulation.device.type == "cuda" and not group.get("differentiable"):
                group["foreach"] = True
        return step

    def forward(self, simulation: Simulation) -> tuple[Any, Tensor | None]:
        """The model's output, and the loss if there is one."""
        simulation.attribution.part = "activations"
        if self.target is not None and self.loss is None:
            results = self.model(*self.inputs, target=self.target)
            return results, tensors_in(results)[0]
        output = self.model(*self.inputs)
        simulation.attribution.part = "loss"
        return output, None if self.loss is None else self.loss(output, self.target)

    def train(self, simulation: Simulation, autocast: torch.autocast) -> None:
        """Run forward, the loss, backward and the optimizer's update."""
        with autocast:
            output, value = self.forward(simulation)
            if value is None:
                value = sum((t.sum() for t in tensors_in(output)), start=torch.zeros(()))
        if not value.requires_grad:
            raise ValueError(
                "nothing in this step requires a gradient; pass train=False to estimate inference"
            )
        simulation.timeline.mark("backward")
        simulation.attribution.part = "activations"
        _backward_sparing_real_tensors(value)
        simulation.attribution.assign("gradients", [p.grad for p in self._all_parameters()])
        simulation.attribution.part = "optimizer"
        if self.optimizer is not None:
            if all(p.grad is None for group in self._groups() for p in group["params"]):
                raise ValueError(
                    "no gradient reached the optimizer's parameters; if a function hides the "
                    "model that they belong to, pass that module itself"
                )
            self.optimizer.step()
            self.optimizer.zero_grad()


def own_loss(model: object) -> Callable[..., Any] | None:
    """The loss that `slabwise` was given, if the model is such a wrapper."""
    return getattr(model, "_wrapper_loss", None)


def _modules_of(function: object) -> list[nn.Module]:
    """The module that `function` is, or is a method of. For any other function, no module."""
    owner = getattr(function, "__self__", function)
    return [owner] if isinstance(owner, nn.Module) else []


def _backward_sparing_real_tensors(value: Tensor) -> None:
    """Run backward, and keep the `.grad` of real tensors reached through a closure or a global."""
    leaves = tensors_in([leaf_of(node) for node in follow_graphs([value])[1]])
    gradients = [(leaf, leaf.grad) for leaf in leaves if not isinstance(leaf, FakeTensor)]
    for leaf, _ in gradients:
        leaf.grad = None
    try:
        value.backward()
    finally:
        for leaf, gradient in gradients:
            leaf.grad = gradient
