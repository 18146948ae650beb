"""`labels_from_logits` against `F.interpolate` and argmax in float64."""

import contextlib
from unittest import mock

import pytest
import torch

from support import MiB, generated
from ties import assert_labels_of, resampled
from torchdiet import labels_from_logits, track_memory
from torchdiet.measure.operators import count_computing_operators
from torchdiet.prediction import labeller


@pytest.fixture(params=["default", "torch"])
def kernel(request):
    with contextlib.ExitStack() as stack:
        if request.param == "torch":
            stack.enter_context(mock.patch.object(labeller, "can_load", return_value=False))
        yield


@generated(80)
def test_it_matches_interpolate_and_argmax(choose, kernel, device):
    ndim, n_classes = choose(2, 3), choose(2, 3, 17, 300)
    sides = [choose(1, 2, 5, 9, 12) for _ in range(ndim)]
    size = choose(None, [choose(1, 3, 5, 9, 23) for _ in sides])
    dtype = choose(torch.float32, torch.float64, torch.float16, torch.bfloat16)
    logits = torch.randn(choose(1, 2), n_classes, *sides)
    if choose(False, True):  # regions of one label, as a network gives them
        logits = resampled(logits[..., ::4, ::4], sides)
    logits = choose(
        lambda x: x,
        lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
    )(logits.to(device, dtype)).requires_grad_()
    before, activation = logits.clone(), choose("softmax", "sigmoid")
    limit = choose(2**22, 1, 500)
    with mock.patch.multiple(labeller, _CPU_CHUNK=limit, _GPU_CHUNK=limit):
        labels = labels_from_logits(logits, size, activation=activation)
    assert_labels_of(labels, resampled(logits, size), 1e-12 if dtype == torch.float64 else 1e-6)
    assert (labels.dtype == torch.bool) == (activation == "sigmoid")
    assert labels.device == logits.device
    assert torch.equal(logits, before)


def test_several_threads_give_the_same_labels():
    logits, threads = torch.randn(1, 40, 9, 30, 31), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        labels = labels_from_logits(logits, (20, 41, 35))
    finally:
        torch.set_num_threads(threads)
    assert_labels_of(labels, resampled(logits, (20, 41, 35)), 1e-6)


@pytest.mark.parametrize(
    ("n_classes", "dtype"), [(256, torch.uint8), (257, torch.int16), (2**15 + 1, torch.int32)]
)
def test_the_last_class_fits_the_type(n_classes, dtype):
    labels = labels_from_logits(torch.arange(float(n_classes)).view(1, -1, 1, 1), 2)
    assert labels.dtype == dtype
    assert labels.tolist() == [[[n_classes - 1] * 2] * 2]


def test_an_exact_tie_goes_to_the_first_class_as_in_argmax(kernel):
    logits = torch.tensor([0.0, 1.0, 1.0]).view(1, 3, 1, 1).expand(1, 3, 4, 4)
    assert (labels_from_logits(logits, 7) == 1).all()


@pytest.mark.parametrize("size", [None, (9, 4, 6)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_class_can_be_ruled_out_by_minus_infinity_but_an_overflow_is_refused(size, dtype, kernel):
    logits = torch.randn(1, 4, 3, 4, 5).to(dtype)
    logits[:, 3] = -torch.inf
    assert_labels_of(labels_from_logits(logits, size), resampled(logits[:, :3], size), 1e-6)
    logits[:, 2] = torch.inf
    with pytest.raises(ValueError, match=r"\+inf.*overflow"):
        labels_from_logits(logits, size)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("size", [None, 2, 20])
def test_nan_is_refused_even_where_resampling_would_skip_it(size, activation, device):
    logits = torch.randn(2, 3, 9, 9, 9, device=device)
    logits[1, 2, 8, 0, 4] = torch.nan
    with pytest.raises(ValueError, match="logits hold NaN"):
        labels_from_logits(logits, size, activation=activation)


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        (torch.ones(1, 2, 3, 3), {"size": (3, 3, 3)}, "size has 3 numbers"),
        (torch.ones(1, 2, 3, 3), {"size": (3, 0)}, "size must be whole numbers"),
        (torch.ones(1, 2, 3, 3), {"size": (3.5, 3)}, "size must be whole numbers"),
        (torch.ones(1, 2, 3, 3), {"size": "big"}, "size must be whole numbers"),
        (torch.ones(1, 2, 3, 3), {"activation": "relu"}, "activation must be"),
        (torch.ones(1, 1, 3, 3), {}, 'pass activation="sigmoid"'),
        (torch.ones(2, 3, 3), {}, r"logits\[None\]"),
        (torch.ones(0, 2, 3, 3), {}, "not empty"),
        (torch.ones(1, 2, 3, 3).long(), {}, "must be floating point"),
        (torch.ones(1, 2, 3, 3).numpy(), {}, "must be a tensor"),
    ],
)
def test_bad_input_is_named(logits, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        labels_from_logits(logits, **options)


def test_sizes_may_come_as_arrays_or_tensors():
    logits, size = torch.randn(1, 2, 3, 3), torch.tensor([4, 5])
    for given in (size, size.numpy(), list(size), list(size.numpy()), torch.Size([4, 5])):
        assert labels_from_logits(logits, given).shape == (1, 4, 5)


def test_memory_does_not_grow_with_the_number_of_slices(kernel, device):
    added = []
    for slices in (16, 64):
        logits = torch.randn(1, 50, 1, 32, 32, device=device).expand(-1, -1, slices, -1, -1)
        with (
            mock.patch.multiple(labeller, _CPU_CHUNK=2**18, _GPU_CHUNK=2**18),
            track_memory(device) as run,
        ):
            labels = labels_from_logits(logits, (2 * slices, 64, 64))
        added.append(run.added_bytes - labels.nbytes)
    assert added[1] < 1.05 * added[0] < 8 * MiB  # the resampled logits would take 100 MiB


def test_a_gpu_gets_few_launches():
    logits = torch.empty(1, 117, 80, 96, 80, device="meta")
    with mock.patch.object(labeller, "_make_finite"):  # it needs values
        calls = count_computing_operators(lambda: labels_from_logits(logits, (120, 200, 170)))
    assert 0 < calls < 1000


def test_autocast_and_inference_mode_change_nothing():
    logits = torch.randn(1, 5, 4, 6, 5)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        labels = labels_from_logits(logits, 9)
    assert_labels_of(labels, resampled(logits, (9, 9, 9)), 1e-6)
