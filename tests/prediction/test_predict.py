"""`predict` against MONAI's sliding window and the plain network, in float64."""

import copy
import itertools

import pytest
import torch
from torch import nn

from comparing import always_slabs
from support import MiB, generated
from ties import assert_labels_of, resampled
from torchdiet import BudgetError, predict, slabwise, track_memory
from torchdiet.prediction import labeller

CLASSES = 12


def network(ndim=3, n_classes=CLASSES, features=3, ending=None, bias=True):
    """Its norm makes each window's logits differ, so the positions and the weights matter."""
    conv = nn.Conv3d if ndim == 3 else nn.Conv2d
    layers = conv(2, features, 3, padding=1), nn.GroupNorm(1, features), nn.Tanh(), nn.Dropout()
    return nn.Sequential(*layers, conv(features, n_classes, 1, bias=bias), *filter(None, [ending]))


def averaged(nets, mirror=()):
    """The plain float64 mean over the networks and the flips."""
    nets = [copy.deepcopy(net).cpu().double().eval() for net in nets]
    flips = [[2 + a for a, on in zip(mirror, flags, strict=True) if on]
             for flags in itertools.product([0, 1], repeat=len(mirror))]  # fmt: skip

    @torch.no_grad()
    def logits(x):
        x = x.cpu().double()
        return torch.stack([net(x.flip(f)).flip(f) for net in nets for f in flips]).mean(0)

    return logits


def by_monai(net, image, window, overlap=0.5):
    inferers = pytest.importorskip("monai.inferers")
    image = image.cpu().double()
    return inferers.sliding_window_inference(image, window, 4, net, overlap, mode="gaussian")


def generated_case(choose, device):
    ndim, dtype = choose(2, 3), choose(torch.float32, torch.float64)
    endings = None, None, nn.ReLU(inplace=True), nn.Softmax(1)
    nets = [
        network(ndim, features=choose(2, 3, 16), ending=choose(*endings), bias=choose(True, False))
        for _ in range(choose(1, 1, 2))
    ]
    sides = [choose(3, 6, 11) for _ in range(ndim)]
    options = {
        "size": choose(None, [choose(2, 7, 15) for _ in sides]),
        "mirror": choose((), (), (0,), (1, 0), (ndim - 1,)),
        "activation": choose("softmax", "softmax", "sigmoid"),
    }
    image = torch.randn(choose(1, 2), 2, *sides, dtype=dtype, device=device)
    return [net.to(device, dtype) for net in nets], image, options


@generated(80)
def test_windows_match_monais(choose, device):
    nets, image, options = generated_case(choose, device)
    window = [choose(2, 4, 5, 8) for _ in image.shape[2:]]
    overlap = choose(0.5, 0, 0.25, [choose(0, 0.6, 0.9), *[0.1] * (len(window) - 1)])
    image = image.to(choose(device, "cpu"))
    labels = predict(
        nets, image, window=window, overlap=overlap, batch_size=choose(1, 3, 50), **options
    )
    expected = by_monai(averaged(nets, options["mirror"]), image, window, overlap)
    assert_labels_of(labels, resampled(expected, options["size"]), 1e-5)
    assert labels.device == image.device


@generated(12)
def test_the_whole_scan_matches_the_plain_network(choose, device):
    nets, image, options = generated_case(choose, device)
    with always_slabs():
        labels = predict(nets, image.cpu(), **options)
    expected = averaged(nets, options["mirror"])(image)
    assert_labels_of(labels, resampled(expected, options["size"]), 1e-5)
    assert labels.is_cpu
    assert labels.dtype == (torch.bool if options["activation"] == "sigmoid" else torch.uint8)


class Around(nn.Module):
    """A network whose `forward` is this function of its body, its head and its input."""

    def __init__(self, function):
        super().__init__()
        self.body, self.function = network()[:-1], function
        self.side, self.head = nn.Conv3d(3, CLASSES, 1), nn.Conv3d(3, CLASSES, 1)

    def forward(self, x):
        return self.function(self, self.body(x), x)


def rule_out_a_class(net, features, _):
    logits = net.head(features)
    logits[:, 3] = -5.0
    return logits


ENDINGS = {
    "the head": (True, lambda net, y, x: net.head(y)),
    "another head": (True, lambda net, y, x: net.side(y)),
    "deep supervision": (True, lambda net, y, x: [net.head(y), net.side(y[..., ::2])]),
    "a write to the input": (True, lambda net, y, x: net.head(y + x.mul_(2)[:, :1])),
    "a head inside": (True, lambda net, y, x: net.head(y + net.side(y)[:, :3].sin())),
    "a cast that changes nothing": (True, lambda net, y, x: net.head(y).float().contiguous()),
    "a branch on the logits": (False, lambda net, y, x: z * 2 if (z := net.head(y)).any() else z),
    "a second output from the first": (False, lambda net, y, x: [z := net.head(y), z[:, 7]]),
    "a sum of heads": (False, lambda net, y, x: net.head(y) + net.side(y)),
    "a sum in place": (False, lambda net, y, x: net.head(y).add_(x[:, :1])),
    "a write to the logits": (False, rule_out_a_class),
    "the head twice": (False, lambda net, y, x: net.head(net.head(y)[:, 3:6].sin())),
    "a flip": (False, lambda net, y, x: net.head(y).flip(1)),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ENDINGS)
def test_features_are_blended_only_if_nothing_follows_the_head(name, mode):
    is_skipped, function = ENDINGS[name]
    net, image, channels = Around(function), torch.randn(1, 2, 9, 6, 4), []
    reference = copy.deepcopy(net).double().eval()

    def first(output):
        return output[0] if isinstance(output, list) else output

    net.register_forward_hook(lambda *call: channels.append(first(call[2]).shape[1]))
    before = image.clone()
    with mode():
        labels = predict(net, image, window=4, mirror=[2])
    assert channels[-1] == (3 if is_skipped else CLASSES)
    with torch.no_grad():
        both = lambda x: sum(first(reference(x.flip(f))).flip(f) for f in ([], [4]))  # noqa: E731
        assert_labels_of(labels, by_monai(both, image, 4), 1e-5)
    assert torch.equal(image, before)
    assert not any("forward" in vars(module) for module in net.modules())


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize(
    "wrap", [slabwise, lambda net: torch.compile(net, backend="eager"), lambda net: net.forward]
)
def test_wrappers_and_functions_give_the_same_labels(wrap, window):
    net, image = network().eval(), torch.randn(1, 2, 9, 4, 4)
    expected = by_monai(averaged([net], [0]), image, window or image.shape[2:])
    with always_slabs():
        assert_labels_of(predict(wrap(net), image, window=window, mirror=[0]), expected, 1e-5)


def test_a_compiled_write_to_the_logits_is_seen():
    net, image = Around(rule_out_a_class), torch.randn(1, 2, 9, 4, 4)
    labels = predict(torch.compile(net, backend="aot_eager"), image, window=4)
    assert_labels_of(labels, by_monai(averaged([net]), image, 4), 1e-5)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_deployed_networks_run_in_windows():
    net, image = network().eval(), torch.randn(1, 2, 9, 4, 4)
    expected, scripted = by_monai(averaged([net]), image, 4), torch.jit.script(net)
    exported = torch.export.export(net, (torch.randn(1, 2, 4, 4, 4),)).module()
    for deployed in (scripted, torch.jit.freeze(scripted), exported):
        assert_labels_of(predict(deployed, image, window=4), expected, 1e-5)
    with pytest.raises(TypeError, match="needs a window"):
        predict(scripted, image)


def test_a_layers_own_train_method_undoes_its_eval():
    class Merging(nn.Conv3d):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    net = nn.Sequential(Merging(2, 3, 1))
    predict(net, torch.randn(1, 2, 4, 4, 4), window=4)
    assert net[0].is_merged is False


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("dtype", [torch.int16, torch.float64])
def test_the_scan_is_converted_to_the_networks_type(dtype, window):
    net, image = network(), torch.randint(-9, 9, (1, 2, 9, 4, 4))
    expected = predict(net, image.float(), window=window)
    assert torch.equal(predict(net, image.to(dtype), window=window), expected)


@pytest.mark.parametrize("window", [None, 4])
def test_minus_infinity_rules_a_class_out_and_an_overflow_is_refused(window):
    net, image = network(features=16), torch.randn(1, 2, 9, 4, 4)
    net[-1].bias.detach()[2:] = -torch.inf
    assert predict(net, image, window=window, size=(9, 7, 4)).unique().tolist() == [0, 1]
    net[-1].bias.detach()[2] = torch.inf
    with pytest.raises(ValueError, match="overflow"):
        predict(net, image, window=window)


@pytest.mark.parametrize("window", [None, 4])
def test_a_metatensor_gives_plain_labels(window):
    data = pytest.importorskip("monai.data")
    net, image = network(), torch.randn(1, 2, 9, 4, 4)
    labels = predict(net, data.MetaTensor(image), window=window)
    assert type(labels) is torch.Tensor
    assert torch.equal(labels, predict(net, image, window=window))


@pytest.mark.parametrize("window", [None, 4])
def test_autocast_differs_only_by_its_rounding(window, device):
    net, image = network().to(device), torch.randn(1, 2, 9, 6, 4, device=device)
    with torch.autocast(device.type), always_slabs():
        labels = predict(net, image, window=window, size=8, mirror=True)
    expected = by_monai(averaged([net], range(3)), image, window or image.shape[2:])
    assert_labels_of(labels, resampled(expected, (8, 8, 8)), 3e-2)


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("where", ["scan", "body", "head"])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_nan_is_refused_and_the_network_is_left_as_it_was(activation, where, window):
    net, image = nn.Sequential(nn.BatchNorm3d(2), *network()), torch.randn(1, 2, 9, 4, 4)
    net[2].eval()
    modes = [module.training for module in net.modules()]
    poisoned = {"scan": image, "body": net[1].bias, "head": net[-1].bias}[where]
    poisoned.detach().view(-1)[-1] = torch.nan
    with pytest.raises(ValueError, match="logits hold NaN"), always_slabs():
        predict(net, image, window=window, activation=activation)
    assert [module.training for module in net.modules()] == modes
    assert net[0].num_batches_tracked == 0
    assert "forward" not in vars(net[-1])


@pytest.mark.parametrize("axis", [2, 3, 4])
@pytest.mark.parametrize("ending", [None, nn.ReLU(inplace=True)], ids=["features", "logits"])
def test_memory_does_not_grow_with_the_scans_length(ending, axis, device, monkeypatch):
    for chunk in ("_CPU_CHUNK", "_GPU_CHUNK"):  # in proportion to this small scan
        monkeypatch.setattr(labeller, chunk, 2**14)
    net, added = network(n_classes=100, ending=ending).to(device), []
    for length in (24, 24, 96):  # the first call warms up
        image = torch.randn(1, 2, length, 12, 12, device=device).movedim(2, axis)
        with track_memory(device) as run:
            labels = predict(net, image, window=8)
        added.append(run.added_bytes - labels.nbytes)
    assert added[2] < 1.1 * added[1]
    assert added[2] < 100 * 4 * labels.numel() / (4 if ending else 10)


def test_with_the_scan_on_the_host_a_gpu_holds_only_the_windows(device):
    if device.type == "cpu":
        pytest.skip("it needs a second device")
    net, added = network().to(device), []
    for side in (8, 16, 32):  # the first call warms up
        with track_memory(device) as run:
            predict(net, torch.randn(1, 2, 16, side, side), window=8)
        added.append(run.added_bytes)
    assert added[2] == added[1]


@pytest.mark.parametrize("options", [{}, {"size": (300, 40, 40)}, {"mirror": [0, 2]}])
def test_the_whole_scan_keeps_its_budget(options, device):
    net, image = network(n_classes=100).to(device), torch.randn(1, 2, 256, 32, 32, device=device)
    with pytest.raises(BudgetError):
        predict(net, image, budget="1MiB", **options)
    with track_memory(device) as run:
        predict(net, image, budget="24MiB", **options)
    assert run.added_bytes < 24 * MiB  # the logits would take 100 MiB


def test_a_wrapped_network_brings_its_budget():
    with pytest.raises(BudgetError):
        predict(slabwise(network(), budget=1000), torch.randn(1, 2, 16, 8, 8))


def test_the_progress_bar(capsys):
    net, image = network(), torch.randn(2, 2, 8, 4, 4)
    predict(net, image, window=4)
    assert capsys.readouterr().err == ""
    predict(net, image, window=4, batch_size=2, progress=True)
    last = capsys.readouterr().err.split("\r")[-1]
    assert last.startswith(f"[{'#' * 20}] 6 of 6 windows")
    assert last.endswith("\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": (4, 4)}, "window has 2 numbers"),
        ({"window": (4, -1, 4)}, "window must be whole numbers"),
        ({"window": 4.0}, "window must be whole numbers"),
        ({"window": True}, "window must be whole numbers"),
        ({"overlap": 1}, "overlap must be a share"),
        ({"overlap": -0.1}, "overlap must be a share"),
        ({"overlap": float("nan")}, "overlap must be a share"),
        ({"overlap": "half"}, "overlap must be a share"),
        ({"overlap": (0.5, 0.5)}, "overlap has 2 numbers"),
        ({"size": (1, 2, 4, 4, 4)}, "size has 5 numbers"),
        ({"size": 0}, "size must be whole numbers"),
        ({"mirror": (2, 3, 4)}, "spatial axes from 0 to 2"),
        ({"mirror": (0, 0)}, "different spatial axes"),
        ({"mirror": 1}, "mirror must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"activation": None}, "activation must be"),
        ({"budget": "1GiB"}, "budget is for a prediction without a window"),
        ({"image": torch.ones(4, 4, 4)}, r"image\[None\]"),
        ({"net": []}, "not an empty list"),
        ({"net": network().state_dict()}, "not OrderedDict"),
        ({"net": [network(), network(n_classes=5)]}, "12 and 5 classes"),
        ({"net": network(n_classes=1)}, 'pass activation="sigmoid"'),
        ({"net": network(n_classes=1), "window": None}, 'pass activation="sigmoid"'),
        ({"net": nn.Conv3d(2, 3, 3)}, "needs logits for every voxel"),
        ({"net": lambda x: {"out": x}}, "returned dict"),
        ({"net": lambda x: x.argmax(1)}, "returned torch.int64"),
    ],
)
def test_bad_input_is_named(options, message):
    arguments = {"net": network(), "image": torch.ones(1, 2, 8, 4, 4), "window": 4} | options
    with pytest.raises((TypeError, ValueError), match=message):
        predict(**arguments)
