"""Other shapes are served from the schedule that there is, within the budget as measured."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from checks import QUICK, Dispatched, assert_same, assert_trains_as_eager, memory_of, optimized, peak_of
from models import Lambda, Scored, convnet, images, perceptron, table, token_model, tokens
from torch import nn

import checkmate_py as cm
from checkmate_py._capture import dynamo
from checkmate_py._measure.profile import Profiler
from checkmate_py._planning import planner, resize, sized
from checkmate_py._planning.captured import CapturedCall


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


@pytest.fixture
def solves(monkeypatch):
    return counted(monkeypatch, planner, "make_schedule")


@pytest.fixture
def traces(monkeypatch):
    return counted(monkeypatch, dynamo, "trace_step")


def ops_of(model, x):
    with Dispatched() as dispatched:
        model(x).backward()
    return sum(name.rstrip("_") in ("addmm", "mm", "gelu", "native_layer_norm") for name, _ in dispatched.calls)


def gradients(model, x):
    model.zero_grad()
    torch.manual_seed(1)
    (loss := model(x)).backward()
    found = [loss, *(weight.grad for weight in model.parameters())]
    model.zero_grad()
    return found


@pytest.mark.no_values
def test_random_lengths_take_one_trace_and_one_solve_and_hold_the_budget(device, solves, traces):
    scale = 1 if device == "cpu" else 64  # so that the allocator's rounding is small beside the tensors
    model = token_model(3, dropout=0.1).to(device)
    budget = peak_of(model, tokens(8 * scale, 200, device)) // 2
    ours = optimized(model, budget)
    for length in (150, *random.Random(0).sample(range(9, 201), 12), 200):
        assert peak_of(ours, tokens(8 * scale, length, device)) <= budget
    assert len(solves) == 1 and len(cm.schedules(ours)) == 2
    assert len(traces) == 1 or device == "cuda"  # whose attention asks about a length's alignment


@pytest.mark.parametrize("tolerance", [0.0, 1e-4])
def test_results_are_eagers_at_every_length(tolerance):
    model = token_model(dropout=0.1)
    budget = int(0.7 * peak_of(model, tokens(4, 90)))

    def script(model):
        return [gradients(model, tokens(4, length)) for length in (70, 16, 75, 48, 90, 2, 64, 70)]

    assert_trains_as_eager(model, script, tolerance, budget)


@pytest.mark.no_values
@pytest.mark.parametrize("name", ["tokens", "rows", "images", "half"])
def test_a_bound_is_never_below_what_measuring_gives(name, device, monkeypatch):
    model, batch = {
        "tokens": lambda: (token_model(dropout=0.1), lambda n: tokens(5, 6 * n)),
        "rows": lambda: (perceptron(3), lambda n: table(50 * n)),
        "images": lambda: (convnet(2, dropout=0.1), lambda n: images(n, 16)),
        "half": lambda: (perceptron(2).bfloat16(), lambda n: table(50 * n).bfloat16()),
    }[name]()
    ours, fit, gaps = optimized(model.to(device), "min"), resize.Resizer.fit, []

    def checked(self, call, arguments):
        if found := fit(self, call, arguments):
            captured = CapturedCall.of("", self._trace, arguments, call)
            steps = found.plan.step_lists[0]
            schedule = replace(found.schedule, solution=replace(found.schedule.solution, steps=steps), safe_steps=())
            measured = cm.simulate(captured.problem_of(schedule), steps).memory_bytes
            gaps.append(found.shape.memory_bytes(steps) - measured)
        return found

    monkeypatch.setattr(resize.Resizer, "fit", checked)
    for n in (40, 39, 33, 25, 21, 12, 9, 5):
        ours(batch(n).to(device))
    assert len(gaps) == 7 and min(gap.min() for gap in gaps) == 0


def test_a_convolution_is_measured_at_each_shape_and_a_product_is_not(monkeypatch):
    ours = optimized(Lambda(lambda self, x: self.b(self.a(x)).sum(), a=nn.Conv2d(3, 4, 3), b=nn.Linear(14, 4)), "200%")
    for batch in (32, 31):
        ours(images(batch))
    measured = counted(monkeypatch, Profiler, "measure")
    ours(images(30))
    assert {node.name.partition("_")[0] for _, _, node, *_ in measured} == {"convolution"}


@pytest.mark.parametrize("budget", ["60%", "min", "bytes"])
def test_slightly_larger_shapes_are_repaired_and_not_solved(budget, solves):
    model = Scored(perceptron(8))
    ours = optimized(model, int(0.6 * peak_of(model, table(1024))) if budget == "bytes" else budget)
    for rows in (1024, 1025, 1026, 1100):
        measured, schedule = peak_of(ours, table(rows)), cm.schedules(ours)[-1]
        assert measured <= schedule.peak_bytes <= schedule.budget_bytes and schedule.inputs[0].shape[0] == rows
    first, last = cm.schedules(ours)
    assert len(solves) == 1
    assert last.budget_bytes == pytest.approx(first.budget_bytes * (1 if budget == "bytes" else 1100 / 1024), rel=0.02)
    assert budget != "60%" or last.budget_bytes <= 0.6 * peak_of(model, table(1100))


def test_the_least_budget_is_searched_anew_for_a_much_larger_shape(solves):
    ours = optimized(Scored(perceptron(4)), "min")
    ours(table(8)), ours(table(2048))
    assert len(solves) == 2


def test_a_shape_that_cannot_fit_is_refused_and_the_others_go_on():
    model = Scored(perceptron(4))
    ours = optimized(model, peak_of(model, table(512)))
    ours(table(512)), ours(table(500))
    with pytest.raises(cm.BudgetTooSmall):
        ours(table(50_000))
    assert_same(gradients(ours, x := table(490)), gradients(model, x), 1e-4)


def test_shorter_batches_recompute_less_and_nothing_where_eager_fits(steady_times):
    model = Scored(perceptron(12))
    budget = peak_of(model, table(4096)) // 3
    # A solve may rebuild norms' inputs, which `ops_of` does not count and a repair does not offer.
    ours = cm.optimize(copy.deepcopy(model), budget, work=300, without=["output-activated"])
    counts = []
    for rows in (4096, 2500, 1700, 1200):
        assert peak_of(ours, table(rows)) <= budget
        counts.append(ops_of(ours, table(rows)))
    assert peak_of(model, table(1200)) <= budget
    assert counts[0] > counts[1] > counts[2] >= counts[3] == ops_of(model, table(1200))


def test_a_short_first_batch_gets_a_sliced_head_when_a_long_one_needs_it(solves):
    model = token_model(words=4096)
    budget = peak_of(model, tokens(4, 300)) // 4
    ours = optimized(model, budget)
    for length in (3, 300):
        x = tokens(4, length)
        assert peak_of(ours, x) <= budget
    assert ["loss-head" in schedule.rewrites for schedule in cm.schedules(ours)] == [False, True] and len(solves) == 1
    assert_same(gradients(ours, x), gradients(model, x), 1e-4)


def test_a_loaded_schedule_runs_its_own_steps_on_shorter_batches_and_refuses_longer_ones():
    model = Scored(perceptron(8))
    ours = cm.optimize(copy.deepcopy(model), schedule=cm.plan(model, table(1024), budget="40%", time_limit=QUICK))
    for rows in (1024, 500, 100):
        ours(table(rows))
    assert ops_of(ours, table(100)) == ops_of(ours, table(1024)) > ops_of(model, table(100))
    with pytest.raises(cm.CheckmateError, match="covers input shapes up to"):
        ours(table(1025))


def test_a_repaired_schedule_can_be_saved_and_loaded(tmp_path):
    model = Scored(perceptron(8))
    ours = optimized(model, budget := int(0.6 * peak_of(model, table(1024))))
    ours(table(1024)), ours(table(1300))
    cm.schedules(ours)[-1].save(tmp_path / "repaired.json")
    assert peak_of(cm.optimize(model, schedule=cm.load(tmp_path / "repaired.json")), table(1300)) <= budget


def test_many_shapes_leave_no_files_and_few_schedules_graphs_and_programs(empty_cache, monkeypatch):
    monkeypatch.setattr("checkmate_py._frontend.traced._MOST_SHAPES", 20)
    ours = optimized(Scored(perceptron(1)), "1GiB", capture="trace")
    ours(torch.randn(9, 9, 16))
    files, graphs = set(empty_cache.rglob("*")), counted(monkeypatch, sized.SizedGraph, "__init__")
    for length in range(20, 80):  # none covers another
        ours(torch.randn(100 - length, length, 16)).backward()
    assert set(empty_cache.rglob("*")) == files and len(graphs) <= 3
    assert len(cm.schedules(ours)) == 17 and len(ours.forward.engine._programs) == 20


def test_an_arena_is_laid_out_for_each_shape(solves):
    model = Scored(perceptron(6))
    ours = optimized(model, budget := int(0.7 * peak_of(model, table(1024))), arena=True)
    for rows in (1000, 900, 1024):
        assert_same(gradients(ours, x := table(rows)), gradients(model, x), 1e-4)
        ours.forward.engine.release()
        assert memory_of(lambda x=x: ours(x).backward())[0] <= budget
    assert len(solves) == 1


def test_a_graph_that_needs_its_numbers_is_made_for_each_shape(solves, monkeypatch):
    monkeypatch.setattr("checkmate_py._variants.bits.packed_length", lambda numel: -(-int(numel) // 8))
    model = Scored(nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)))
    ours = optimized(model, "200%")
    for rows in (100, 90, 80, 110):
        assert_same(gradients(ours, x := table(rows)), gradients(model, x), 1e-4)
    assert len(solves) == 1


def test_a_second_backward_and_outputs_that_share_memory_at_a_new_shape():
    model = Lambda(lambda self, x: ((y := self.net(x)), y[1:], len(x) + 1), net=perceptron(2))

    def script(model):
        for rows in (40, 30, 20):
            whole, part, count = model(table(rows))
            part.sum().backward(retain_graph=True)
            whole.square().sum().backward()
        return count

    assert_trains_as_eager(model, script, budget="200%")


def test_the_largest_batch_is_refused_at_the_first_call():
    with pytest.raises(cm.BudgetTooSmall, match="largest batch"):
        optimized(Scored(perceptron()), "1MiB", largest=(table(65536),))(table(64))


def test_a_share_is_of_the_largest_batch_for_all_calls(solves, traces):
    model = Scored(perceptron(8))
    limit, ours = peak_of(model, table(2048)) // 2, optimized(model, "50%", largest=(table(2048),))
    assert all(peak_of(ours, table(rows)) <= limit for rows in (64, 65, 1500, 2048, 2500))
    assert len(solves) == len(traces) == 1
    with pytest.raises(cm.BudgetTooSmall):
        ours(table(50_000))


def test_an_allowance_that_shrinks_is_served_by_a_repair(solves):
    model, x = Scored(nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))), torch.randn(1024, 256)
    weights = sum(weight.nbytes for weight in model.parameters())
    twin = copy.deepcopy(model)
    ours = cm.optimize(twin, memory="1GiB", optimizer="sgd", time_limit=QUICK)
    ours(x).backward()
    account = ours.forward.planner.account
    account.memory_bytes = (standing := account.allowance().total.standing_bytes) + weights + 7 * x.nbytes
    ours(x).backward()
    assert standing + weights + memory_of(lambda: ours(x).backward())[0] <= account.memory_bytes
    assert "release" in cm.schedules(ours)[-1].rewrites and len(solves) == 1
    for _ in range(3):
        model(x).backward()
    assert_same([w.grad for w in ours.parameters()], [w.grad for w in model.parameters()], 1e-4)


@pytest.mark.parametrize(("first", "count"), [(50, 1), (64, 2)])
def test_a_length_that_is_not_round_is_expected_to_change(first, count, traces):
    ours = optimized(token_model(1), "200%")
    for length in (first, 40, 30):
        ours(x := tokens(4, length))
    assert len(traces) == count and not vars(x)


def test_a_model_that_needs_numbers_for_its_length_is_traced_with_them():
    def refuse_symbols(module, inputs, frozen, trace_step=dynamo.trace_step):
        if (trace := trace_step(module, inputs, frozen)).symbols:
            raise dynamo.TraceFailure("an op takes no symbols")
        return trace

    model = Lambda(lambda self, ids: self.embed(ids).square().sum(), embed=nn.Embedding(256, 4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamo, "trace_step", refuse_symbols)
        assert_trains_as_eager(model, lambda model: gradients(model, tokens(4, 50)), 1e-5, capture="trace")
