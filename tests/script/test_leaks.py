"""`torchdiet leaks`."""

import atexit
import gc
import os
import sys

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks

from support import run_python
from torchdiet.cli import main

TRAINING = """
    data = []
    for i in range(200):  # it grows, but is not the training loop
        data.append(torch.ones(4, 8))

    def train(keep):
        for epoch in range(10**6):
            for batch in data:
                try:
                    loss = model(batch).sum()
                    loss.backward()
                    optimizer.step()
                except Exception:
                    pass
                history.append(loss if keep else loss.item())
                print("one step")

    if __name__ == "__main__":
        train(sys.argv[1:] == ["--json", "--keep"])
"""


def test_a_leak_in_a_training_script(leaks):
    before = sys.argv, sys.modules["__main__"], torch.autograd.backward, sys.gettrace()
    run = leaks(TRAINING, arguments=["--json", "--keep"])
    assert (run["exit_code"], run["leaking"], run["stopped"]) == (1, True, True)
    assert run["holders"] == ["history"]
    assert run["report"]["findings"][0]["line"]["code"] == "loss = model(batch).sum()"
    assert (run["step"]["signal"], run["step"]["line"]["code"]) == ("optimizer", "optimizer.step()")
    assert run["stderr"].count("one step") == 14
    assert before == (sys.argv, sys.modules["__main__"], torch.autograd.backward, sys.gettrace())


def interpreter_state():
    """Everything outside torchdiet that the command changes while a script runs."""
    return {
        "backward": torch.autograd.backward,
        "argv": (id(sys.argv), list(sys.argv)),
        "path": (id(sys.path), list(sys.path)),
        "main": sys.modules["__main__"],
        "trace": sys.gettrace(),
        "optimizer hooks": dict(_global_optimizer_post_hooks),
        "module hooks": dict(torch.nn.modules.module._global_forward_pre_hooks),
        "profiler": torch._C._autograd._profiler_enabled(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "collector": (gc.isenabled(), gc.get_debug()),
    }


@pytest.mark.parametrize("work", ["model(x).sum().backward(); optimizer.step()", "model(x)"])
@pytest.mark.parametrize(
    ("steps", "ending", "code"),
    [
        (10**6, "", 0),  # the command stops the script
        (3, "", 2),
        (3, "raise ValueError", 3),
        (3, "sys.exit(1)", 3),
        (3, "raise KeyboardInterrupt", 130),
        (3, "this is no Python", 3),
    ],
)
def test_the_interpreter_is_put_back_however_the_script_ends(
    leaks, memory, work, steps, ending, code
):
    torch.optim.SGD([torch.ones(1)]).step()  # its first use imports modules
    before = interpreter_state()
    body = f"""
        sys.argv.append("--more")
        sys.path.insert(0, "elsewhere")
        for _ in range({steps}):
            {work}
        {ending}
    """
    assert leaks(body, "--time-limit", "0")["exit_code"] == code
    assert interpreter_state() == before
    assert memory(body)["exit_code"] == {2: 0}.get(code, code)  # a peak needs no steps
    assert interpreter_state() == before


def test_a_clean_script_in_a_fresh_process_without_the_book_extra(script):
    printed = run_python(f"""
        import gc, sys
        for name in ("papermill", "jupytext", "ipykernel", "nbformat", "IPython", "yaml", "psutil"):
            sys.modules[name] = None
        from torchdiet.cli import main
        print(main(["leaks", "--time-limit", "0", {script(TRAINING)!r}]), gc.get_freeze_count())
    """)
    assert "No leak in training: nothing kept growing over 10 steps." in printed
    assert "A step is one update by the optimizer, at `train.py:" in printed
    assert printed.endswith("\n0 0")


def test_two_optimizers_and_accumulation_make_one_step(leaks):
    run = leaks("""
        other = torch.optim.SGD(model.parameters(), lr=0.1)
        while True:
            for _ in range(3):
                model(x).sum().backward()
            for each in (optimizer, other):
                each.step()
            history.append(torch.ones(100))
    """)
    assert (run["holders"], run["report"]["bytes_per_step"]) == (["history"], 400)


def test_backward_with_no_optimizer(leaks):
    run = leaks("""
        total = 0
        while True:
            loss = model(x).sum()
            loss.backward()
            total += loss
    """)
    assert (run["step"]["signal"], run["holders"]) == ("backward", ["total"])


@pytest.mark.parametrize(
    "loop",
    [
        "while True: history.append(torch.ones(100))",
        """
        while True:
            y = max(
                1, 2
            )
            for _ in range(3):
                y = y * torch.ones(100)
            history.append(y)
        """,
        """
        for epoch in range(2):
            for _ in range(20):
                history.append(torch.ones(100))
        """,
    ],
)
def test_a_plain_loop(leaks, loop):
    run = leaks(loop)
    assert (run["step"]["signal"], run["holders"]) == ("loop", ["history"])
    assert run["report"]["bytes_per_step"] == 400


def test_a_short_run_whose_locals_are_gone(leaks):
    run = leaks("""
        def main():
            kept = []
            for _ in range(10):
                kept.append(model(x))
                optimizer.step()
        sys.exit(main())
    """)
    assert (run["exit_code"], run["stopped"], run["holders"]) == (1, False, ["kept"])


@pytest.mark.parametrize(("kept", "code"), [("model(x)", 1), ("model(x).sum().item()", 3)])
def test_a_script_that_fails(leaks, kept, code):
    run = leaks(f"""
        for _ in range(6):
            history.append({kept})
            optimizer.step()
        raise torch.OutOfMemoryError("the card is full")
    """)
    assert (run["exit_code"], run["error"]) == (code, "torch.OutOfMemoryError: the card is full")
    assert 'train.py", line 11' in run["stderr"]
    assert "script.py" not in run["stderr"]


@pytest.mark.parametrize(
    ("body", "code"),
    [("pass", 2), ("for _ in range(4): optimizer.step(); model(x)", 2), ("(", 3), ("exit(4)", 3)],
)
def test_no_verdict_is_not_a_pass(leaks, body, code):
    assert leaks(body.replace("exit", "sys.exit"))["exit_code"] == code


def test_bad_requests(script, capsys):
    for arguments, message in [
        (["missing.py"], "there is no file 'missing.py'"),
        (["--steps", "1", script("")], "steps >= 3"),
        (["--time-limit", "nan", script("")], "0 or more seconds"),
        (["--device", "tpu", script("")], "unknown device"),
    ]:
        assert main(["leaks", *arguments]) == 2
        assert message in capsys.readouterr().err


def test_new_optimizers_take_over_from_those_of_the_last_fold(leaks):
    run = leaks("""
        kept = []
        for fold in range(9):
            kept.append([torch.optim.SGD([p], lr=0.1) for p in model.parameters()])
            for _ in range(4):
                history.append(torch.ones(64))
                for optimizer in kept[-1]:
                    optimizer.step()
    """)
    assert (run["stopped"], run["holders"]) == (True, ["history"])
    assert run["report"]["bytes_per_step"] == 256


def test_a_failure_after_two_steps_names_a_variable(leaks):
    run = leaks("""
        for _ in range(4):
            loss = model(x).sum()
            optimizer.step()
            history.append(loss)
        raise MemoryError
    """)
    assert run["holders"] == ["history"]


def test_what_the_script_prints_at_exit_stays_out_of_the_json(leaks, monkeypatch, capfd):
    handlers = []
    monkeypatch.setattr(atexit, "register", handlers.append)
    leaks("import atexit, os; atexit.register(lambda: os.write(1, b'finished'))")
    original = os.dup(1)
    try:
        for handler in reversed(handlers):
            handler()
    finally:
        os.dup2(original, 1)
        os.close(original)
    assert capfd.readouterr() == ("", "finished")


def test_the_json_keeps_the_keys_of_format_1(leaks):
    released = {"format", "exit_code", "leaking", "step", "stopped", "error", "report", "unwatched"}
    assert released < leaks("pass").keys()
