"""`nnUNetTrainerDiet`: nnU-Net's own trainer, with its network and its loss under `slabwise`."""

import io
import os
from collections.abc import Callable
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor, nn

from torchdiet._torch_private.compiled import uncompiled
from torchdiet.capabilities import copy_to
from torchdiet.display.units import format_bytes, parse_bytes
from torchdiet.integrations.nnunet.losses import with_drop_ins
from torchdiet.integrations.nnunet.validation import count_labels, count_regions
from torchdiet.patching import patched_attribute
from torchdiet.slabs.plan import BudgetError
from torchdiet.slabs.wrapper import Slabwise, slabwise, unwrap

BUDGET_VARIABLE = "nnUNet_diet_budget"
# The rest of a GPU's free memory is left for gaps in the allocator's cache, and for cuDNN to try
# its algorithms in. This is a round guess, which has not been tested on a GPU.
_SHARE_OF_FREE_MEMORY = 0.8
_OPTIMIZER_COPIES = 3  # of the parameters: Adam's two states, or SGD's one, and a temporary


class nnUNetTrainerDiet(nnUNetTrainer):
    """nnU-Net's trainer in less memory. Select it with `nnUNetv2_train ... -tr nnUNetTrainerDiet`.

    It runs the same training, up to rounding, with the network and the loss in slabs. The network
    is not compiled. Its checkpoints name the stock trainer, so predicting needs no torchdiet.

    To combine it with another trainer, put it first among the bases:
    `class MyTrainer(nnUNetTrainerDiet, nnUNetTrainer_250epochs)`.

    Attributes:
        budget: The memory for a step on each GPU, as `slabwise` takes it. The environment variable
            `nnUNet_diet_budget` overrides it. With neither, it is most of the GPU's free memory,
            and on another device there is no budget.
    """

    budget: int | str | None = None
    network: Any
    loss: Any

    def initialize(self) -> None:
        """Build everything as nnU-Net does, and then wrap the network."""
        super().initialize()
        network = uncompiled(self._local_network())
        self._budget_bytes = budget = self._choose_budget(network)
        self._set_local_network(slabwise(network, loss=_apply, budget=budget))
        self._for_validation = slabwise(network, loss=_apply, budget=budget)
        self._has_logged_plan = False
        amount = "no budget" if budget is None else f"a budget of {format_bytes(budget)}"
        self.print_to_log_file(f"torchdiet runs the network in slabs, uncompiled, with {amount}.")

    def _local_network(self) -> Any:
        return self.network.module if self.is_ddp else self.network

    def _set_local_network(self, network: Slabwise) -> None:
        if self.is_ddp:  # it goes on working, since the parameters are the same
            self.network.module = network
        else:
            self.network = network

    def _choose_budget(self, network: nn.Module) -> int | None:
        if setting := os.environ.get(BUDGET_VARIABLE):
            try:
                return int(setting) if setting.isdecimal() else parse_bytes(setting)
            except ValueError as error:
                raise ValueError(f"{BUDGET_VARIABLE} is not an amount of memory: {error}") from None
        if self.budget is not None:
            return parse_bytes(self.budget)
        if self.device.type != "cuda":
            return None
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self.device)
        # The parameters are on the GPU already, and a budget counts them.
        weights = sum(parameter.nbytes for parameter in network.parameters())
        return max(int(_SHARE_OF_FREE_MEMORY * free) - _OPTIMIZER_COPIES * weights, 0) + weights

    def train_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        """nnU-Net's own step, in which the call of the loss runs the network too."""
        if self._inherits_another("train_step"):
            return super().train_step(batch)
        network, local = self.network, self._local_network()
        criterion = with_drop_ins(self.loss, self.is_ddp)  # each time, as a trainer may change it

        def loss_of(data: Tensor, target: Any) -> Tensor:
            if not self._has_logged_plan:
                self._log_plan(local, data, target=target, criterion=criterion)
            return network(data, target=target, criterion=criterion)

        with (
            patched_attribute(self, "network", _PassInputOn(network)),
            patched_attribute(self, "loss", loss_of),
        ):
            return super().train_step(batch)

    def _inherits_another(self, step: str) -> bool:
        """Whether another base class has its own step, which may need the whole outputs."""
        return getattr(super(), step).__func__ is not getattr(nnUNetTrainer, step)

    def _log_plan(self, network: Slabwise, data: Tensor, **keywords: Any) -> None:
        try:
            self.print_to_log_file(network.plan(data, **keywords))
        except BudgetError as error:
            error.add_note(
                f"The budget is {BUDGET_VARIABLE}, or else the trainer's attribute `budget`, or "
                "else most of the GPU's free memory."
            )
            raise
        self._has_logged_plan = True

    def validation_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The results of nnU-Net's own step, which would build several one-hot volumes."""
        if self._inherits_another("validation_step"):
            return super().validation_step(batch)
        data, target = copy_to(batch["data"], self.device), batch["target"]
        if isinstance(target, list):
            target = [copy_to(level, self.device) for level in target]
        else:
            target = copy_to(target, self.device)
        keywords = {"target": target, "criterion": self._loss_and_prediction}
        with self._autocast():
            try:
                loss, predicted = self._for_validation(data, **keywords)
            except BudgetError as refusal:  # the prediction is whole, unlike anything in training
                self._for_validation = slabwise(self._for_validation, budget=refusal.least_bytes)
                loss, predicted = self._for_validation(data, **keywords)
        truth = target[0] if self.enable_deep_supervision else target
        if self.label_manager.has_regions:
            counts = count_regions(predicted, truth)
        else:
            counts = count_labels(predicted, truth, self.label_manager.num_segmentation_heads)
        results = zip(("tp_hard", "fp_hard", "fn_hard"), counts.float().cpu().numpy(), strict=True)
        return {"loss": loss.detach().cpu().numpy(), **dict(results)}

    def _loss_and_prediction(self, output: Any, target: Any) -> tuple[Tensor, Tensor]:
        logits = output[0] if self.enable_deep_supervision else output
        predicted = logits.sigmoid() > 0.5 if self.label_manager.has_regions else logits.argmax(1)
        return with_drop_ins(self.loss, False)(output, target), predicted

    def _autocast(self) -> torch.autocast:
        is_cuda = self.device.type == "cuda"  # as in nnU-Net
        return torch.autocast("cuda" if is_cuda else "cpu", enabled=is_cuda)

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """nnU-Net's prediction of whole cases. It needs a patch's logits, even over the budget."""
        trained, budget = self._local_network(), self._budget_bytes
        network = unwrap(trained).eval()
        self.set_deep_supervision_enabled(False)
        patch = 1, self.num_input_channels, *self.configuration_manager.patch_size
        try:
            with torch.no_grad(), self._autocast():
                slabwise(network, budget=budget).plan(torch.empty(patch, device="meta"))
        except BudgetError as refusal:
            budget = refusal.least_bytes
        self._set_local_network(slabwise(network, budget=budget))
        try:
            super().perform_actual_validation(save_probabilities)
        finally:
            self._set_local_network(trained)

    def save_checkpoint(self, filename: str) -> None:
        """Save nnU-Net's checkpoint, with the name of a trainer that builds the same network."""
        buffer = io.BytesIO()
        super().save_checkpoint(buffer)
        if buffer.tell():  # only the first rank saves, and only if checkpoints are on
            buffer.seek(0)
            checkpoint = torch.load(buffer, map_location="cpu", weights_only=False)
            torch.save(checkpoint | {"trainer_name": self._name_for_prediction()}, filename)

    def _name_for_prediction(self) -> str:
        """Prediction looks a trainer up by this name, only to call `build_network_architecture`."""
        return next(
            cls.__name__
            for cls in type(self).__mro__
            if "build_network_architecture" in vars(cls) or not issubclass(cls, nnUNetTrainerDiet)
        )


def _apply(output: Any, target: Any, criterion: Callable[[Any, Any], Any]) -> Any:
    """The wrappers' loss, so that each call can bring its own."""
    return criterion(output, target)


class _PassInputOn(nn.Module):
    """Stands in for the network during a step. It has the parameters, for gradient clipping."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, data: Tensor) -> Tensor:
        return data
