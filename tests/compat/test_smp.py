import inspect

import pytest
import torch

from benchmarks.baselines import smp_losses
from support import MiB, assert_same_loss, generated, value_and_gradient
from torchdiet import track_memory
from torchdiet.compat import smp as ours


@pytest.fixture(scope="module")
def peers():
    try:
        return smp_losses()
    except ModuleNotFoundError:
        pytest.skip("pip install --no-deps segmentation-models-pytorch")


@pytest.mark.parametrize("name", ours.__all__)
def test_the_same_arguments_and_defaults(name, peers):
    actual, expected = (
        [
            (p.name, p.default)
            for function in (kind, kind.forward)
            for p in inspect.signature(function).parameters.values()
        ]
        for kind in (getattr(ours, name), getattr(peers, name))
    )
    assert actual == expected


@generated(400)
def test_any_options_match(peers, choose):
    name, mode = choose(*ours.__all__), choose("multiclass", "multilabel", "binary")
    options = {"log_loss": choose(False, True), "from_logits": choose(True, False)}
    options |= {"smooth": choose(0.0, 1.0), "eps": choose(1e-7, 0.3, 30.0)}
    options["ignore_index"] = ignored = choose(None, 255, -1, 0)
    if name == "TverskyLoss":
        options |= {"alpha": choose(0.5, 0.3), "beta": choose(0.5, 0.9), "gamma": choose(1.0, 2.0)}
    if mode != "binary":
        options["classes"] = choose(None, [2, 0], (1, 1, 3))
        options["class_weights"] = choose(None, [1.0, 2.0, 0.5, 3.0])

    sides = [choose(3, 5, 8) for _ in range(choose(1, 2, 3))]
    shape = (choose(2, 1), 1 if mode == "binary" else 4, *sides)
    x = torch.randn(shape, dtype=choose(torch.float32, torch.float64))
    x = x if options["from_logits"] else choose(x.sigmoid(), x.sigmoid() * 1.2)
    if mode == "multiclass":  # some classes may be absent
        target = torch.randint(choose(4, 2), (shape[0], *choose([], [1]), *sides))
    else:
        soft = torch.rand(shape)
        target = choose(soft, soft.round(), soft.round().long(), torch.zeros(shape))
    if ignored is not None:
        target[torch.rand(target.shape) < 0.2] = ignored
    if mode == "binary":
        x, target = choose(x, x[:, 0], x.movedim(1, -1)), choose(target, target[:, 0])
    losses = (getattr(side, name)(mode, **options) for side in (ours, peers))
    assert_same_loss(*losses, x, target)


def test_a_target_that_needs_a_gradient_gets_it(peers):
    logits, target = torch.randn(2, 3, 9), torch.rand(2, 3, 9)
    ours_loss, peer_loss = (side.DiceLoss("multilabel") for side in (ours, peers))
    assert_same_loss(lambda t: ours_loss(logits, t), lambda t: peer_loss(logits, t), target)


@pytest.mark.parametrize("mode", ["multiclass", "multilabel"])
def test_the_gradient_is_the_only_large_allocation(mode):
    logits = torch.randn(4, 20, 512, 512, requires_grad=True)
    target = torch.randint(20, (4, 512, 512)) if mode == "multiclass" else logits.detach() > 1
    with track_memory("cpu") as run:
        ours.JaccardLoss(mode, ignore_index=255)(logits, target).backward()
    assert run.added_bytes <= logits.nbytes + 12 * MiB


def test_compiles_to_one_graph():
    logits, labels = torch.randn(2, 3, 8, 8), torch.randint(3, (2, 8, 8))
    loss = ours.TverskyLoss("multiclass", classes=[1, 2], class_weights=[1, 2, 3], gamma=2)
    assert_same_loss(torch.compile(loss, fullgraph=True, backend="aot_eager"), loss, logits, labels)


def test_half_precision_is_summed_in_float32():
    logits, target = torch.randn(2, 1, 512, 512).half(), torch.randint(2, (2, 512, 512))
    loss = ours.DiceLoss("binary")
    value = value_and_gradient(loss, logits, target)[0]
    torch.testing.assert_close(value, loss(logits.float(), target))


@pytest.mark.parametrize(
    ("arguments", "channels", "target", "message"),
    [
        ({"mode": "softmax"}, 3, torch.zeros(1, 4), "unknown mode 'softmax'"),
        ({"mode": "binary", "classes": [0]}, 1, torch.zeros(1, 4), "drop classes"),
        ({"mode": "multiclass"}, 3, torch.zeros(1, 3, 4), r"needs \(1, 4\)"),
        ({"mode": "multilabel"}, 3, torch.zeros(1, 4), r"needs \(1, 3, 4\)"),
        ({"mode": "multiclass"}, 1, torch.zeros(1, 4), 'use mode "binary"'),
        ({"mode": "multiclass"}, 3, torch.full((1, 4), 255), "pass ignore_index=255"),
        ({"mode": "multiclass", "class_weights": [1]}, 3, torch.zeros(1, 4), "3 channels"),
    ],
)
def test_bad_input_is_explained(arguments, channels, target, message):
    with pytest.raises(ValueError, match=message):
        ours.DiceLoss(**arguments)(torch.zeros(1, channels, 4), target)
