from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import from_matvec
from nibabel.eulerangles import euler2mat

from torchdiet.lab import data, grids, load_subject, phantom, save_prediction
from torchdiet.lab.pictures import labels_and_prediction
from torchdiet.lab.scans import load_pair, restore
from torchdiet.publish.book import Book, tags

HEAD = phantom((20, 32, 18), 6)
IDS = np.array([0, -4, 2, 41, 1003, 2035], np.int16)
SCAN, ATLAS = HEAD.image.numpy() * 1000 - 300, IDS[HEAD.labels.numpy()]
AFFINE = from_matvec(euler2mat(0.2, -0.1, 0.15) * [1, 1, 2], [-9, 8, 7])  # oblique, nearly RAS
TURNS = st.tuples(st.permutations(range(3)), st.tuples(*[st.sampled_from([1, -1])] * 3))


def write(path, voxels, affine=AFFINE, turn=((0, 1, 2), (1, 1, 1))):
    nibabel.Nifti1Image(voxels, affine).as_reoriented(np.transpose(turn)).to_filename(path)
    return path


@pytest.fixture
def pair(tmp_path):
    return write(tmp_path / "scan.nii.gz", SCAN), write(tmp_path / "seg.nii", ATLAS)


@pytest.fixture(autouse=True)
def _output_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDIET_FILES", str(tmp_path / "out"))


@settings(max_examples=30)
@given(TURNS, TURNS)
def test_any_two_orientations_give_one_subject_and_the_files_own_back(pair, tmp_path, one, two):
    image = write(tmp_path / "a.nii", SCAN, turn=one)
    labels = write(tmp_path / "b.nii", ATLAS, turn=two)
    subject = load_subject(image, labels)
    torch.testing.assert_close(subject[:2], load_subject(*pair)[:2], rtol=0, atol=0)
    saved, original = nibabel.load(save_prediction(subject.labels, subject)), nibabel.load(labels)
    assert np.array_equal(saved.dataobj, original.dataobj)
    assert np.array_equal(saved.affine, original.affine)


def test_the_subject_is_normalised_numbered_from_zero_and_padded(pair):
    subject = load_subject(*pair)
    assert subject.image.shape == subject.labels.shape == (32, 32, 32)
    assert (subject.image.min(), subject.image.max(), subject.n_classes) == (0, 1, 6)
    assert subject.origin.ids.tolist() == IDS.tolist()
    assert torch.equal(subject.labels[:20, :, :18], HEAD.labels)
    assert subject.labels.count_nonzero() == HEAD.labels.count_nonzero()
    assert np.corrcoef(subject.image[:20, :, :18].flatten(), SCAN.flatten())[0, 1] > 0.999
    assert subject.spacing == pytest.approx((1, 1, 2))
    assert subject.credit == "The scan is `scan.nii.gz`, and the labels are `seg.nii`."


def test_holes_and_specks_in_a_scan_spoil_nothing(pair, tmp_path):
    spoilt = SCAN.copy()
    spoilt[0, 0, :4] = np.nan, np.inf, -np.inf, 1e9
    image = load_subject(write(tmp_path / "a.nii", spoilt), pair[1]).image
    assert (image - load_subject(*pair).image)[1:].abs().max() < 0.02


def test_a_downsampled_prediction_returns_to_the_fine_grid(tmp_path):
    fine = [np.repeat(np.repeat(v, 2, 0), 2, 1) for v in (SCAN, ATLAS)]
    turn = ((2, 0, 1), (-1, 1, -1))
    files = [write(tmp_path / f"{i}.nii", voxels, turn=turn) for i, voxels in enumerate(fine)]
    subject = load_subject(*files, max_voxels=ATLAS.size, multiple=2)
    assert torch.equal(subject.labels, HEAD.labels)
    assert subject.spacing == pytest.approx((2, 2, 2))
    assert np.array_equal(restore(subject.labels[None], subject), nibabel.load(files[1]).dataobj)


@given(
    st.tuples(*[st.integers(1, 600)] * 3),
    st.tuples(*[st.floats(0.2, 8)] * 3),
    st.integers(16**3, 10**7),
)
def test_the_shape_meets_any_budget(shape, spacing, budget):
    sides = grids.shape_within(shape, spacing, budget, 16)
    assert np.prod(sides) <= budget
    assert all(new % 16 == 0 and 0 < new < old + 16 for new, old in zip(sides, shape, strict=True))


@pytest.mark.parametrize(
    ("voxels", "change", "message"),
    [
        (SCAN[:-1], np.eye(4), "their shapes are 19×32×18 and 20×32×18;"),
        (SCAN, np.diag([1, 1, 1.5, 1]), "their voxels measure 1×1×3 and 1×1×2 mm;"),
        (SCAN, from_matvec(np.eye(3), [0, 0.5, 0]), "their first voxels are 0.5 mm apart;"),
        (SCAN, from_matvec(euler2mat(np.radians(5))), "their axes are 5° apart;"),
        (SCAN, np.diag([-1, 1, 1, 1]), "their first voxels are 19 mm apart;"),
    ],
)
def test_grids_that_differ_are_refused_with_the_difference(pair, tmp_path, voxels, change, message):
    with pytest.raises(ValueError, match=rf"a\.nii and .*seg\.nii are not on one grid: {message}"):
        load_pair(write(tmp_path / "a.nii", voxels, AFFINE @ change), pair[1])


def write_header(path, voxels, *, sform=None, qform=None, unit="unknown"):
    image = nibabel.Nifti1Image(voxels, None)
    image.header.set_qform(qform, 0 if qform is None else 1)
    image.header.set_sform(sform, 0 if sform is None else 2)
    image.header.set_xyzt_units(unit, "sec")
    image.to_filename(path)
    return path


def write_headers(folder, scan, labels):
    return (
        write_header(folder / "a.nii", SCAN, **scan),
        write_header(folder / "b.nii", ATLAS, **labels),
    )


MIRRORED = AFFINE @ from_matvec(np.diag([-1, 1, 1]), [19, 0, 0])  # over the same field of view
CENTRED = from_matvec(np.eye(3), [-9.5, -15.5, -8.5])  # the mirror of what nibabel makes up
TEMPLATE = from_matvec(np.eye(3) * 1.1, [5, 5, 5])
MICRONS, METRES = (np.diag([scale] * 3 + [1]) @ AFFINE for scale in (1000, 0.001))


@pytest.mark.parametrize(
    ("scan", "labels", "note"),
    [
        ({"sform": TEMPLATE, "qform": AFFINE}, {"qform": AFFINE}, "by the qform"),
        ({"sform": AFFINE}, {"sform": TEMPLATE, "qform": AFFINE}, "by the qform"),
        ({"sform": AFFINE, "qform": TEMPLATE}, {"sform": AFFINE, "qform": AFFINE}, "`b.nii`."),
        ({"sform": MIRRORED, "qform": AFFINE}, {"sform": MIRRORED, "qform": AFFINE}, "`b.nii`."),
        ({}, {"qform": AFFINE}, "No qform or sform is set in the scan"),
        ({"sform": AFFINE}, {}, "in the order in which they are stored"),
        ({}, {}, "in the scan or the labels"),
        ({"sform": METRES, "unit": "meter"}, {"sform": AFFINE, "unit": "mm"}, "`b.nii`."),
        ({"sform": AFFINE, "unit": "mm"}, {"qform": MICRONS, "unit": "micron"}, "`b.nii`."),
        ({"sform": AFFINE, "unit": "micron"}, {"sform": AFFINE, "unit": "mm"}, "`b.nii`."),
    ],
)
def test_voxels_stay_paired_under_odd_headers_and_the_prediction_overlays(
    tmp_path, scan, labels, note
):
    files = write_headers(tmp_path, scan, labels)
    assert np.array_equal(load_pair(*files)[0].data, SCAN)
    subject = load_subject(*files)
    assert note in subject.credit
    assert subject.image[subject.labels > 0].min() > 0.2  # no label lies on the background
    saved, original = nibabel.load(save_prediction(subject.labels, subject)), nibabel.load(files[1])
    assert np.array_equal(saved.dataobj, ATLAS)
    assert np.array_equal(saved.get_qform(), original.get_qform())
    assert np.array_equal(saved.get_sform(), original.get_sform())
    for name in ("qform_code", "sform_code", "xyzt_units"):
        assert saved.header[name] == original.header[name]


@pytest.mark.parametrize(
    ("scan", "labels", "message"),
    [
        (
            {"sform": MIRRORED, "qform": AFFINE},
            {"sform": AFFINE, "qform": AFFINE},
            "two different ways; the qform and the sform of the scan disagree .*180° apart",
        ),
        (
            {"sform": CENTRED, "qform": AFFINE},
            {"sform": TEMPLATE, "qform": AFFINE},
            "of the scan disagree .* of the labels disagree",
        ),
        ({"sform": CENTRED}, {}, "No qform or sform is set in the labels, .* mirrored"),
        ({}, {"qform": CENTRED}, "No qform or sform is set in the scan, .* mirrored"),
        ({"sform": AFFINE}, {"sform": np.eye(4)}, "give them the scan's qform and sform"),
        (
            {"sform": AFFINE @ np.diag([1, 1, 2, 1]), "unit": "micron"},
            {"sform": AFFINE},
            "measure 1×1×4 and 1×1×2 µm",
        ),
        (
            {"sform": from_matvec(np.eye(3), [3, 0, 0]) @ AFFINE, "unit": "mm"},
            {"sform": METRES, "unit": "meter"},
            "0.003 m apart",
        ),
    ],
)
def test_headers_that_cannot_be_reconciled_are_named(tmp_path, scan, labels, message):
    with pytest.raises(ValueError, match=message):
        load_pair(*write_headers(tmp_path, scan, labels))


def test_a_file_with_no_orientation_is_never_reoriented(pair, tmp_path):
    with pytest.raises(ValueError, match=r"20×32×18 and 18×32×20\. No qform or sform is set"):
        load_pair(pair[0], write_header(tmp_path / "a.nii", ATLAS.T))


def test_a_qform_that_is_no_rotation_is_ignored_beside_a_good_sform(pair, tmp_path):
    image = nibabel.Nifti1Image(SCAN, AFFINE)
    image.header["qform_code"], image.header["quatern_b"] = 1, 2
    image.to_filename(tmp_path / "a.nii")
    assert np.array_equal(load_pair(tmp_path / "a.nii", pair[1])[0].data, SCAN)


@pytest.mark.parametrize(("affine", "unit"), [(METRES, "meter"), (MICRONS, "micron")])
@pytest.mark.parametrize("labels_have_it", [True, False])
def test_the_spacing_is_converted_to_mm(tmp_path, affine, unit, labels_have_it):
    header = {"sform": affine, "unit": unit}
    files = write_headers(tmp_path, header, header if labels_have_it else {"sform": affine})
    assert load_subject(*files).spacing == pytest.approx((1, 1, 2))


@settings(max_examples=10)
@given(TURNS)
def test_each_modality_becomes_the_channel_that_it_would_be_alone(pair, tmp_path, turn):
    modalities = [SCAN * np.nan, SCAN, 5 - SCAN / 1e4]
    subject = load_subject(write(tmp_path / "a.nii", np.stack(modalities, -1), turn=turn), pair[1])
    alone = [load_subject(write(tmp_path / "b.nii", v), pair[1]).image for v in modalities[1:]]
    assert torch.equal(subject.channels, torch.stack([torch.zeros(32, 32, 32), *alone]))
    assert np.array_equal(restore(subject.labels, subject), ATLAS)


def test_the_picture_shows_the_first_modality_that_is_not_blank(pair, tmp_path):
    subject = load_subject(write(tmp_path / "a.nii", np.stack([SCAN * 0, SCAN], -1)), pair[1])
    figure = labels_and_prediction(subject, subject.labels, "A title")
    assert all(axes.images[0].get_array().any() for axes in figure.axes)


def test_chapter_7_trains_on_every_modality(pair, tmp_path):
    image = write(tmp_path / "a.nii", np.stack([SCAN, SCAN * 0, -SCAN], -1))
    names = {}
    for cell in Book(Path(__file__).parents[2]).read("07_whole_brain").cells:
        if cell.cell_type == "code" and "trainer" not in names:
            exec(cell.source, names)
        if "parameters" in tags(cell):
            names.update(profile="smoke", device="cpu", image=image, labels=pair[1])
    x, target = names["batch"](load_subject(image, pair[1], max_voxels=16**3))
    names["in_slabs"](names["net"])(x, target=target).backward()
    learning = names["net"].body.stem[0].weight.grad.abs().sum((0, 2, 3, 4)) > 0
    assert learning.tolist() == [True, False, True]


def test_a_time_series_is_not_taken_for_modalities(pair, tmp_path):
    with pytest.raises(ValueError, match="shape is 20×32×18×17; at most 16 volumes"):
        load_pair(write(tmp_path / "a.nii", np.stack([SCAN] * 17, -1)), pair[1])


def test_freesurfers_labels_pair_with_a_nifti_scan_in_another_order(pair, tmp_path):
    atlas = nibabel.load(write(tmp_path / "a.nii", ATLAS, turn=((0, 2, 1), (-1, 1, -1))))
    nibabel.MGHImage(np.asarray(atlas.dataobj), atlas.affine).to_filename(tmp_path / "aseg.mgz")
    subject = load_subject(pair[0], tmp_path / "aseg.mgz")
    torch.testing.assert_close(subject[:2], load_subject(*pair)[:2], rtol=0, atol=0)
    saved = nibabel.load(save_prediction(subject.labels, subject))
    assert np.array_equal(saved.dataobj, atlas.dataobj)
    assert saved.affine == pytest.approx(atlas.affine, abs=1e-4)


def test_rounding_in_a_header_is_no_difference(pair, tmp_path):
    scan, *_ = load_pair(write(tmp_path / "a.nii", SCAN, AFFINE.round(4)), pair[1])
    assert np.array_equal(scan.data, SCAN)


def test_pairs_with_nothing_to_learn_are_refused(pair, tmp_path):
    flat = nibabel.Nifti1Image(SCAN, None)
    flat.header.set_sform(np.diag([1, 1, 0, 1]), 1)
    flat.to_filename(tmp_path / "flat.nii")
    for files, message in [
        (pair[::-1], "a scan or a probability map"),
        ((pair[0], ""), "labels is empty"),
        (("", pair[1]), "image is empty"),
        ((pair[0], write(tmp_path / "a.nii", ATLAS * 0)), r"every voxel of .*a\.nii is 0"),
        ((write(tmp_path / "b.nii", SCAN * np.nan), pair[1]), r"b\.nii is blank"),
        ((tmp_path / "flat.nii", pair[1]), r"flat\.nii is singular"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_subject(*files)


def test_a_prediction_that_does_not_fit_is_refused(pair):
    subject = load_subject(*pair)
    for predicted, message in [
        (subject.labels[1:], "31×32×32 but the subject has 32×32×32"),
        (subject.labels - 1, "classes -1 to 4, but the subject has 0 to 5"),
        (subject.image, "integer classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_prediction(predicted, subject)


@pytest.mark.skipif(not data.brain_files(), reason="mricron-data is not installed")
def test_the_real_brain_goes_back_onto_its_atlas():
    subject = load_subject()
    assert (subject.labels.shape, subject.n_classes) == (data.BRAIN_SHAPE, 117)
    assert torch.equal(restore(subject.labels, subject), subject.origin.labels.data)


def test_the_phantom_replaces_a_missing_brain(monkeypatch, tmp_path):
    monkeypatch.setattr(data, "MRICRON", tmp_path)
    subject = load_subject(max_voxels=32**3)
    assert (subject.labels.shape, subject.n_classes) == ((32, 32, 32), 117)
    assert "phantom" in subject.credit
    path = save_prediction(subject.labels, subject)
    assert path == tmp_path / "out" / "prediction.nii.gz"
    assert np.array_equal(nibabel.load(path).dataobj, subject.labels)


def test_the_picture_draws_both_label_maps_to_scale_under_any_file_name(pair, tmp_path):
    subject = load_subject(pair[0].rename(tmp_path / r"$\bad{$.nii.gz"), pair[1])
    figure = labels_and_prediction(subject, torch.zeros_like(subject.labels)[None], "A title")
    overlays = [axes.images[1] for axes in figure.axes]
    assert [image.get_array()[..., 3].any() for image in overlays] == [True] * 3 + [False] * 3
    assert overlays[0].get_extent() == pytest.approx([0, 32, 0, 64])
    assert figure.png().startswith(b"\x89PNG")
