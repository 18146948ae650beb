"""`notebook_memory` and `release_notebook`: list and free the tensors that a notebook keeps."""

import builtins
import collections
import contextlib
import gc
import inspect
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

from torchdiet.leaks import ipython
from torchdiet.leaks.explain.heap import Heap, Kind
from torchdiet.leaks.explain.introspection import locals_of, module_namespaces
from torchdiet.leaks.report import notebook_tables as tables
from torchdiet.leaks.report.notebook_tables import Holding, HoldingKind, NotebookMemory, Release
from torchdiet.measure.devices import CPU, DeviceLike, counted_device, has_memory
from torchdiet.measure.live_tensors import live_bytes
from torchdiet.measure.unwatched import is_worth_saying
from torchdiet.measure.user_code import running_shell

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def notebook_memory(device: DeviceLike = "auto") -> NotebookMemory:
    """List the tensors that a notebook holds: in variables, `Out[]`, `_` and the last traceback.

    Each holder is charged with all that it keeps alive, so a loss counts with its graph.

    Args:
        device: Whose tensors to count. "auto" counts the host's and every accelerator's. With one
            device, such as "cpu", "cuda:1" or "mps", the result says what that leaves out.

    Raises:
        RuntimeError: Outside IPython.
    """
    shell, where = _shell(), counted_device(device)
    gc.collect()
    memory = _NotebookHeap(shell, where).summary()
    if memory.unwatched and not memory.holdings:
        warnings.warn(f'{tables.left_out(memory)} With "auto", all devices count.', stacklevel=2)
    return memory


def release_notebook(device: DeviceLike = "auto") -> Release:
    """Free the tensors that a notebook hides, and say what was freed and what remains.

    It drops each stored output that holds a tensor. It drops the last traceback if that holds one,
    and `%debug` then has nothing to show. Your variables are never touched, even one named `_`.

    Args:
        device: Whose tensors to report; "auto" is all. Those of every device are released.

    Raises:
        RuntimeError: Outside IPython.
    """
    shell, where = _shell(), counted_device(device)
    before = live_bytes()
    released = _NotebookHeap(shell, where).release()
    shell.last_execution_result = None  # one more reference to the last result or error
    gc.collect()
    for kind in {used.type for used in before} & {"cuda", "mps", "xpu"}:
        torch.get_device_module(kind).empty_cache()  # so that other processes can use the memory
    freed = before - live_bytes()
    counted = freed.total() if where is None else freed.pop(where, 0)
    if where is not None and not counted and freed:
        elsewhere = tables.list_sizes(tuple(freed.items()))
        warnings.warn(f"Nothing was freed on {where}, but {elsewhere} was.", stacklevel=2)
    return Release(counted, released, _NotebookHeap(shell, where).summary())


def _shell() -> Any:
    if (shell := running_shell()) is None:
        raise RuntimeError("this needs a notebook or IPython; in a script, use find_leaks")
    return shell


class _NotebookHeap:
    """Finds what holds each storage in a notebook. It keeps all of them alive, so drop it soon."""

    def __init__(self, shell: Any, device: torch.device | None) -> None:
        self._device = device
        internals = [shell, shell.user_ns, shell.user_ns_hidden, shell.displayhook]
        internals += [shell.history_manager.output_hist, vars(builtins)]
        self._heap = heap = Heap({*map(id, internals), *map(id, module_namespaces().values())})

        variables = {
            name: heap.add(value)
            for name, value in shell.user_ns.copy().items()
            if type(name) is str and not ipython.is_set_by_shell(shell, name)
        }
        heap.explore()
        self._n_named = len(heap.objects)  # no variable leads to the objects found later

        outputs = collections.defaultdict(list)
        for ref in ipython.output_references(shell):
            outputs[heap.add(ref.table[ref.key])].append(ref)
        errors = ipython.error_references(shell)
        error_roots = [heap.add(ref.table[ref.key]) for ref in errors]
        heap.explore()

        storages = [at for at, kind in enumerate(heap.kinds) if kind is Kind.STORAGE]
        self._holders = set(heap.reach(storages, None, backwards=True))  # what leads to a storage
        self._variables = [self._holding(name, "variable", [at]) for name, at in variables.items()]
        self._hidden: list[tuple[Holding, list[ipython.ShellReference]]] = []
        for at, references in outputs.items():
            if at in self._holders:
                name = ", ".join(ref.name for ref in references if ref.name) or "an earlier _"
                self._hidden.append((self._holding(name, "output", [at]), references))
        if self._holders.intersection(error_roots):
            holding = self._holding("the last traceback", "traceback", error_roots)
            self._hidden.append((holding, errors))

    def _sizes(self, positions: Iterable[int]) -> collections.Counter[torch.device]:
        """The bytes on each counted device, of the storages among these objects."""
        heap, sizes = self._heap, collections.Counter[torch.device]()
        for storage in (heap.objects[at] for at in positions if heap.kinds[at] is Kind.STORAGE):
            if has_memory(storage.device) and self._device in (None, storage.device):
                sizes[storage.device] += storage.nbytes()
        return +sizes

    def _holding(self, name: str, kind: HoldingKind, roots: list[int | None]) -> Holding:
        held = self._heap.reach([at for at in roots if at is not None], self._holders.__contains__)
        sizes, hidden = self._sizes(held), self._sizes(at for at in held if at >= self._n_named)
        return Holding(name, kind, sizes.total(), hidden.total(), tuple(dict(sizes.most_common())))

    def summary(self) -> NotebookMemory:
        """List what the variables, the outputs and the traceback hold."""
        rows = [row for row in (*self._variables, *(row for row, _ in self._hidden)) if row.nbytes]
        rows.sort(key=lambda row: -row.nbytes)
        named = self._sizes(range(self._n_named)).total()
        hidden = self._sizes(range(self._n_named, len(self._heap.objects))).total()
        everywhere = (+live_bytes()).most_common()
        counted = {at: n for at, n in everywhere if self._device in (None, at)}
        total = sum(counted.values())
        others = [(at, n) for at, n in everywhere if at not in counted]
        return NotebookMemory(
            holdings=tuple(rows),
            variable_bytes=named,
            hidden_bytes=hidden,
            other_bytes=max(total - named - hidden, 0),
            device=self._device or next(iter(counted), CPU),
            devices=tuple(counted.items()),
            unwatched=tuple((at, n) for at, n in others if is_worth_saying(at, n, total)),
        )

    def release(self) -> tuple[Holding, ...]:
        """Drop the outputs and the traceback that hold tensors, and return what they held."""
        for _, references in self._hidden:
            for ref in references:
                ref.clear()
        # A debugger or a front end may also refer to the failed cell's frames, so clear their
        # locals. Leave the frames of generators alone, since clearing one closes the generator.
        for at in self._holders:
            frame = self._heap.objects[at]
            hidden_frame = at >= self._n_named and type(frame) is FrameType
            if hidden_frame and not frame.f_code.co_flags & _RESUMABLE:
                with contextlib.suppress(RuntimeError):  # the frame is still running
                    frame.clear()
                    locals_of(frame)  # before Python 3.13, this also empties `f_locals`
        return tuple(row for row, _ in self._hidden)
