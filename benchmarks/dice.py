"""The time and memory of the Dice loss, against MONAI, nnU-Net and `torch.compile`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.baselines import Loss, plain
from benchmarks.forms import FORMS, on_the_torch_back_end
from benchmarks.processes import added_by_rss, in_fresh_process, resident_bytes, timing_rows
from benchmarks.report import Row, cell
from torchdiet import DiceLoss, compare_times, dice_loss, track_memory
from torchdiet.compat import monai, nnunet
from torchdiet.display.units import format_shape
from torchdiet.lab import brain
from torchdiet.lab.reference import dice_errors


def _step(loss: Loss, logits: Tensor, labels: Tensor) -> object:
    return torch.autograd.grad(loss(logits, labels), logits)


def _peers() -> dict[str, Loss]:
    from monai.losses import DiceLoss as MonaiDiceLoss
    from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss

    minus_dice = MemoryEfficientSoftDiceLoss(lambda x: x.softmax(1), smooth=1e-5, ddp=False)
    return {
        "MONAI": MonaiDiceLoss(softmax=True, to_onehot_y=True),
        "nnU-Net": lambda logits, labels: 1 + minus_dice(logits, labels),
    }


def _ours() -> dict[str, Loss]:
    return {"torchdiet": dice_loss, "torchdiet, torch back end": DiceLoss(backend="torch")}


def _compiled() -> dict[str, Loss]:
    eager = _peers() | {"plain formula": plain}
    return {f"{name}, compiled": torch.compile(loss) for name, loss in eager.items()}


def _steps() -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    logits = torch.randn(1, 40, 160, 192, 160, requires_grad=True)
    labels = torch.randint(40, (1, 1, 160, 192, 160))
    losses = _ours() | _peers() | _compiled()
    for name, loss in losses.items():  # a comparison is fair only between equal answers
        torch.testing.assert_close(loss(logits, labels), dice_loss(logits, labels), msg=name)

    steps = {name: functools.partial(_step, loss, logits, labels) for name, loss in losses.items()}
    data = logits.detach()
    return steps | {"floor: two reads and a write": lambda: (data.sum(), data * 2)}


def speed() -> list[Row]:
    """Forward + backward at 1×40×160×192×160."""
    return timing_rows(_steps, repeats=7, warmup=3)


def _small_steps(shape: tuple[int, ...]) -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    logits = torch.randn(shape, requires_grad=True)
    labels = torch.randint(shape[1], (shape[0], 1, *shape[2:]))
    return {
        f"{name}, {format_shape(shape)}": functools.partial(_step, loss, logits, labels)
        for name, loss in [("torchdiet", DiceLoss()), ("MONAI", _peers()["MONAI"])]
    }


def small() -> list[Row]:
    """Forward + backward at 8×2×256×256 and 2×3×128×128×128."""
    shapes = [(8, 2, 256, 256), (2, 3, 128, 128, 128)]
    tables = [timing_rows(_small_steps, shape, repeats=61, warmup=3) for shape in shapes]
    return [row for rows in tables for row in rows]


def _contenders(name: str, warm: bool) -> dict[str, Callable[[], object]]:
    """A step of one form by us and by its peer. The warm comparison has two more contenders."""
    torch.manual_seed(0)
    ours, make_inputs, shape, make_peer = FORMS[name]
    logits, inputs = torch.randn(shape, requires_grad=True), make_inputs(shape)

    def step(loss: Callable[..., Tensor]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(loss(logits, *inputs), logits)

    peer = make_peer()
    # With soft labels, MONAI's float32 sums are off by about 1e-4 at this size.
    values = ours(logits, *inputs), peer(logits, *inputs)
    torch.testing.assert_close(*values, rtol=1e-3, atol=0, msg=name)
    steps = {"ours": step(ours), "peer": step(peer)}
    if warm:
        steps["torch"] = on_the_torch_back_end()(step(ours))
        steps["compiled"] = step(torch.compile(peer))
    return steps


def _times_and_bytes(name: str, warm: bool) -> tuple[dict[str, Any], int]:
    steps = _contenders(name, warm)
    times = dict(compare_times(steps, repeats=15 if warm else 5, warmup=2, device="cpu"))
    return times, added_by_rss(steps["ours"])


def against_peers() -> list[Row]:
    """Forward + backward of each drop-in's form, beside the loss that it replaces."""
    rows = []
    for name, form in FORMS.items():
        if form.peer is None:
            continue
        warm, _ = in_fresh_process(_times_and_bytes, name, True, warm=True)
        default, added = in_fresh_process(_times_and_bytes, name, False)
        ours = warm["ours"]
        rows.append(
            {
                "Peer, form and logits": f"{name}, {format_shape(form.shape)}",
                "Our kernel": cell(ours.median, "seconds", ours.spread),
                "Peer": cell(warm["peer"].median / ours.median, "ratio"),
                "Peer, compiled": cell(warm["compiled"].median / ours.median, "ratio"),
                "Our torch back end": cell(warm["torch"].median / ours.median, "ratio"),
                "Peer, default allocator": cell(
                    default["peer"].median / default["ours"].median, "ratio"
                ),
                "Extra RSS": cell(max(0, added - 4 * math.prod(form.shape)), "bytes"),
            }
        )
    return rows


def _forms() -> list[Row]:
    losses = {
        "dice_loss": DiceLoss(lambda_ce=1.0),
        "compat.monai.DiceCELoss": monai.DiceCELoss(softmax=True, to_onehot_y=True),
        "compat.nnunet.DC_and_CE_loss": nnunet.DC_and_CE_loss({}, {}, ignore_label=40),
    }
    torch.manual_seed(0)
    source, labels = torch.randn(1, 40, 160, 192, 160), torch.randint(40, (1, 1, 160, 192, 160))
    rows = {name: {"": name} for name in losses}
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        layouts = (torch.contiguous_format, torch.channels_last_3d)
        forms = [source.to(dtype, memory_format=m).detach().requires_grad_() for m in layouts]
        for name, loss in losses.items():
            _step(loss, forms[0][..., :4, :4, :4].contiguous(), labels[..., :4, :4, :4])
            added = max(added_by_rss(functools.partial(_step, loss, x, labels)) for x in forms)
            rows[name][str(dtype).removeprefix("torch.")] = cell(added - forms[0].nbytes, "bytes")
    return list(rows.values())


def forms() -> list[Row]:
    """Memory by RSS in every type and layout, through the drop-ins too."""
    return in_fresh_process(_forms)


def _memory_of(name: str) -> Row:
    # Import no more than this loss needs, so that the code which it loads is counted.
    loss = _ours().get(name) or _peers().get(name) or _compiled()[name]
    subject = brain()
    if "phantom" in subject.credit:
        raise SystemExit("this benchmark needs the real brain; install Debian's mricron-data")
    torch.manual_seed(0)
    labels = subject.labels[None, None]
    logits = torch.randn(1, subject.n_classes, *subject.labels.shape, requires_grad=True)

    before_loading = resident_bytes()
    if name.endswith("compiled"):  # compiled code serves one shape, so use the real one
        _step(loss, logits, labels)
    else:
        _step(loss, torch.randn(1, 3, 4, 4, 4, requires_grad=True), labels[..., :4, :4, :4])
    loaded = resident_bytes() - before_loading
    by_rss = added_by_rss(lambda: loss(logits, labels).backward())

    logits.grad = None
    with track_memory("cpu") as run:
        value = loss(logits, labels)
        value.backward()
    errors = dice_errors(logits, labels[:, 0], value, logits.grad)
    return {
        "": name,
        "Peak, in logits": cell(run.added_bytes / logits.nbytes, "ratio"),
        "Beyond the gradient, by allocator": cell(run.added_bytes - logits.nbytes, "bytes"),
        "Beyond the gradient, by RSS": cell(by_rss - logits.nbytes, "bytes"),
        "Code loaded once": cell(loaded, "bytes"),
        "Value error": cell(errors["value"], "error"),
        "Gradient error": cell(errors["gradient"], "error"),
    }


def memory() -> list[Row]:
    """Forward + backward on the 117-class brain, at 1×117×160×192×160."""
    return [in_fresh_process(_memory_of, name) for name in _ours() | _peers() | _compiled()]
