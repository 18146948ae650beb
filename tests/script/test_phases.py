"""`torchdiet leaks` on validations, on the loops of libraries, and on workers."""

import sys
import textwrap

import pytest


def epochs(validation, n_epochs=8, n_steps=20):
    return f"""
def main():
    kept, best = [], None
    for epoch in range({n_epochs}):
        model.train()
        for _ in range({n_steps}):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
        print("one epoch")
{textwrap.indent(textwrap.dedent(validation), " " * 8)}

x = torch.ones(256, 8)
main()
"""


COLLECTS = """
    model.eval()
    with torch.no_grad():
        outputs = [model(x) for _ in range(15)]
"""


@pytest.mark.parametrize(
    "validation",
    [
        COLLECTS,
        COLLECTS + "    best = best or outputs",
        COLLECTS + "    kept.append(torch.cat(outputs).mean())",
    ],
)
def test_a_healthy_validation_is_judged_and_passes(leaks, validation):
    run = leaks(epochs(validation))
    assert (run["exit_code"], run["judged"]) == (0, ["training", "validation"])
    assert run["validations"] == run["stderr"].count("one epoch") == 2 + ("best" in validation)


@pytest.mark.parametrize(("n_epochs", "n_steps"), [(8, 20), (2, 20), (3, 7)])
def test_what_each_validation_keeps_is_found(leaks, n_epochs, n_steps):
    run = leaks(epochs(COLLECTS + "    kept.append(outputs)", n_epochs, n_steps))
    assert (run["exit_code"], run["holders"]) == (1, ["kept"])
    assert run["step"]["signal"] == "validation"
    assert run["report"]["bytes_per_step"] == 15 * 256 * 8 * 4


@pytest.mark.parametrize("mode", ["model.eval()", "pass"])
@pytest.mark.parametrize("batches", [5, 30])
def test_graphs_that_pile_up_within_a_validation_are_found(leaks, mode, batches):
    validation = f"""
        {mode}
        total = 0
        for _ in range({batches}):
            total = total + model(x).exp().mean()
        del total
    """
    run = leaks(epochs(validation))
    assert (run["exit_code"], run["holders"], run["step"]["signal"]) == (1, ["total"], "forward")
    assert run["stderr"].count("one epoch") == 1


def test_collected_outputs_are_blamed_if_the_validation_fails(leaks):
    validation = """
        outputs = []
        for _ in range(15):
            outputs.append(model(x).detach())
        raise MemoryError
    """
    run = leaks(epochs(validation))
    assert (run["exit_code"], run["holders"]) == (1, ["outputs"])


def test_one_function_for_both_phases(leaks):
    run = leaks("""
        for epoch in range(9):
            for phase in ("train", "val"):
                model.train(phase == "train")
                for _ in range(20):
                    with torch.set_grad_enabled(phase == "train"):
                        y = model(x)
                    if phase == "train":
                        y.sum().backward()
                        optimizer.step()
                    else:
                        history.append(y)
    """)
    assert (run["holders"], run["judged"]) == (["history"], ["training", "validation"])


@pytest.mark.parametrize("kept", ["y", "y.detach()"])
def test_previews_do_not_pass_for_the_validation(leaks, kept):
    run = leaks(f"""
        x = torch.ones(256, 8)
        for step in range(1, 500):
            model(x).sum().backward()
            optimizer.step()
            if step % 10 == 0:
                with torch.no_grad():
                    preview = model(x)
            if step % 60 == 0:
                for _ in range(8):
                    y = model(x)
                    history.append({kept})
    """)
    assert (run["holders"], run["step"]["line"]["code"]) == (["history"], "y = model(x)")


def test_an_older_checkpoint_is_kept(leaks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "best.pt").write_text("weeks of training")
    run = leaks(epochs(COLLECTS + "    torch.save(epoch, 'best.pt'); torch.save(epoch, 'new.pt')"))
    assert (tmp_path / "best.pt").read_text() == "weeks of training"
    assert "kept your best.pt" in run["stderr"]
    assert (tmp_path / "new.pt").exists()


def test_a_finally_block_may_call_the_model(leaks):
    body = """
        try:
            while True:
                model(x).sum().backward()
                optimizer.step()
        finally:
            model(x)
            print("cleaned up")
    """
    assert "cleaned up" in leaks(body, "--time-limit", "0")["stderr"]


def test_a_frozen_teacher_is_no_validation(leaks):
    run = leaks("""
        teacher = torch.nn.Linear(8, 8).eval()
        for _ in range(40):
            (model(model(x)) - teacher(x)).sum().backward()
            optimizer.step()
    """)
    assert (run["exit_code"], run["validations"], run["judged"]) == (0, 0, ["training"])


def test_the_report_says_what_it_has_not_seen(leaks):
    stopped = leaks(epochs(COLLECTS), "--time-limit", "0", as_text=True)
    assert "No leak in training: " in stopped
    assert "Judged: training only. The script was stopped at the time limit of 0 s" in stopped
    assert "only one ran" in leaks(epochs(COLLECTS, n_epochs=1), as_text=True)
    run = leaks(epochs(COLLECTS), "--time-limit", "0")
    assert (run["exit_code"], run["timed_out"], run["judged"]) == (0, True, ["training"])


LIBRARY = """
import torch

class Collector:
    tensors = None
    def add(self, new):
        self.tensors = new if self.tensors is None else torch.cat([self.tensors, new])

def evaluate(model, batches, keep_logits):
    all_losses, all_logits = Collector(), Collector()
    for batch in batches:
        with torch.no_grad():
            logits = model(batch)
        all_losses.add(logits.mean()[None])
        if keep_logits:
            all_logits.add(logits)

class Trainer:
    def fit(self, model, optimizer):
        self._connector = Collector()
        self._connector.model = model
        for _ in range(20):
            model.training_step()
            optimizer.step()
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A package as `pip install --target` leaves it."""
    folder = tmp_path / "packages"
    (folder / "loops-1.0.dist-info").mkdir(parents=True)
    (folder / "loops-1.0.dist-info/RECORD").write_text("loops.py,,\n")
    (folder / "loops.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield
    sys.modules.pop("loops", None)


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("batches", [10, 30])
@pytest.mark.parametrize("keep_logits", [False, True])
def test_an_evaluation_loop_inside_a_library(leaks, batches, keep_logits):
    run = leaks(f"""
        import loops
        data = []
        for _ in range({batches}):
            data.append(torch.ones(4096, 8))
        loops.evaluate(model, data, {keep_logits})
    """)
    assert (run["exit_code"], run["judged"]) == (keep_logits, ["evaluation"])
    assert run["holders"] == ["all_logits.tensors" if keep_logits else "all_losses.tensors"]
    assert run["step"]["line"]["code"].startswith("loops.evaluate(")


@pytest.mark.usefixtures("library")
def test_a_model_that_only_a_library_refers_to_is_named_plainly(leaks):
    run = leaks("""
        import loops
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.previews = []
            def training_step(self):
                self.previews.append(torch.ones(4))
        trainer = loops.Trainer()
        trainer.fit(Net(), optimizer)
    """)
    (finding,) = run["report"]["findings"]
    assert (finding["holder"], finding["where"]) == ("model.previews", "the `Net` inside `trainer`")


def test_a_metric_that_is_never_reset(leaks):
    run = leaks("""
        class Metric:
            seen = torch.zeros(0, 8)
            def compute(self): ...
            def reset(self): ...
        metric = Metric()
        while True:
            metric.seen = torch.cat([metric.seen, x])
            optimizer.step()
    """)
    assert "call its `reset()`" in run["report"]["findings"][0]["fix"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux publishes a worker's memory")
@pytest.mark.parametrize("caches", [False, True])
def test_growth_in_a_worker(leaks, caches):
    body = f"""
        class Data(torch.utils.data.Dataset):
            def __getitem__(self, index):
                if {caches}:
                    history.append(bytearray(b"x" * 2**22))
                return torch.ones(8)
        loader = torch.utils.data.DataLoader(
            Data(), sampler=range(20), num_workers=1, multiprocessing_context="fork"
        )
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()
    """
    report = leaks(body, as_text=True)
    assert ("grows in the worker processes" in report) == caches
    assert ("No leak" in report) != caches
