"""Importing a back end's kernels on first use, because numba and Triton are slow to import."""

import functools
import importlib
import warnings
from types import ModuleType


def load(backend: str) -> ModuleType:
    """The `launch` module of a back end, which imports its compiler and its kernels."""
    return importlib.import_module(f"{__package__}.{backend}_.launch")


@functools.cache
def can_load(backend: str) -> bool:
    """Whether `load` works. If it does not, the first call warns."""
    try:
        load(backend)
    except (ImportError, OSError, RuntimeError) as error:
        message = f"{backend} did not load ({error}); torchdiet uses its slower torch back end"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True
