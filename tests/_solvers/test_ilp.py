import contextlib
import itertools
import math
import random
import time

import highspy
import pulp
import pytest
from graphs import chain, fastest_in_any_order, layers, random_problem

import checkmate_py as cm
from checkmate_py._solvers import eager_cost
from checkmate_py._solvers.ilp.candidates import Candidate
from checkmate_py._solvers.ilp.milp import Milp
from checkmate_py._solvers.local_search import Search
from checkmate_py._solvers.merge import merge, side_by_side
from checkmate_py._solvers.numbered import NumberedProblem
from checkmate_py._solvers.plans import keep_all
from checkmate_py._solvers.seeds import best_seed
from checkmate_py._solvers.staged import candidates_at, make_stages, places_of
from checkmate_py._solvers.task import Clock, Task


def clock(time_s=60):
    return Clock(time.monotonic() + time_s)


def stages(numbered):
    space = make_stages(numbered, list(range(len(numbered.of_op))))
    return candidates_at(numbered, space, places_of(space), {})


def leanest_plan(numbered, seed):
    search = Search(numbered, best_seed(numbered, 0), 1, seed)
    search.cool(2000, 1, 0.1, lambda: 0)
    return search.best


def options_of(candidates):
    return [candidate.variants + (() if candidate.forced else (None,)) for candidate in candidates]


def thinned(candidates, rng, most=4000):
    candidates = list(candidates)
    while math.prod(map(len, options_of(candidates))) > most:
        at = rng.choice([at for at, options in enumerate(options_of(candidates)) if len(options) > 1])
        if candidates[at].forced and rng.random() < 0.3:
            candidates[at] = Candidate(candidates[at].variants[:-1], forced=True)
        elif not candidates[at].forced:
            del candidates[at]
    return candidates


def every_cost(numbered, candidates):
    costs = set()
    for picks in itertools.product(*options_of(candidates)):
        with contextlib.suppress(cm.CheckmateError):
            replay = cm.simulate(numbered.problem, numbered.steps([k for k in picks if k is not None]))
            costs.add((replay.peak_bytes, replay.time))
    return costs


@pytest.mark.parametrize("space", ["stages", "two plans"])
@pytest.mark.parametrize("seed", range(25))
def test_the_program_equals_brute_force_over_its_candidates(space, seed):
    rng = random.Random(seed)
    numbered = NumberedProblem(random_problem(seed, 5 if space == "stages" else 9))
    plans = keep_all(numbered), leanest_plan(numbered, seed)
    candidates = thinned(stages(numbered) if space == "stages" else side_by_side(numbered, *plans), rng)
    costs = every_cost(numbered, candidates)
    peaks = sorted({peak for peak, _ in costs}) or [1000]
    for budget in {max(peaks[0] - 1, 0), *peaks[:3], peaks[-1]}:
        answer = Milp(numbered, candidates, budget).solve(clock())
        best = min((cost for peak, cost in costs if peak <= budget), default=None)
        assert answer.finished
        assert (answer.plan and cm.simulate(numbered.problem, numbered.steps(answer.plan)).time) == best


def test_one_byte_decides_among_terabytes():
    numbered = NumberedProblem(chain(4, size=2**40))
    for budget, expected in ((5 * 2**40, 8), (5 * 2**40 - 1, 9)):
        assert numbered.time(Milp(numbered, stages(numbered), budget).solve(clock()).plan) == expected


def test_running_out_of_time_is_not_reported_as_finished():
    numbered = NumberedProblem(chain(20))
    assert not Milp(numbered, stages(numbered), 600).solve(clock(0)).finished


def test_a_merge_takes_the_better_part_of_each_plan():
    problem = layers([10] * 8, [1.0, 9.0, 2.0, 1.0, 1.0, 3.0, 8.0, 1.0])
    numbered = NumberedProblem(problem)

    def recomputing(*dropped):
        names = [op.name for op in problem.ops]
        for at in dropped:
            names.insert(names.index(f"g{at + 1}"), f"f{at}")
        return numbered.plan([(name, "v") for name in names])

    plans, budget = (recomputing(0, 5), recomputing(1, 3)), eager_cost(problem).peak_bytes - 20
    assert [numbered.peak(plan) for plan in plans] == [budget, budget]
    assert merge(Task(numbered, budget, clock()), *plans, clock()) == recomputing(0, 3)


@pytest.mark.parametrize("backend", ["highs", "cbc"])
@pytest.mark.parametrize("solver", ["checkmate", "monet"])
def test_the_fixed_order_solvers_reach_the_optimum_of_a_chain(solver, backend):
    problem = layers([30, 10, 40, 20, 30], [3.0, 1.0, 2.0, 5.0, 1.0])
    for budget in (70, 90, 110):
        solution = cm.solve(problem, budget, solver=solver, backend=backend, work=20)
        assert solution.time == fastest_in_any_order(problem, budget)
        assert solution.status in ("optimal", "restricted-optimal")
        assert solution.restricted_bound == pytest.approx(solution.time, rel=1e-4)


@pytest.mark.parametrize("budget", [500, 700])
def test_the_relaxation_is_below_the_optimum_and_its_rounding_fits(budget):
    rounded, exact = (cm.solve(chain(9), budget, solver=solver, work=20) for solver in ("checkmate-lp", "checkmate"))
    assert 18 <= rounded.restricted_bound <= exact.time <= rounded.time
    assert rounded.peak_bytes <= budget


@pytest.mark.parametrize("name", ["model.lp", "model.mps"])
def test_a_written_program_has_the_same_optimum(tmp_path, name):
    solution = cm.solve(chain(7), 500, solver="checkmate", write_model=tmp_path / name, work=20)
    highs = highspy.Highs()
    highs.silent()
    highs.readModel(str(tmp_path / name))
    highs.run()
    assert 14 + highs.getInfo().objective_function_value == pytest.approx(solution.time)


def test_a_missing_back_end_is_an_error(monkeypatch):
    for name in ("GUROBI", "GUROBI_CMD"):
        monkeypatch.setattr(getattr(pulp, name), "available", lambda _: False)
    with pytest.raises(cm.CheckmateError, match="'gurobi' is not installed"):
        cm.solve(chain(3), 1000, solver="checkmate", backend="gurobi")


@pytest.mark.parametrize("solver", ["checkmate", "checkmate-lp", "gist+checkmate", "monet"])
def test_a_program_that_is_too_large_is_refused(solver):
    with pytest.raises(cm.CheckmateError, match=r"[\d,]{7} binary variables.*'auto'"):
        cm.solve(chain(1000), "50%", solver=solver)
