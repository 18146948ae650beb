"""`MemoryRun.lines`."""

import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import MiB, run_python
from torchdiet import track_memory
from torchdiet.measure import shared_profiler


def large(run):
    """The parts of each line that has 1 MiB or more, in whole MiB."""
    return {
        row.line.code: {kind: n // MiB for kind, n in row.parts.items() if n >= MiB}
        for row in run.lines
        if row.line and row.nbytes >= MiB
    }


def exp_twice(x):
    return x.exp().exp()


def test_backward_is_charged_to_the_forward_line(device):
    x = torch.ones(4, MiB, device=device, requires_grad=True)
    with track_memory(device) as run:
        y = x.exp()
        first = y[0]
        first.sum().backward()
    assert large(run) == {
        "y = x.exp()": {"activations": 16, "gradients": 16},
        "first = y[0]": {"gradients": 16},
    }
    assert sum(row.nbytes for row in run.lines) == run.lines.nbytes == run.peak_bytes
    assert run.lines[-1].line is None


def test_the_rest_of_a_line_after_a_call_is_its_own(device):
    x = torch.ones(4 * MiB, device=device, requires_grad=True)
    with track_memory(device) as run:
        _ = exp_twice(x).sin()
    assert large(run) == {
        "return x.exp().exp()": {"activations": 32},
        "_ = exp_twice(x).sin()": {"activations": 16},
    }


def test_recomputed_tensors_are_activations(device):
    x = torch.ones(4 * MiB, device=device, requires_grad=True)
    with track_memory(device) as run:
        checkpoint(exp_twice, x, use_reentrant=False).sum().backward()
    assert large(run) == {"return x.exp().exp()": {"activations": 32, "gradients": 16}}


@pytest.mark.parametrize("warm", [False, True])
def test_the_kinds_of_a_training_step(device, warm):
    with track_memory(device) as before:
        pass
    weight = nn.Parameter(torch.ones(4 * MiB, device=device))
    adam = torch.optim.Adam([weight], foreach=True)

    def step():
        adam.zero_grad()
        weight.sum().backward()
        adam.step()

    if warm:
        step()
    with track_memory(device) as run:
        step()
    added = {
        kind: round((n - before.lines.parts[kind]) / MiB) for kind, n in run.lines.parts.items()
    }
    expected = {"parameters": 16, "gradients": 16, "optimizer state": 32, "workspace": 16}
    assert added == expected | {"activations": 0, "other tensors": 0}


def test_what_lives_inside_one_operator_is_workspace():
    x = torch.rand(1024, 1024)
    with track_memory("cpu") as run:
        x.logsumexp((0, 1))
    assert large(run) == {"x.logsumexp((0, 1))": {"workspace": 4}}


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5000)), min_size=1, max_size=12))
def test_lines_and_kinds_add_up_to_the_peak(changes):
    slots = [nn.Parameter(torch.ones(1000)), torch.ones(2000), None]
    with track_memory("cpu") as run:
        for slot, size in changes:
            slots[slot] = torch.ones(size, requires_grad=True).exp()
    assert sum(row.nbytes for row in run.lines) == sum(run.lines.parts.values()) == run.peak_bytes
    assert all(sum(row.parts.values()) == row.nbytes > 0 for row in run.lines)


def test_reading_in_parts_changes_nothing(monkeypatch, device):
    def measure():
        x = torch.ones(1024, device=device, requires_grad=True)
        with track_memory(device) as run, torch.profiler.record_function("a range of the user's"):
            for _ in range(5):
                x = x.exp()
            x.sum().backward()
        return [(b.name, b.nbytes, b.born, b.freed, b.line, b.kind) for b in run.timeline.blocks]

    monkeypatch.setattr(shared_profiler, "_SECONDS_BETWEEN_READS", 1e9)
    whole = measure()
    monkeypatch.setattr(shared_profiler, "_SECONDS_BETWEEN_READS", 0)
    assert measure() == whole


def test_the_profiler_never_stops_inside_an_operator():
    seen = []

    def note(x=None):
        seen.append(shared_profiler._may_be_inside_an_operator())
        return x

    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: note(x + 1))
        backward = staticmethod(lambda ctx, gradient: note(gradient))

    class WithSetup(Custom):
        forward = staticmethod(lambda x: note(x + 1))
        setup_context = staticmethod(lambda ctx, inputs, output: note())

    x = torch.ones((), requires_grad=True)
    Custom.apply(x).backward()
    WithSetup.apply(x)
    with torch.autograd.graph.saved_tensors_hooks(note, note):
        x.sin()
    note()
    assert seen == [True] * 5 + [False]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak RSS in KiB")
def test_a_long_loop_needs_little_memory():
    added = run_python("""
        import resource, torch, torchdiet
        from torchdiet.measure import shared_profiler
        shared_profiler._SECONDS_BETWEEN_READS = 0.02
        x = torch.ones(4)
        with torchdiet.track_memory("cpu"):
            pass
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with torchdiet.track_memory("cpu"):
            for _ in range(60_000):
                x = x + x
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """)
    assert int(added) / 60_000 < 1.5  # KiB for each operator


def test_a_compiled_model_stays_compiled():
    graphs = []
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    with track_memory("cpu") as run:
        for _ in range(2):
            compiled(torch.ones(1, 8).expand(2**16, 8))
    assert len(graphs) == 1
    assert run.lines[0].line.code.startswith("compiled(")


def test_a_debugger_is_left_alone():
    def debugger(*_):
        return None

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        with track_memory("cpu") as run:
            torch.ones(MiB)
            assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert [(row.line, row.nbytes) for row in run.lines] == [(None, run.peak_bytes)]
    assert "a debugger" in repr(run.lines)


def test_a_line_of_source_stays_text():
    with track_memory("cpu") as run:
        torch.ones(MiB)  # `$\bad$` | <b>
    assert r"# `$\bad$` \| <b> ``" in run.lines._repr_markdown_()
    assert run.lines.plot().png().startswith(b"\x89PNG")
    assert sys.gettrace() is sys._getframe().f_trace is None
