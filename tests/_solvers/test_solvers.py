import itertools
import math
import pickle

import pytest
from graphs import chain, fastest_in_any_order, problem_data, random_problem, variant

import checkmate_py as cm
from checkmate_py._core.problem import problem_from_data
from checkmate_py._solvers import SOLVERS, eager_cost
from checkmate_py._solvers.cut_bound import cut_bound
from checkmate_py._solvers.hasten import hasten_results
from checkmate_py._solvers.ilp.relaxation import Relaxation
from checkmate_py._solvers.local_search import Search, compile_search
from checkmate_py._solvers.numbered import NumberedProblem
from checkmate_py._solvers.precedence import Precedence
from checkmate_py._solvers.seeds import best_seed
from checkmate_py._solvers.task import Clock

pytestmark = pytest.mark.thorough


@pytest.fixture(autouse=True, scope="module")
def compiled():
    compile_search()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("seed", range(6))
def test_every_solver_fits_the_budget_or_names_one_that_works(solver, seed):
    problem = random_problem(seed, 8 + seed)
    for share in (1.0, 0.75, 0.2):
        budget = int(share * eager_cost(problem).peak_bytes)
        try:
            solution = cm.solve(problem, budget, solver=solver, time_limit=0.2)
        except cm.BudgetTooSmall as refusal:
            assert refusal.smallest > budget
            budget = refusal.smallest
            solution = cm.solve(problem, budget, solver=solver, time_limit=0.2)
        replay = cm.simulate(problem, solution.steps)
        assert (replay.peak_bytes, replay.time) == (solution.peak_bytes, solution.time)
        assert replay.peak_bytes <= budget
        assert solution.lower_bound <= solution.time


@pytest.mark.parametrize("seed", range(25))
def test_auto_finds_the_optimum_of_tiny_graphs_and_its_bound_is_true(seed):
    problem = random_problem(seed, 6)
    least, most = cm.solve(problem, "min", time_limit=0.05).peak_bytes, eager_cost(problem).peak_bytes
    for budget in {max(least, 1), (least + most) // 2 + 1}:
        solution, best = cm.solve(problem, budget, time_limit=2), fastest_in_any_order(problem, budget)
        assert solution.lower_bound <= best + 1e-9
        assert solution.time == best


@pytest.mark.parametrize("seed", range(20))
def test_the_search_keeps_true_accounts(seed):
    problem = random_problem(seed, 60)
    numbered = NumberedProblem(problem)
    budget = eager_cost(problem).peak_bytes * 2 // 3
    search = Search(numbered, best_seed(numbered, budget), budget, seed)
    for temperature in (10, 1, 0.1):
        search.cool(10_000, temperature, temperature, lambda: 0)
        replay = cm.simulate(problem, numbered.steps(search.best))
        assert (replay.peak_bytes, replay.time) == (search.best_peak, pytest.approx(search.best_time))
        assert list(replay.memory_bytes) == numbered.memory(search.best)


def test_with_room_for_everything_nothing_is_recomputed():
    solution = cm.solve(chain(50), "100%")
    assert (len(solution.steps), solution.status, solution.gap) == (100, "optimal", 0)


def test_a_long_chain_fits_in_square_root_memory_for_one_more_forward_pass():
    solution = cm.solve(chain(100), 22 * 100, time_limit=1)
    assert solution.time <= 300


def test_a_time_limit_too_short_for_any_search_still_gives_a_valid_schedule():
    assert cm.solve(chain(100), "40%", time_limit=1e-6).peak_bytes <= 0.4 * 101 * 100


def test_a_refusal_names_the_op_and_the_values_that_set_the_floor():
    with pytest.raises(cm.BudgetTooSmall, match=r"300 bytes.*set at \w+.*holding \w+ \(100 B\)") as refusal:
        cm.solve(chain(4), 250)
    assert pickle.loads(pickle.dumps(refusal.value)).smallest == 300


def test_a_problem_without_ops_has_an_empty_schedule():
    assert cm.solve(problem_from_data(problem_data({}, [], [])), 10).steps == ()


def test_a_problem_that_needs_a_particular_variant_or_optional_op_is_solved():
    ops = [
        {"name": "a", "once": True, "variants": [variant("one", [], "a"), variant("two", [], "ab")]},
        {"name": "c", "optional": True, "variants": [variant("v", "b", "c")]},
        {"name": "d", "variants": [variant("v", "c", "d")]},
    ]
    solution = cm.solve(problem_from_data(problem_data(dict.fromkeys("abcd", 1), ["d"], ops)), 2)
    assert solution.steps == (("a", "two"), ("c", "v"), ("d", "v"))


def test_a_problem_that_no_order_can_run_is_refused():
    ops = [
        {"name": "a", "once": True, "variants": [variant("v", [], "a")]},
        {"name": "b", "variants": [variant("v", "a", "b", overwrites="a")]},
    ]
    with pytest.raises(cm.CheckmateError, match="at any budget"):
        cm.solve(problem_from_data(problem_data(dict.fromkeys("ab", 1), ["a", "b"], ops)), 100)


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"solver": "best"}, "no solver 'best'.*auto"),
        ({"time_limit": 0}, "time limit"),
        ({"time_limit": float("nan")}, "time limit"),
        ({"margin": 1}, "margin"),
        ({"work": 0}, "work"),
        ({"mem_slots": 0}, "mem slots"),
        ({"without": ["magic"]}, "Cannot switch off 'magic'"),
        ({"speed": 1}, "no option 'speed'"),
        ({"backend": "abacus"}, "no back end 'abacus'"),
        ({"write_model": "a.lp"}, "no one program"),
        ({"solver": "rotor", "common_nodes": ["mask"]}, "common node 'mask'"),
        ({"budget": "auto"}, "needs a device"),
    ],
)
def test_bad_options_are_refused(options, fault):
    with pytest.raises(cm.CheckmateError, match=fault):
        cm.solve(chain(2), **{"budget": 1000, **options})


@pytest.mark.parametrize("seed", range(8))
def test_auto_is_never_worse_than_a_baseline(seed):
    problem = random_problem(100 + seed, 9)
    for solver in SOLVERS.keys() - {"auto"}:
        for budget in ("min", "100%"):
            theirs = cm.solve(problem, budget, solver=solver, work=50)
            assert cm.solve(problem, theirs.budget_bytes, work=50).time <= theirs.time


@pytest.mark.parametrize("seed", range(60))
def test_the_cut_bound_is_true_for_every_order_and_variant(seed):
    problem = random_problem(seed, 6 + seed % 2)
    numbered, most = NumberedProblem(problem), eager_cost(problem).peak_bytes
    precedence, every = Precedence(numbered, Clock()), range(len(problem.ops))
    spine = precedence.spine
    for budget in {most * share // 10 for share in (5, 7, 8, 9)}:
        best = fastest_in_any_order(problem, budget) or math.inf
        assert cut_bound(numbered, budget, Clock()) <= best
        for cuts, crowded in itertools.product((spine[2:5], spine[-1:], spine[::2], spine), ((), every)):
            assert Relaxation(numbered, precedence, budget, cuts, crowded, Clock()).solve(0).bound <= best


@pytest.mark.parametrize("seed", range(20))
def test_auto_reaches_the_optimum_of_small_problems_and_its_bound_stays_below(seed):
    problem = random_problem(200 + seed, 7)
    least, most = cm.solve(problem, "min", work=50).budget_bytes, eager_cost(problem).peak_bytes
    for budget in {least, (least + most) // 2}:
        solution = cm.solve(problem, budget, work=3000)
        assert solution.lower_bound <= fastest_in_any_order(problem, budget) == solution.time


def test_the_cut_bound_counts_what_must_be_computed_again():
    solution = cm.solve(chain(12), 900)
    assert (solution.time, solution.status) == (24 + 4, "optimal")
    assert solution.lower_bound == pytest.approx(28, rel=1e-5)


@pytest.mark.parametrize(("remake_time", "best"), [(2.0, 7.0), (20.0, 31.0)])
def test_the_cut_bound_knows_that_a_skip_connection_cannot_be_overwritten_for_free(remake_time, best):
    ways = [variant("copy", ["x"], ["y"], 9.0), variant("in-place", ["x"], ["y"], 1.0, overwrites="x")]
    ops = [
        {"name": "x", "variants": [variant("v", [], ["x"], remake_time)]},
        {"name": "y", "variants": ways},
        {"name": "sum", "variants": [variant("v", ["x", "y"], ["sum"])]},
        {"name": "out", "variants": [variant("v", ["sum"], ["out"])]},
    ]
    problem = problem_from_data(problem_data(dict.fromkeys(["x", "y", "sum", "out"], 100), ["out"], ops))
    numbered = NumberedProblem(problem)
    bound = Relaxation(numbered, Precedence(numbered, Clock()), 1000, [], (), Clock()).solve(0).bound
    assert fastest_in_any_order(problem, 1000) == best == pytest.approx(bound, rel=1e-5)


def test_the_same_seed_and_work_give_the_same_schedule():
    problem = random_problem(7, 80)
    first, again, other = (cm.solve(problem, "70%", seed=seed, work=400, time_limit=1e-3) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_margin_is_held_back(solver):
    with pytest.raises(cm.BudgetTooSmall) as refusal:
        cm.solve(chain(9), 1, solver=solver, margin=0.2)
    solution = cm.solve(chain(9), refusal.value.smallest, solver=solver, margin=0.2, time_limit=0.3)
    assert solution.peak_bytes <= 0.8 * solution.budget_bytes


def test_statuses_tell_the_endings_apart():
    def status(budget, **options):
        try:
            return cm.solve(chain(12), budget, **options).status
        except cm.BudgetTooSmall as refusal:
            return refusal.status

    assert status(1300) == "optimal"
    assert status(1300, solver="chen-sqrt") == "restricted-optimal"
    assert status(500, solver="dtr") == "feasible"
    assert status(299) == "infeasible"
    assert status(500, solver="keep-all") == "not-found"


def test_families_are_told_by_their_shape_where_a_problem_names_none():
    ops = [
        {"name": "a", "variants": [variant("first", [], "a", 2), variant("algorithm", [], "a", 1)]},
        {
            "name": "b",
            "variants": [
                variant("first", "a", "b", 3),
                variant("over", "a", "b", 2, overwrites="a"),
                variant("mask", "a", "bm"),
            ],
        },
        {
            "name": "g",
            "variants": [variant("first", "a", "g", 9), variant("output", "b", "g", 5), variant("mask", "m", "g")],
        },
    ]
    problem, off = problem_from_data(problem_data(dict.fromkeys("abmg", 1), ["g"], ops)), []
    for family, expected in [
        ("recompute", "algorithm mask mask"),
        ("intermediate", "algorithm over output"),
        ("in-place", "algorithm first output"),
        ("output-activated", "algorithm first first"),
        ("convolution", "first first first"),
    ]:
        off.append(family)
        solution = cm.solve(problem, 10, without=off)
        assert " ".join(name for _, name in sorted(solution.steps)) == expected
        assert solution.lower_bound <= 3


@pytest.mark.parametrize("solver", SOLVERS)
def test_recomputation_can_be_switched_off(solver):
    assert len(cm.solve(chain(6), "min", solver=solver, without=["recompute"], time_limit=0.2).steps) == 12


def test_results_are_made_as_early_as_the_budget_allows():
    reads = {"a": "", "b": "a", "c": "b", "d": "c", "w": "a"}
    ops = [{"name": name, "once": True, "variants": [variant("v", inputs, name)]} for name, inputs in reads.items()]
    for size, budget, order in ((1, 30, "abwcd"), (25, 45, "abwcd"), (25, 44, "abcdw")):
        numbered = NumberedProblem(
            problem_from_data(problem_data(dict.fromkeys("abc", 10) | {"d": 0, "w": size}, ["d", "w"], ops))
        )
        assert "".join(op for op, _ in numbered.steps(hasten_results(numbered, list(range(5)), budget))) == order
