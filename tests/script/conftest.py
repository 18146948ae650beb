import functools
import gc
import json
import textwrap

import pytest
import torch._dynamo  # noqa: F401  (or the first watch would import it, after the freeze)

from torchdiet.cli import main

SET_UP = """\
import sys
import torch

model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, history = torch.ones(4, 8), []
"""


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Hide the test process's million objects once, so that each watch need not collect them."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "train.py").write_text(SET_UP + textwrap.dedent(body))
        return str(tmp_path / "train.py")

    return write


@pytest.fixture
def command(script, capfd):
    def run(name, body, *options, arguments=(), as_text=False):
        options = ["--device", "cpu", *["--json"] * (not as_text), *options]
        code = main([name, *options, script(body), *arguments])
        out, err = capfd.readouterr()
        if as_text:
            return out
        data = json.loads(out)
        assert (data["format"], data["exit_code"]) == (1, code)
        findings = (data["report"] or {}).get("findings", [])
        return data | {"stderr": err, "holders": [finding["holder"] for finding in findings]}

    return run


@pytest.fixture
def leaks(command):
    return functools.partial(command, "leaks")


@pytest.fixture
def memory(command):
    return functools.partial(command, "memory")
