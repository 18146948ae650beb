"""nnU-Net imports each module of this folder, and looks in it for a trainer by its name."""

from torchdiet.integrations.nnunet import nnUNetTrainerDiet as nnUNetTrainerDiet
