"""The cheat sheet's snippets work, and its byte counts are true."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchdiet
from ties import assert_labels_of

PAGE = (Path(__file__).parents[1] / "book" / "cheat_sheet.md").read_text()
SETUP, *SNIPPETS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
ROWS = dict(re.findall(r"^\| (.+) \| (.+) \|$", PAGE, re.MULTILINE))
UNITS = {"bytes": 1, "MiB": 2**20, "GiB": 2**30, "times the logits": 1}


def snippet(word):
    (found,) = [code for code in SNIPPETS if word in code]
    return found


def run(code="", **replaced):
    """The names that exist after the first block and `code`."""
    names = {}
    exec(SETUP, names)
    names |= replaced
    exec(code, names)
    return names


def meta(*shape, **options):
    return torch.empty(shape, device="meta", **options)


@pytest.mark.parametrize("code", SNIPPETS, ids=range(len(SNIPPETS)))
def test_each_snippet_needs_only_the_first_block(code):
    run(code)


def test_the_check_for_a_leak_tells_the_fix_from_the_mistake(capsys):
    run(snippet("history"))
    run(snippet("history").replace(".item()", ""))
    assert capsys.readouterr().out.split() == ["False", "True"]


def test_only_no_grad_stops_the_graph():
    names = run(snippet("no_grad"))
    assert not names["prediction"].requires_grad
    assert names["model"].eval()(names["x"]).requires_grad


def test_a_second_error_frees_a_failed_cell():
    pytest.importorskip("IPython")
    cells = re.findall(r"`(1/0|import gc.*?)`", PAGE)
    script = f"""
import gc, weakref, torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
shell = InteractiveShell.instance(config=Config(HistoryManager={{"enabled": False}}))
seen = []
def fail():
    tensor = torch.ones(8)
    seen.append(weakref.ref(tensor))
    raise MemoryError
shell.user_ns["fail"] = fail
shell.run_cell("fail()")
gc.collect()
assert seen[0]() is not None
for cell in {cells}:
    shell.run_cell(cell)
assert seen[0]() is None
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_checkpointing_keeps_only_the_output_of_a_block():
    block = nn.Sequential(nn.Conv3d(1, 8, 1), nn.Tanh(), nn.Conv3d(8, 8, 1), nn.Tanh())
    names = run(blocks=[block], x=(volume := torch.randn(1, 1, 32, 32, 32)))
    with torchdiet.track_memory("cpu") as step:
        exec(snippet("checkpoint(block"), names)
    assert step.retained_bytes == pytest.approx(8 * volume.nbytes, rel=0.05)


def test_the_sliced_loss_is_exact_and_adds_twice_the_logits():
    logits = torch.randn(1, 10, 64, 32, 32, requires_grad=True)
    labels = torch.randint(10, (1, 64, 32, 32))
    names = run(logits=logits, labels=labels)
    with torchdiet.track_memory("cpu") as step:
        exec(snippet("def sums"), names)
        names["loss"].backward()
    assert step.added_bytes == pytest.approx(2 * logits.nbytes, rel=0.1)
    expected = torchdiet.dice_loss(logits, labels, backend="torch")
    (gradient,) = torch.autograd.grad(expected, logits)
    torch.testing.assert_close(names["loss"], expected)
    torch.testing.assert_close(logits.grad, gradient, rtol=0, atol=1e-4 * gradient.abs().max())


def test_the_batched_dice_scores_each_sample():
    names = run(snippet("dice ="))
    expected = [
        2 * p[g].sum() / (p.sum() + g.sum()) for p, g in zip(names["p"], names["g"], strict=True)
    ]
    torch.testing.assert_close(names["dice"], torch.stack(expected))


def test_gather_saves_its_input_and_indexing_does_not(capsys):
    names = run(snippet("gather"))
    assert int(capsys.readouterr().out) == names["logits"].nbytes
    fix = snippet("gather").splitlines()[-1]
    assert all(tensor.numel() == 2 for tensor in saved_by(lambda: exec(fix, names))[1])


def test_one_class_at_a_time_gives_the_labels_without_the_resampled_logits(capsys):
    names = run(logits=(logits := torch.randn(1, 40, 8, 8, 8)))
    with torchdiet.track_memory("cpu") as step:
        exec(snippet("interpolate"), names)
    whole = F.interpolate(logits, names["size"], mode="trilinear")
    assert_labels_of(names["prediction"][:, 0], whole, within=1e-6)
    assert float(capsys.readouterr().out.split()[0]) * 2**30 == whole.nbytes
    assert step.added_bytes < whole.nbytes / 8


def bytes_per_parameter(*parts):
    model = nn.Linear(256, 256, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(256)).sum().backward()
    optimizer.step()
    held = {"grad": model.weight.grad, **optimizer.state[model.weight]}
    return (model.weight.nbytes + sum(held[part].nbytes for part in parts)) / model.weight.numel()


def network_peak(train):
    labels = meta(1, 512, 512, 64, dtype=torch.long)
    step = {"target": labels, "loss": F.cross_entropy} if train else {"train": False}
    network = torchdiet.UNet3d(1, 2, width=32)
    return torchdiet.estimate(network, meta(1, 1, 512, 512, 64), **step).peak_bytes


def loss_peak(name=None):
    """In multiples of the logits, for one of MONAI's losses or else for cross-entropy."""
    logits = meta(1, 100, 160, 192, 160, requires_grad=True)
    labels = meta(1, 160, 192, 160, dtype=torch.long)
    loss = F.cross_entropy
    if name:
        loss = getattr(pytest.importorskip("monai.losses"), name)(softmax=True, to_onehot_y=True)
        labels = labels[:, None]
    return torchdiet.estimate(loss, logits, labels).added_bytes / logits.nbytes


AMOUNTS = {
    "A value in float32": lambda: torch.float32.itemsize,
    "A value in float16 or bfloat16": lambda: max(torch.half.itemsize, torch.bfloat16.itemsize),
    "A label or an index in int64": lambda: torch.int64.itemsize,
    "A float32 parameter with its gradient": lambda: bytes_per_parameter("grad"),
    "The same, with Adam's state": lambda: bytes_per_parameter("grad", "exp_avg", "exp_avg_sq"),
    "One float32 channel of 128×128×128 voxels": lambda: meta(128, 128, 128).nbytes,
    "One float32 channel of 512×512×64 voxels": lambda: meta(512, 512, 64).nbytes,
    "float32 logits for 100 classes at 160×192×160": lambda: meta(100, 160, 192, 160).nbytes,
    "`one_hot` for those logits, which is int64": lambda: (
        F.one_hot(torch.tensor(0), 100).nbytes * 160 * 192 * 160
    ),
    "float32 logits for 100 classes at 512×512×512": lambda: meta(100, 512, 512, 512).nbytes,
    "Their argmax, as uint8": lambda: meta(512, 512, 512, dtype=torch.uint8).nbytes,
    "The network under `no_grad`": lambda: network_peak(train=False),
    "The network in training": lambda: network_peak(train=True),
    "Cross-entropy, on top of the logits": loss_peak,
    "MONAI's Dice loss, on top of the logits": lambda: loss_peak("DiceLoss"),
    "MONAI's Dice plus cross-entropy, on top of the logits": lambda: loss_peak("DiceCELoss"),
}


@pytest.mark.parametrize("row", [row for row, amount in ROWS.items() if amount[0].isdigit()])
def test_each_amount_is_right_to_its_last_digit(row):
    number, unit = ROWS[row].split(" ", 1)
    assert round(AMOUNTS[row]() / UNITS[unit], len(number.partition(".")[2])) == float(number)


def saved_by(operation):
    """What `operation` returns, and the tensors that it saves for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return operation(), saved


OPERATIONS = {
    "Convolution, `Linear`, a norm, `gather`": [
        nn.Conv3d(2, 2, 1),
        nn.Linear(16, 16),
        nn.GroupNorm(1, 2),
        nn.BatchNorm3d(2),
        nn.InstanceNorm3d(2),
        lambda x: x.gather(0, torch.zeros(1, 1, 1, 1, 1, dtype=torch.long)),
    ],
    "ReLU, `tanh`, `sigmoid`, `softmax`": [torch.relu, torch.tanh, torch.sigmoid, nn.Softmax(1)],
    "Max pooling": [nn.MaxPool3d(2)],
    "Adding, `cat`, `view`": [lambda x: x + x, lambda x: torch.cat([x, x]), lambda x: x.view(-1)],
}


def keeps(operation):
    """The large tensors that it saves, in the table's words."""
    x = torch.randn(1, 2, 16, 16, 16, requires_grad=True)
    y, saved = saved_by(lambda: operation(x))

    def describe(tensor):
        if tensor.dtype == torch.int64 and tensor.shape == y.shape:
            return "an int64 index for each output value"
        return {x.data_ptr(): "Its input", y.data_ptr(): "Its output"}[tensor.data_ptr()]

    return ", and ".join(describe(tensor) for tensor in saved if tensor.numel() > 256) or "Nothing"


@pytest.mark.parametrize("row", OPERATIONS)
def test_each_operation_keeps_what_the_table_says(row):
    assert {keeps(operation) for operation in OPERATIONS[row]} == {ROWS[row]}
