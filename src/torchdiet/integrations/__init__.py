"""Code that plugs into other libraries. Nothing else in torchdiet imports them."""

from pathlib import Path

# nnU-Net searches this folder for trainers, once the variable `nnUNet_extTrainer` names it.
NNUNET_TRAINERS = Path(__file__).parent / "nnunet" / "external"
