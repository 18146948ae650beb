"""`torchdiet memory`."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import MiB
from torchdiet.cli import main

TRAINING = """
def main():
    net = torch.nn.Linear(512, 512)
    adam = torch.optim.Adam(net.parameters())
    data = torch.ones(2048, 512)
    for _ in range({steps}):
        y = net(data).tanh()
        loss = y.exp().sum()
        loss.backward()
        adam.step()
        adam.zero_grad()
        print("one step")
main()
"""


def codes(run):
    return [row["line"] and row["line"]["code"] for row in run["report"]["lines"]]


def chapters(run):
    return [remedy["chapter"] for remedy in run["report"]["remedies"]]


@pytest.mark.parametrize("steps", [2, 10**9])
def test_the_peak_of_a_script(memory, steps):
    run = memory(TRAINING.format(steps=steps))
    report = run["report"]
    assert (run["exit_code"], run["stopped"], run["out_of_memory"]) == (0, steps > 2, None)
    assert run["stderr"].count("one step") == min(steps, 14)
    assert sum(row["nbytes"] for row in report["lines"]) == report["peak_bytes"]
    assert sum(report["parts"].values()) == report["peak_bytes"]
    assert codes(run)[0] == "loss = y.exp().sum()"
    by_code = dict(zip(codes(run), report["lines"], strict=True))
    assert by_code["data = torch.ones(2048, 512)"]["parts"] == {"other tensors": 4 * MiB}
    assert by_code["net = torch.nn.Linear(512, 512)"]["parts"] == {"parameters": 513 * 512 * 4}
    assert by_code["adam.step()"]["parts"] == {"optimizer state": 2 * 513 * 512 * 4 + 8}
    sizes = [remedy["nbytes"] for remedy in report["remedies"]]
    assert (sizes, chapters(run)[0]) == (sorted(sizes, reverse=True), 3)


def test_the_text_and_the_figure(memory, tmp_path):
    figure = tmp_path / "peak.svg"
    text = memory(TRAINING.format(steps=3), "--plot", str(figure), as_text=True)
    assert "y = net(data).tanh()" in text
    assert "y = net(data).tanh()" in figure.read_text()
    assert "chapter 3: For the activations" in text.partition("Remedies")[2]


OUT_OF_MEMORY = """
import torchdiet
device = sys.argv[1]
with torchdiet.track_memory(device) as before:
    pass
with torchdiet.memory_limit(before.peak_bytes + {room} * 2**20, device):
    w = torch.ones(2**23, device=device, requires_grad=True)
    a = w.exp()
    b = a.exp()
    b.sum().backward()
"""


@pytest.mark.parametrize(("room", "in_backward"), [(90, False), (120, True)])
def test_running_out_of_memory(memory, device, room, in_backward):
    body = OUT_OF_MEMORY.format(room=room)
    run = memory(body, "--device", str(device), arguments=[str(device)])
    failure = run["out_of_memory"]
    assert (run["exit_code"], failure["in_backward"]) == (1, in_backward)
    assert (failure["line"]["code"], failure["request"][:2]) == ("b = a.exp()", "32")
    large = [row for row in run["report"]["lines"] if row["line"] and row["nbytes"] >= MiB]
    assert [row["nbytes"] for row in large] == [32 * MiB] * (2 + in_backward)


@pytest.mark.parametrize("request_", ["torch.empty(2**60, dtype=torch.uint8)", "bytearray(2**60)"])
def test_a_request_that_the_machine_refuses(memory, request_):
    run = memory(f"kept = torch.ones(2**20)\n{request_}")
    assert (run["exit_code"], run["out_of_memory"]["line"]["code"]) == (1, request_)
    assert codes(run)[0] == "kept = torch.ones(2**20)"


def test_an_error_that_the_script_survives_is_not_reported(memory):
    run = memory("""
        try:
            torch.empty(2**60, dtype=torch.uint8)
        except RuntimeError:
            raise ValueError from None
    """)
    assert (run["exit_code"], run["out_of_memory"]) == (3, None)


def test_an_error_that_is_raised_from_the_refusal(memory):
    run = memory("""
        try:
            torch.empty(2**60, dtype=torch.uint8)
        except RuntimeError as error:
            raise ValueError from error
    """)
    assert (run["exit_code"], run["out_of_memory"]["line"]["code"][:11]) == (1, "torch.empty")


def test_a_script_with_a_profiler_of_its_own_gets_no_figures(script):
    body = "with torch.profiler.profile():\n    x.exp()\ntorch.ones(2**20)"
    command = [sys.executable, "-m", "torchdiet", "memory", "--device", "cpu", script(body)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in (2, 3)
    assert done.stdout.startswith("No verdict: the script uses PyTorch's profiler too")


def test_a_leak_fills_a_limited_device(memory):
    run = memory(
        """
        while True:
            history.append(torch.empty(2**26))
            optimizer.step()
        """,
        *["--limit", "2GiB"],
    )
    assert (run["exit_code"], chapters(run)[0]) == (1, 4)


def test_a_peak_in_validation(memory):
    body = """
        net = torch.nn.Conv1d(8, 8, 1)
        while True:
            for _ in range(20):
                net(x.T).sum().backward()
                optimizer.step()
            with torch.no_grad():
                for _ in range(3):
                    y = net(torch.ones(1, 1, 1).expand(1, 8, 2**18)).exp()
    """
    assert "No validation was measured" in memory(body, as_text=True)
    run = memory(body, "--time-limit", "600")
    assert codes(run)[0].startswith("y = net(")


def test_bad_requests(script, memory, capfd):
    for arguments, message in [
        (["--plot", "peak.txt"], "must end in .png"),
        (["--plot", "nowhere/peak.png"], "there is no folder"),
        (["--limit", "plenty"], "cannot read 'plenty'"),
    ]:
        assert main(["memory", *arguments, script("")]) == 2
        assert message in capfd.readouterr().err


def from_chapter(number, *names):
    """The source of some of a chapter's functions and classes."""
    source = next(Path(__file__).parents[2].glob(f"notebooks/0{number}_*.py")).read_text("utf-8")
    nodes = [node for node in ast.parse(source).body if getattr(node, "name", None) in names]
    parts = [ast.get_source_segment(source, node) for node in nodes]
    return "\n".join(["from torch import nn", "import torch.nn.functional as F", *parts, ""])


# For each chapter: the thread's code, a call of it, the line to blame, and the first remedy.
THREADS = {
    1: (
        ["one_hot_like", "posted_loss"],
        "logits = torch.randn(1, 40, 32, 32, 32, requires_grad=True)\n"
        "posted_loss(logits, torch.randint(40, (1, 32, 32, 32))).backward()",
        ("intersection = (probas[b, :]", "total = (probas[b, :]"),  # the gradient of the indexing
        1,
    ),
    2: (
        ["PostedDice", "posted_dice"],
        "backward_calls, p = [], torch.rand(64, 1, 64, 64, requires_grad=True)\n"
        "g = torch.ones(64, 1, 64, 64)\nposted_dice(p, g).backward()",
        ("for sample, mask in", "self.inter ="),  # the gradients of the loop's samples
        6,
    ),
    3: (
        ["double_conv", "Up", "UNet"],
        "UNet(8)(torch.randn(1, 1, 64, 64, 32))",
        "return self.block(torch.cat([skip, x], dim=1))",
        3,
    ),
    4: (
        ["loss_of", "Model"],
        "net, x = Model(), torch.randn(1, 16, 24, 24, 24)\n"
        "for _ in range(20):\n    history.append(loss_of(net, x, 0))",
        "return self.rest(torch.cat([self.first(x), x], dim=1))",
        4,
    ),
    5: (
        ["gather_scatter"],
        "x = torch.randn(10, 3, 64, 32, requires_grad=True)\n"
        "gather_scatter(x, *torch.randperm(64 * 32)[:20].view(2, 2, 5), steps=12)",
        "x = flat.scatter(2, write",
        5,
    ),
}


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
@pytest.mark.parametrize("number", THREADS)
def test_the_top_line_of_each_thread(memory, number):
    names, call, blamed, chapter = THREADS[number]
    run = memory(from_chapter(number, *names) + call)
    assert codes(run)[0].startswith(blamed)
    assert chapters(run)[0] == chapter


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("used", ["cpu", "cuda"])
def test_auto_follows_the_device_that_the_script_uses(script, used):
    body = f"""
        assert not torch.cuda.is_initialized()
        model, x = model.to("{used}"), torch.ones(2**16, 8, device="{used}")
        while True:
            model(x).exp().sum().backward()
            optimizer.step()
    """
    command = [sys.executable, "-m", "torchdiet", "memory", "--json", script(body)]
    report = json.loads(subprocess.check_output(command))["report"]
    assert report["device"].startswith(used)
    assert report["lines"][0]["line"]["code"] == "model(x).exp().sum().backward()"
    assert report["parts"]["parameters"] > 0


def test_the_guide_quotes_the_report_of_its_script(tmp_path, monkeypatch, capfd):
    page = (Path(__file__).parents[2] / "book" / "peak.md").read_text()
    source, quoted = re.search(r"```py\n(.*?)```.*?```text\n(.*?)```", page, re.DOTALL).groups()
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(source)
    assert main(["memory", "--device", "cpu", "--limit", "150MiB", "train.py"]) == 1
    assert set(quoted.splitlines()) <= set(capfd.readouterr().out.splitlines())
