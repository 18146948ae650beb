"""The sums of `DiceHead` for any back end, by computing the logits one chunk at a time.

Each chunk's logits are one matrix product. Forward passes them to the back end's kernel and drops
them. Backward computes them again, lets the kernel overwrite them with their gradient, and applies
the product's backward. So the memory depends on the chunk, and not on the number of classes.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchdiet.dice.kernels.protocol import Backend, Head
from torchdiet.dice.task import Task, working_type
from torchdiet.dice.tiling import Box, all_classes, head_boxes


def chunks_of_logits(head: Head, copies: int = 1) -> Iterator[tuple[Box, Tensor, Tensor]]:
    """Yield a box, its (b, F, n) features, and its (b, C, ...) logits in reused memory.

    The boxes leave room for the caller to hold `copies` tensors the size of a box's logits.
    """
    dtype = working_type(head.features, head.weight)
    weight, bias = head.weight.to(dtype), head.bias.to(dtype)
    scratch = head.features.new_empty((0,), dtype=dtype)
    for box in head_boxes(head.features, len(weight), copies):
        part = head.features[all_classes(box)]
        x = part.reshape(*part.shape[:2], -1).to(dtype)
        # The first box is the largest, so only the first resize allocates.
        logits = scratch.resize_(len(x), len(weight), x.shape[2])
        # With `out=`, autocast leaves the product in the type that was asked for.
        torch.baddbmm(bias[:, None], weight.expand(len(x), -1, -1), x, out=logits)
        yield box, x, logits.view(len(x), len(weight), *part.shape[2:])


class ChunkedHeadBackend(Backend):
    """A base class that builds the two methods for the head from `forward` and `backward`."""

    def logit_copies(self, head: Head, task: Task) -> int:
        """How many tensors the size of a chunk's logits are alive while a kernel runs on them.

        These are rough counts for the torch back end, and include the logits themselves.
        """
        return 3 if task.is_softmax_of_labels(head.features) else 5

    def head_forward(self, head: Head, task: Task, sums: Tensor) -> None:
        for box, _, logits in chunks_of_logits(head, self.logit_copies(head, task)):
            self.forward(logits, task.within(box, head.features), sums[:, box[0]])

    def head_backward(self, head: Head, task: Task, grad_sums: Tensor, grads: Head) -> None:
        features, weight, bias = head
        weight_total, bias_total = (grad_sums.new_zeros(x.shape) for x in (weight, bias))
        transposed = weight.T.to(working_type(features, weight))
        scratch = transposed.new_empty((0,))
        for box, x, logits in chunks_of_logits(head, self.logit_copies(head, task)):
            part, spare = task.within(box, features), scratch.resize_(x.shape)
            self.backward(logits, part, grad_sums[:, box[0]], logits)
            gradient = logits.view(len(x), len(weight), -1)
            if (unused := part.unused(features)) is not None:
                # The gradient is 0 at these voxels, but 0 times a NaN feature would be NaN.
                x = spare.copy_(x).masked_fill_(unused.reshape(len(x), 1, -1), 0)
            by_sample = torch.bmm(gradient, x.mT, out=x.new_empty((len(x), *weight.shape)))
            weight_total += by_sample.sum(0)
            bias_total += gradient.sum((0, 2))
            grad_x = torch.bmm(transposed.expand(len(x), -1, -1), gradient, out=spare)
            destination = grads.features[all_classes(box)]
            destination.copy_(grad_x.view(destination.shape))
        grads.weight.copy_(weight_total)
        grads.bias.copy_(bias_total)
