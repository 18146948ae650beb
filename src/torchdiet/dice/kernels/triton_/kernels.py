"""The Triton kernels. Forward reads the logits once; backward reads them and writes the gradient.

Tensors are (B, C, N), and a tile is (classes, voxels). A kernel gets each tensor as a tuple of its
pointer, its stride between samples and its stride between classes. `tensors` holds the logits, the
target and the mask in that way, and then the pointer to the table of regions.

A *program* is Triton's word for one block of threads. Each sample has `n_programs` programs, which
take its tiles in turn, so that those that run together read neighbouring memory.

The formulas are those of `torch_.definitions`. Every offset is 64 bits wide, and no address depends
on a label until the label has been clamped.
"""

# Triton reads a kernel's annotations as types for the compiler, so most arguments have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from torchdiet.dice import task

I, P, CE, PP = map(tl.constexpr, (task.I, task.P, task.CE, task.PP))  # noqa: E741
DISTANCE, FOCAL = map(tl.constexpr, (task.DISTANCE, task.FOCAL))


@triton.jit
def _to_working_type(value, work: tl.constexpr):
    """`value` in the working type, unless it is boolean."""
    if value.dtype == tl.int1:
        return value
    else:
        return value.to(work)


@triton.jit
def _zero_unless(keep, value):
    """`value` where `keep` holds, and 0 or False elsewhere."""
    if value.dtype == tl.int1:
        return keep & value
    else:
        return tl.where(keep, value, 0.0)


@triton.jit
def _times(factor, value):
    """`factor * value`, but exactly 0 where `factor` is 0, even if `value` is NaN there."""
    if factor.dtype == tl.int1:
        return _zero_unless(factor, value)
    else:
        return _zero_unless(factor != 0, factor * value)


@triton.jit
def _exp(x):
    """exp(x), in two float32 instructions. `tl.exp` spends three more on results below 1e-38."""
    if x.dtype == tl.float64:
        return tl.exp(x)
    else:
        return tl.exp2(x * 1.4426950408889634)  # log₂e


@triton.jit
def _of_sample(tensor, sample):
    """The pointer to one sample of a tensor, and the stride between its classes."""
    pointer, sample_stride, class_stride = tensor
    return pointer + sample * sample_stride, class_stride


@triton.jit
def _offsets(first, class_stride, step: tl.constexpr, height: tl.constexpr, config: tl.constexpr):
    """The offsets within a sample of the tile that starts at voxel `first`."""
    classes = tl.arange(0, height).to(tl.int64)[:, None]
    voxels = tl.arange(0, config.width).to(tl.int64)
    group: tl.constexpr = config.group
    if group == 2:
        # Limit a thread's loads to two voxels, so that it loads the labels of the same voxels.
        voxels = tl.max_contiguous(tl.multiple_of(voxels, group), group)
    return first * step + (classes * class_stride + voxels[None, :] * step)


@triton.jit
def _extent(first, n_voxels, config: tl.constexpr):
    """Masks of the tile's classes (a column) and voxels (a row) that lie inside the tensor."""
    left = tl.minimum(n_voxels - first, config.width).to(tl.int32)
    classes, voxels = tl.arange(0, config.height)[:, None], tl.arange(0, config.width)[None, :]
    return classes < config.n_classes, voxels < left


@triton.jit
def _read(tensors, sample, first, n_voxels, ignore_index, config: tl.constexpr):
    """Load a tile's logits x, targets g and weights. g is 0 wherever the weight is 0.

    g and the weights are boolean where they can be. The weights are a row, unless they differ by
    class. They are 0 past the last voxel, where x is padding.
    """
    logits, logits_stride = _of_sample(tensors[0], sample)
    target, target_stride = _of_sample(tensors[1], sample)
    mask, mask_stride = _of_sample(tensors[2], sample)
    regions = tensors[3]
    work: tl.constexpr = tl.float64 if config.double else tl.float32
    is_class, is_voxel = _extent(first, n_voxels, config)
    inside = is_class & is_voxel

    offsets = _offsets(first, logits_stride, config.logits_step, config.height, config)
    padding: tl.constexpr = float("-inf") if config.activation == "softmax" else 0.0
    x = tl.load(logits + offsets, inside, other=padding).to(work)

    weight = is_voxel
    if config.class_mask:
        offsets = _offsets(first, mask_stride, config.mask_step, config.height, config)
        weight = _to_working_type(tl.load(mask + offsets, inside, other=0.0), work)
    elif config.masked:
        offsets = _offsets(first, 0, config.mask_step, 1, config)
        weight = _to_working_type(tl.load(mask + offsets, is_voxel, other=0.0), work)

    if config.dense:
        offsets = _offsets(first, target_stride, config.target_step, config.height, config)
        g = tl.load(target + offsets, inside, other=0.0).to(work)
        if config.ignoring:
            weight = _zero_unless(inside & (g != ignore_index), weight)
        g = _zero_unless(weight != 0, g)
    else:
        offsets = _offsets(first, 0, config.target_step, 1, config)
        label = tl.load(target + offsets, is_voxel, other=0.0)
        if label.dtype.is_bf16():
            label = label.to(tl.float32)
        label = label.to(tl.int64)
        if config.ignoring:
            weight = _zero_unless(label != ignore_index, weight)
        label = tl.minimum(tl.maximum(label, 0), config.n_labels - 1).to(tl.int32)
        classes = tl.arange(0, config.height)[:, None]
        if config.regions:
            offsets = label.to(tl.int64) * config.n_classes + classes
            g = tl.load(regions + offsets, inside & (weight != 0), other=0.0) != 0
        elif config.class_mask:
            g = (label == classes) & (weight != 0)
        else:
            g = tl.where(weight != 0, label, -1) == classes
    # The condition on x is always true, and costs no instruction. It makes Triton give g the same
    # layout across threads as x. Otherwise g would be passed through shared memory.
    return x, _zero_unless((x == x) | (x != x), g), weight


@triton.jit
def _sigmoid(x):
    """sigmoid(x), and -log(1 - sigmoid(x))."""
    e = _exp(-tl.abs(x))  # this exponential cannot overflow
    return tl.where(x >= 0, 1.0, e) / (1 + e), tl.maximum(x, 0.0) + tl.log(1 + e)


@triton.jit
def _focal(x, g, config: tl.constexpr):
    """The focal term and its derivative. The compiler drops the one that a kernel does not use."""
    p, softplus = _sigmoid(x)
    entropy = softplus - _times(g, x)
    if g.dtype == tl.int1:  # a hard target needs no second sigmoid
        sign, correct = tl.where(g, -1.0, 1.0), tl.where(g, p, 1 - p)
        minus_log_miss = tl.where(g, softplus, softplus - x)
    else:
        sign = 1 - 2 * g
        correct, minus_log_miss = _sigmoid(-sign * x)
    g = g.to(x.dtype)
    balance = config.balance_of_negatives + config.balance_slope * g
    factor = balance * _exp(-config.gamma * minus_log_miss)
    return factor * entropy, factor * (p - g + config.gamma * (sign * correct * entropy))


@triton.jit
def _activate(x, config: tl.constexpr):
    """p, and a negative log-likelihood. That comes from x, as p may underflow to 0.

    It is -log p for softmax, and -log(1 - p) for sigmoid. With no activation it means nothing.
    """
    p, nll = x, x
    if config.activation == "softmax":
        x -= tl.max(x, 0, keep_dims=True)
        e = _exp(x)
        total = tl.sum(e, 0, keep_dims=True)
        p, nll = e * (1 / total), tl.log(total) - x
    elif config.activation == "sigmoid":
        p, nll = _sigmoid(x)
    return p, nll


@triton.jit
def _sum_groups(terms, config: tl.constexpr):
    """Sum each group of neighbouring voxels that one thread holds."""
    group: tl.constexpr = config.group
    lanes: tl.constexpr = config.width // group
    return tl.sum(tl.reshape(terms, (terms.shape[0], lanes, group)), 2)


@triton.jit
def _save(partial_sums, running_sums, config: tl.constexpr):
    """Sum a program's running sums over the voxels, and store them. They are in the rows' order."""
    classes = tl.arange(0, config.height)
    for row in tl.static_range(config.n_sums):
        # The count is one number, if it is the same for all classes.
        total = tl.sum(running_sums[row], 1).to(tl.float64)
        tl.store(partial_sums + row * config.n_classes + classes, total, classes < config.n_classes)


@triton.jit(do_not_specialize=["n_programs", "ignore_index"])
def forward(
    tensors, n_voxels, n_programs, ignore_index: tl.int64, partial_sums, config: tl.constexpr
):
    """Write each program's sums to its own place in `partial_sums`, (B, n_programs, n_sums, C).

    With no atomic additions, the order in which programs run cannot change a bit of the result.
    """
    program = tl.program_id(0).to(tl.int64)
    sample, tile = program // n_programs, program % n_programs
    work: tl.constexpr = tl.float64 if config.double else tl.float32
    height: tl.constexpr = config.height
    width: tl.constexpr = config.width
    lanes: tl.constexpr = width // config.group
    class_weights: tl.constexpr = config.class_mask or (config.dense and config.ignoring)
    by_class: tl.constexpr = height > 1 and class_weights
    zeros = tl.zeros((height, lanes), work)
    intersection, predicted, actual, nll_sums = zeros, zeros, zeros, zeros
    p_squares, g_squares, distance, focal = zeros, zeros, zeros, zeros
    # With groups of four voxels, the count is summed in groups too, or Triton 3.8 spills registers
    # for sm_90. Doing so in a tile of few classes crashes Triton 3.9's compiler.
    grouped: tl.constexpr = by_class or config.group == 4
    count = zeros if by_class else tl.zeros((1, lanes if grouped else width), work)

    while tile * config.width < n_voxels:
        x, g, weight = _read(tensors, sample, tile * config.width, n_voxels, ignore_index, config)
        weighted_g = g if weight.dtype == tl.int1 else _times(g, weight)
        p, nll = _activate(x, config)
        if config.cross_entropy and config.activation == "softmax":
            nll_sums += _sum_groups(_times(weighted_g, nll), config)
        elif config.cross_entropy:
            nll_sums += _sum_groups(_times(weight, nll - _times(g, x)), config)
        intersection += _sum_groups(_times(weighted_g, p), config)
        predicted += _sum_groups(_times(weight, p), config)
        actual += _sum_groups(weighted_g.to(work), config)
        count += _sum_groups(weight.to(work), config) if grouped else weight.to(work)
        if config.squares:
            p_squares += _sum_groups(_times(weight, p * p), config)
            g_squares += _sum_groups(_times(weighted_g, g.to(work)), config)
        if config.distance:
            distance += _sum_groups(_times(weight, tl.abs(p - g.to(work))), config)
        if config.focal:
            focal += _sum_groups(_times(weight, _focal(x, g, config)[0]), config)
        tile += n_programs

    running_sums = (
        intersection,
        predicted,
        actual,
        nll_sums,
        count,
        p_squares,
        g_squares,
        distance,
        focal,
    )
    _save(partial_sums + program * (config.n_sums * config.n_classes), running_sums, config)


@triton.jit
def _column(grad_sums, row: tl.constexpr, config: tl.constexpr):
    """Load one row of `grad_sums` as a (classes, 1) column."""
    classes = tl.arange(0, config.height)[:, None]
    start = grad_sums + row * config.n_classes
    return tl.load(start + classes, classes < config.n_classes, other=0.0)


@triton.jit(do_not_specialize=["n_programs", "ignore_index"])
def backward(
    tensors, n_voxels, n_programs, ignore_index: tl.int64, grad_sums, gradient, config: tl.constexpr
):
    """Fill `gradient`, which may be `logits` itself, given `grad_sums`, (B, n_sums, C)."""
    program = tl.program_id(0).to(tl.int64)
    sample, tile = program // n_programs, program % n_programs
    out, out_stride = _of_sample(gradient, sample)
    grad_sums += sample * (config.n_sums * config.n_classes)
    d_intersection, d_predicted = _column(grad_sums, I, config), _column(grad_sums, P, config)
    if config.cross_entropy:
        d_nll = _column(grad_sums, CE, config)
    if config.squares:
        d_squares = 2 * _column(grad_sums, PP, config)
    if config.distance:
        d_distance = _column(grad_sums, DISTANCE, config)
    if config.focal:
        d_focal = _column(grad_sums, FOCAL, config)

    while tile * config.width < n_voxels:
        first = tile * config.width
        x, g, weight = _read(tensors, sample, first, n_voxels, ignore_index, config)
        p = _activate(x, config)[0]
        hard_or_soft, last_weight = g.to(p.dtype), weight

        u = d_predicted + _times(g, d_intersection)  # the gradient of p
        if config.squares:
            u += p * d_squares
        if config.distance:
            # At p = g = 0 or 1, p can move only one way, so use the slope on that side.
            tie = (1 - 2 * hard_or_soft).to(tl.int32).to(p.dtype)
            slope = tl.where(p == hard_or_soft, tie, tl.where(p > hard_or_soft, 1.0, -1.0))
            u += slope * d_distance

        if config.activation == "softmax":
            u *= p  # this is the gradient of log p, to which cross-entropy adds directly
            if config.cross_entropy:
                u -= _times(g, d_nll)
            if weight.shape[0] > 1:  # softmax mixes the classes, so apply their weights first
                u = _times(weight, u)
                last_weight = tl.max((weight != 0).to(tl.int32), 0, keep_dims=True) != 0
            u -= p * tl.sum(u, 0, keep_dims=True)
        elif config.activation == "sigmoid":
            u *= p * (1 - p)
            if config.cross_entropy:
                u += (p - hard_or_soft) * d_nll
        u = _times(last_weight, u)
        if config.focal:
            u += _times(weight, _focal(x, g, config)[1] * d_focal)

        is_class, is_voxel = _extent(first, n_voxels, config)
        offsets = _offsets(first, out_stride, config.gradient_step, config.height, config)
        tl.store(out + offsets, u.to(out.dtype.element_ty), is_class & is_voxel)
        tile += n_programs
