"""nnU-Net's training and prediction in less memory. It needs the package `nnunetv2`.

trainer.py      `nnUNetTrainerDiet`
losses.py       replaces nnU-Net's losses by drop-ins that `slabwise` can stream
validation.py   the counts behind each epoch's "pseudo Dice", without a one-hot
external/       the folder in which nnU-Net's commands find the trainer
predictor.py    `Predictor`
geometry.py     nnU-Net's windows, resampling, cropping and transposition
"""

from torchdiet.integrations.nnunet.predictor import Predictor
from torchdiet.integrations.nnunet.trainer import nnUNetTrainerDiet

__all__ = ["Predictor", "nnUNetTrainerDiet"]
