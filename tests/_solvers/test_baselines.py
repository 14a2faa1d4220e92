"""Each published method against its own theory, and in the executor."""

import copy
import math
import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from checks import QUICK, assert_same, assert_trains_as_eager, peak_of
from graphs import chain, fastest_in_any_order, layers, layers_data
from models import Lambda, Scored, convnet, images, table
from torch import nn

import checkmate_py as cm
from checkmate_py._core.problem import problem_from_data
from checkmate_py._solvers import SOLVERS
from checkmate_py._solvers.baselines.griewank import revolve
from checkmate_py._solvers.baselines.rotor_table import Costs, Table
from checkmate_py._solvers.blocks import _Block, plan_by_blocks
from checkmate_py._solvers.chain import linearize
from checkmate_py._solvers.numbered import NumberedProblem
from checkmate_py._solvers.task import Clock, Task


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solvers_schedule_runs_in_the_executor(solver, device):
    model, x = Scored(convnet(3, dropout=0.2)).double().to(device), images(device=device).double()
    ours = cm.optimize(copy.deepcopy(model), "min", solver=solver, time_limit=1)
    seen = []
    for twin in (ours, model):
        torch.manual_seed(1)
        twin(x).backward()
        seen.append(([p.grad for p in twin.parameters()], list(twin.buffers())))
    assert_same(*seen, 1e-6)
    ours.zero_grad()
    (schedule,) = cm.schedules(ours)
    assert schedule.solution.solver == solver
    assert peak_of(ours, x) <= schedule.peak_bytes


@pytest.mark.parametrize("solver", ["checkmate", "monet"])
@pytest.mark.parametrize("budget", [300, 400, 500])
def test_the_staged_programs_reach_the_optimum_of_a_chain(solver, budget):
    solution = cm.solve(chain(7), budget, solver=solver)
    assert solution.time == fastest_in_any_order(chain(7), budget) == pytest.approx(solution.restricted_bound, rel=1e-4)


def test_keep_all_has_eagers_peak(device):
    model, x = nn.Sequential(convnet(8, width=16), nn.AdaptiveAvgPool2d(1)).to(device), images(16, 32, device)
    schedule = cm.plan(Scored(model), (x,), budget="100%", solver="keep-all")
    assert schedule.peak_bytes == pytest.approx(peak_of(Scored(model), x), rel=0.01)


@pytest.mark.parametrize("solver", ["chen-sqrt", "chen-greedy"])
@pytest.mark.parametrize("length", [16, 100, 400])
def test_chen_needs_root_n_memory_for_one_more_forward_pass(solver, length):
    solution = cm.solve(layers([1] * length), 2 * math.isqrt(length), solver=solver)
    assert max(Counter(solution.steps).values()) == 2


@pytest.mark.parametrize("slots", range(1, 7))
def test_revolve_takes_the_closed_form_number_of_steps(slots):
    for length in range(1, 70):
        times = next(r for r in range(length) if math.comb(slots + r, slots) >= length)
        actions = list(revolve(length, slots))
        assert [at for kind, at in actions if kind == "B"] == list(reversed(range(length)))
        assert len(actions) - 2 * length == times * length - math.comb(slots + times, slots + 1)


@pytest.mark.parametrize("slots", [2, 3, 4])
def test_griewank_holds_no_more_than_its_checkpoints(slots):
    # The input is not a value here, and a backward step holds its layer's input and output.
    solution = cm.solve(layers([1] * 20), slots + 1, solver="griewank")
    assert solution.time <= len(list(revolve(20, slots))) - 20


def persistent(first, last):
    """Every schedule of rotor's class, as forwards that save all ("A") or just their output ("F"), and backwards."""
    for rest in persistent(first + 1, last) if first < last else [[]]:
        yield [("A", first), *rest, ("B", first)]
    for middle in range(first + 1, last + 1):
        for right in persistent(middle, last):
            for left in persistent(first, middle - 1):
                yield [*(("F", at) for at in range(first, middle)), *right, *left]


def cost_of(actions, costs):
    """Follows what is held, by looking ahead for each output's next use."""
    held, gradient, peak = {}, 0, 0
    for now, (kind, at) in enumerate(actions):
        if kind == "B":
            held.pop(at)
            peak, gradient = max(peak, sum(held.values()) + costs.backward_peak[at]), costs.gradient[at - 1]
        else:
            peak = max(
                peak, sum(held.values()) + gradient + (costs.saving_peak if kind == "A" else costs.bare_peak)[at]
            )
            held[at] = (costs.saved if kind == "A" else costs.output)[at]
        uses = ((k, g) for k, g in actions[now + 1 :] if g in (at, at - 1))
        if next(uses, ("F", at - 1)) in (("F", at - 1), ("A", at - 1)):
            held.pop(at - 1, None)
    return peak, sum(costs.time[at] for kind, at in actions if kind != "B")


@pytest.mark.parametrize("seed", range(20))
def test_rotor_equals_brute_force_over_its_class(seed):
    rng, count = np.random.default_rng(seed), 3 + seed % 4
    output, gradient = rng.integers(1, 6, count), np.append(rng.integers(0, 4, count - 1), 0)
    saved = output + rng.integers(0, 6, count)
    peaks = [base + rng.integers(0, 4, count) for base in (output, saved, saved + gradient)]
    costs = Costs(rng.integers(1, 9, count).astype(float), output, saved, gradient, *peaks)
    every = [cost_of(actions, costs) for actions in persistent(0, count - 1)]
    expected = [min((time for peak, time in every if peak <= slots), default=np.inf) for slots in range(61)]
    assert Table(costs, 60).times.tolist() == expected


@pytest.mark.parametrize("seed", range(8))
def test_rotor_on_a_problem_is_as_good_as_any_schedule_of_its_class(seed):
    rng = random.Random(seed)
    problem = layers([rng.randint(1, 9) for _ in range(6)], [float(rng.randint(1, 9)) for _ in range(6)])
    every = []
    for actions in persistent(0, 5):
        steps = [(f"{'g' if kind == 'B' else 'f'}{at}", "v") for kind, at in actions]
        steps.insert(steps.index(("g5", "v")), ("loss", "v"))
        every.append(cm.simulate(problem, steps))
    for budget in {replay.peak_bytes for replay in every}:
        best = min(replay.time for replay in every if replay.peak_bytes <= budget)
        assert cm.solve(problem, budget, solver="rotor", mem_slots=budget).time <= best


def modules_by_group(problem):
    numbered = NumberedProblem(problem)
    groups = linearize(numbered).groups
    return [{problem.ops[numbered.variants[k].op].module for k in group.forward} - {""} for group in groups]


def test_resnet18_becomes_its_natural_chain():
    torchvision = pytest.importorskip("torchvision")
    problem = cm.extract(torchvision.models.resnet18(), (torch.randn(2, 3, 32, 32),), exact=True)
    groups = modules_by_group(problem)
    blocks = [f"layer{layer}.{block}" for layer in range(1, 5) for block in range(2)]
    assert [{".".join(name.split(".")[:2]) for name in group} for group in groups] == [
        {"conv1"}, {"bn1", "relu"}, {"maxpool"}, *({block} for block in blocks), {"avgpool"}, {"fc"},
    ]  # fmt: skip


def test_rotor_cuts_densenet_between_its_blocks_and_trains_it_within_the_budget():
    torchvision = pytest.importorskip("torchvision")
    model, x = Scored(torchvision.models.DenseNet(8, (3, 3, 3), 8, num_classes=4)), torch.randn(4, 3, 64, 64)
    ours = assert_trains_as_eager(model, lambda m: m(x).backward(), budget="90%", solver="rotor")
    (schedule,) = cm.schedules(ours)
    blocks = [set(re.findall(r"denseblock\d", " ".join(group))) for group in modules_by_group(schedule.problem)]
    assert max(map(len, blocks)) == 1 and len(set().union(*blocks)) == 3
    assert schedule.recomputed and peak_of(ours, x) <= 0.9 * peak_of(model, x)


def test_a_value_that_many_layers_read_does_not_prevent_a_cut():
    def with_mask(readers):
        data = layers_data([100] * 12)
        data["values"]["mask"] = 100
        data["ops"].insert(
            0, {"name": "make", "variants": [{"name": "v", "inputs": [], "outputs": ["mask"], "time": 1}]}
        )
        for at in readers:
            data["ops"][1 + at]["variants"][0]["inputs"].append("mask")
        return NumberedProblem(problem_from_data(data))

    assert len(linearize(with_mask(range(12))).groups) == 12
    assert len(linearize(with_mask([0, 11])).groups) < 4
    assert len(linearize(with_mask([0, 11]), common_nodes=["mask"]).groups) == 12


def test_gist_uses_every_encoding_and_recomputes_nothing():
    problem = cm.extract(Scored(convnet(8, dropout=0.2)), (images(),))
    gist = cm.solve(problem, "min", solver="gist")
    ran = dict(gist.steps)
    assert len(ran) == len(gist.steps)
    assert ran.keys() >= {op.name for op in problem.ops if not op.name.endswith(".unpack")}  # dropout reads its bits
    assert [variant[:9] for op, variant in gist.steps if op.startswith("threshold") and "." not in op] == [
        "from-bits"
    ] * 8
    assert ran["max_pool2d_with_indices_backward_1"] == "shape-only"
    assert gist.peak_bytes < 0.7 * cm.solve(problem, "min", solver="keep-all").peak_bytes
    assert cm.solve(problem, gist.peak_bytes, solver="gist+checkmate", time_limit=1).time <= gist.time
    tighter = cm.solve(problem, "min", solver="gist+checkmate", time_limit=1)
    assert tighter.peak_bytes < gist.peak_bytes
    assert {op for op, _ in tighter.steps} >= {op for op in ran if op.startswith("threshold")}


def test_dtr_evicts_the_cheap_large_stale_value():
    solution = cm.solve(layers([10, 40, 40, 10, 10], [5.0, 1.0, 9.0, 5.0, 5.0]), 100, solver="dtr")
    assert [op for (op, _), runs in Counter(solution.steps).items() if runs > 1] == ["f1"]


def test_repeated_blocks_are_solved_once(monkeypatch):
    def block():
        inner = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        return Lambda(lambda self, x: x + self.inner(x), inner=inner)

    answers, solved = _Block.answers, Counter()
    monkeypatch.setattr(_Block, "answers", lambda self, task: solved.update([depth]) or answers(self, task))
    for depth in (12, 24):
        problem = cm.extract(Scored(nn.Sequential(*(block() for _ in range(depth)))), (table(),))
        numbered, budget = NumberedProblem(problem), cm.solve(problem, "min", solver="keep-all").peak_bytes // 3
        assert (
            cm.simulate(problem, numbered.steps(plan_by_blocks(Task(numbered, budget, Clock())))).peak_bytes <= budget
        )
    assert solved[12] == solved[24] < 12


@pytest.mark.parametrize("family", ["in-place", "convolution", "intermediate", "saved-statistics", "shape-only"])
def test_a_family_that_is_switched_off_is_not_used(family):
    """With the family's variants made free, and too little room to keep everything, only the switch keeps them out."""

    def used(problem, steps):
        return {v.family for op in problem.ops for v in op.variants if (op.name, v.name) in steps}

    def favoured(op):
        return replace(op, variants=tuple(replace(v, time=float(v.family != family)) for v in op.variants))

    model, x = Scored(convnet(5)), images()
    problem = cm.extract(model, x)
    problem = replace(problem, ops=tuple(map(favoured, problem.ops)))
    for without in ([], [family]):
        assert (family in used(problem, cm.solve(problem, "60%", without=without, time_limit=1).steps)) == (not without)
    schedule = cm.plan(model, x, budget="min", without=[family], time_limit=QUICK)
    assert family not in used(schedule.problem, schedule.steps)
