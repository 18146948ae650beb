"""The library beside its peers, on an idle machine: `make benchmark`, or `make gpu-check`.

    __main__.py    the list of suites for a CPU. Start reading here.
    dice.py, chunks.py, head.py, coefficient.py, editing.py, estimating.py, slabs.py, leaks.py
                   those suites, a module for each feature
    forms.py       the forms of the Dice loss that `dice.py` and `chunks.py` go through
    baselines.py   the losses in plain PyTorch that they are compared with
    processes.py   measuring time and resident memory in a fresh process
    report.py      the results files, and the tables of `book/benchmarks.md`
    picture.py     the README's figure
    gpu.py         the suites for a GPU
    gpu_check/     `make gpu-check`, which runs those suites, the tests and the chapters on a GPU

A suite is a function that returns the rows of a table. To add one, list it in `SUITES`, and put a
pair of markers with its name into `book/benchmarks.md`.
"""
