"""The formulas that the guide offers for pasting."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torchdiet

GUIDE = (Path(__file__).parents[2] / "book" / "losses.md").read_text()


@pytest.mark.parametrize("case", ["perfect", "hopeless", "ignored", "absent class"])
def test_each_formula_has_a_finite_value_and_gradient(case):
    labels = torch.randint(1 if case == "absent class" else 3, (2, 8, 8))
    logits = F.one_hot(labels, 3).movedim(-1, 1) * (-200.0 if case == "hopeless" else 200.0)
    mask = torch.tensor([True, case != "ignored"])[:, None, None].expand(2, 8, 8)
    options = {"mask": mask, "squares": True, "focal_gamma": 2.0}
    sums = torchdiet.dice_sums(logits.requires_grad_(), labels, **options)
    formulas = re.findall(r"^\w+ = (.*\bsums\..*)$", GUIDE, re.MULTILINE)
    assert len(formulas) >= 5
    for formula in formulas:
        value = eval(formula, {"sums": sums})
        assert value.isfinite(), formula
        assert torch.autograd.grad(value, logits, retain_graph=True)[0].isfinite().all(), formula
