"""Keep a watched script from replacing the user's checkpoints with a barely trained model."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchdiet.patching import patched_attribute


@contextlib.contextmanager
def keeping_checkpoints(is_on: Callable[[], bool]) -> Iterator[None]:
    """While `is_on()`, make `torch.save` skip any file that is older than this block."""
    plain_save, started = torch.save, time.time()

    @functools.wraps(plain_save)
    def save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        is_file = isinstance(f, str | os.PathLike) and os.path.isfile(f)
        if is_file and is_on() and os.path.getmtime(f) < started:
            print(f"torchdiet: kept your {f}, which the script would replace", file=sys.stderr)
        else:
            plain_save(obj, f, *args, **kwargs)

    with patched_attribute(torch, "save", save):
        yield
