"""The module inside what `torch.compile` returns."""

from typing import Any


def uncompiled(module: Any) -> Any:
    """The module that was compiled. Anything else comes back as it is."""
    return getattr(module, "_orig_mod", module)
