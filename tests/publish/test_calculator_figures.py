"""What the "Will it fit?" calculator is built from. tests/website checks the figures it shows."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import torchdiet
from torchdiet.publish.extensions.calculator import plain_loss
from torchdiet.publish.extensions.calculator_networks import NETWORKS


def basic_unet(classes):
    return pytest.importorskip("monai.networks.nets").BasicUNet(3, 1, classes)


def plain_conv_unet(classes):
    unet = pytest.importorskip("dynamic_network_architectures.architectures.unet")
    return unet.PlainConvUNet(
        *(1, 6, [32, 64, 128, 256, 320, 320], nn.Conv3d, 3, [1, 2, 2, 2, 2, 2], 2, classes, 2),
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


@pytest.mark.parametrize(
    ("name", "make", "patch"),
    [("BasicUNet", basic_unet, (120, 96, 75)), ("PlainConvUNet", plain_conv_unet, (128, 96, 64))],
)
def test_an_imitation_needs_the_memory_of_the_real_network(name, make, patch):
    volume = torch.empty(2, 1, *patch, device="meta")

    def sizes(model):
        step = torchdiet.estimate(model, volume)
        in_slabs = torchdiet.slabwise(model).plan(volume)
        window = torchdiet.estimate(model, volume, train=False)
        return step.parts["parameters"], step.peak_bytes, in_slabs.peak_bytes, window.peak_bytes

    assert sizes(NETWORKS[name].make(5)) == pytest.approx(sizes(make(5)), rel=0.01)


def test_the_plain_loss_is_the_loss_that_dice_loss_computes():
    logits, labels = torch.randn(2, 3, 8, 8, 8), torch.randint(3, (2, 8, 8, 8))
    expected = torchdiet.dice_loss(logits, labels, lambda_ce=1.0)
    torch.testing.assert_close(plain_loss(logits, labels), expected)


def test_loading_the_extension_makes_no_figures():
    pytest.importorskip("sphinx")
    code = "import sys, torchdiet.publish.extensions.oom_page\n"
    code += "sys.exit('torchdiet.publish.extensions.calculator' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
