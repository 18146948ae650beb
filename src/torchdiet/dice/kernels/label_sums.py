"""The algebra of softmax with labels, which needs no one-hot target, even for one tile.

In forward, a kernel computes only the rows I, P, G, CE and PP. The other rows follow from those.

In backward, write dI, dP, dPP and dCE for the gradients of the sums, and d = dP + 2·dPP·p. At a
voxel with label y, the gradient of the probability of class c is u[c] = d[c] + [c = y]·dI[y].
Softmax turns that into p[c]·(u[c] - Σp·u), and cross-entropy adds dCE[y]·(p[c] - [c = y]). So

    gradient[c] = p[c]·(d[c] + shift) + [c = y]·at_label
    at_label = p[y]·dI[y] - dCE[y]
    shift = -at_label - Σp·d
"""

from torch import Tensor

from torchdiet.dice.task import COUNT, DISTANCE, GG, G, I, P, Task


def complete(task: Task, sums: Tensor) -> None:
    """Fill the rows COUNT, GG and DISTANCE of the (9, B, C) sums from the rows I, P and G."""
    sums[COUNT] = sums[G].sum(1, keepdim=True)
    if task.squares:
        sums[GG] = sums[G]
    if task.distance:
        sums[DISTANCE] = sums[P] + sums[G] - 2 * sums[I]


def complete_backward(task: Task, grad_sums: Tensor) -> Tensor:
    """The backward of `complete`: add the gradient of the row DISTANCE to the rows P and I."""
    if task.distance:
        grad_sums = grad_sums.clone()
        grad_sums[P] += grad_sums[DISTANCE]
        grad_sums[I] -= 2 * grad_sums[DISTANCE]
    return grad_sums
