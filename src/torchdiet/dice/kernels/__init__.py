"""The back ends that compute the Dice sums and their gradient.

    protocol.py      `Backend`, which every back end implements. Start here
    dispatch.py      the list of back ends, and the choice between them
    chunked_head.py  a base class that serves `DiceHead` with a back end's kernels for logits
    label_sums.py    the algebra that the kernels for softmax with labels share
    lazy.py          importing numba and Triton only when a call needs them
    torch_/          plain torch operations, for any task on any device
    numba_/          compiled CPU kernels, for any task
    triton_/         NVIDIA GPU kernels, for any task

To add a back end:

1. Make a folder `<name>_/` here. In its `backend.py`, subclass `ChunkedHeadBackend` and write
   `accepts`, `forward` and `backward`. `torch_/backend.py` is the shortest example. If the kernels
   need a compiler, import them in `launch.py` only, and reach that through `lazy.load`.
2. Add the name to `BackendName` and the class to `BACKENDS`, both in `dispatch.py`. "auto" takes
   the last that accepts a call, so let `accepts` return `self.by_name` until it has proved itself.
3. Add it to `BACKENDS` in the project's `conftest.py`. The tests then compare its sums and
   gradients with their definitions.

`dice_loss`, `dice_sums` and `DiceHead` then take `backend="<name>"`, with no other change.
"""
