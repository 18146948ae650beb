"""The decorators that compile the numba kernels, and cache them on disk."""

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache

# numba checks only a kernel's own file for changes, and not the files of the functions that it
# inlines. So the cache's file names include a digest of all those files, and an update of any of
# them cannot run stale code.
_HERE = Path(__file__).parent
_SOURCES = [*sorted(_HERE.glob("*.py")), _HERE.parents[1] / "task.py"]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


class _FaultTolerantCache(FunctionCache):
    """numba's disk cache, but a damaged file or a full disk causes a compilation, not an error."""

    def load_overload(self, *args: Any) -> Any:
        try:
            return super().load_overload(*args)
        except Exception:  # unpickling a damaged file can raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *args: Any) -> None:
        with contextlib.suppress(Exception):  # saving reads the index, which may still be damaged
            super().save_overload(*args)


def kernel(function: Any, **options: Any) -> Any:
    """Compile a function on its first call. It runs without the GIL."""
    function.__qualname__ += f"_{_DIGEST}"
    compiled = njit(function, nogil=True, error_model="numpy", fastmath={"contract"}, **options)
    compiled._cache = _FaultTolerantCache(function)  # `cache=True` does this with numba's own class
    return compiled


# The three decorators below are for functions that create no array. `_nrt=False` leaves out
# numba's reference counts, which are atomic operations, paid at every call that passes an array.
entry_point = functools.partial(kernel, _nrt=False, no_cfunc_wrapper=True)
# Only compiled code can call these two kinds. They are cached as a part of their callers.
_called = functools.partial(
    njit, _nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True, error_model="numpy"
)
inlined = functools.partial(_called, forceinline=True)
# Left unset, this option is inherited from the caller. In the one large function that results, LLVM
# runs short of registers, and reloads constants in the inner loops.
subroutine = functools.partial(_called, forceinline=False)
