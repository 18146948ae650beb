"""An argument that `torch.nn.functional` does not pass on to a torch function mode."""

import inspect

import torch.nn.functional as F
from torch import Tensor


def dropped_l1_weight() -> dict[str, Tensor]:
    """The `weight` of the running call of `F.l1_loss`, as keywords.

    Under any mode, `l1_loss` calls itself again without its weight, and so silently ignores it.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not F.l1_loss.__code__:
        frame = frame.f_back
    weight = frame.f_locals.get("weight") if frame else None
    return {} if weight is None else {"weight": weight}
