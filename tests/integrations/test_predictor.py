"""`Predictor` beside `nnUNetPredictor`, on small models that nnU-Net's own trainer makes here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchdiet
from torchdiet.lab import load_subject

pytest.importorskip("batchgenerators", reason="nnU-Net's own requirements are not installed")

from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.inference.sliding_window_prediction import compute_gaussian
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from torchdiet.integrations.nnunet import Predictor

CPU, N_CLASSES = torch.device("cpu"), 12
LABELS, REGIONS = "Dataset001_Labels", "Dataset002_Regions"
DATASETS = {
    LABELS: {"labels": {"background": 0} | {f"class {c}": c for c in range(1, N_CLASSES)}},
    REGIONS: {
        "labels": {"background": 0, "all": [*range(1, N_CLASSES)], "core": [*range(1, 6)]},
        "regions_class_order": [7, 2],
    },
}
MODELS = [(LABELS, "3d_fullres"), (LABELS, "2d"), (REGIONS, "3d_fullres")]
RESAMPLERS = [
    ("resample_data_or_seg_to_shape", {"order": 1, "order_z": 0, "force_separate_z": None}),
    ("resample_data_or_seg_to_shape", {"order": 1, "order_z": 1, "force_separate_z": None}),
    ("resample_torch_fornnunet", {"force_separate_z": None}),
]
# The networks are narrow, so that the features of two folds are fewer than the classes.
TRAINING = """if True:
    import json, sys, torch
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    folder, name = sys.argv[1:]
    plans, dataset = (json.load(open(f"{folder}/{n}.json")) for n in ("nnUNetPlans", "dataset"))
    network = plans["configurations"][name]["architecture"]["arch_kwargs"]
    network["features_per_stage"] = [5] + [12] * (network["n_stages"] - 1)
    plans["configurations"][name]["batch_size"] = 2
    for fold in (0, 1):
        torch.manual_seed(fold)
        trainer = nnUNetTrainer(
            plans | {"continue_training": False}, name, fold, dataset, torch.device("cpu")
        )
        trainer.num_epochs, trainer.initial_lr = 1, 0.03
        trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 150, 1
        trainer.run_training()
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """nnU-Net's folders, with two folds of each model. The classes are ranges of brightness."""
    root = tmp_path_factory.mktemp("nnunet")
    variables = {f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")}

    def run(*command, workers):
        more = {"nnUNet_n_proc_DA": workers, "nnUNet_def_n_proc": "1"}
        subprocess.run(command, env=os.environ | variables | more, check=True, timeout=900)

    for name, description in DATASETS.items():
        for case in range(5):
            image = scan((24, 16, 16), 4 * case)[0]
            edges = np.quantile(image, np.arange(1, N_CLASSES) / N_CLASSES)
            labels = np.digitize(image, edges).astype(np.uint8)
            save(image, root / "raw" / name / f"imagesTr/{case}_0000.nii.gz")
            save(labels, root / "raw" / name / f"labelsTr/{case}.nii.gz")
        common = {"channel_names": {"0": "T1"}, "numTraining": 5, "file_ending": ".nii.gz"}
        (root / "raw" / name / "dataset.json").write_text(json.dumps(description | common))
    options = "-d 1 2 -c 2d 3d_fullres -np 1 -npfp 1"
    run(
        Path(sys.executable).with_name("nnUNetv2_plan_and_preprocess"),
        *options.split(),
        workers="1",
    )
    for dataset, name in MODELS:
        run(sys.executable, "-c", TRAINING, root / "preprocessed" / dataset, name, workers="0")
    for case, spacing in enumerate([(0.7, 1.2, 1.0), (0.8, 0.8, 3.5)]):
        save(np.pad(scan((20, 22, 12), case)[0], 2), root / f"scans/{case}_0000.nii.gz", spacing)
    return root


def scan(shape, offset=0):
    """A piece of the brain, or of the phantom, with no zeros that nnU-Net would crop."""
    volume = load_subject(max_voxels=80 * 96 * 80).channels[:1, 20:, 20 + offset :, 20:].numpy()
    piece = volume[:, *map(slice, shape)]
    return piece - piece.min() + np.random.default_rng(offset).uniform(0.01, 0.1, piece.shape)


def save(volume, path, spacing=(1, 1, 1)):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(volume, np.diag([*spacing, 1.0])).to_filename(path)


def load(kind, root, model=MODELS[0], folds=(0, 1), **options):
    predictor = kind(device=CPU, allow_tqdm=False, **options)
    folder = root / "results" / model[0] / f"nnUNetTrainer__nnUNetPlans__{model[1]}"
    predictor.initialize_from_trained_model_folder(str(folder), folds)
    return predictor


def rounding_bound(stock, logits):
    """How far each of nnU-Net's logits may be from its exact value, as it sums in float16.

    Each sum is rounded to 11 bits, or to a multiple of 2**-24 where the weights are tiny. It is
    then divided by the sum of the weights, so the corners of a scan are the least exact.
    """
    patch = tuple(stock.configuration_manager.patch_size)
    counts, unpadded = pad_nd_image(torch.zeros_like(logits[:1]), patch, return_slicer=True)
    counts, weights = counts.double(), torch.zeros(counts.shape, dtype=torch.float64)
    weight = compute_gaussian(patch, 1 / 8, 10, device=CPU) if stock.use_gaussian else 1
    for window in stock._internal_get_sliding_window_slicers(counts.shape[1:]):
        counts[window] += 1
        weights[window] += weight
    counts, weights = counts[tuple(unpadded)], weights[tuple(unpadded)]
    largest = logits.abs().amax(0, keepdim=True).double() + 1
    return (counts + 4) * 2**-11 * largest + counts * 2**-25 / weights


def assert_same_but_for_ties(ours, theirs, stock, image, properties):
    """Each voxel that differs is one where nnU-Net's own logits tie to within their rounding."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    plans, configuration = stock.plans_manager, stock.configuration_manager
    data, _, properties = configuration.preprocessor_class(verbose=False).run_case_npy(
        image, None, dict(properties), plans, configuration, stock.dataset_json
    )
    logits = stock.predict_logits_from_preprocessed_data(torch.from_numpy(data))
    spacing = [properties["spacing"][axis] for axis in plans.transpose_forward]
    logits, bound = (
        configuration.resampling_fn_probabilities(
            values.double().numpy(),
            properties["shape_after_cropping_and_before_resampling"],
            [*spacing[: 3 - len(configuration.spacing)], *configuration.spacing],
            spacing,
        )
        for values in (logits, rounding_bound(stock, logits))
    )
    box = tuple(slice(*ends) for ends in properties["bbox_used_for_cropping"])
    differing = (ours != theirs).sum()
    ours, theirs = (labels.transpose(plans.transpose_forward)[box] for labels in (ours, theirs))
    assert (ours != theirs).sum() == differing <= 0.02 * ours.size + 2
    if stock.label_manager.has_regions:
        gap = np.abs(logits).min(0)
    else:
        gap = (logits.max(0) - np.take_along_axis(logits, ours[None].astype(int), 0)[0]) / 2
    assert (gap <= bound[0])[ours != theirs].all()


@pytest.mark.parametrize("model", MODELS, ids=" ".join)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    shape=st.tuples(*[st.integers(5, 30)] * 3),
    spacing=st.tuples(*[st.sampled_from([1.0, 0.6, 0.77, 1.3])] * 3),
    coarse_axis=st.sampled_from([None, 0, 1, 2]),
    border=st.tuples(*[st.tuples(st.integers(0, 3), st.integers(0, 3))] * 3),
    order=st.permutations(range(3)),
    folds=st.sampled_from([(0,), (1, 0)]),
    resampler=st.sampled_from(RESAMPLERS),
    options=st.fixed_dictionaries(
        {
            "tile_step_size": st.sampled_from([0.5, 0.8, 1.0]),
            "use_gaussian": st.booleans(),
            "use_mirroring": st.booleans(),
        }
    ),
)
def test_the_labels_are_nnunets_but_for_ties(
    root, model, shape, spacing, coarse_axis, border, order, folds, resampler, options
):
    shape, spacing = list(shape), list(spacing)
    if coarse_axis is not None:
        shape[coarse_axis], spacing[coarse_axis] = 2 + shape[coarse_axis] // 5, 4.5
    image, results = np.pad(scan(shape), [(0, 0), *border]), []
    for kind in (Predictor, nnUNetPredictor):
        predictor = load(kind, root, model, folds, **options)
        predictor.plans_manager.plans.update(
            transpose_forward=order, transpose_backward=np.argsort(order).tolist()
        )
        resample_with(predictor, *resampler)
        results.append(predictor.predict_single_npy_array(image, {"spacing": spacing}))
    assert_same_but_for_ties(*results, predictor, image, {"spacing": spacing})


def resample_with(predictor, name, options):
    predictor.configuration_manager.configuration.update(
        resampling_fn_probabilities=name, resampling_fn_probabilities_kwargs=options
    )


@pytest.mark.parametrize("model", MODELS, ids=" ".join)
def test_the_models_have_learned_to_tell_their_classes_apart(root, model):
    image = scan((24, 16, 16))
    labels = load(Predictor, root, model).predict_single_npy_array(image, {"spacing": [1, 1, 1]})
    brightness = [image[0][labels == label].mean() for label in np.unique(labels)]
    assert len(brightness) >= 3
    assert np.ptp(brightness) > image.std()


@pytest.mark.parametrize("method", ["predict_from_files", "predict_from_files_sequential"])
def test_it_writes_the_same_files(root, method, tmp_path):
    folder, workers = tmp_path / "labels", [1, 1] * (method == "predict_from_files")
    arguments = str(root / "scans"), str(folder), False, False, *workers
    stock, ours = load(nnUNetPredictor, root), load(Predictor, root)
    folder.mkdir()  # nnU-Net's sequential method does not make it
    returned = getattr(stock, method)(*arguments)
    theirs = folder.rename(tmp_path / "stock")
    folder.mkdir()
    assert getattr(ours, method)(*arguments) == returned
    assert sorted(os.listdir(folder)) == sorted(os.listdir(theirs))
    for file in folder.glob("*.json"):
        assert file.read_bytes() == (theirs / file.name).read_bytes()
    reader = stock.plans_manager.image_reader_writer_class()
    for case in range(2):
        files = [str(parent / f"{case}.nii.gz") for parent in (folder, theirs)]
        assert nibabel.load(files[0]).header == nibabel.load(files[1]).header
        labels = [reader.read_seg(file)[0][0] for file in files]
        image, properties = reader.read_images([str(root / f"scans/{case}_0000.nii.gz")])
        assert_same_but_for_ties(*labels, stock, image, properties)

    (folder / "0.nii.gz").write_text("done before")
    (folder / "1.nii.gz").unlink()
    getattr(ours, method)(*arguments)
    assert (folder / "0.nii.gz").read_text() == "done before"
    assert (folder / "1.nii.gz").exists()
    assert getattr(ours, method)(*arguments) is None


def test_every_method_returns_the_labels_when_there_is_no_file(root):
    predictor, file = load(Predictor, root), str(root / "scans/1_0000.nii.gz")
    image, properties = predictor.plans_manager.image_reader_writer_class().read_images([file])
    expected = predictor.predict_single_npy_array(image, dict(properties))
    for (labels,) in (
        predictor.predict_from_files([[file]], None, num_processes_preprocessing=1),
        predictor.predict_from_files_sequential([[file]], None),
        predictor.predict_from_list_of_npy_arrays([image], None, [properties], None),
    ):
        np.testing.assert_array_equal(labels, expected)


def test_the_script_in_the_book_takes_the_arguments_of_nnunetv2_predict(root, tmp_path):
    page = (Path(__file__).parents[2] / "book" / "nnunet.md").read_text()
    (script,) = re.findall(r"```python\n([^`]*predict_entry_point[^`]*)```", page)
    (tmp_path / "predict.py").write_text(script)
    options = f"-d {LABELS} -c 3d_fullres -f 0 1 -device cpu -npp 1 -nps 1".split()
    output = subprocess.check_output(
        [sys.executable, tmp_path / "predict.py", "-i", root / "scans", "-o", tmp_path, *options],
        env=os.environ | {"nnUNet_results": str(root / "results")},
        text=True,
        timeout=300,
    )
    assert "Predicting 1 with torchdiet" in output
    assert nibabel.load(tmp_path / "1.nii.gz").shape == (24, 26, 16)


def test_the_memory_does_not_grow_with_classes_times_length(root):
    predictor = load(Predictor, root, folds=(0,), use_mirroring=False)
    peaks = []
    for repeats in (2, 12):
        image = np.tile(scan((24, 16, 16)), (1, repeats, 1, 1))
        with torchdiet.track_memory("cpu") as run:
            predictor.predict_single_npy_array(image, {"spacing": [1, 1, 1]})
        peaks.append(run.added_bytes)
    assert peaks[1] - peaks[0] < 8 * 10 * 24 * 16 * 16  # float16 logits alone take 24 bytes a voxel


class OwnLabels(LabelManager): ...


@pytest.mark.parametrize("reason", ["probabilities", "cascade", "resampling", "label_manager"])
def test_the_stock_path_is_taken_and_named(root, reason, capsys):
    image, results = scan((12, 20, 16)), []
    for kind in (nnUNetPredictor, Predictor):
        predictor, previous = load(kind, root, folds=(0,), use_mirroring=False), None
        if reason == "cascade":
            predictor.configuration_manager.configuration["previous_stage"] = "3d_lowres"
            previous = (image > image.mean()).astype(np.int8)
            predictor.network.register_forward_pre_hook(lambda _, x: x[0][:, :1] + x[0][:, 1:2])
        elif reason == "resampling":
            resample_with(predictor, "resample_data_or_seg_to_shape", {"order": 3})
        elif reason == "label_manager":
            predictor.label_manager = OwnLabels(DATASETS[LABELS]["labels"], None)
        arguments = {"spacing": [1.5, 1, 1]}, previous, None, reason == "probabilities"
        results.append(predictor.predict_single_npy_array(image, *arguments))
    assert re.search(f"takes nnU-Net's own path.*{reason}", capsys.readouterr().out)
    np.testing.assert_equal(*results)


def test_a_full_gpu_leaves_the_blending_to_the_cpu(root, capsys):
    predictor, image = load(Predictor, root, folds=(0,)), scan((30, 16, 16))
    expected = predictor.predict_single_npy_array(image, {"spacing": [1, 1, 1]})
    calls = []

    def fail_once(*_):
        calls.append(None)
        if len(calls) == 10:
            raise torch.OutOfMemoryError

    predictor.perform_everything_on_device = True
    predictor.network.register_forward_pre_hook(fail_once)
    labels = predictor.predict_single_npy_array(image, {"spacing": [1, 1, 1]})
    np.testing.assert_array_equal(labels, expected)
    assert "blended on the CPU" in capsys.readouterr().out


def test_nan_writes_no_file_and_a_failed_write_is_raised(root, tmp_path):
    predictor, files = load(Predictor, root), [[str(root / "scans/0_0000.nii.gz")]]
    (tmp_path / "taken.nii.gz").mkdir()
    with pytest.raises(RuntimeError, match=r"taken\.nii\.gz"):
        predictor.predict_from_files_sequential(files, [str(tmp_path / "taken")])
    for weights in predictor.list_of_parameters[1].values():
        weights.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaN"):
        predictor.predict_from_files_sequential(files, [str(tmp_path / "nan")])
    assert not (tmp_path / "nan.nii.gz").exists()
