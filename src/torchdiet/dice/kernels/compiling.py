"""The decorators that compile the numba kernels, and cache them on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

# numba checks only a kernel's own file for changes, not the files of what it inlines. Putting a
# digest of them all into the cache's file names keeps an update from running stale code.
_HERE = Path(__file__).parent
_PLAIN_TORCH = ("__init__", "chunked_")
_SOURCES = [path for path in sorted(_HERE.glob("*.py")) if not path.name.startswith(_PLAIN_TORCH)]
_SOURCES.append(_HERE.parent / "task.py")
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def _compiler(*fastmath: str) -> Callable[[Any], Any]:
    def decorate(function: Any) -> Any:
        function.__qualname__ += f"_{_DIGEST}"
        return njit(function, nogil=True, error_model="numpy", cache=True, fastmath=set(fastmath))

    return decorate


kernel = _compiler("contract")
reduction = _compiler("contract", "reassoc")  # a sum vectorises only if it may be reordered
