import inspect
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import losses as peers
from monai.data import MetaTensor
from monai.utils import LossReduction, Weight

from support import MiB, assert_same_loss, value_and_gradient
from torchdiet import DiceHead, DiceLoss, dice_sums, track_memory
from torchdiet.compat import monai as ours
from torchdiet.compat import nnunet

pytestmark = pytest.mark.filterwarnings("ignore:single channel")

ACTIVATIONS = [
    {},
    {"softmax": True},
    {"softmax": True},
    {"sigmoid": True},
    {"other_act": lambda x: x.tanh() / 2 + 0.45},
    {"other_act": torch.nn.Softmax(1)},
]
CHOICES = {
    **dict.fromkeys(["squared_pred", "jaccard", "batch", "soft_label"], (False, True)),
    "include_background": (True, False),
    "reduction": ("mean", "sum", "none", LossReduction.SUM),
    "smooth_nr": (1e-5, 0, 1.0),
    "smooth_dr": (1e-5, 1.0),
    "alpha": (0.5, 0.3),
    "beta": (0.5, 0.9),
    "w_type": ("square", "simple", Weight.UNIFORM),
    "lambda_dice": (1.0, 0.3),
    "lambda_ce": (1.0, 0.0, 2.0),
    "lambda_focal": (1.0, 0.0, 2.0),
    "gamma": (2.0, 0, 0.5),
    "label_smoothing": (0.0, 0.0, 0.1),
    "ignore_index": (None, 0, 1, 255, -1),
}


@pytest.mark.parametrize("name", ours.__all__)
def test_the_same_arguments_and_defaults(name):
    actual, expected = (
        [(p.name, p.default) for p in inspect.signature(getattr(side, name)).parameters.values()]
        for side in (ours, peers)
    )
    assert actual == expected


@pytest.mark.parametrize("name", ours.__all__)
@settings(max_examples=200)
@given(data=st.data())
def test_any_options_match_monai(name, data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    torch.manual_seed(data.draw(st.integers(0, 999)))
    accepted = inspect.signature(getattr(peers, name)).parameters
    options = {key: choose(*values) for key, values in CHOICES.items() if key in accepted}
    options |= choose(*ACTIVATIONS)
    if name == "DiceCELoss" and options["reduction"] == "none":
        options["reduction"] = "mean"
    classes, dtype = choose(4, 2, 1), choose(torch.float32, torch.float64)
    scored = classes - (not options["include_background"] and classes > 1)
    if name == "DiceFocalLoss":
        options["alpha"] = choose(None, 0.25, 1, torch.rand(scored).tolist())
    shape = (choose(2, 1), classes, *data.draw(st.lists(st.integers(3, 7), min_size=1, max_size=3)))
    if "weight" in accepted and choose(False, True):
        options["weight"] = (
            torch.rand(classes if name == "DiceCELoss" else scored, dtype=dtype) + 0.1
        )
        if name == "DiceFocalLoss" and scored == 1:  # MONAI refuses a list of one
            options["weight"] = 2
        elif name != "DiceCELoss":
            options["weight"] = choose(options["weight"], options["weight"].tolist(), 2)

    logits = torch.rand(shape, dtype=dtype) * 0.9 + 0.05
    if any(key in options for key in ("sigmoid", "other_act")) or (
        "softmax" in options and classes > 1
    ):
        logits = torch.randn(shape, dtype=dtype)
    labels = torch.randint(choose(2, max(classes, 2)), (shape[0], 1, *shape[2:]))
    kind = choose("labels", "one-hot", "soft")
    options["to_onehot_y"] = kind == "labels"
    if kind == "soft":
        target = torch.rand(shape, dtype=dtype)
    elif kind == "one-hot" and classes > 1:
        target = F.one_hot(labels[:, 0], classes).movedim(-1, 1).to(dtype)
    else:
        if options.get("ignore_index") is not None:
            labels[torch.rand(labels.shape) < 0.2] = options["ignore_index"]
        target = labels.to(dtype) if classes == 1 else choose(labels, labels.to(dtype))
    assert_same_loss(
        getattr(ours, name)(**options), getattr(peers, name)(**options), logits, target
    )


@pytest.mark.parametrize(
    "name", sorted({*ours.__all__} - {"GeneralizedDiceLoss"})
)  # MONAI's raises
def test_a_target_that_needs_a_gradient_gets_it(name):
    logits, target = torch.randn(2, 3, 9), torch.rand(2, 3, 9)
    ours_loss, peer_loss = (getattr(side, name)(softmax=True) for side in (ours, peers))
    assert_same_loss(lambda t: ours_loss(logits, t), lambda t: peer_loss(logits, t), target)


@pytest.mark.parametrize("name", ours.__all__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_with_labels_the_gradient_is_the_only_large_allocation(name, dtype):
    logits = torch.randn(1, 40, 96, 96, 64).to(dtype, memory_format=torch.channels_last_3d)
    labels = torch.randint(40, (1, 1, 96, 96, 64)).float()
    loss = getattr(ours, name)(include_background=False, to_onehot_y=True, softmax=True)
    with track_memory("cpu") as run:
        loss(logits.requires_grad_(), labels).backward()
    assert run.added_bytes <= logits.nbytes + 12 * MiB


@pytest.mark.parametrize("name", ["DiceCELoss", "DiceFocalLoss"])
def test_checkpoints_that_hold_monais_loss_load(name):
    ours_loss, peer = (getattr(side, name)(weight=torch.rand(3)) for side in (ours, peers))
    ours_loss.load_state_dict(peer.state_dict())
    torch.testing.assert_close(ours_loss.state_dict(), peer.state_dict())


@pytest.mark.parametrize("name", ["DiceCELoss", "DiceFocalLoss"])
def test_compiles_to_one_graph(name):
    logits, labels = torch.randn(2, 3, 8, 8), torch.randint(3, (2, 1, 8, 8))
    loss = getattr(ours, name)(softmax=True, to_onehot_y=True, squared_pred=True)
    assert_same_loss(torch.compile(loss, fullgraph=True, backend="aot_eager"), loss, logits, labels)


@pytest.mark.parametrize("gamma", [2.0, 0.1])
def test_the_focal_term_of_extreme_logits(backend, gamma):
    logits = torch.tensor([-300.0, -90, -17, 0, 17, 90, 300]).repeat(1, 2, 3)
    target = torch.tensor([0.0, 1, 0.3]).repeat_interleave(7).repeat(1, 2, 1)

    def focal(x):
        options = {"activation": "sigmoid", "focal_gamma": gamma, "backend": backend.name}
        sums = dice_sums(x.to(backend.device), target.to(backend.device), **options)
        return (sums.focal.sum() / x.numel()).float().cpu()

    assert_same_loss(focal, lambda x: peers.FocalLoss(gamma=gamma)(x, target), logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": -1}, "gamma must be finite and at least 0"),
        ({"lambda_focal": -1}, "lambda_focal must be"),
        ({"alpha": [0.1, 0.2]}, r"alpha has shape \(2,\) but 3 classes"),
        ({"weight": [1, 2, 3], "include_background": False}, "2 classes are scored"),
    ],
)
def test_bad_focal_options_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        ours.DiceFocalLoss(sigmoid=True, **options)(torch.zeros(1, 3, 4), torch.ones(1, 3, 4))


def test_where_we_differ():
    loss = ours.DiceLoss(softmax=True, to_onehot_y=True)
    logits, labels = torch.randn(1, 2, 64, 64, 64).half(), torch.randint(2, (1, 1, 64, 64, 64))
    torch.testing.assert_close(
        value_and_gradient(loss, logits, labels)[0], loss(logits.float(), labels)
    )
    with pytest.raises(ValueError, match=r"holds 0\.5"):
        loss(logits, labels / 2)
    with pytest.raises(ValueError, match=r"needs \(1, 2, 64, 64, 64\) when to_onehot_y=False"):
        ours.DiceLoss(softmax=True)(logits, labels)
    with pytest.warns(UserWarning, match="softmax=True has no effect"):
        ours.DiceLoss(softmax=True)(logits[:, :1], labels)


@pytest.mark.parametrize("name", ours.__all__)
@pytest.mark.parametrize("kind", [AssertionError, ValueError])
@pytest.mark.parametrize(("shape", "labels"), [((1, 2, 5), False), ((1, 2, 4), True), ((4,), True)])
def test_a_target_of_the_wrong_shape_is_caught_as_either_error(name, kind, shape, labels):
    with pytest.raises(kind, match="target has shape"):
        getattr(ours, name)(to_onehot_y=labels)(torch.ones(1, 2, 4), torch.ones(shape))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_guide_is_right_about_torchscript():
    with pytest.raises((RuntimeError, torch.jit.frontend.FrontendError)):
        torch.jit.script(ours.DiceLoss(sigmoid=True))
    assert "`torch.jit.script`" in (Path(__file__).parents[2] / "book/switching.md").read_text()


def test_monais_own_tensors_work_on_every_back_end(backend):
    logits, labels = torch.randn(2, 3, 9, 11), torch.randint(3, (2, 1, 9, 11))
    options = {"lambda_ce": 1.0, "backend": backend.name}
    head = DiceHead(3, 3, spatial_dims=2, **options).to(backend.device)
    top_k = nnunet.DC_and_topk_loss({}, {})
    for loss, target in [
        *((DiceLoss(**options), t) for t in (labels, torch.rand(logits.shape))),
        *((loss, labels) for loss in (head, top_k)),
    ]:
        x, y = logits.to(backend.device), target.to(backend.device)
        actual = value_and_gradient(loss, MetaTensor(x), MetaTensor(y))
        torch.testing.assert_close(actual, value_and_gradient(loss, x, y))
