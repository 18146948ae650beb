"""Measure PyTorch's memory, and need less of it.

The names in `__all__` are the public API. Everything else may change between releases.

    dice/, compat/   the Dice loss, and drop-in versions of MONAI's and nnU-Net's
    slabs/           `slabwise`, which trains a 3D network a few slices at a time
    prediction/      `predict` and `labels_from_logits`, which never hold all the logits
    integrations/    a trainer and a predictor for nnU-Net
    leaks/           finding what grows from step to step, and what holds it
    measure/         measuring, predicting and limiting memory, and timing
    script/          the commands that run a script: `torchdiet memory` and `torchdiet leaks`
    editing/         `edit`, for many small writes to a large tensor
    lab/, publish/   what the book's chapters share, and the commands that build its site

The features that use private parts of PyTorch are imported on first use. So a torch release that
breaks one of them cannot break the others, or the loss.
"""

from typing import TYPE_CHECKING

from torchdiet.dice.formulas import DiceSums
from torchdiet.dice.head import DiceHead
from torchdiet.dice.loss import DiceLoss, dice_loss
from torchdiet.dice.metric import dice_coefficient, dice_score
from torchdiet.dice.sums import dice_sums
from torchdiet.dice.supervision import DeepSupervision
from torchdiet.importing import on_first_use as _on_first_use
from torchdiet.unet import UNet3d
from torchdiet.volumes import Volume, load_image, load_labels, save_labels

__version__ = "0.1.0"

# fmt: off
__all__ = [
    "Block", "BudgetError", "Comparison", "DeepSupervision", "DeviceMemory", "DiceHead", "DiceLoss",
    "DiceSums", "Editor", "Estimate", "Finding", "Holding", "LeakReport", "LeakWatch", "Line",
    "LineMemory", "MemoryLines", "MemoryRun", "NotebookMemory", "Plan", "Release", "Slabwise",
    "Source", "Timeline", "Timing", "UNet3d", "Volume", "compare_times", "dice_coefficient",
    "dice_loss", "dice_score", "dice_sums", "edit", "estimate", "find_leaks", "labels_from_logits",
    "load_image", "load_labels", "memory_limit", "notebook_memory", "predict", "release_notebook",
    "save_labels", "slabwise", "track_memory", "unwrap", "watch_leaks",
]
# fmt: on

# A new name goes in `__all__`, in this table, and in the imports below it. Type checkers need the
# first and the last spelled out. A test checks that the three agree.
_ON_FIRST_USE = {
    "editing": "Editor edit",
    "leaks.api": "LeakWatch find_leaks watch_leaks",
    "leaks.findings": "Finding Source",
    "leaks.notebook": "Holding NotebookMemory Release notebook_memory release_notebook",
    "leaks.report.devices": "DeviceMemory",
    "leaks.report.leak_report": "LeakReport",
    "measure.estimate": "Estimate estimate",
    "measure.limit": "memory_limit",
    "measure.memory": "MemoryRun track_memory",
    "measure.peak_lines": "LineMemory MemoryLines",
    "measure.timeline": "Block Timeline",
    "measure.timing": "Comparison Timing compare_times",
    "measure.user_code": "Line",
    "prediction.api": "labels_from_logits predict",
    "slabs.plan": "BudgetError Plan",
    "slabs.wrapper": "Slabwise slabwise unwrap",
}

if TYPE_CHECKING:  # the same names, for editors and type checkers
    from torchdiet.editing import Editor, edit
    from torchdiet.leaks.api import LeakWatch, find_leaks, watch_leaks
    from torchdiet.leaks.findings import Finding, Source
    from torchdiet.leaks.notebook import (
        Holding,
        NotebookMemory,
        Release,
        notebook_memory,
        release_notebook,
    )
    from torchdiet.leaks.report.devices import DeviceMemory
    from torchdiet.leaks.report.leak_report import LeakReport
    from torchdiet.measure.estimate import Estimate, estimate
    from torchdiet.measure.limit import memory_limit
    from torchdiet.measure.memory import MemoryRun, track_memory
    from torchdiet.measure.peak_lines import LineMemory, MemoryLines
    from torchdiet.measure.timeline import Block, Timeline
    from torchdiet.measure.timing import Comparison, Timing, compare_times
    from torchdiet.measure.user_code import Line
    from torchdiet.prediction.api import labels_from_logits, predict
    from torchdiet.slabs.plan import BudgetError, Plan
    from torchdiet.slabs.wrapper import Slabwise, slabwise, unwrap
else:
    __getattr__ = _on_first_use(__name__, _ON_FIRST_USE)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
