"""The numba back end: compiled, multithreaded CPU kernels for any activation, target and mask.

A batch is cut into *runs* of consecutive voxels. A thread takes a run and calls a kernel, which
works through the run in *tiles*: all classes of a few hundred voxels, few enough to stay in the
cache. The arithmetic on a tile takes a *vector* of 32 voxels at a time.

The arithmetic:

    kernels.py            the kernels for logits. Start here
    head_kernels.py       kernels that also compute the logits of `DiceHead`, with `gemm.py`
    tiles.py              reading a tile's logits, targets and weights, and writing its gradient
    dense.py              a tile's sums and gradient, for any task
    labels.py             a faster path for softmax with labels
    softmax.py            the softmax that those two share

What it is written in:

    vectors.py            the vector type, with exp and log in `exp_log.py`
    places.py             addresses of tiles, and fetching them into the cache ahead of time
    halves.py             16-bit floats
    compiling.py          the decorators that compile kernels and cache them on disk

What calls it:

    backend.py            `NumbaBackend`. It does not import numba
    launch.py             calls the kernels, and adds up their results
    arguments.py          their options and their scratch memory
    runs.py, threads.py   cutting the batch into runs, and working on them in parallel
    arrays.py             tensors as the NumPy arrays that the kernels take
"""
