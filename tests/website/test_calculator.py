"""The "Will it fit?" calculator, against `estimate` at sizes that it was not built from."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F

import torchdiet
from torchdiet.prediction import labeller
from torchdiet.publish.extensions.calculator import TYPES, plain_loss
from torchdiet.publish.extensions.calculator_networks import NETWORKS

USUAL = {"depth": 128, "height": 128, "width": 128, "batch": 2, "classes": 4, "capacity": 14.6}
# (network, type, patch, batch, classes). Between them they reach each end of each range.
CASES = [
    ("UNet3d", "float32", (240, 240, 155), 1, 4),
    ("UNet3d", "bfloat16", (512, 512, 768), 16, 2),
    ("BasicUNet", "float32", (1024, 512, 40), 2, 128),
    ("BasicUNet", "bfloat16", (47, 79, 79), 1, 25),
    ("PlainConvUNet", "float32", (64, 64, 64), 1, 105),
    ("PlainConvUNet", "bfloat16", (32, 96, 96), 2, 14),
]
# (network, type, patch, batch, classes, scan, result). The peak is in the resampled logits, in the
# buffer of a scan that needs no resampling, and in the network on a scan that is padded.
PREDICTIONS = [
    ("UNet3d", "float32", (128, 128, 128), 1, 117, (128, 250, 128), (160, 300, 200)),
    ("BasicUNet", "bfloat16", (96, 96, 64), 2, 60, (96, 96, 250), (96, 96, 250)),
    ("PlainConvUNet", "float32", (128, 128, 96), 1, 14, (250, 100, 96), (300, 120, 96)),
]


@pytest.fixture(scope="module")
def page(browser, base):
    """Once the page has loaded, it must make no request and raise no error."""
    faults = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(base + "book/out_of_memory.html", wait_until="networkidle")
        page.on("request", lambda request: faults.append(request.url))
        yield page
    assert faults == []


def fill(page, network="UNet3d", dtype="float32", task="training", **numbers):
    page.select_option("[name=task]", task)
    page.select_option("[name=network]", network)
    page.select_option("[name=dtype]", dtype)
    for name, value in (USUAL | numbers).items():
        page.fill(f"#fit-form [name={name}]", str(value))


def shown(page, fix):
    """The figure that a reader sees, in bytes."""
    words = page.locator(f"[data-fix={fix}]").text_content()
    return float(re.search(r"([\d.,]+) GiB", words)[1].replace(",", "")) * 2**30


@pytest.mark.parametrize(("network", "dtype", "patch", "batch", "classes"), CASES)
def test_each_figure_is_within_a_tenth_of_estimate(page, network, dtype, patch, batch, classes):
    sides = dict(zip(("depth", "height", "width"), patch, strict=True))
    fill(page, network, dtype, batch=batch, classes=classes, **sides)
    with torch.device("meta"):
        model = NETWORKS[network].make(classes).to(TYPES[dtype])
        volume = torch.empty(batch, 1, *patch, dtype=TYPES[dtype])
        labels = torch.empty(batch, *patch, dtype=torch.long)

    def step(model, loss, optimizer=None):
        return torchdiet.estimate(model, volume, target=labels, loss=loss, optimizer=optimizer)

    loss = torchdiet.DiceLoss(lambda_ce=1.0)
    plain = step(model, plain_loss, torch.optim.Adam(model.parameters()))
    state = plain.parts["optimizer"]  # given the optimizer, `estimate` takes twice as long
    peaks = {"plain": plain.peak_bytes}
    for fix, fixed in {"dice_loss": model, "slabwise": torchdiet.slabwise(model)}.items():
        peaks[fix] = step(fixed, loss).peak_bytes + state
    ratios = {fix: shown(page, fix) / peak for fix, peak in peaks.items()}
    assert ratios == pytest.approx(dict.fromkeys(peaks, 1), abs=0.1)


def blended(model, scan, patch, batch, classes):
    """The usual sliding window. The overlap does not change its peak, so there is none."""
    sides = [max(pair) for pair in zip(scan.shape[2:], patch, strict=True)]
    sums, weights = scan.new_zeros(1, classes, *sides), scan.new_zeros(1, 1, *sides)
    for output in model(scan.new_zeros(batch, 1, *patch)):
        sums[0, :, *map(slice, patch)].add_(output)
    return sums.div_(weights)[..., *map(slice, scan.shape[2:])]


@pytest.mark.parametrize("case", PREDICTIONS, ids=[case[0] for case in PREDICTIONS])
def test_each_figure_for_a_prediction_is_within_a_tenth_of_estimate(page, monkeypatch, case):
    network, dtype, patch, batch, classes, scan, result = case
    names = ["depth", "height", "width"]
    names += [a + b.title() for a, b in itertools.product(("scan", "result"), names)]
    sides = dict(zip(names, (*patch, *scan, *result), strict=True))
    fill(page, network, dtype, "prediction", batch=batch, classes=classes, **sides)
    # Take the path and the chunks of a GPU. Fake tensors have no values to search for NaN.
    monkeypatch.setattr(labeller, "can_load", lambda _: False)
    monkeypatch.setattr(labeller, "_CPU_CHUNK", labeller._GPU_CHUNK)
    monkeypatch.setattr(labeller, "_make_finite", lambda _: None)

    def plain(model, x):
        logits = blended(model, x, patch, batch, classes)
        if result != scan:
            logits = F.interpolate(logits, result, mode="trilinear")
        return logits.argmax(1)

    def from_logits(model, x):
        return torchdiet.labels_from_logits(blended(model, x, patch, batch, classes), result)

    def predict(model, x):
        return torchdiet.predict(model, x, window=patch, overlap=0, size=result, batch_size=batch)

    class Prediction(torch.nn.Module):
        def __init__(self, way):
            super().__init__()
            self.model, self.way = NETWORKS[network].make(classes).to(TYPES[dtype]), way

        def forward(self, x):
            return self.way(self.model, x)

    ratios = {}
    for fix, way in {"plain": plain, "labels_from_logits": from_logits, "predict": predict}.items():
        with torch.device("meta"):
            model, volume = Prediction(way), torch.empty(1, 1, *scan, dtype=TYPES[dtype])
        ratios[fix] = shown(page, fix) / torchdiet.estimate(model, volume, train=False).peak_bytes
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.1)


def test_the_scan_s_fields_count_only_in_a_prediction(page):
    fill(page, task="prediction", scanDepth=0)
    assert "Scan depth must be a whole number" in page.locator("#fit-result").text_content()
    fill(page)
    assert not page.locator("[name=scanDepth]").is_visible()
    assert page.locator("[data-fix]").count() == 3


def test_the_cases_cover_all_that_the_form_offers(page):
    networks, types = (
        page.eval_on_selector_all(f"[name={name}] option", "all => all.map((o) => o.value)")
        for name in ("network", "dtype")
    )
    assert {case[:2] for case in CASES} == {(n, t) for n in networks for t in types}


def test_the_python_on_the_page_gives_the_calculator_s_figure(page):
    fill(page, depth=192, height=192, classes=32)
    names = {}
    exec(page.locator("article .highlight-python pre").text_content(), names)
    assert shown(page, "dice_loss") == pytest.approx(names["step"].peak_bytes, rel=0.01)


def test_the_verdict_leaves_room_and_says_that_it_is_predicted(page):
    fill(page)
    peak = shown(page, "plain") / 2**30
    outcomes = {peak - 0.1: "Will not fit", 1.2 * peak + 1.4: "Too close"}
    for capacity, words in (outcomes | {1.2 * peak + 1.6: "Should fit"}).items():
        page.fill("[name=capacity]", f"{capacity:.2f}")
        assert words in page.locator("[data-fix=plain]").text_content()
    assert "Predicted from fake tensors" in page.locator("#fit-result").text_content()


def test_the_keyboard_chooses_a_gpu_and_enter_sends_nothing(page):
    page.select_option("[name=gpu]", label="Colab's T4")
    page.focus("[name=gpu]")
    for key in ("ArrowDown", "Tab", "Enter"):
        page.keyboard.press(key)
    assert "Your GPU: 23.5 GiB" in page.locator("#fit-result").text_content()
    assert "?" not in page.url


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"depth": 31}, "Patch depth must be a whole number from 32 to 1024"),
        ({"height": 1025}, "Patch height must be"),
        ({"width": ""}, "Patch width must be"),
        ({"batch": 1.5}, "Batch size must be a whole number"),
        ({"classes": 129}, "Classes must be"),
        ({"capacity": -1}, "GiB must be a number"),
        ({"depth": 32, "height": 32}, "patch is too small"),
        ({"network": "PlainConvUNet", "width": 100}, "multiple of 32 for nnU-Net's PlainConvUNet"),
    ],
)
def test_what_it_cannot_predict_is_refused_by_name(page, values, words):
    fill(page, **values)
    assert words in page.locator("#fit-result").text_content()
    assert page.locator("[data-fix]").count() == 0
