"""The recipes that end chapter 7, run as they are printed, against the real packages."""

import copy
import re
from pathlib import Path

import nbformat
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import torchdiet
from comparing import always_slabs

CHAPTER = Path(__file__).parents[2] / "notebooks" / "07_whole_brain.ipynb"


def recipe(package, **names):
    """The names after running the chapter's block that imports this package."""
    cells = nbformat.read(CHAPTER, as_version=4).cells
    text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    (block,) = (block for block in blocks if re.search(rf"(from|import) {package}", block))
    exec(block, names)
    return names


def test_monai():
    monai = pytest.importorskip("monai")
    cases = [{"image": torch.randn(1, 32, 16, 16), "label": torch.randint(14, (1, 32, 16, 16))}]
    dataset = monai.data.Dataset(cases, monai.transforms.EnsureTyped(["image", "label"]))
    with always_slabs():
        names = recipe("monai", loader=monai.data.DataLoader(dataset))
        image, label = names["batch"]["image"], names["batch"]["label"]
        assert isinstance(label, monai.data.MetaTensor)
        assert "The loss is computed in slabs" in repr(names["model"].plan(image, target=label))
        values = [names["model"](image, target=label)]
    theirs = monai.losses.DiceCELoss(softmax=True, to_onehot_y=True)
    values.append(theirs(names["net"](image), label).as_tensor())
    results = [(v, *torch.autograd.grad(v, [*names["net"].parameters()])) for v in values]
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed"])
def test_lightning(precision, tmp_path):
    lightning = pytest.importorskip("lightning")
    ours = recipe("lightning")["Segmenter"]

    class Plain(ours):
        def __init__(self, net):
            super().__init__(net)
            self.net = net

        def training_step(self, batch):
            return torchdiet.dice_loss(self.net(batch[0]), batch[1], lambda_ce=1.0)

    data = TensorDataset(torch.randn(3, 1, 32, 16, 16), torch.randint(5, (3, 32, 16, 16)))
    net, states = torchdiet.UNet3d(1, 5, 2), []
    for kind in (ours, Plain):
        options = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, precision=precision, **options)
        with always_slabs():
            trainer.fit(kind(copy.deepcopy(net)), DataLoader(data))
        states.append(torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"])
    # Three steps of Adam move a weight by up to 0.003.
    moved = states[0]["net.head.bias"] - net.head.bias
    assert moved.abs().max() > 1e-3
    if precision == "64-true":
        torch.testing.assert_close(*states, rtol=0, atol=1e-7)
    else:
        torch.testing.assert_close(*(s["net.head.bias"] for s in states), rtol=0, atol=5e-4)
