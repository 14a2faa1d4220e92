"""A limit on the whole run: `memory=`, and no budget at all."""

import copy
import io
import logging
from functools import partial

import pytest
import torch
from checks import QUICK, Dispatched, assert_same, memory_of, optimized
from models import Scored
from torch import nn

import checkmate_py as cm
from checkmate_py._torch.device import Cpu

KIB = 1024
WEIGHTS = 12 * (128 * 128 + 128) * 4  # 774 KiB. At 128 rows, eager keeps twice that
CPU = torch.device("cpu")

both = pytest.mark.parametrize("capture", ["trace", "live"])


def layers():
    return Scored(nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.GELU()) for _ in range(12))))


def rows(count=128):
    return torch.randn(count, 128)


def limited(model, nbytes, **options):
    return cm.optimize(model, memory=nbytes, time_limit=QUICK, **options)


def stepper(model, optimizer, batches):
    def step():
        for batch in batches:
            model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def later_peak(step):
    step()
    step()
    return memory_of(step)[0]


def step_in_hooks(model, release=True):
    optimizers = {weight: torch.optim.AdamW([weight]) for weight in model.parameters()}

    def hook(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad(set_to_none=release)

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(hook)


@both
@pytest.mark.parametrize("passes", [1, 3])
def test_the_whole_run_fits_with_gradients_counted_once(capture, passes, ambient):
    memory, x = 4 * WEIGHTS + 700 * KIB, rows()
    model = limited(layers(), ambient + memory, optimizer="adamw", capture=capture)
    step = stepper(model, torch.optim.AdamW(model.parameters()), [x] * passes)
    assert 3 * WEIGHTS + x.nbytes + later_peak(step) <= memory
    assert cm.schedules(model)[-1].recomputed


@both
def test_released_gradients_train_as_eager(capture, ambient):
    batches, results = [rows() for _ in range(3)], []
    for memory in (None, ambient + 5 * WEIGHTS + 900 * KIB):
        torch.manual_seed(1)
        model = layers()
        model.net[3][0].weight = model.net[7][0].weight
        if memory:
            limited(model, memory, capture=capture, exact=True)
        step = stepper(model, torch.optim.AdamW(model.parameters()), batches)
        step(), step()
        results.append([weight.detach() for weight in model.parameters()])
        del step
    assert any("release" in schedule.rewrites and schedule.recomputed for schedule in cm.schedules(model))
    assert_same(*results, 0)


@both
def test_with_no_budget_nothing_is_recomputed_or_searched(capture, monkeypatch):
    monkeypatch.setattr("checkmate_py._solvers.local_search.Search.__init__", lambda *_, **__: pytest.fail("searched"))
    model = cm.optimize(layers(), capture=capture)
    step = stepper(model, torch.optim.AdamW(model.parameters()), [rows(), rows()])
    step(), step()
    (schedule,) = cm.schedules(model)
    assert not schedule.recomputed
    assert schedule.total.margin_bytes == int(0.1 * schedule.total.memory_bytes)


def test_with_no_budget_the_limit_is_the_device(monkeypatch, ambient):
    monkeypatch.setattr(Cpu, "free_bytes", lambda _: 3 * WEIGHTS + 1000 * KIB + ambient // 5)
    model, x = cm.optimize(layers(), time_limit=QUICK), rows(256)
    step = stepper(model, torch.optim.AdamW(model.parameters()), [x])
    capacity = ambient + WEIGHTS + x.nbytes + Cpu(CPU).free_bytes()
    assert ambient + 3 * WEIGHTS + x.nbytes + later_peak(step) <= 0.9 * capacity


def test_a_memory_above_the_devices_means_the_device(monkeypatch):
    monkeypatch.setattr(Cpu, "free_bytes", lambda _: WEIGHTS)
    with pytest.raises(cm.BudgetTooSmall, match=r"The device's .* is too little"):
        limited(layers(), "1TiB")(rows())


@both
@pytest.mark.parametrize("copies", [3.5, 4.1])
def test_a_refusal_has_the_breakdown_and_a_memory_that_works(capture, copies, ambient):
    model, x = layers(), rows(256)
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(cm.BudgetTooSmall) as refusal:
        limited(model, ambient + int(copies * WEIGHTS), capture=capture)(x)
    for part in ("parameters 774.0 KiB", "inputs 128.0 KiB", "gradients 774.0 KiB", "optimizer state (AdamW) 1.5 MiB"):
        assert part in str(refusal.value)
    smallest = refusal.value.smallest
    del refusal
    step = stepper(limited(model, smallest, capture=capture), optimizer, [x])
    assert ambient + 3 * WEIGHTS + x.nbytes + later_peak(step) <= smallest


def test_the_optimizer_is_found_or_else_assumed(ambient):
    model, memory = layers(), ambient + 3 * WEIGHTS
    with pytest.raises(cm.BudgetTooSmall, match="adamw is assumed"):
        limited(model, memory)(rows())
    optimizer = torch.optim.SGD(model.parameters())
    stepper(model, optimizer, [rows()])()
    assert "SGD" in cm.schedules(model)[0].total.optimizer


def test_other_tensors_count(ambient):
    reference, model, x = layers().requires_grad_(False), layers(), rows()
    memory = 5 * WEIGHTS + 700 * KIB
    step = stepper(limited(model, ambient + memory), torch.optim.AdamW(model.parameters()), [x])
    assert 4 * WEIGHTS + x.nbytes + later_peak(step) <= memory
    assert cm.schedules(model)[0].total.other_bytes == ambient + sum(w.nbytes for w in reference.parameters())


def test_tensors_that_come_later_count(ambient):
    model, x, memory = layers(), rows(), 6 * WEIGHTS
    step = stepper(limited(model, ambient + memory), torch.optim.AdamW(model.parameters()), [x])
    step()
    average = torch.zeros(WEIGHTS // 4)
    assert 3 * WEIGHTS + average.nbytes + x.nbytes + later_peak(step) <= memory


@pytest.mark.parametrize("as_views", [False, True])
def test_the_buckets_of_ddp_count(as_views, ambient, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        memory, x = (4 if as_views else 5) * WEIGHTS + 700 * KIB, rows()
        model = nn.parallel.DistributedDataParallel(
            limited(layers(), ambient + memory), gradient_as_bucket_view=as_views
        )
        step = stepper(model, torch.optim.AdamW(model.parameters()), [x, x])
        assert 4 * WEIGHTS + x.nbytes + later_peak(step) <= memory
    finally:
        torch.distributed.destroy_process_group()


@both
def test_gradients_that_hooks_use_up_count_only_until_then(capture, ambient):
    weights, x = [], rows(32)
    for memory in (None, 4 * WEIGHTS + 500 * KIB):  # with the weights of the first round
        torch.manual_seed(1)
        step_in_hooks(model := layers())
        if memory:
            limited(model, ambient + memory, capture=capture, exact=True)
        peak_bytes = later_peak(lambda model=model: model(x).backward())
        weights.append([weight.detach().clone() for weight in model.parameters()] if not memory else model)
        if not memory:
            for weight in model.parameters():
                weight._post_accumulate_grad_hooks.clear()
    assert 4 * WEIGHTS + x.nbytes + peak_bytes <= memory
    assert_same([weight.detach() for weight in weights[1].parameters()], weights[0], 0)


def test_hooks_that_keep_the_gradients_are_found_out(ambient):
    step_in_hooks(model := layers(), release=False)
    loss = limited(model, ambient + 3 * WEIGHTS + 500 * KIB)(rows(32))
    with pytest.raises(cm.BudgetTooSmall, match="hooks that use up the gradients"):
        loss.backward()


def test_a_plan_is_made_again_once_the_hooks_are_known(ambient):
    step_in_hooks(model := layers())
    limited(model, ambient + 4 * WEIGHTS + 500 * KIB)
    times = []
    for _ in range(2):
        model(rows()).backward()
        times.append(cm.schedules(model)[-1])
    assert "release" not in times[0].rewrites
    assert "release" in times[1].rewrites


@both
def test_a_second_call_holds_the_memory_or_is_refused(capture, ambient):
    model, x = layers(), rows()
    optimizer = torch.optim.AdamW(model.parameters())
    first = limited(model, ambient + 4 * WEIGHTS + 500 * KIB, capture=capture)(x)
    with pytest.raises(cm.BudgetTooSmall, match=r"earlier call of this model.*optimize on the function"):
        model(x)
    first.backward()

    def step():
        (model(x) + model(x)).backward()
        optimizer.step()
        optimizer.zero_grad()

    model.zero_grad()
    limited(model, ambient + (memory := 8 * WEIGHTS), capture=capture)
    assert 3 * WEIGHTS + x.nbytes + later_peak(step) <= memory


@both
def test_a_function_of_two_calls_fits(capture, ambient):
    model, x, memory = layers(), rows(), 4 * WEIGHTS + 900 * KIB
    pair = limited(lambda x: model(x) + model(-x), ambient + memory, capture=capture)
    assert 3 * WEIGHTS + x.nbytes + later_peak(stepper(pair, torch.optim.AdamW(model.parameters()), [x])) <= memory


@both
def test_a_second_call_with_a_budget_is_logged_once(capture, caplog):
    model, x = optimized(layers(), "70%", capture=capture), rows()
    with caplog.at_level(logging.WARNING, "checkmate_py"):
        for _ in range(2):
            loss = model(x)
            loss.backward()
        assert not caplog.records
        for _ in range(2):
            (model(x) + model(x)).backward()
    assert ["optimize on the function" in record.getMessage() for record in caplog.records] == [True]


def test_a_loss_outside_the_model_has_room(ambient):
    model, x, memory = layers().net, rows(), 4 * WEIGHTS + 700 * KIB
    limited(model, ambient + memory)
    step = stepper(lambda x: (model(x) - 1).square().mean(), torch.optim.AdamW(model.parameters()), [x, x])
    assert 3 * WEIGHTS + x.nbytes + later_peak(step) <= memory


@both
def test_a_stored_plan_holds_with_accumulation(capture, ambient, tmp_path):
    model, x, memory = layers(), rows(), 4 * WEIGHTS + 700 * KIB
    planned = cm.plan(model, x, memory=ambient + memory, optimizer="adamw", capture=capture, time_limit=QUICK)
    planned.save(tmp_path / "plan.json")
    schedule = cm.load(tmp_path / "plan.json")
    assert schedule.total == planned.total
    assert "optimizer state (adamw) 1.5 MiB" in str(schedule)
    step = stepper(cm.optimize(model, schedule=schedule), torch.optim.AdamW(model.parameters()), [x, x])
    assert 3 * WEIGHTS + x.nbytes + later_peak(step) <= memory


def test_copies_and_saved_models_keep_the_limit():
    model = layers()
    limited(model, 3 * WEIGHTS, optimizer=torch.optim.AdamW(model.parameters()), largest=rows(256))
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        with pytest.raises(cm.BudgetTooSmall, match=r"largest batch \(256x128.*optimizer state \(AdamW\)"):
            twin(rows(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "40%", "memory": "1GiB"}, "budget or a memory, not both"),
        ({"budget": "40%", "optimizer": "adamw"}, "counts no optimizer"),
        ({"memory": "40%"}, "Cannot read the memory"),
        ({"memory": 0}, "more than zero"),
        ({"memory": "1GiB", "optimizer": "adamax2"}, "no optimizer"),
        ({"memory": "1GiB", "arena": True}, "needs a `budget`"),
        ({"largest": 512}, "tuple of args or a dict"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(cm.CheckmateError, match=message):
        cm.optimize(layers(), **options)
    with pytest.raises(cm.CheckmateError, match=message):
        cm.plan(layers(), rows(), **options)


def test_a_memory_without_its_unit_gets_a_hint():
    with pytest.raises(cm.BudgetTooSmall, match="'24GiB'"):
        limited(layers(), 24)(rows())


def test_a_function_can_step_its_optimizer_in_hooks(ambient):
    step_in_hooks(model := layers())
    loss_of, x, memory = (
        limited(lambda x: model(x), ambient + 3 * WEIGHTS + 500 * KIB),
        rows(32),
        3 * WEIGHTS + 500 * KIB,
    )
    assert 3 * WEIGHTS + x.nbytes + later_peak(lambda: loss_of(x).backward()) <= memory


@both
def test_the_largest_batch_is_planned_again_for_accumulation(capture):
    model, largest = layers(), rows(512)
    with pytest.raises(cm.BudgetTooSmall) as refusal:
        limited(model, 1, largest=largest, capture=capture)(rows(8))
    smallest = refusal.value.smallest
    del refusal
    limited(model, smallest + 16 * KIB, largest={"x": largest}, capture=capture)(x=rows(8)).backward()
    with pytest.raises(cm.BudgetTooSmall, match=r"largest batch.*beside the gradients"):
        model(x=rows(8))


def test_a_short_live_step_replays_nothing():
    model = optimized(layers(), "80%", capture="live")
    model(rows(1024)).backward()
    for count, replays in ((64, False), (1000, True)):
        loss = model(rows(count))
        with Dispatched() as seen:
            loss.backward()
        assert bool(seen.batches("gelu") + seen.batches("addmm")) == replays


def test_a_live_share_stays_that_of_the_largest_batch():
    model = optimized(layers(), "60%", capture="live", largest=rows(1024))
    for count in (16, 1024, 1100):
        model(rows(count)).backward()
    first, *later = cm.schedules(model)
    assert first.inputs[0].shape == (1024, 128)
    assert {schedule.budget_bytes for schedule in later} <= {int(0.6 * first.eager_peak_bytes)}


@both
def test_verify_does_not_count_its_own_copies(capture, ambient):
    model, x = layers(), rows()
    limited(model, ambient + 4 * WEIGHTS + 700 * KIB, capture=capture)
    assert cm.verify(model, x)
    for _ in range(2):
        model(x).backward()
    assert "release" in cm.schedules(model)[-1].rewrites
    verdict = cm.verify(model, x)
    assert verdict
    assert verdict.budget_bytes <= WEIGHTS + 700 * KIB


@pytest.mark.parametrize("has_total", [False, True])
def test_a_checkpoint_around_the_model_makes_no_second_call(has_total, ambient, caplog):
    model, x, memory = layers(), rows(), 4 * WEIGHTS + 700 * KIB
    model = limited(model, ambient + memory) if has_total else optimized(model, 2 * WEIGHTS)
    around = partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=False)
    assert 3 * WEIGHTS + x.nbytes + later_peak(stepper(around, torch.optim.AdamW(model.parameters()), [x])) <= (
        memory if has_total else 5 * WEIGHTS + x.nbytes
    )
    assert "called again" not in caplog.text
