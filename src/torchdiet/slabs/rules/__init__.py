"""How each kind of operation is computed in slabs.

Each module holds a `Rule`, and beside it the torch functions that are lowered to that rule.

    slicewise.py                the model's own call on each slab, which the next two use
    elementwise.py              activations, arithmetic, comparisons and casts
    along_axes.py               softmax, `cat`, `argmax`, linear layers and the like
    dropout.py                  a mask of bits, applied element by element
    sums.py                     a sum or a mean over the whole volume, as a `Reduction`
    views.py                    crops, permutations and changes of shape
    convolution.py              convolution, with `cpu_convolution.py` for the CPU's workspace
    transposed_convolution.py   transposed convolution
    pooling.py                  maximum and average pooling, the shortest example to start from
    padding.py                  `pad`
    interpolation.py            `interpolate`
    norms.py                    batch, group and instance norm, with a `Reduction` in `moments.py`
    slab_sums.py                a loss as the sum of its slabs' sums, which the next two use
    dice.py                     the sums of the Dice losses and of `DiceHead`
    cross_entropy.py            `cross_entropy` and `nll_loss`

`lowering.py` and `sliding_window.py` are what they share.

A function that can be written in terms of these needs no rule: see `trace/decompositions.py`. To
add a rule:

1. Subclass `slabs.protocols.Rule`. Say which input slices a slab reaches, compute the slab with
   ordinary torch operations, bound the bytes that it takes, and set `passes` and `launches`.
2. Below it, write a function with the torch function's own parameters that makes the node. Decorate
   it with `@lowers_spatial(...)` or `@lowers(...)`, and import a new module here.
3. Add a layer to `tests/slabs/test_rules.py`, which checks the reach and the bounds.
"""

from torchdiet.slabs.rules import (  # noqa: F401  (importing a module registers its functions)
    along_axes,
    convolution,
    cross_entropy,
    dice,
    dropout,
    elementwise,
    interpolation,
    norms,
    padding,
    pooling,
    transposed_convolution,
    views,
)
