import copy
import itertools
import random

import pytest
import torch
from checks import QUICK, assert_same, memory_of, optimized, train
from graphs import problem_data, random_problem, variant
from models import Scored, convnet, images, loss_of, perceptron, random_model, table

import checkmate_py as cm
from checkmate_py._core.problem import problem_from_data

METHODS = ["greedy", "dp", "arena"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "ranges", [[(1, 3, 10), (3, 4, 1), (5, 6, 1), (5, 7, 10)], [(1, 2, 10), (4, 6, 1), (5, 6, 10)]]
)
def test_the_known_examples_need_eleven(ranges, method):
    sharing = cm.share_buffers(ranges, method=method, alignment=1)
    assert (sharing.unshared_bytes, sharing.shared_bytes, sharing.lower_bound_bytes) == (
        sum(r[2] for r in ranges),
        11,
        11,
    )


def test_dynamic_programming_fills_a_buffer_with_two_ranges_where_greedy_takes_one():
    ranges = [(0, 0, 10), (2, 3, 6), (1, 2, 5), (3, 4, 5)]
    assert cm.share_buffers(ranges, method="greedy").offsets == (0, 0, 10, 10)
    assert cm.share_buffers(ranges, method="dp").offsets == (0, 10, 0, 0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(10))
def test_no_two_values_that_are_live_together_overlap(seed, method):
    problem = random_problem(seed, 40)
    steps = cm.solve(problem, "100%", work=20).steps if seed % 2 else None
    sharing = cm.share_buffers(problem, steps, method=method, alignment=8)
    graph, placed = sharing.interference, list(enumerate(zip(sharing.ranges, sharing.offsets, strict=True)))
    for (i, (a, at_a)), (j, (b, at_b)) in itertools.combinations(placed, 2):
        together = max(a.first_step, b.first_step) <= min(a.last_step, b.last_step)
        assert graph.has_edge(i, j) == together
        assert not together or at_a + a.nbytes <= at_b or at_b + b.nbytes <= at_a
    assert sharing.lower_bound_bytes <= sharing.shared_bytes < sharing.unshared_bytes
    assert method != "arena" or not any(offset % 8 for offset in sharing.offsets)
    variants = {(op.name, v.name): v for op in problem.ops for v in op.variants}
    for at, (step, memory) in enumerate(
        zip(sharing.steps, cm.simulate(problem, sharing.steps).memory_bytes, strict=True)
    ):
        live = sum(r.nbytes for r in sharing.ranges + sharing.kept_apart if r.first_step <= at <= r.last_step)
        assert live == memory - variants[step].workspace


def test_the_longest_path_runs_first_for_one_output_or_many():
    reads = {"s": "", "t": "", "a": "", "b": "a", "c": "b", "y": "sc", "z": "tb"}
    ops = [{"name": name, "variants": [variant("v", inputs, name)]} for name, inputs in reads.items()]
    for count, results, order in ((6, ["y"], "abcsyt"), (7, ["z", "y"], "abcsytz")):
        problem = problem_from_data(problem_data(dict.fromkeys(reads, 1), results, ops[:count]))
        assert "".join(op for op, _ in cm.share_buffers(problem).steps) == order


def test_what_is_shared_can_be_narrowed():
    schedule = cm.plan(convnet(3), images(), budget="100%", solver="keep-all")
    kinds = {value: op for op in schedule.problem.ops for v in op.variants for value in v.outputs}

    def shared(**options):
        return {value for found in cm.share_buffers(schedule, **options).ranges for value in found.values}

    assert shared().isdisjoint(schedule.problem.results)
    assert {kinds[value].kind for value in shared(gradients_only=True)} == {"backward"}
    assert shared() - shared(exempt=["convolution_2"]) == {"convolution_2"}
    assert "4" in {kinds[v].module for v in shared()} - {kinds[v].module for v in shared(exempt=["4"])}


@pytest.mark.parametrize(
    ("source", "options", "fault"),
    [
        ([(2, 1, 5)], {}, "live range"),
        ("file.pkl", {}, "Expected a Schedule"),
        ([], {"method": "magic"}, "no method"),
        ([], {"alignment": 0}, "alignment"),
        (random_problem(0, 5), {"exempt": ["nobody"]}, "Cannot exempt"),
        (random_problem(0, 5), {"gradients_only": True}, "which ops are backward"),
    ],
)
def test_bad_input_is_refused(source, options, fault):
    with pytest.raises(cm.CheckmateError, match=fault):
        cm.share_buffers(source, **options)


@pytest.mark.parametrize("seed", range(6))
def test_an_arena_changes_no_result(seed, device):
    model = random_model(random.Random(seed), 7).double().to(device)
    a, b = (torch.randn(batch, 4, 8, 8, device=device).double() for batch in (16, 16))
    exact, seen = seed % 2 == 0 and device == "cpu", []
    ours = optimized(model, "130%", exact=exact, arena=True)
    for twin in (ours, copy.deepcopy(model)):
        torch.manual_seed(1)
        losses = train(twin, [a, b, a[:9]])
        first, skipped, second = twin(a), twin(b), twin(b + 1)
        loss_of(first).backward(retain_graph=True)
        loss_of(twin(a + 2)).backward()
        (loss_of(first) + loss_of(second)).backward()
        seen.append((losses, skipped, [p.grad for p in twin.parameters()], list(twin.buffers())))
    assert_same(*seen, 0 if exact else 1e-9)
    assert "place(" in cm.generated_code(ours)


@pytest.mark.parametrize("budget", ["min", "50%", "200%"])
def test_the_arena_counts_toward_the_budget_and_is_kept(budget, device):
    model, x = Scored(perceptron(10)).to(device), table(4096, device)
    schedule = cm.plan(model, x, budget=budget, arena=True, time_limit=QUICK)
    ours = cm.optimize(model, schedule=schedule)
    verdict = cm.verify(ours, x)
    assert verdict
    later_peak, left = memory_of(lambda: (ours(x).backward(), ours.zero_grad()), device)
    assert left == 0
    (ready,) = ours.forward.engine._programs.values()
    assert later_peak == pytest.approx(verdict.peak_bytes - ready.programs[0].arena_bytes, abs=4096)
    assert budget != "200%" or later_peak < verdict.peak_bytes / 2


def test_a_value_that_backward_reads_is_not_overwritten_in_the_default_order():
    problem = cm.extract(torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.SiLU(inplace=True)), table())
    assert ("silu_1", "default") in cm.share_buffers(problem).steps
