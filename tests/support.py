"""What several test files need."""

import functools
import inspect
import os
import random
import socket
import subprocess
import sys
import textwrap
from importlib.util import find_spec

import torch

MiB = 2**20


def generated(count, with_triton=None):
    """Run a test on `count` examples, which it draws by calling its argument `choose(*options)`.

    Hypothesis chooses, and shrinks a failure. Where it is missing, as on a bare GPU machine, a
    seeded generator does. Triton has a count of its own, as each example is slow to interpret or
    to compile.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(**fixtures):
            def example(choose):
                torch.manual_seed(choose(*range(1000)))
                test(choose=choose, **fixtures)

            slow = any(getattr(value, "name", None) == "triton" for value in fixtures.values())
            if slow or not find_spec("hypothesis"):  # whose first examples differ too little
                for seed in range(with_triton if slow else count):
                    example(lambda *options, rng=random.Random(seed): rng.choice(options))  # noqa: B008
                return
            from hypothesis import given, settings, strategies

            @settings(max_examples=count)
            @given(strategies.data())
            def search(data):
                example(lambda *options: data.draw(strategies.sampled_from(options)))

            search()

        parameters = inspect.signature(test).parameters.values()
        run.__signature__ = inspect.Signature([p for p in parameters if p.name != "choose"])
        return run

    return decorate


def relative_error(actual, expected):
    """The largest difference, against the largest entry of `expected`."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).abs().max() / expected.abs().max().clamp_min(1e-300)).item()


def run_python(code):
    """Run code in a fresh interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def run_on_two_ranks(script, *arguments):
    """Run a script under torchrun, and return what both ranks printed."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    done = subprocess.run(
        [*torchrun, script, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def value_and_gradient(loss, logits, *arguments, scale=1.0, **options):
    """A loss, and the gradient of `scale` times its sum."""
    logits = logits.detach().requires_grad_()
    value = loss(logits, *arguments, **options)
    return value, torch.autograd.grad((scale * value).sum(), logits)[0]


def assert_same_loss(ours, peer, logits, *arguments, check_dtype=True):
    """Shape, type, value and gradient agree to 1e-5, as a drop-in's must."""
    shape = peer(logits, *arguments).shape
    scale = torch.rand(shape, dtype=logits.dtype) + 0.5
    actual, expected = (
        value_and_gradient(f, logits, *arguments, scale=scale) for f in (ours, peer)
    )
    torch.testing.assert_close(
        actual[0], expected[0], rtol=1e-5, atol=1e-6, check_dtype=check_dtype
    )
    floor = 1e-7 * scale.sum().item()  # for gradients that vanish but for rounding
    torch.testing.assert_close(
        actual[1], expected[1], rtol=0, atol=1e-5 * expected[1].abs().max().item() + floor
    )
