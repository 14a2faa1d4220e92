"""The budget that a first step sets holds for later ones with other values."""

import pytest
import torch
from checks import memory_of
from live_checks import live
from torch import nn

import checkmate_py as cm


class Masked(nn.Linear):
    def __init__(self, function):
        super().__init__(2, 8)
        self.function, self.token = function, nn.Parameter(torch.ones(8))

    def forward(self, x, mask):
        return self.function(super().forward(x), mask, self.token).sum()


def put(hidden, mask, token):
    hidden[mask] = token
    return hidden


def put_in_a_view(hidden, mask, token):
    hidden[..., :4][mask] = token[:4]
    return hidden


def assert_holds(model, *batches):
    """In the budget of the first, which nothing may raise."""
    ours, budgets = live(model), []
    for batch in (batches[0], *batches):
        peak_bytes = memory_of(lambda batch=batch: (ours(*batch).backward(), ours.zero_grad()))[0]
        budgets.append(cm.schedules(ours)[-1].budget_bytes)
        assert peak_bytes <= budgets[-1]
    assert len(set(budgets)) == 1


@pytest.mark.parametrize(
    "function",
    [
        put,
        put_in_a_view,
        lambda hidden, mask, token: hidden.masked_fill(mask[..., None], token[0]),
        lambda hidden, mask, token: hidden.masked_scatter(mask[..., None], hidden.sin()),
    ],
)
def test_a_mask_that_grows(function):
    x, noise = torch.randn(8, 16, 32, 2), torch.rand(8, 16, 32)
    assert_holds(Masked(function), *((x, noise < share) for share in (0.01, 0.5, 0.999, 1)))


def test_bags_that_fill_up():
    indices = torch.randint(16, (4096,))
    model = nn.EmbeddingBag(16, 32, mode="max")
    model.register_forward_hook(lambda _, __, output: output.sum())
    assert_holds(model, (indices, torch.zeros(2048, dtype=torch.long)), (indices, torch.arange(0, 4096, 2)))


def test_a_conjugated_gradient_is_copied():
    model = Masked(lambda hidden, *_: (torch.complex(hidden, hidden).exp().conj() * 2j).imag)
    assert_holds(model, (torch.randn(2048, 2), None))


def test_backward_is_counted_from_a_returned_view_that_was_written_to():
    class Writes(nn.Linear):
        def forward(self, x):
            view = (hidden := super().forward(x).sin())[1:]
            hidden.mul_(2)
            return view

    ours = live(Writes(8, 8))
    ours(torch.randn(64, 8)).sum().backward()
    assert "SinBackward_1" in {op.name for op in cm.schedules(ours)[-1].problem.ops}


def test_a_dimension_of_one_does_not_hide_a_gradients_memory_format():
    def pooled(hidden, *_):
        deep = hidden.permute(0, 3, 1, 2).contiguous().unsqueeze(2)
        return nn.functional.max_pool3d(deep, (1, 2, 2), 1).squeeze(2).movedim(1, -1).reshape(-1, 8).square()

    assert_holds(Masked(pooled), (torch.randn(6, 14, 17, 2), None))
