"""Live capture on CUDA. No test here reads a tensor's values, so all run on the null GPU too."""

import copy

import pytest
import torch
import torch.distributed as dist
from checks import Dispatched
from conftest import needs_gpu
from live_checks import live, step_peak
from models import Lambda, Scored, convnet, images, loss_of, perceptron
from torch import nn
from torch.distributed.fsdp import fully_shard

import checkmate_py as cm

pytestmark = [pytest.mark.cuda, pytest.mark.no_values, needs_gpu]


def assert_every_step_fits(model, loss_of, share, sizes=(1, 1), ours=None):
    """`loss_of` takes the model and a share of the full size."""

    def peak(twin, size):
        return step_peak(twin, lambda m: loss_of(m, size), "cuda")

    peak(model, 1)
    budget = int(share * peak(model, 1))
    ours = cm.optimize(ours or copy.deepcopy(model), budget, capture="live", time_limit=0.3)
    assert max(peak(ours, size) for size in sizes) <= budget
    assert cm.schedules(ours)[-1].recomputed
    return ours


def rows(size):
    return torch.empty(2**15, 256, device="cuda")[: int(size * 2**15)]


def test_a_transformer_under_autocast_at_changing_lengths():
    layers = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(6)))
    x = torch.empty(32, 512, 256, device="cuda")
    batches = {size: x[:, : int(512 * size)].contiguous() for size in (0.5, 0.7, 1)}

    def loss(model, size):
        with torch.autocast("cuda", torch.bfloat16):
            return model(batches[size])

    assert_every_step_fits(Scored(layers).cuda(), loss, 0.5, (0.5, 0.5, 1, 0.7, 1))


def test_convolutions_without_cudnn():
    x = images(64, 64, "cuda")
    with torch.backends.cudnn.flags(enabled=False):
        assert_every_step_fits(Scored(convnet(10, 0.1, 32)).cuda(), lambda m, _: m(x), 0.5)


def test_what_runs_on_a_side_stream_or_adds_in_any_order_runs_once():
    side, x = torch.cuda.Stream(), rows(1)

    def forward(m, x):
        hidden = m.front(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            hidden = hidden.atan().atan()
        torch.cuda.current_stream().wait_stream(side)
        places = torch.zeros(len(x), dtype=torch.long, device="cuda")
        return loss_of(m.back(hidden.index_add(0, places, hidden)))

    ours = live(Lambda(forward, front=perceptron(3, 256), back=perceptron(3, 256)).cuda())
    ours(x).backward()
    with Dispatched() as dispatched:
        ours(x).backward()
    assert [len(dispatched.batches(op)) for op in ("atan", "index_add")] == [2, 1]
    assert cm.schedules(ours)[0].recomputed


def test_a_function_finds_its_gpu():
    model, x = perceptron(12, 256).cuda(), rows(1)
    ours = cm.optimize(lambda: loss_of(model(x)), "50%", capture="live", time_limit=0.3)
    assert step_peak(model, lambda _: ours(), "cuda") <= cm.schedules(ours)[0].budget_bytes
    assert cm.schedules(ours)[0].device_type == "cuda"


@pytest.fixture
def two_made_up_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("checkmate_py._planning.once.once_for_all", lambda _, work: work())
        yield
    dist.destroy_process_group()


def collectives_of(model, x):
    with Dispatched() as dispatched:
        model(x).backward()
    return [op for op, _ in dispatched.calls if "gather_" in op or "reduce_" in op]


def test_sync_batch_norm_talks_as_often_as_in_eager(two_made_up_ranks, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)  # or it would look at its counts
    monkeypatch.setattr(dist.ProcessGroup, "_get_backend_name", lambda _: "gloo")  # the other way needs a real one
    layers = (nn.Sequential(perceptron(2, 256), nn.SyncBatchNorm(256)) for _ in range(4))
    model, x = Scored(nn.Sequential(*layers)).cuda(), rows(1)
    ours = assert_every_step_fits(model, lambda m, _: m(x), 0.65)
    assert collectives_of(ours, x) == collectives_of(model, x) != []


def test_a_whole_sharded_model(two_made_up_ranks):
    models, x = [Scored(nn.Sequential(*(perceptron(3, 256) for _ in range(5)))).cuda() for _ in range(2)], rows(1)
    for model in models:
        for part in (*model.net, model):
            fully_shard(part)
    assert_every_step_fits(models[0], lambda m, _: m(x), 0.5, ours=models[1])
    assert collectives_of(models[1], x) == collectives_of(models[0], x) != []
