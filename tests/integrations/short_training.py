"""`nnUNetv2_train`, cut down to a few seeded epochs of one step each. It takes the same arguments.

These variables change the run:

    STOP_AFTER       exit after this many epochs, as a job does when its time is up
    FORCE_COMPILE    take the path of `nnUNet_compile`, which nnU-Net turns off on a CPU
    RANK             set by torchrun: join a gloo group, which nnU-Net does only with CUDA
"""

import os
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from nnunetv2.run.run_training import run_training_entry
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as module

Trainer, EPOCHS = module.nnUNetTrainer, 4
initialize, on_epoch_start = Trainer.initialize, Trainer.on_epoch_start


def seed(number):
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(100 * int(os.environ.get("RANK", 0)) + number)


def initialize_short(self):
    self.num_epochs, self.save_every = EPOCHS, 1
    self.num_iterations_per_epoch = self.num_val_iterations_per_epoch = 1
    if self.is_ddp:
        self.device, self.grad_scaler = torch.device("cpu"), None
    seed(99)
    initialize(self)


def start_seeded_epoch(self):
    if str(self.current_epoch) == os.environ.get("STOP_AFTER"):
        sys.exit(0)
    seed(self.current_epoch)
    on_epoch_start(self)


class OnCpus(module.DDP):
    def __init__(self, network, device_ids):
        super().__init__(network)


if __name__ == "__main__":
    Trainer.initialize, Trainer.on_epoch_start = initialize_short, start_seeded_epoch
    if os.environ.get("FORCE_COMPILE"):
        Trainer._do_i_compile = lambda self: True
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        module.DDP = OnCpus
    run_training_entry()
