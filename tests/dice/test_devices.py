"""What a GPU asks of the losses: few launches, bounded scratch, no waits, and the right stream."""

import contextlib

import pytest
import torch

from benchmarks.forms import FORMS, with_classes
from support import MiB, relative_error, value_and_gradient
from torchdiet import DeepSupervision, DiceHead, DiceLoss, dice_loss, dice_score, edit, track_memory
from torchdiet.compat import monai, nnunet, smp
from torchdiet.dice import targets, tiling
from torchdiet.dice.kernels import dispatch
from torchdiet.dice.task import Task, new_sums
from torchdiet.measure.storage_tracker import StorageTracker

BRAIN = (1, 117, 160, 192, 160)


def needs_cuda(test):
    skip = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
    return pytest.mark.cuda(skip(test))


class Peak(StorageTracker):
    highest = 0

    def allocated(self, key, nbytes):
        self.highest = max(self.highest, self.nbytes)


class Inside(Peak):
    """Counts operator calls, views included, and runs the insides of our own operators too."""

    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torchdiet":
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        self.calls += 1
        return super().__torch_dispatch__(op, types, args, kwargs)


def cost_of_a_step(monkeypatch, shape, dtype, loss, make_inputs):
    """Operator calls, and bytes beyond the gradient, with a GPU's chunks.

    Meta tensors take every branch that CUDA tensors take, and raise if a value is read.
    """
    with torch.device("meta"):
        logits, inputs = torch.empty(shape, dtype=dtype, requires_grad=True), make_inputs(shape)
    waits = []
    monkeypatch.setattr(targets, "_read_all", lambda numbers: waits.append(1) or [0] * len(numbers))
    with Inside(logits.device) as ledger:
        torch.autograd.grad(loss(logits, *inputs), logits)
    assert len(waits) <= 1
    return ledger.calls, ledger.highest - 2 * logits.nbytes - sum(x.nbytes for x in inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", FORMS)
def test_the_torch_back_end_takes_the_brain_in_few_calls_and_little_memory(
    monkeypatch, dtype, name
):
    shape = with_classes(FORMS[name], BRAIN)
    calls, scratch = cost_of_a_step(monkeypatch, shape, dtype, *FORMS[name][:2])
    assert 100 < calls <= (500 if name in ("Dice, labels", "Dice + CE, labels with gaps") else 800)
    # To rank the voxels takes a few values for each.
    assert 0 < scratch <= 512 * MiB + 16 * torch.Size(BRAIN[2:]).numel() * ("top-k" in name)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_smaller_logits_get_smaller_chunks(monkeypatch, activation):
    shape, loss = (2, 14, 128, 128, 128), DiceLoss(activation=activation)
    _, scratch = cost_of_a_step(
        monkeypatch, shape, torch.float32, loss, FORMS["Dice, labels"].inputs
    )
    assert scratch <= 0.6 * 4 * torch.Size(shape).numel()


def test_no_operator_hides_a_copy_of_a_chunk_of_labels():
    """Meta tensors have no workspace, so this one takes a real step."""
    logits = torch.zeros(1, 32, 64, 64, 64, requires_grad=True)
    labels = torch.zeros(1, 64, 64, 64, dtype=torch.long)
    with track_memory("cpu") as run:
        dice_loss(logits, labels, activation="sigmoid", backend="torch").backward()
    assert run.added_bytes - logits.nbytes <= 2 * 4 * tiling.CPU_CHUNK


def scratch_of_the_head(sides, classes, dtype=torch.float32, activation="softmax"):
    """Bytes beyond the features' gradient, with a GPU's chunks."""
    features = torch.empty(1, 32, *sides, dtype=dtype, device="meta")
    layer = torch.empty(classes, 32, device="meta"), torch.empty(classes, device="meta")
    labels = torch.empty(1, *sides, dtype=torch.long, device="meta")
    task, sums = (
        Task(labels, None, None, activation, 255, True, False, False),
        new_sums(features, classes),
    )
    with Peak(features.device) as ledger:
        gradients = [torch.empty_like(x) for x in (features, *layer)]
        dispatch.add_sums([features, *layer], task, sums, "auto")
        dispatch.fill_gradients([features, *layer], task, sums, gradients, "auto")
    return ledger.highest - 2 * features.nbytes - labels.nbytes


@pytest.mark.parametrize(
    ("sides", "options"),
    [
        ((40, 48, 40), {}),
        ((40, 48, 40), {"dtype": torch.float16}),
        ((40, 48, 40), {"activation": "sigmoid"}),
        (BRAIN[2:], {}),
    ],
)
def test_the_heads_scratch_does_not_grow_with_the_classes(sides, options):
    few, *more = (scratch_of_the_head(sides, classes, **options) for classes in (10, 40, 117))
    allowed = min(4 * 64 * torch.Size(sides).numel(), 256 * MiB)
    assert allowed / 2 < few <= 1.1 * allowed
    assert max(more) <= 1.1 * few


def test_narrow_features_do_not_make_the_heads_chunks_tiny():
    features = torch.empty(1, 8, 64, 64, 64, device="meta")
    assert len(list(tiling.head_boxes(features, n_classes=200, copies=3))) <= 200 / 16


def drop_ins():
    options = {"softmax": True, "to_onehot_y": True}
    return [
        monai.DiceLoss(**options, weight=[1.0, 2.0, 3.0]),
        monai.DiceCELoss(**options, weight=torch.tensor([1.0, 2.0, 3.0])),
        monai.DiceCELoss(sigmoid=True, to_onehot_y=True),
        monai.GeneralizedDiceLoss(**options),
        monai.DiceFocalLoss(**options, weight=[1.0, 2.0, 3.0], alpha=0.25),
        smp.TverskyLoss("multiclass", classes=[1, 2], class_weights=[1.0, 2.0, 3.0]),
        nnunet.DC_and_topk_loss({}, {"k": 50, "weight": torch.tensor([1.0, 2.0, 3.0])}),
        nnunet.MemoryEfficientSoftDiceLoss(torch.nn.Softmax(1)),
        nnunet.DC_and_CE_loss({"batch_dice": True}, {}, ignore_label=7),
    ]


@pytest.mark.parametrize("loss", drop_ins(), ids=lambda loss: type(loss).__name__)
def test_a_drop_ins_label_check_can_be_switched_off(device, loss):
    logits, labels = torch.randn(2, 3, 4), torch.tensor([[[0, 1, 2, 9]]] * 2)
    loss.check_target = True
    expected = value_and_gradient(loss, logits, labels.clamp(max=2))
    logits, labels = logits.to(device), labels.to(device)
    with pytest.raises(ValueError, match="label 9"):
        loss(logits, labels)
    loss.check_target = False
    with no_waiting(device):
        actual = value_and_gradient(loss, logits, labels)
    assert max(map(relative_error, actual, expected)) < 1e-5


@contextlib.contextmanager
def no_waiting(device):
    """On CUDA, raise at any operator that makes the host wait for the device."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def test_without_the_label_check_nothing_waits_for_the_device(backend):
    device, options = backend.device, {"check_target": False, "backend": backend.name}
    logits = torch.randn(2, 3, 16, device=device, requires_grad=True)
    labels = torch.randint(3, (2, 16), device=device)
    weighted = DiceLoss(lambda_ce=1.0, class_weight=[1, 2, 3], batch_dice=True, **options)
    regions = DiceLoss(activation="sigmoid", regions=[[1, 2], 2, 0], **options)
    head = DiceHead(3, 3, spatial_dims=1, lambda_ce=1.0, **options).to(device)
    with no_waiting(device):
        loss = weighted(logits, labels, class_mask=torch.ones(2, 3)) + head(logits, labels)
        loss = loss + DeepSupervision(regions)([logits, logits * 2], labels)
        loss.backward()
        scores = dice_score(head.predict(logits), labels, 3, check_target=False)
    assert logits.grad.isfinite().all()
    assert scores.shape == (2, 3)


def test_editing_with_indices_on_the_host_waits_for_nothing(device):
    x = torch.ones(4, 5, device=device, requires_grad=True)
    with no_waiting(device):
        points = edit(x)
        points[[0, 0], torch.tensor([1, 1])] = 2 * points[[1, 2], [3, 4]]
        points[3] = 0.0
        points.tensor().sum().backward()
    assert x.grad.sum() == 16


@needs_cuda
@pytest.mark.large
@pytest.mark.parametrize(("name", "scratch"), [("torch", 512 * MiB), ("triton", 64 * MiB)])
def test_a_real_step_on_the_brain(name, scratch):
    pytest.importorskip(name)
    logits = torch.randn(BRAIN, device="cuda", requires_grad=True)
    labels = torch.randint(117, (1, *BRAIN[2:]), device="cuda")
    with track_memory("cuda") as run:
        dice_loss(logits, labels, lambda_ce=1.0, backend=name).backward()
    assert logits.nbytes <= run.added_bytes <= logits.nbytes + scratch


@needs_cuda
@pytest.mark.parametrize("name", ["torch", "triton"])
def test_work_follows_the_tensors_device_and_the_current_stream(name):
    """On the last card, which is not the current one if there are two."""
    pytest.importorskip(name)
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    source = torch.randn(2, 14, 2**20, device=device)
    labels = torch.randint(14, (2, 2**20), device=device)
    loss = DiceLoss(lambda_ce=1.0, check_target=False, backend=name)
    expected = value_and_gradient(loss, source, labels)
    logits, stream = torch.zeros_like(source), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream), torch.cuda.device(0):
        for _ in range(200):  # a kernel on any other stream would overtake these, and read zeros
            logits.mul_(2)
        actual = value_and_gradient(loss, logits.add_(source), labels)
    stream.synchronize()
    assert max(map(relative_error, actual, expected)) < 1e-5
