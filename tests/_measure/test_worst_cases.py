"""The budget holds for a later batch whose values need more workspace than the first one's."""

import pytest
import torch
import torch.nn.functional as F
from checks import optimized, peak_of
from models import Lambda
from torch import nn

import checkmate_py as cm

SIDE = 24


@torch.library.custom_op("checkmate_tests::masked_sum", mutates_args=())
def masked_sum(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return x[mask.expand_as(x)].sum()


masked_sum.register_fake(lambda x, mask: x.new_empty(()))


def write(hidden, mask):
    hidden.view(SIDE, SIDE, -1, 2)[mask.expand(SIDE, SIDE, SIDE // 2 + 1)[..., 1:]] = torch.ones(2)
    return hidden


def largest_of_bags(hidden, mask):
    ids = mask.flatten().long().repeat(8)[:, None]
    return F.embedding_bag(ids, hidden[0], mode="max", padding_idx=0).sum()


USES = {
    "index_put": write,
    "masked_scatter": lambda hidden, mask: hidden.detach().masked_scatter(mask, hidden),
    "nonzero_static": lambda hidden, mask: hidden.sum() * mask.expand_as(hidden).nonzero_static(size=2).sum(),
    "isin": lambda hidden, mask: hidden.sum() * torch.isin(hidden.detach() * mask, hidden.detach()[0]).sum(),
    "embedding_bag": largest_of_bags,
    "custom op": lambda hidden, mask: hidden * masked_sum(hidden.detach(), mask),
}


@pytest.mark.parametrize("name", USES)
def test_a_full_mask_after_an_empty_one(name, empty_cache):
    model = Lambda(lambda self, x, mask: USES[name](self.net(x), mask).mean(), net=nn.Linear(2, SIDE))
    ours, x = optimized(model, capture="trace"), torch.randn(SIDE, SIDE, 2)
    peaks = [peak_of(ours, x, torch.full((SIDE, SIDE, 1), each)) for each in (False, True)]
    (schedule,) = cm.schedules(ours)
    assert peaks[0] < peaks[1] <= schedule.budget_bytes


def test_a_mask_that_can_select_no_more_than_its_source_has(empty_cache):
    def forward(self, x, mask):
        return x.masked_scatter(mask, self.net(x[:900])).mean()

    ours, x = optimized(Lambda(forward, net=nn.Linear(16, 16)), capture="trace"), torch.randn(1000, 16)
    peaks = [peak_of(ours, x, torch.arange(1000)[:, None] < count) for count in (1, 500, 899, 900)]
    assert peaks[0] < max(peaks) <= cm.schedules(ours)[0].budget_bytes


def test_one_group_that_takes_every_row(empty_cache):
    model = Lambda(lambda self, x, ends: F.grouped_mm(self.net(x), self.weights, offs=ends).float().square().mean())
    model.net, model.weights = nn.Linear(64, 64), nn.Parameter(torch.randn(4, 64, 64))
    ours, x = optimized(model.bfloat16(), capture="trace"), torch.randn(1024, 64).bfloat16()
    shares = [256, 512, 768, 1024], [0, 0, 1024, 1024]
    peaks = [peak_of(ours, x, torch.tensor(ends, dtype=torch.int32)) for ends in shares]
    assert max(peaks) <= cm.schedules(ours)[0].budget_bytes


def test_a_matrix_exponential_of_a_larger_norm(empty_cache):
    ours = optimized(Lambda(lambda self, x: torch.matrix_exp(self.net(x)).mean(), net=nn.Linear(2, 2, False)))
    peaks = [peak_of(ours, torch.randn(500, 2, 2) * scale) for scale in (1e-9, 1, 30)]
    assert peaks[0] < max(peaks) <= cm.schedules(ours)[0].budget_bytes
