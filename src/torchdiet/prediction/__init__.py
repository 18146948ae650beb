"""Label maps from a network or from its logits, without ever holding classes × volume.

Blending windows, averaging networks, a last 1×1×1 convolution and resampling are all linear, and
only the final argmax is not. So they can be done in any order, a few slices at a time, and a slice
can be dropped as soon as it has its labels. Start with `api.py`.

    api.py            `predict` and `labels_from_logits`
    checks.py         the checks on their arguments
    ensemble.py       the mean of several networks over several mirror images
    head.py           finding a network's last convolution, to blend its input and not its output
    windows.py        where the windows lie, and how much each voxel of a window counts
    sliding.py        blending the windows in a buffer that rolls along the scan
    whole.py          the whole scan at once, under `slabwise`
    labeller.py       turning slabs of logits into labels of another size
    taps.py           which voxels each resampled voxel comes from
    numba_kernel.py   resampling and argmax in one pass, on a CPU
    torch_kernel.py   the same in chunks, on any device
    progress.py       the progress bar
"""
