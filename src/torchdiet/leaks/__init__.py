"""Find the memory that grows from step to step, the variable that holds it, and the fix.

Start with the entry points:

    api.py        `find_leaks` for a function, and `watch_leaks` for a loop
    notebook.py   `notebook_memory` and `release_notebook`, for what a notebook keeps alive

The command `torchdiet leaks` is in `torchdiet/script/`.

`finder.py` takes a run through three stages:

    watch/        counts what is alive after each step, and decides what keeps growing
    explain/      searches Python's objects and autograd's graphs for what holds that memory
    report/       presents the result

The stages share `findings.py`, the result for one holder. `ipython.py` knows the notebook's shell.
`growth.py` and `lines.py` only re-export `LeakWatch` and `Line`.

To add a cause of leaks, edit `explain/causes.py`. Each cause there is one test with its advice
directly below. To explain memory that only looks like a leak, add a note to `report/notes.py`.

Terms:
    storage   The block of memory under a tensor. A tensor and its views share one.
    node      A node of an autograd graph, such as a tensor's `grad_fn`.
    site      A line of the user's code, with the operator on it that makes storages or nodes.
    holder    The object that keeps growing memory alive, such as a list of losses.
    route     How a holder keeps a storage: directly, through a view, or saved for backward.
    chain     An autograd graph that continues from each step into the next.
"""

from torchdiet.importing import on_first_use

__getattr__ = on_first_use(__name__)
