"""Every kind of activation, target and mask, against the definitions in float64."""

import pytest
import torch
import torch.nn.functional as F

from support import MiB, generated, relative_error, value_and_gradient
from torchdiet import DeepSupervision, DiceLoss, dice_loss, dice_sums, track_memory
from torchdiet.dice import tiling
from torchdiet.dice.kernels.torch_ import labels as label_kernels

NAMES = [
    *["intersection", "predicted", "actual", "count"],
    *["predicted_squares", "actual_squares", "distance", "focal", "cross_entropy"],
]
OPTIONAL_ROWS = {"squares": [4, 5], "distance": [6], "focal_gamma": [7], "cross_entropy": [8]}
NESTED = [[1, 2, 3], [2, 3], 3]


def definitions(logits, g, weight, activation, gamma, alpha):
    x = logits.double()
    p = {"softmax": x.softmax(1), "sigmoid": x.sigmoid(), None: x}[activation]
    terms = [p * g, p, g, torch.ones_like(p), p * p, g * g, (p - g).abs()]
    entropy = -g * x.sigmoid().log() - (1 - g) * (1 - x.sigmoid()).log()
    balance = 1 if alpha is None else alpha * g + (1 - alpha) * (1 - g)
    terms += [balance * (x * (1 - 2 * g)).sigmoid() ** gamma * entropy]
    if activation:
        terms += [-g * p.log() - (activation == "sigmoid") * (1 - g) * (1 - p).log()]
    return torch.stack([(weight * t).reshape(*x.shape[:2], -1).sum(2) for t in terms])


def one_hot(labels, classes):
    return F.one_hot(labels, classes).movedim(-1, 1).double()


@generated(400, with_triton=24)
def test_every_sum_and_its_gradient(backend, choose):
    device = backend.device
    activation, dtype = (
        choose("softmax", "softmax", "sigmoid", None),
        choose(torch.float32, torch.float64),
    )
    # One channel takes a dense target.
    classes = choose(3, 2, 8, *[1] * (activation != "softmax"))
    shape = (choose(1, 3), classes, *[choose(*range(1, 8)) for _ in range(choose(0, 1, 2, 3))])
    logits, labels = torch.randn(shape, dtype=dtype), torch.randint(classes, (shape[0], *shape[2:]))
    # Softmax with labels has faster paths, but only without some of the optional sums.
    gamma, alpha = choose(2.0, 0.0, 0.7), choose(None, 0.25, 1.0, 0.0)
    optional = {"squares": True, "distance": True, "focal_gamma": gamma, "cross_entropy": True}
    all_but_focal = ["squares", "distance", "cross_entropy"]
    asked = choose([*optional], all_but_focal, ["cross_entropy"], ["focal_gamma"], [])
    options = {key: optional[key] for key in asked if activation or key != "cross_entropy"}
    rows = [0, 1, 2, 3, *(row for key in options for row in OPTIONAL_ROWS[key])]
    options["focal_alpha"] = alpha if "focal_gamma" in options else None

    kind = choose(
        "labels",
        "labels",
        "one-hot",
        "soft",
        *["regions"] * (activation != "softmax" and classes == 3),
    )
    kind = "soft" if classes == 1 else kind
    g = torch.rand(shape, dtype=dtype) if kind == "soft" else one_hot(labels, classes)
    target = {"one-hot": g.to(torch.uint8), "soft": g.clone()}.get(kind, labels[:, None])
    if kind == "regions":
        target, options["regions"] = target + 1, NESTED
        g = torch.cat([target >= first for first in (1, 2, 3)], dim=1).double()
    weight = torch.ones(shape, dtype=torch.float64)
    if mask_shape := choose(None, (shape[0], 1, *shape[2:]), shape):
        mask = torch.rand(mask_shape, dtype=dtype)
        mask = choose(mask, mask < 0.7)
        weight, options["mask"] = weight * mask, mask.to(device)
    if choose(False, True):
        gaps = torch.rand(target.shape) < 0.3
        target, options["ignore_index"] = target.masked_fill(gaps, 255), 255
        weight = weight * ~gaps
    options["backend"] = backend.name
    logits = choose(logits, logits.movedim(1, -1).contiguous().movedim(-1, 1))

    def ours(x):
        sums = dice_sums(x.to(device), target.to(device), activation=activation, **options)
        return torch.stack([getattr(sums, NAMES[row]) for row in rows]).cpu()

    scale = torch.randn(len(rows), *shape[:2], dtype=torch.float64)
    with pytest.MonkeyPatch.context() as patch:
        for name in choose([], ["CPU_CHUNK", "GPU_CHUNK"]):
            patch.setattr(tiling, name, 400)
        patch.setattr(label_kernels, "CPU_BINS", choose(1, 100))  # as a GPU has them
        actual = value_and_gradient(ours, logits, scale=scale)
    expected = value_and_gradient(
        lambda x: definitions(x, g.double(), weight, activation, gamma, alpha)[rows],
        logits.double(),
        scale=scale,
    )
    tolerance = 1e-5 if dtype == torch.float32 else 1e-11
    assert max(map(relative_error, actual, expected)) <= tolerance


def test_the_formulas():
    p = torch.tensor([[[0.5, 0.5, 0.0, 1.0], [0.5, 0.5, 1.0, 0.0]]])
    sums = dice_sums(p, torch.tensor([[0, 1, 1, 1]]), activation=None, squares=True)
    assert sums.dice(0).tolist() == [[1 / 3, 3 / 5]]
    assert sums.jaccard(0).tolist() == [[0.5 / 2.5, 1.5 / 3.5]]
    assert sums.tversky(1, 0, 0).tolist() == [[0.5 / 2, 1.5 / 2]]
    assert sums.squared_dice(0).tolist() == [[1 / 2.5, 3 / 4.5]]
    assert sums.generalized_dice(0).item() == pytest.approx((1 + 3 / 9) / (3 + 5 / 9))
    assert "Intersection" in repr(sums)
    with pytest.raises(ValueError, match="pass focal_gamma too"):
        dice_sums(p, p, focal_alpha=0.25)
    with pytest.raises(ValueError, match="pass cross_entropy=True"):
        _ = sums.cross_entropy


def test_nested_regions_give_sigmoid_dice_and_bce_from_the_label_map():
    logits, labels = torch.randn(2, 3, 9, 9, dtype=torch.float64), torch.randint(4, (2, 9, 9))
    g = torch.stack([labels >= first for first in (1, 2, 3)], dim=1).double()

    def plain(x):
        p = x.sigmoid()
        dice = (2 * (p * g).sum((2, 3)) + 1e-5) / ((p + g).sum((2, 3)) + 1e-5)
        return 1 - dice.mean() + F.binary_cross_entropy_with_logits(x, g)

    expected = value_and_gradient(plain, logits)
    for target, regions in [(labels, NESTED), (g, None), (g.bool(), None)]:
        criterion = DiceLoss(activation="sigmoid", regions=regions, lambda_ce=1.0)
        torch.testing.assert_close(value_and_gradient(criterion, logits, target), expected)


def test_one_channel_takes_a_binary_mask_with_or_without_its_axis(backend):
    logits, mask = torch.randn(2, 1, 30), torch.rand(2, 30) < 0.5
    p = logits.sigmoid()[:, 0]
    expected = 1 - ((2 * (p * mask).sum(1) + 1e-5) / ((p + mask).sum(1) + 1e-5)).mean()
    for target in (mask, mask[:, None], mask.float()):
        x, g = logits.to(backend.device), target.to(backend.device)
        actual = dice_loss(x, g, activation="sigmoid", backend=backend.name)
        torch.testing.assert_close(actual.cpu(), expected)


def test_a_soft_target_equal_to_the_prediction_has_no_loss():
    logits = torch.randn(2, 4, 50)
    assert dice_loss(logits, logits.softmax(1)).item() == pytest.approx(0, abs=1e-6)


def test_a_hard_target_has_one_gradient_whatever_its_type():
    p, g = torch.tensor([[[0, 1, 0.5, 0]]]), torch.tensor([[[0, 1, 1, 1]]])
    results = (value_and_gradient(dice_loss, p, t, activation=None) for t in (g, g.float()))
    torch.testing.assert_close(*results)


def test_a_perfect_prediction_with_an_absent_class():
    labels = torch.randint(2, (2, 1000))
    logits = 15 * one_hot(labels, 3).float()
    assert dice_loss(logits, labels) > 0.3
    assert dice_loss(logits, labels, skip_absent=True).item() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("batch_dice", [False, True])
def test_unannotated_classes_leave_the_means(batch_dice):
    logits, labels = torch.randn(2, 3, 40, dtype=torch.float64), torch.randint(3, (2, 40))
    annotated = torch.tensor([[True, False, False], [True, True, False]])
    p, g = logits.sigmoid(), one_hot(labels, 3)
    pieces = [(slice(None), 0), (1, 1)] if batch_dice else [(0, 0), (1, 0), (1, 1)]
    dice = [(2 * (p * g)[i].sum() + 1e-5) / ((p + g)[i].sum() + 1e-5) for i in pieces]
    expected = 1 - sum(dice) / len(dice) + F.binary_cross_entropy(p[annotated], g[annotated])
    options = {"activation": "sigmoid", "lambda_ce": 1.0, "batch_dice": batch_dice}
    value, gradient = value_and_gradient(dice_loss, logits, labels, class_mask=annotated, **options)
    torch.testing.assert_close(value, expected)
    assert not gradient[~annotated].any()


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_masked_voxels_count_as_deleted_whatever_they_hold(backend, activation):
    logits, labels = torch.randn(2, 3, 20), torch.randint(3, (2, 20))
    logits, labels = logits.to(backend.device), labels.to(backend.device)
    options = {"activation": activation, "lambda_ce": 1.0, "backend": backend.name}
    expected = dice_loss(logits[..., 5:], labels[..., 5:], **options)
    logits[..., :5], mask = torch.nan, (torch.arange(20) >= 5).to(backend.device).expand(2, 20)
    for form in (mask, mask.float(), mask[:, None].expand(2, 3, 20)):
        value, gradient = value_and_gradient(dice_loss, logits, labels, mask=form, **options)
        torch.testing.assert_close(value, expected)
        assert not gradient[..., :5].any()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.int16])
@pytest.mark.parametrize("ignore_index", [None, 255, -1])
def test_a_binary_mask_of_any_integer_type(dtype, ignore_index):
    logits, mask = torch.randn(2, 1, 30), torch.randint(2, (2, 30))
    loss = DiceLoss(activation="sigmoid", ignore_index=ignore_index)
    torch.testing.assert_close(loss(logits, mask.to(dtype)), loss(logits, mask))
    if ignore_index != 255:
        with pytest.raises(ValueError, match="holds 255"):
            loss(logits, (255 * mask).to(dtype))


@pytest.mark.parametrize(("dtype", "index"), [(torch.float16, 9999), (torch.float32, 2**31 - 1)])
@pytest.mark.parametrize("shape", [(1, 4), (1, 3, 4)])
def test_an_ignore_index_that_the_target_rounded_is_refused(dtype, index, shape):
    with pytest.raises(ValueError, match="holds"):
        dice_loss(torch.zeros(1, 3, 4), torch.full(shape, index).to(dtype), ignore_index=index)


def test_logits_that_are_not_finite_show_in_the_cross_entropy(backend):
    logits = torch.tensor([[[0.0], [-torch.inf]], [[-torch.inf], [0]], [[torch.nan], [0]]])
    one_hot = torch.tensor([[[1.0], [0]]] * 3)
    for target in (one_hot, one_hot.argmax(1)):
        x, y = logits.to(backend.device), target.to(backend.device)
        sums = dice_sums(x, y, cross_entropy=True, backend=backend.name)
        expected = torch.tensor([0, torch.inf, torch.nan])
        torch.testing.assert_close(
            sums.cross_entropy.sum(1).float().cpu(), expected, equal_nan=True
        )


@pytest.mark.parametrize("weight", [1e-30, 1e25, -2.0])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_every_sum_is_proportional_to_the_weights(backend, activation, weight):
    logits = torch.randn(1, 3, 20, device=backend.device)
    labels, ones = torch.randint_like(logits[:, 0], 3), torch.ones_like(logits[:, 0])
    options = {"squares": True, "distance": True, "backend": backend.name}
    plain, weighted = (
        dice_sums(logits, labels, activation=activation, mask=ones * w, **options)
        for w in (1, weight)
    )
    for name in NAMES[:7]:
        assert relative_error(getattr(weighted, name), weight * getattr(plain, name)) < 1e-5


def test_a_tiny_sigmoid_is_not_zero(backend):
    logits = torch.full((1, 1, 4), -80.0, device=backend.device)
    sums = dice_sums(logits, logits > 0, activation="sigmoid", backend=backend.name)
    assert relative_error(sums.predicted, logits.double().sigmoid().sum(2)) < 1e-5


@pytest.mark.parametrize("name", ["torch", "numba"])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("layout", ["contiguous", "cropped", "transposed", "small samples"])
def test_many_tiles_runs_and_chunks_with_ragged_ends(name, activation, layout):
    shape = (3000, 5, 7, 9) if layout == "small samples" else (2, 5, 301, 411)
    logits, labels = torch.randn(shape), torch.randint(5, (shape[0], *shape[2:]), dtype=torch.int16)
    view = {"cropped": lambda t: t[..., 1:, 2:], "transposed": lambda t: t.mT}.get(
        layout, torch.clone
    )
    logits, labels = view(logits), view(labels)
    mask = torch.rand(labels.shape).clamp(min=0.1) - 0.1
    mask[:, : labels.shape[1] // 2] = 0.5  # so that some tiles have no gap
    options = {"activation": activation, "mask": mask, "cross_entropy": True, "backend": name}

    def ours(x):
        sums = dice_sums(x, labels, **options)
        return torch.stack([getattr(sums, NAMES[row]) for row in (0, 1, 2, 3, 8)])

    def plain(x):
        g = one_hot(labels.long(), 5)
        return definitions(x, g, mask[:, None], activation, 0, None)[[0, 1, 2, 3, 8]]

    scale = torch.randn(5, *shape[:2], dtype=torch.float64)
    actual = value_and_gradient(ours, logits, scale=scale)
    expected = value_and_gradient(plain, logits.double(), scale=scale)
    assert max(map(relative_error, actual, expected)) <= 1e-5


def test_deep_supervision_from_one_label_map():
    labels = torch.randint(3, (2, 16, 12, 9), dtype=torch.uint8)
    mask = torch.rand(2, 1, 16, 12, 9) < 0.8
    outputs = [torch.randn(2, 3, *sides) for sides in [(16, 12, 9), (8, 6, 5), (4, 3, 3)]]
    expected = 0
    for weight, x in zip([4 / 7, 2 / 7, 1 / 7], outputs, strict=True):
        y, m = (
            F.interpolate(v.float(), x.shape[2:], mode="nearest-exact")
            for v in (labels[:, None], mask)
        )
        expected += weight * dice_loss(x, y, mask=m)
    criterion = DeepSupervision(DiceLoss())
    torch.testing.assert_close(criterion(outputs, labels, mask=mask), expected)
    assert criterion(outputs[0], labels) == dice_loss(outputs[0], labels)
    with pytest.raises(ValueError, match="3 outputs but 2 weights"):
        DeepSupervision(DiceLoss(), [1, 1])(outputs, labels)
    with pytest.raises(ValueError, match="target has shape"):
        criterion(outputs[1:], labels)


def test_an_unchecked_label_counts_as_the_nearest_class(backend):
    logits = torch.randn(1, 3, 2)
    x, wild = logits.to(backend.device), torch.tensor([[-5, 2**32 + 99]], device=backend.device)
    unchecked = value_and_gradient(dice_loss, x, wild, check_target=False, backend=backend.name)
    expected = value_and_gradient(dice_loss, logits, torch.tensor([[0, 2]]), backend="torch")
    torch.testing.assert_close(unchecked, expected, check_device=False)


def test_a_scaled_float16_training_step(backend):
    device, criterion = backend.device, DiceLoss(lambda_ce=1.0, backend=backend.name)
    model = torch.nn.Conv2d(4, 3, 1).to(device)
    x, labels = (
        torch.randn(1, 4, 512, 512, device=device),
        torch.randint(3, (1, 512, 512), device=device),
    )
    (expected,) = torch.autograd.grad(
        dice_loss(model(x), labels, lambda_ce=1.0, backend="torch"), model.weight
    )
    scaler, optimizer = torch.amp.GradScaler(device.type), torch.optim.SGD(model.parameters())
    with torch.autocast(device.type, torch.float16):
        loss = criterion(model(x), labels)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    assert relative_error(model.weight.grad, expected) < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"lambda_ce": 1.0, "class_weight": [1.0, 2.0, 3.0], "ignore_index": 2, "batch_dice": True},
        {"activation": "sigmoid", "regions": NESTED, "skip_absent": True},
    ],
)
def test_the_function_compiles_to_one_graph(options):
    logits, labels = torch.randn(2, 3, 8, 8), torch.randint(3, (2, 8, 8))

    def loss(x):
        return dice_loss(x * 2, labels, mask=labels != 1, **options)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        value_and_gradient(compiled, logits), value_and_gradient(loss, logits)
    )


def test_regions_need_no_whole_target():
    logits = torch.randn(1, 3, 200, 200, 200, requires_grad=True)
    labels = torch.randint(4, (1, 200, 200, 200), dtype=torch.uint8)
    with track_memory("cpu") as run:
        dice_loss(logits, labels, activation="sigmoid", regions=NESTED, lambda_ce=1.0).backward()
    assert run.added_bytes <= logits.nbytes + 16 * MiB


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (torch.full((1, 3, 4), 255), {}, "from 0 to 1, but it holds 255"),
        (torch.full((1, 3, 4), torch.nan), {}, "holds nan"),
        (torch.rand(1, 3, 4, requires_grad=True), {}, "target requires a gradient"),
        (torch.full((1, 4), 4), {"regions": NESTED, "activation": "sigmoid"}, "end at label 3"),
        (torch.zeros(1, 4), {"regions": NESTED}, 'pass activation="sigmoid"'),
        (
            torch.zeros(1, 4),
            {"regions": [1], "activation": "sigmoid"},
            "1 regions but logits have 3",
        ),
        (torch.zeros(1, 4), {"activation": "relu"}, "unknown activation 'relu'"),
        (torch.zeros(1, 4), {"activation": None, "lambda_ce": 1}, "cross-entropy needs logits"),
        (torch.zeros(1, 4), {"mask": torch.ones(4)}, r"mask has shape \(4,\)"),
        (torch.zeros(1, 4), {"class_mask": torch.ones(3)}, r"class_mask has shape \(3,\)"),
        (torch.zeros(1, 4), {"class_weight": -torch.ones(3)}, "at least 0"),
    ],
)
def test_bad_input_is_explained(target, options, message):
    with pytest.raises(ValueError, match=message):
        dice_loss(torch.zeros(1, 3, 4), target, **options)


@pytest.mark.parametrize("sides", [(6, 6), (4, 4, 4)])
@pytest.mark.parametrize("kind", ["labels", "one-hot", "binary"])
def test_stacked_outputs_are_not_read_as_one_volume(sides, kind):
    classes = 1 if kind == "binary" else 3
    stack = torch.randn(2, 3, classes, *sides, requires_grad=True)
    target = torch.randint(2, (2, 1, *sides))
    if kind == "one-hot":
        target = F.one_hot(target[:, 0], 3).movedim(-1, 1).float()
    criterion = DeepSupervision(DiceLoss(activation="sigmoid"))
    with pytest.raises(ValueError, match=r"pass outputs\.unbind\(1\)"):
        criterion(stack, target)
    assert criterion(stack.unbind(1), target).isfinite()


def test_a_stack_is_recognised_without_its_background_and_four_axes_are_no_stack():
    criterion = DeepSupervision(DiceLoss())
    target = F.one_hot(torch.randint(1, 3, (2, 6, 6)), 3).movedim(-1, 1).float()
    with pytest.raises(ValueError, match="unbind"):
        criterion(torch.randn(2, 4, 3, 6, 6, requires_grad=True), target)
    x, labels = torch.randn(1, 3, 4, 4, 4, 4), torch.randint(3, (1, 4, 4, 4, 4))
    assert criterion(x, labels) == dice_loss(x, labels)


@pytest.mark.parametrize("loss", [DiceLoss(), torch.nn.CrossEntropyLoss()])
def test_one_output_can_be_differentiated_for_each_batch(loss):
    x, labels = torch.randn(2, 1, 3, 4, 4, 4), torch.randint(3, (2, 1, 4, 4, 4))
    gradients = torch.vmap(torch.func.grad(DeepSupervision(loss)))(x, labels)
    torch.testing.assert_close(gradients[1], torch.func.grad(loss)(x[1], labels[1]))


def test_other_layouts_of_outputs_are_refused_and_one_volume_is_not():
    x, labels = torch.randn(2, 3, 4, 6, 6, requires_grad=True), torch.randint(2, (2, 4, 6, 6))
    criterion = DeepSupervision(DiceLoss())
    assert criterion(x, labels) == dice_loss(x, labels)
    with pytest.raises(TypeError, match=r"keys \['out', 'aux'\]"):
        criterion({"out": x, "aux": x}, labels)
    with pytest.raises(ValueError, match="differ in their number of axes"):
        criterion([x, x[:, :, 0]], labels)
    with pytest.raises(ValueError, match="would get none"):
        DeepSupervision(DiceLoss(), torch.ones(2, requires_grad=True))
