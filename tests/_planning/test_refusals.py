"""A refusal's advice fits its cause, and works."""

import re

import pytest
import torch
from checks import QUICK
from models import Scored, perceptron, table
from torch import nn
from torch.nn import functional

import checkmate_py as cm

CAPTURES = pytest.mark.parametrize("capture", ["trace", "live"])


class Language(nn.Module):
    def __init__(self, returns):
        super().__init__()
        self.embed, self.lm_head, self.returns = nn.Embedding(512, 16), nn.Linear(16, 512), returns

    def forward(self, tokens):
        logits = self.lm_head(self.embed(tokens))
        if self.returns == "logits":
            return logits
        loss = functional.cross_entropy(logits, tokens)
        return {"loss": loss, "logits": logits} if self.returns == "both" else loss


def tokens():
    return torch.randint(512, (1024,))


def refusal(model, x, budget, **options):
    with pytest.raises(cm.BudgetTooSmall) as error:
        cm.plan(model, x, budget=budget, time_limit=QUICK, **options)
    assert not re.search(r"[a-z]_\d", str(error.value))
    return str(error.value)


def fits(model, x, budget, **options):
    return cm.plan(model, x, budget=budget, time_limit=QUICK, **options).peak_bytes <= budget


def test_large_logits():
    assert re.search(r"test_refusals\.py:\d+.*lm_head.*drop_logits=True", refusal(Language("both"), tokens(), 2**20))
    assert fits(Language("both"), tokens(), 2**20, drop_logits=True)
    text = refusal(Language("logits"), tokens(), 2**20)
    assert "return the loss in place of the outputs" in text and "drop_logits" not in text
    assert fits(Language("loss"), tokens(), 2**20)
    text = refusal(Language("both"), tokens(), 7 * 2**20, capture="live")
    assert "return only the loss" in text and "drop_logits" not in text
    assert fits(Language("loss"), tokens(), 7 * 2**20, capture="live")


def test_modules_keep_their_names_behind_a_function():
    model, x = Language("both"), tokens()
    schedule = cm.plan(model, x, budget="min", time_limit=QUICK, drop_logits=True)
    page = cm.report(schedule).html()
    assert "<td>embed</td>" in page and "cell_contents" not in page
    assert len(cm.share_buffers(schedule, exempt="embed").ranges) < len(cm.share_buffers(schedule).ranges)
    text = refusal(lambda x: model(x)["logits"], x, 2**20)
    assert re.search(r"in (model\.)?lm_head", text) and "cell_contents" not in text


def test_exact_is_blamed_only_where_it_is_the_cause():
    assert "leave out `exact` (it then fits)" in refusal(Language("loss"), tokens(), 2**20, exact=True)
    assert "exact" not in refusal(Language("loss"), tokens(), 2**20, exact=True, capture="live")
    assert "exact" not in refusal(Scored(nn.Linear(16, 16)), table(), 2**14, exact=True)


@CAPTURES
def test_gradients_that_alone_pass_the_budget(capture):
    model, x = Scored(perceptron(4, 256)), torch.randn(2, 256)
    text = refusal(model, x, 2**19, capture=capture)
    assert "gradients alone take 1.0 MiB" in text and text.endswith("Raise the budget, or train fewer parameters.")
    model.net[:3].requires_grad_(False)
    assert fits(model, x, 2**19, capture=capture)


@CAPTURES
def test_the_gradient_of_an_input_shrinks_with_the_batch(capture):
    text = refusal(Scored(perceptron(1)), table(4096).requires_grad_(), 2**17, capture=capture)
    assert text.endswith("Raise the budget, or use a smaller batch.")
    assert fits(Scored(perceptron(1)), table(64).requires_grad_(), 2**17, capture=capture)


@CAPTURES
def test_a_reserve_or_a_switch_that_takes_the_room(capture):
    model, x = Scored(perceptron(8)), table()
    text = refusal(model, x, 400_000, capture=capture, reserve=390_000)
    spare = int(re.search(r"lower the reserve to (\d+) bytes", text)[1])
    assert "within 400000 bytes" in text and fits(model, x, 400_000, capture=capture, reserve=spare)
    assert "leave out `without` (it then fits)" in refusal(model, x, 400_000, capture=capture, without="recompute")


@CAPTURES
def test_a_percentage_without_its_sign(capture):
    assert "write '60%'" in refusal(Scored(perceptron(1)), table(), 60, capture=capture, reserve=1024)
