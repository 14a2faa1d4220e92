import contextlib
import itertools
import math
import random
import time

import pytest
from graphs import chain, random_problem

import checkmate_py as cm
from checkmate_py._solvers import eager_cost
from checkmate_py._solvers.ilp.candidates import Candidate, around, stages
from checkmate_py._solvers.ilp.program import Program
from checkmate_py._solvers.index import Index
from checkmate_py._solvers.polish import polish
from checkmate_py._solvers.seeds import best_seed, keep_all
from checkmate_py._solvers.task import Clock, Task


def clock(time_s=60):
    return Clock(time.monotonic() + time_s)


def options_of(candidates):
    return [candidate.choices + (() if candidate.forced else (None,)) for candidate in candidates]


def thinned(candidates, rng, most=4000):
    candidates = list(candidates)
    while math.prod(map(len, options_of(candidates))) > most:
        at = rng.choice([at for at, options in enumerate(options_of(candidates)) if len(options) > 1])
        if candidates[at].forced and rng.random() < 0.3:
            candidates[at] = Candidate(candidates[at].choices[:-1], forced=True)
        elif not candidates[at].forced:
            del candidates[at]
    return candidates


def every_cost(index, candidates):
    costs = set()
    for picks in itertools.product(*options_of(candidates)):
        with contextlib.suppress(cm.CheckmateError):
            replay = cm.simulate(index.problem, index.steps([c for c in picks if c is not None]))
            costs.add((replay.peak_bytes, replay.time))
    return costs


@pytest.mark.parametrize("space", ["stages", "around"])
@pytest.mark.parametrize("seed", range(25))
def test_the_program_equals_brute_force_over_its_candidates(space, seed):
    rng = random.Random(seed)
    index = Index(random_problem(seed, 5 if space == "stages" else 9))
    candidates = thinned(stages(index) if space == "stages" else around(index, keep_all(index), 3, rng), rng)
    costs = every_cost(index, candidates)
    peaks = sorted({peak for peak, _ in costs}) or [1000]
    for budget in {max(peaks[0] - 1, 0), *peaks[:3], peaks[-1]}:
        answer = Program(index, candidates, budget).solve(clock())
        best = min((cost for peak, cost in costs if peak <= budget), default=None)
        assert answer.finished
        assert (answer.plan and cm.simulate(index.problem, index.steps(answer.plan)).time) == best


def test_one_byte_decides_among_terabytes():
    index = Index(chain(4, size=2**40))
    for budget, expected in ((5 * 2**40, 8), (5 * 2**40 - 1, 9)):
        assert index.time(Program(index, stages(index), budget).solve(clock()).plan) == expected


def test_running_out_of_time_is_not_reported_as_finished():
    index = Index(chain(20))
    assert not Program(index, stages(index), 600).solve(clock(0)).finished


def test_polishing_improves_a_wasteful_plan():
    problem = chain(30)
    index, budget = Index(problem), eager_cost(problem).peak_bytes - 300
    seed = best_seed(index, budget)
    better = polish(Task(index, budget, clock(), lambda: None), seed, clock(), seed=0)
    assert index.time(seed) > index.time(better) == 63
    assert cm.simulate(problem, index.steps(better)).peak_bytes <= budget
