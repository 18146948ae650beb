"""`torchdiet leaks` and `torchdiet memory` on the loops of Lightning, MONAI and transformers."""

import importlib.util
import json
import subprocess
import sys

import pytest

LIGHTNING = """
import sys
import lightning, torch, torchmetrics

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(1, 16, 3), torch.nn.Conv2d(16, 1, 30))
        self.previews, self.outputs, self.auroc = [], [], torchmetrics.AUROC(task="binary")

    def forward(self, x):
        return self.layers(x).flatten()

    def training_step(self, batch, _):
        loss = torch.nn.BCEWithLogitsLoss()(self(batch[0]), batch[1].float())
        self.log("loss", loss, on_epoch=True)
        if sys.argv[1] == "training":
            self.previews.append(self.layers[0](batch[0]).detach())
        return loss

    def validation_step(self, batch, _):
        self.outputs.append(self(batch[0]))
        self.auroc.update(self.outputs[-1].sigmoid(), batch[1])
        if sys.argv[1] == "validation":
            self.previews.append(self.layers[0](batch[0]))

    def on_validation_epoch_end(self):
        self.log("score", self.auroc.compute() + torch.cat(self.outputs).mean())
        self.outputs.clear()
        if sys.argv[1] != "metric":
            self.auroc.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def loader():
    data = torch.randn(1, 1, 32, 32).expand(640, 1, 32, 32), torch.randint(2, (640,))
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), 32)

trainer = lightning.Trainer(max_epochs=5, accelerator="cpu")
trainer.fit(Net(), loader(), loader())
"""

MONAI = """
import sys
import torch
from ignite.engine import Events
from monai import engines, handlers, losses, networks

net = networks.nets.UNet(2, 1, 2, (8, 16), (2,))
item = {"image": torch.randn(1, 64, 64), "label": torch.randint(2, (1, 64, 64)).float()}
loader, kept = torch.utils.data.DataLoader([item] * 80, 4), []
score = handlers.MeanDice(output_transform=handlers.from_engine(["pred", "label"]), num_classes=2)
evaluator = engines.SupervisedEvaluator("cpu", loader, net, key_val_metric={"dice": score})
loss = losses.DiceLoss(to_onehot_y=True, softmax=True)
trainer = engines.SupervisedTrainer(
    "cpu", 5, loader, net, torch.optim.Adam(net.parameters()), loss,
    train_handlers=[handlers.ValidationHandler(1, evaluator), handlers.StatsHandler()],
)
if engine := {"training": trainer, "validation": evaluator}.get(sys.argv[1]):
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: kept.append(e.state.output))
trainer.run()
"""

TRANSFORMERS = """
import sys
import torch, transformers

config = transformers.GPT2Config(vocab_size=2000, n_embd=32, n_layer=1, n_head=2)
tokens = torch.randint(2000, (200, 32))
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(config),
    transformers.TrainingArguments("out", use_cpu=True, report_to=[]),
    eval_dataset=[{"input_ids": row, "labels": row} for row in tokens],
    compute_metrics=(lambda _: {}) if sys.argv[1] == "logits" else None,
)
trainer.evaluate()
"""

# Each script, the packages that it needs, and its line that makes the most memory.
SCRIPTS = {
    "lightning": (LIGHTNING, ["lightning"], "return self.layers(x)"),
    "monai": (MONAI, ["monai", "ignite"], "trainer.run()"),
    "transformers": (TRANSFORMERS, ["transformers", "accelerate"], "trainer.evaluate()"),
}


def run(folder, command, name, planted="nothing"):
    source, packages, _ = SCRIPTS[name]
    if not all(map(importlib.util.find_spec, packages)):
        pytest.skip(f"needs {' and '.join(packages)}")
    (folder / "train.py").write_text(source)
    words = [sys.executable, "-m", "torchdiet", command, "--json", "train.py", planted]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_healthy_script_raises_no_alarm(tmp_path, name):
    result = run(tmp_path, "leaks", name)
    phases = ["evaluation"] if name == "transformers" else ["training", "validation"]
    assert (result["exit_code"], result["judged"]) == (0, phases)


@pytest.mark.parametrize(
    ("name", "planted", "holder", "advice"),
    [
        ("lightning", "training", "model.previews", "Empty it"),
        ("lightning", "validation", "model.previews", "Empty it"),
        ("lightning", "metric", "model.auroc.target", "reset()"),
        ("monai", "training", "kept", ""),
        ("monai", "validation", "kept", ""),
        ("transformers", "logits", "all_preds.tensors", "torch.cat"),
    ],
)
def test_a_planted_leak_is_traced_to_its_holder(tmp_path, name, planted, holder, advice):
    result = run(tmp_path, "leaks", name, planted)
    finding = result["report"]["findings"][0]
    assert (result["exit_code"], finding["holder"]) == (1, holder)
    assert advice in finding["fix"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_peak_by_line(tmp_path, name):
    report = run(tmp_path, "memory", name)["report"]
    assert report["lines"][0]["line"]["code"].startswith(SCRIPTS[name][2])
    assert sum(row["nbytes"] for row in report["lines"]) == report["peak_bytes"]
    assert min(report["parts"]["parameters"], report["parts"]["activations"]) > 0
