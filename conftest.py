"""Settings that the tests, the doctests and the notebooks share."""

import atexit
import os
import shutil
import tempfile
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

import torchdiet

collect_ignore_glob = ["notebooks/*.py"]  # or the search for doctests would run them

# nbmake passes no parameters, so the notebooks' kernels get these from the environment.
os.environ.setdefault("TORCHDIET_PROFILE", "smoke")
# cuDNN's workspace differs from card to card, so there `make gpu-check` judges the claims.
os.environ.setdefault("TORCHDIET_STRICT", "0" if torch.cuda.is_available() else "1")

# What a chapter writes must not land in the checkout.
os.environ["TORCHDIET_FILES"] = tempfile.mkdtemp(prefix="torchdiet-")
atexit.register(shutil.rmtree, os.environ["TORCHDIET_FILES"], ignore_errors=True)

# With no card, Triton's kernels run in its interpreter. It reads this when it is imported.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
if not find_spec("triton"):
    collect_ignore_glob.append("src/torchdiet/dice/kernels/triton_/*.py")

if not find_spec("batchgenerators"):  # `make setup` leaves out what nnU-Net's trainer needs
    collect_ignore_glob += ["src/torchdiet/integrations/nnunet", "tests/*/short_training.py"]

if find_spec("hypothesis"):  # `make gpu-check` does without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
BACKENDS = [("cpu", "torch"), ("cpu", "numba")]
BACKENDS += [("cpu", "triton")] * (os.environ["TRITON_INTERPRET"] == "1")
BACKENDS += [("cuda", "torch"), ("cuda", "triton")] * torch.cuda.is_available()


def pytest_configure(config):
    for name in ("cpu", "cuda"):
        config.addinivalue_line("markers", f"{name}: a device-generic test, as it runs on {name}")
    config.addinivalue_line("markers", "large: on a card, it takes several GiB")
    config.addinivalue_line("markers", "mps: it needs Apple's GPU")


def _mps_works():
    """A virtual Mac, such as GitHub's, reports a GPU on which nothing can be allocated."""
    try:
        return torch.backends.mps.is_available() and bool(torch.ones(1, device="mps").item())
    except RuntimeError:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("mps") and not _mps_works():
        pytest.skip("there is no MPS device")


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(torch=torch, torchdiet=torchdiet)
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()  # or the next test could be handed a block larger than it asked for


def _on(device, value, name):
    return pytest.param(value, id=name, marks=getattr(pytest.mark, device))


@pytest.fixture(params=[_on(name, name, name) for name in DEVICES], scope="session")
def device(request):
    """Each device that this machine has."""
    return torch.device(request.param)


class Backend(NamedTuple):
    device: torch.device
    name: str


@pytest.fixture(params=[_on(pair[0], pair, "-".join(pair)) for pair in BACKENDS], scope="session")
def backend(request):
    """Each back end of the Dice sums, on each device where it runs."""
    device, name = request.param
    if name in ("numba", "triton") and not find_spec(name):
        pytest.skip(f"{name} is not installed")
    return Backend(torch.device(device), name)
