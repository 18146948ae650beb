"""The remedies that fit the tensors which are alive at one moment."""

import collections
import linecache
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchdiet.measure import timeline as kinds
from torchdiet.measure.peak_lines import MemoryLines
from torchdiet.measure.timeline import Block

_WORTH_NAMING = 1 / 20  # the share of the memory from which a remedy is listed; a round guess
_COPIES_ITS_INPUT = re.compile(r"(\w+_)?scatter(_add|_reduce)?|index_(put|copy|add|fill)")
_MENTIONS_DICE = re.compile(r"dice|one_?hot", re.IGNORECASE)


@dataclass(frozen=True)
class Remedy:
    """Advice, with the bytes that it applies to and the chapter that explains it."""

    nbytes: int
    advice: str
    chapter: int


def _size(blocks: Iterable[Block]) -> int:
    return sum(block.nbytes for block in blocks)


def _kept_from_earlier_steps(blocks: list[Block], event: int, ends: Sequence[int]) -> list[Block]:
    """What comes from a line and an operator whose tensors outlive the step after their own."""
    earlier = [end for end in ends if end < event][:-1]
    old = [block for block in blocks if earlier and earlier[0] < block.born <= earlier[-1]]
    counts = collections.Counter((block.line, block.name) for block in old)
    return [block for block in blocks if counts[block.line, block.name] > 1]


def _copies_in_a_loop(blocks: list[Block]) -> list[Block]:
    copies = [block for block in blocks if _COPIES_ITS_INPUT.fullmatch(block.name)]
    counts = collections.Counter(block.line for block in copies)
    return [block for block in copies if counts[block.line] > 2]


def _of_a_dice_loss(blocks: list[Block]) -> list[Block]:
    """What has the size of the probabilities, or of int64 one-hot labels, after the network."""
    end = max((block.born for block in blocks if block.name.startswith("conv")), default=0)
    later = [block for block in blocks if block.born > end]
    if not (outputs := [block for block in later if block.name in ("softmax", "sigmoid")]):
        return []
    largest = max(outputs, key=lambda block: block.nbytes)
    source = "".join(linecache.getlines(largest.line.file)) if largest.line else ""
    sizes = (largest.nbytes, 2 * largest.nbytes) if _MENTIONS_DICE.search(source) else ()
    found = sorted((block for block in later if block.nbytes in sizes), key=lambda b: b.born)
    return found if end else found[1:]  # with no network, the first of them is the logits


def remedies_for(
    alive: list[Block], lines: MemoryLines, step_ends: Sequence[int], event: int, trains: bool
) -> list[Remedy]:
    """The remedies for the memory at one moment, largest first.

    Args:
        alive: The blocks that are alive then.
        lines: The same memory by line and kind, with the tensors that are older than the timeline.
        step_ends: The last event of each step.
        event: The moment, as an event of the timeline.
        trains: Whether the moment is known to be part of a training step.
    """
    parts = collections.Counter(lines.parts)
    of_model = kinds.PARAMETERS, kinds.OPTIMIZER_STATE
    blocks = [block for block in alive if block.kind not in of_model]

    def take(chosen: list[Block]) -> int:
        """Charge blocks to one remedy, so that no later one counts them."""
        taken = set(map(id, chosen))
        blocks[:] = [block for block in blocks if id(block) not in taken]
        for block in chosen:
            parts[block.kind or kinds.OTHER] -= block.nbytes
        return _size(chosen)

    copies = take(_copies_in_a_loop(blocks))
    kept = take(_kept_from_earlier_steps(blocks, event, step_ends))
    dice = take(_of_a_dice_loss(blocks))
    # The gradients of parameters take no more than the parameters. The rest are of activations.
    of_parameters = min(parts[kinds.GRADIENTS], parts[kinds.PARAMETERS])
    activations = parts[kinds.ACTIVATIONS] + parts[kinds.GRADIENTS] - of_parameters
    of_convolutions = _size(block for block in blocks if block.name.startswith("conv"))
    convolved = activations if of_convolutions > _WORTH_NAMING * activations else 0

    found = [
        Remedy(
            kept,
            "Tensors from earlier steps are still alive. `torchdiet leaks` names the variable that "
            "keeps them.",
            4,
        ),
        Remedy(
            copies,
            "A loop keeps a whole copy of a tensor for each small change. Use `torch.no_grad()`, "
            "in-place indexing or `torchdiet.edit`.",
            5,
        ),
        Remedy(
            dice,
            "The loss holds tensors of the size of the logits. `torchdiet.dice_loss` adds only "
            "one, the gradient.",
            1,
        ),
        Remedy(
            activations,
            "For the activations, use a smaller batch, or checkpoint each block of the network."
            + ("" if trains else " Where no backward follows, make sure that gradients are off."),
            3,
        ),
        Remedy(
            convolved,
            "If that is not enough, use half precision or patches, or run the convolutions a few "
            "slices at a time with `torchdiet.slabwise`.",
            6,
        ),
        Remedy(
            0 if trains else convolved,
            "To predict the labels of a whole scan, use a sliding window: `torchdiet.predict`.",
            8,
        ),
        Remedy(
            parts[kinds.OPTIMIZER_STATE],
            "Use an optimizer with less state, such as SGD or Adafactor, or freeze some layers.",
            6,
        ),
        Remedy(
            parts[kinds.PARAMETERS] + of_parameters,
            "For the parameters and their gradients, use half precision or a narrower network.",
            6,
        ),
        Remedy(
            parts[kinds.WORKSPACE],
            "An operation borrows workspace. For an optimizer, try `fused=True`. For a "
            "convolution, try the channels-last layout or a smaller input.",
            0,
        ),
        Remedy(
            parts[kinds.OTHER],
            "Data and other tensors are on the device. Load a batch or a patch at a time, and "
            "delete what you no longer need.",
            6,
        ),
    ]
    large = [remedy for remedy in found if remedy.nbytes > _WORTH_NAMING * lines.nbytes]
    return sorted(large, key=lambda remedy: -remedy.nbytes)
