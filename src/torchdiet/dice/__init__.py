"""Dice losses whose only large allocation is the gradient.

Every Dice-like loss is a short formula over a few sums for each sample and class, such as Σp·g, Σp
and Σg, for probabilities p and targets g. One reduction computes those sums without storing p or a
one-hot g, and the formulas are plain autograd on its small results. Start with `sums.py`.

    sums.py          `dice_sums`, the reduction
    formulas.py      `DiceSums`, its result, with the Dice, Jaccard and Tversky scores
    loss.py          `dice_loss` and `DiceLoss`
    head.py          `DiceHead`, which fuses the network's last convolution with the loss
    supervision.py   `DeepSupervision`, for outputs of several resolutions
    entropy.py       the cross-entropy of each voxel, for losses that rank the voxels
    metric.py        `dice_coefficient` and `dice_score`
    task.py          `Task`, the target, mask and options that a kernel gets, and the rows of sums
    targets.py       the checks on logits, targets and masks
    operators.py     registering the reduction as a PyTorch operator
    transforms.py    detecting forward mode and `torch.func`, with `transforms_compiled.py`
    tiling.py        cutting a batch into chunks
    ranks.py         adding sums over the processes of a distributed job
    kernels/         the torch, numba and Triton back ends

A new loss is a formula over `DiceSums`, and needs no kernel. A new sum is a row in `task.py`, with
its definition in `kernels/torch_/definitions.py`. A new back end is a folder in `kernels/`.

This package uses only public PyTorch names.
"""
