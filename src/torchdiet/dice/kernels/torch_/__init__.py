"""The torch back end: ordinary torch operations on one chunk of voxels at a time, on any device.

definitions.py  the sums as plain formulas on whole tensors. Start here
backend.py      `TorchBackend`, which picks one of the next two modules
dense.py        the sums and their gradient, for any task, with `binary.py`
labels.py       a faster path for softmax with labels
chunks.py       cutting the tensors into chunks, and adding up the chunks' sums

On a GPU each operator costs a kernel launch and a pass over memory. So `dense` and `labels` call as
few as they can for each chunk, and work in place in a few buffers that every chunk reuses.
"""
