"""Run by test_distributed.py under torchrun, as two ranks with a cache each."""

import copy
import os
import sys

import pytest
import torch
import torch.distributed as dist
from checks import QUICK, Dispatched, assert_same, memory_of
from haste import hurry
from models import Lambda, Residual, Scored, loss_of, perceptron, table
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel

import checkmate_py as cm
import checkmate_py._planning.planner


def total(number):
    dist.all_reduce(summed := torch.tensor(number))
    return int(summed)


def twins(build):
    torch.manual_seed(0)
    model = build()
    return model, copy.deepcopy(model)


def tied_and_unused():
    def forward(self, ids):
        hidden = self.net(self.norm(self.embedding(ids)))
        return self.head(hidden), self.ignored(hidden)

    parts = {"embedding": nn.Embedding(40, 16), "head": nn.Linear(16, 40), "norm": nn.BatchNorm1d(16)}
    parts["head"].weight = parts["embedding"].weight
    return Lambda(forward, net=perceptron(6), ignored=nn.Linear(16, 2), unused=nn.Linear(2, 2), **parts)


def ddp_gradients_are_those_of_plain_ddp():
    eager, ours = twins(tied_and_unused)
    cm.optimize(ours, "80%", exact=True, time_limit=QUICK)
    seen = []
    for model in (eager, ours):
        model.net[2][0].weight.register_hook(lambda gradient: gradient * 3)
        wrapped = DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=0.001)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(dist.get_rank())
        for _ in range(3):
            optimizer.zero_grad()
            with wrapped.no_sync():
                loss_of(wrapped(torch.randint(40, (512,)))[0]).backward()
            loss_of(wrapped(torch.randint(40, (512,)))[0]).backward()
            optimizer.step()
        seen.append(([p.grad for p in model.parameters()], dict(model.state_dict())))
    assert_same(*seen, 0)
    assert cm.schedules(ours)[0].recomputed
    assert cm.verify(wrapped, torch.randint(40, (512,))).drift == 0


def buckets_leave_while_backward_runs_and_one_rank_solves():
    solves, progress, new_schedule = [], [], checkmate_py._planning.planner.new_schedule
    wrapped = DistributedDataParallel(cm.optimize(perceptron(8), "70%", time_limit=QUICK), bucket_cap_mb=0.001)

    def send(_, bucket):
        progress.append(len(dispatched.batches("mm")))
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    wrapped.register_comm_hook(None, send)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "checkmate_py._planning.planner.new_schedule", lambda *given: solves.append(1) or new_schedule(*given)
        )
        for _ in range(3):
            loss = loss_of(wrapped(table()))
            progress.clear()
            with Dispatched() as dispatched:
                loss.backward()
    assert len(set(progress)) >= 4
    assert total(len(solves)) == 1


def a_refusal_holds_up_no_other_rank():
    with pytest.raises(cm.BudgetTooSmall):  # the rank that takes it on fails
        cm.optimize(perceptron(2), 100)(table())
    if dist.get_rank() == 0:
        with pytest.raises(cm.BudgetTooSmall):
            cm.optimize(perceptron(3), 100)(table())
    else:
        cm.optimize(perceptron(3), "90%", time_limit=QUICK)(table()).sum().backward()
    assert total(1) == 2


def what_cannot_be_traced_is_refused_with_the_way_out():
    with pytest.raises(cm.CheckmateError, match=r"`\.module`"):
        cm.optimize(DistributedDataParallel(perceptron(1)), "min", capture="trace")(table())

    def talks(self, x):
        dist.all_reduce(scale := x.sum())
        return self.net(x) / scale

    with pytest.raises(cm.CheckmateError, match=r"distributed_job\.py.*submodule"):
        cm.optimize(Lambda(talks, net=perceptron(1)), "min", capture="trace")(table())


def sharded_blocks_train_as_plain_fsdp():
    eager, ours = twins(lambda: nn.Sequential(*(nn.Sequential(perceptron(3), nn.Dropout(0.2)) for _ in range(3))))
    seen = []
    for model in (eager, ours):
        for block in model:
            fully_shard(block)
            if model is ours:
                cm.optimize(block, "min", exact=True, time_limit=QUICK)
        fully_shard(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(dist.get_rank())
        for step in range(3):
            optimizer.zero_grad()
            model[1].train(step < 2)
            loss_of(model(table())).backward()
            optimizer.step()
        seen.append([(p.grad.full_tensor(), p.full_tensor()) for p in model.parameters()])
    assert_same(*seen, 0)
    assert all(schedule.recomputed for schedule in cm.schedules(ours))
    with pytest.raises(cm.CheckmateError, match="each sharded block"):
        cm.optimize(eager, "min", capture="trace")(table())


def rank_batch(rows=2048):
    return torch.randn(rows, 16, generator=torch.Generator().manual_seed(dist.get_rank()))


def assert_trains_live(eager, ours, share, gradients_of, wrap=lambda model: model):
    """With eager's collectives, each once, and within one budget at every step."""
    x, seen = rank_batch(), []
    wrapped = [wrap(model) for model in (eager, ours)]

    def step(model):
        model.zero_grad()
        torch.manual_seed(1)
        model(x).backward()

    for _ in range(2):  # DDP makes its buckets anew
        step(wrapped[0]), step(wrapped[1])
    eager.zero_grad(), ours.zero_grad()
    budget = int(share * memory_of(lambda: step(wrapped[0]))[0])
    cm.optimize(ours, budget, time_limit=QUICK)
    for _ in range(2):
        ours.zero_grad()
        assert memory_of(lambda: step(wrapped[1]))[0] <= budget
    step(wrapped[0])
    for model in wrapped:
        with Dispatched() as dispatched:
            step(model)
        seen.append((gradients_of(model), [op for op, _ in dispatched.calls if op.startswith(("all", "_all", "_red"))]))
    assert_same(*seen, 0)
    assert seen[0][1] and cm.schedules(ours)[-1].capture == "live" and cm.schedules(ours)[-1].recomputed


def a_whole_sharded_model_has_one_budget():
    def blocks():
        return Scored(nn.Sequential(*(Residual(perceptron(3), nn.Dropout(0.2)) for _ in range(5))))

    models = twins(blocks)
    for model in models:
        for part in (*model.net, model):
            fully_shard(part)
    assert_trains_live(*models, 0.5, lambda model: [p.grad.full_tensor() for p in model.parameters()])


def no_gathered_weight_outlasts_its_block():
    """The weights outweigh the activations, and this is the first forward of all."""
    torch.manual_seed(0)
    peaks, x = [], torch.randn(4, 256)
    for is_ours in (False, True):
        model = Scored(perceptron(12, 256))
        for part in (*model.net, model):
            fully_shard(part)
        if is_ours:
            cm.optimize(model, "1GiB", time_limit=QUICK)
        losses = []
        peaks.append([memory_of(lambda m=model, kept=losses: kept.append(m(x)))[1] for _ in range(2)])
        sum(losses).backward()
    assert max(peaks[1]) < max(peaks[0]) + 256 * 256 * 4


class SyncNorm(nn.SyncBatchNorm):
    """PyTorch's own kernels are for GPUs. This does their work, with a collective in forward and one in backward."""

    def forward(self, x):
        mean, square = all_reduce(torch.stack([x.mean(0), x.square().mean(0)])) / dist.get_world_size()
        self.running_mean.lerp_(mean.detach(), 0.1)
        return (x - mean) * (square - mean.square() + self.eps).rsqrt() * self.weight + self.bias


def norms_across_ranks_under_ddp():
    models = twins(lambda: Scored(nn.Sequential(*(nn.Sequential(perceptron(1), SyncNorm(16)) for _ in range(6)))))

    def state_of(model):
        return [p.grad for p in model.parameters()], dict(model.state_dict())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None)
        assert_trains_live(*models, 0.5, state_of, DistributedDataParallel)


if __name__ == "__main__":
    hurry()
    dist.init_process_group("gloo")
    os.environ["CHECKMATE_CACHE"] = os.path.join(sys.argv[1], f"rank{dist.get_rank()}")
    ddp_gradients_are_those_of_plain_ddp()
    buckets_leave_while_backward_runs_and_one_rank_solves()
    a_refusal_holds_up_no_other_rank()
    what_cannot_be_traced_is_refused_with_the_way_out()
    sharded_blocks_train_as_plain_fsdp()
    a_whole_sharded_model_has_one_budget()
    no_gathered_weight_outlasts_its_block()
    norms_across_ranks_under_ddp()
    print("all is well", flush=True)
    dist.barrier()
    dist.destroy_process_group()
