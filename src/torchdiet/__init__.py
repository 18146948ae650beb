"""Measure PyTorch's memory, and need less of it.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from torchdiet.dice.head import DiceHead
from torchdiet.dice.loss import DiceLoss, dice_loss
from torchdiet.dice.metric import dice_coefficient, dice_score
from torchdiet.dice.sums import dice_sums
from torchdiet.dice.supervision import DeepSupervision
from torchdiet.editing import edit
from torchdiet.leaks.growth import find_leaks, watch_leaks
from torchdiet.leaks.notebook import notebook_memory, release_notebook
from torchdiet.measure.estimate import estimate
from torchdiet.measure.limit import memory_limit
from torchdiet.measure.memory import track_memory
from torchdiet.measure.timing import compare_times
from torchdiet.slabs.wrapper import slabwise
from torchdiet.unet import UNet3d
from torchdiet.volumes import Volume, load_image, load_labels, save_labels

__version__ = "0.1.0"

__all__ = [
    "DeepSupervision",
    "DiceHead",
    "DiceLoss",
    "UNet3d",
    "Volume",
    "compare_times",
    "dice_coefficient",
    "dice_loss",
    "dice_score",
    "dice_sums",
    "edit",
    "estimate",
    "find_leaks",
    "load_image",
    "load_labels",
    "memory_limit",
    "notebook_memory",
    "release_notebook",
    "save_labels",
    "slabwise",
    "track_memory",
    "watch_leaks",
]
