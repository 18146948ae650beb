"""Getting past `torch.compile`, to the code that it was given."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

_lock, _stance, _blocks = threading.Lock(), contextlib.ExitStack(), 0


def uncompiled(module: Any) -> Any:
    """The module that was compiled. Anything else comes back as it is."""
    return getattr(module, "_orig_mod", module)


def may_be_compiled() -> bool:
    """Whether anything has imported the compiler, which takes seconds."""
    return "torch._dynamo" in sys.modules


@contextlib.contextmanager
def running_eagerly() -> Iterator[None]:
    """Run compiled code as it was written.

    The setting is the whole process's. So if threads overlap, the last to leave puts it back.
    """
    global _blocks
    with _lock:
        if not _blocks:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _blocks += 1
    try:
        yield
    finally:
        with _lock:
            _blocks -= 1
            if not _blocks:
                _stance.close()
