"""What `make gpu-check` asks of `slabwise` on a card. It needs nothing but torch."""

import copy
import random

import torch

from comparing import any_plan, assert_same, everything, small
from support import relative_error
from torchdiet import UNet3d, slabwise, track_memory


def test_a_batch_through_transposed_convolutions(device):
    with any_plan(random.Random(0)):
        model = UNet3d(2, 3, 1, transposed=True).to(device, torch.float64)
        assert_same(model, torch.randn(2, 2, 16, 21, 17).to(device, torch.float64))


def test_it_needs_less_than_half_the_memory(device):
    model, peaks = small(torch.float32).to(device), []
    x = torch.randn(2, 1, 256, 32, 32, device=device)
    for call in (model, slabwise(model, budget=16 * x.nbytes)):
        with track_memory(device) as run:
            call(x).sum().backward()
        peaks.append(run.added_bytes)
    assert peaks[1] < peaks[0] / 2


def test_autocast_is_as_accurate_as_the_plain_models(device):
    dtype = torch.float16 if device.type == "cuda" else torch.bfloat16
    model, x = small(torch.float32).to(device), torch.randn(2, 1, 6, 14, 8).to(device)
    exact, errors, types = everything(copy.deepcopy(model), x), [], []
    for wrap in (lambda model: model, slabwise):
        call = torch.autocast(device.type, dtype)(wrap(own := copy.deepcopy(model)).forward)
        with any_plan(random.Random(0)):
            found = everything(own, x, lambda x, call=call: call(x).float())
        errors.append(max(relative_error(found[kind], exact[kind]) for kind in exact))
        types.append(call(x).dtype)
    assert types == [dtype, dtype]
    assert errors[1] < 2 * errors[0]
