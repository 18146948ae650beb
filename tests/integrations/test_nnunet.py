"""`nnUNetTrainerDiet` under nnU-Net's own commands. `.ci/integrations` installs what they need."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

from support import assert_same_loss, run_on_two_ranks
from torchdiet.lab import load_subject

pytest.importorskip("batchgenerators", reason="nnU-Net's own requirements are not installed")

BIN, SCRIPT = Path(sys.executable).parent, Path(__file__).with_name("short_training.py")
IGNORE, BUDGET = 4, "110MiB"
DATASETS = {
    "Dataset001_Labels": {"labels": {"background": 0, "a": 1, "b": 2, "c": 3}},
    "Dataset002_Ignoring": {"labels": {"background": 0, "a": 1, "b": 2, "c": 3, "ignore": IGNORE}},
    "Dataset003_Regions": {
        "labels": {"background": 0, "all": [1, 2, 3], "core": [2, 3], "ignore": IGNORE},
        "regions_class_order": [1, 2],
    },
}
LABELS, IGNORING, REGIONS = DATASETS


def run(*command, **variables):
    done = subprocess.run(
        [*map(str, command)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
    return done.stdout


def write_dataset(folder, description):
    """Three crops of the brain, or of the phantom, whose classes are merged into three."""
    subject = load_subject(max_voxels=80 * 96 * 80)
    for case in range(3):
        crop = slice(12, 60), slice(20 + 16 * case, 44 + 16 * case), slice(28, 52)
        labels = subject.labels[crop].long()
        labels = torch.where(labels > 0, labels % 3 + 1, 0).byte()
        if "ignore" in description["labels"]:
            labels[:, ::5] = IGNORE
        files = {f"imagesTr/{case}_0000": subject.channels[0][crop], f"labelsTr/{case}": labels}
        for name, volume in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(volume.numpy(), np.eye(4)).to_filename(folder / f"{name}.nii.gz")
    common = {"channel_names": {"0": "T1"}, "numTraining": 3, "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(description | common))


@pytest.fixture(scope="module", autouse=True)
def root(tmp_path_factory):
    """nnU-Net's folders, with each dataset planned and preprocessed."""
    root = tmp_path_factory.mktemp("nnunet")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("raw", "preprocessed", "results"):
            patch.setenv(f"nnUNet_{name}", str(root / name))
        patch.setenv("nnUNet_n_proc_DA", "0")
        patch.setenv("nnUNet_def_n_proc", "1")
        patch.setenv("nnUNet_diet_budget", BUDGET)
        patch.setenv("nnUNet_extTrainer", run(BIN / "torchdiet", "nnunet-trainers").strip())
        for name, description in DATASETS.items():
            write_dataset(root / "raw" / name, description)
        options = "-d 1 2 3 -c 3d_fullres -np 1 -npfp 1"
        run(BIN / "nnUNetv2_plan_and_preprocess", *options.split(), nnUNet_n_proc_DA="1")
        yield root


def arguments(dataset, trainer):
    return [dataset, "3d_fullres", "all", "-tr", trainer, "-device", "cpu"]


def train(dataset, trainer, *options, **variables):
    return run(sys.executable, SCRIPT, *arguments(dataset, trainer), *options, **variables)


def fold(results, dataset, trainer):
    return results / dataset / f"{trainer}__nnUNetPlans__3d_fullres" / "fold_all"


def assert_same_training(results, dataset, file):
    ours, stock = (
        torch.load(fold(results, dataset, trainer) / file, weights_only=False)
        for trainer in ("nnUNetTrainerDiet", "nnUNetTrainer")
    )
    assert ours["trainer_name"] == "nnUNetTrainer"
    assert len(stock["logging"]["train_losses"]) >= 3
    for key, within in [("train_losses", 1e-4), ("val_losses", 1e-4), ("mean_fg_dice", 1e-3)]:
        print(dataset, key, ours["logging"][key], stock["logging"][key])
        np.testing.assert_allclose(ours["logging"][key], stock["logging"][key], 0, within)
    torch.testing.assert_close(ours["network_weights"], stock["network_weights"], rtol=0, atol=1e-3)


def agreement(first, second):
    first, second = (nibabel.load(folder / "0.nii.gz").get_fdata() for folder in (first, second))
    assert len(np.unique(first)) > 1
    return (first == second).mean()


def test_training_resuming_validation_and_stock_prediction(root):
    train(LABELS, "nnUNetTrainer")
    log = train(LABELS, "nnUNetTrainerDiet", STOP_AFTER="2")
    assert "The loss is computed in slabs" in log
    assert "recomputed" in log
    train(LABELS, "nnUNetTrainerDiet", "--c", FORCE_COMPILE="1")
    assert_same_training(root / "results", LABELS, "checkpoint_final.pth")

    without_torchdiet = """if True:
        import sys
        sys.modules["torchdiet"] = None
        from nnunetv2.inference.predict_from_raw_data import predict_entry_point
        predict_entry_point()
    """
    options = f"-d {LABELS} -c 3d_fullres -f all -tr nnUNetTrainerDiet -device cpu -npp 1 -nps 1"
    folders = "-i", root / "raw" / LABELS / "imagesTr", "-o", root / "predicted"
    run(sys.executable, "-c", without_torchdiet, *folders, *options.split(), nnUNet_extTrainer="")
    for trainer in ("nnUNetTrainer", "nnUNetTrainerDiet"):
        validated = fold(root / "results", LABELS, trainer) / "validation"
        assert agreement(root / "predicted", validated) > 0.999


@pytest.mark.parametrize("dataset", [IGNORING, REGIONS])
def test_the_ignore_label_and_regions(dataset, root):
    train(dataset, "nnUNetTrainer", STOP_AFTER="3")
    assert "The loss is computed in slabs" in train(dataset, "nnUNetTrainerDiet", STOP_AFTER="3")
    assert_same_training(root / "results", dataset, "checkpoint_latest.pth")


def test_two_ranks_with_a_head_of_weight_0(root, monkeypatch):
    """With compile on, the last head has weight 0. With it off, that is 1e-6."""
    monkeypatch.setenv("nnUNet_results", str(root / "ranks"))
    monkeypatch.setenv("STOP_AFTER", "3")
    run_on_two_ranks(SCRIPT, *arguments(IGNORING, "nnUNetTrainer"))
    monkeypatch.setenv("FORCE_COMPILE", "1")
    run_on_two_ranks(SCRIPT, *arguments(IGNORING, "nnUNetTrainerDiet"))
    assert_same_training(root / "ranks", IGNORING, "checkpoint_latest.pth")


@pytest.mark.parametrize(
    ("budget", "message"),
    [("plenty", "nnUNet_diet_budget is not an amount"), ("1MiB", "the least that can is")],
)
def test_a_bad_budget_is_named(budget, message, root):
    variables = {"nnUNet_diet_budget": budget, "nnUNet_results": str(root / "refused")}
    with pytest.raises(AssertionError, match=message):
        train(LABELS, "nnUNetTrainerDiet", **variables)


def test_a_checkpoint_names_a_trainer_that_builds_the_same_network():
    from nnunetv2.training.nnUNetTrainer.variants.network_architecture.nnUNetTrainerBN import (
        nnUNetTrainerBN,
    )

    from torchdiet.integrations.nnunet import nnUNetTrainerDiet

    class WithBatchNorm(nnUNetTrainerDiet, nnUNetTrainerBN): ...

    class WithOwnNetwork(nnUNetTrainerDiet):
        def build_network_architecture(self): ...

    names = [cls.__new__(cls)._name_for_prediction() for cls in (WithBatchNorm, WithOwnNetwork)]
    assert names == ["nnUNetTrainerBN", "WithOwnNetwork"]


def test_other_trainers_keep_their_steps_and_their_changes_to_the_loss(root, monkeypatch):
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    from torchdiet.integrations.nnunet import nnUNetTrainerDiet

    class OwnStep(nnUNetTrainer):
        def train_step(self, batch):
            outputs = [output / 2 for output in self.network(batch["data"])]
            return {"loss": self.loss(outputs, batch["target"]).item()}

    class Both(nnUNetTrainerDiet, OwnStep): ...

    def losses(kind):
        plans, dataset = (
            json.loads((root / "preprocessed" / LABELS / f"{name}.json").read_text())
            for name in ("nnUNetPlans", "dataset")
        )
        trainer = kind(plans | {"continue_training": False}, "3d_fullres", 0, dataset, cpu)
        torch.manual_seed(0)
        trainer.initialize()
        trainer.loss.loss.weight_ce = 0.1
        targets = [torch.randint(4, (1, 1, side, side, 2 * side)) for side in (16, 8, 4)]
        batch = {"data": torch.randn(1, 1, 16, 16, 32), "target": targets}
        trained = trainer.train_step(batch)["loss"]
        with torch.no_grad():
            return trained, trainer.validation_step(batch)["loss"]

    cpu = torch.device("cpu")
    monkeypatch.setenv("nnUNet_results", str(root / "mixed"))
    for ours, stock in [(nnUNetTrainerDiet, nnUNetTrainer), (Both, OwnStep)]:
        np.testing.assert_allclose(losses(ours), losses(stock), rtol=0, atol=1e-4)


def test_the_top_k_trainers_loss_is_replaced():
    from nnunetv2.training.loss.compound_losses import DC_and_topk_loss

    from torchdiet.integrations.nnunet.losses import with_drop_ins

    stock = DC_and_topk_loss({"batch_dice": True, "ddp": False}, {"k": 20}, 2, 3, ignore_label=3)
    ours = with_drop_ins(stock, uses_every_output=False)
    assert type(ours).__module__ == "torchdiet.compat.nnunet"
    assert_same_loss(ours, stock, torch.randn(2, 3, 8, 8), torch.randint(4, (2, 1, 8, 8)))
