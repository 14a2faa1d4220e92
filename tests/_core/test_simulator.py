import pytest
from graphs import chain, problem_data, variant

import checkmate_py as cm
from checkmate_py._core.problem import problem_from_data

PROBLEM = problem_from_data(
    problem_data(
        {"a": 100, "b": 100, "bits": 4, "g": 10},
        ["g"],
        [
            {"name": "make", "variants": [variant("fast", [], "a", 2, workspace=500), variant("slow", [], "a", 3)]},
            {"name": "act", "variants": [variant("copy", "a", "b"), variant("over", "a", "b", overwrites="a")]},
            {"name": "pack", "optional": True, "variants": [variant("v", "b", ["bits"])]},
            {"name": "grad", "once": True, "variants": [variant("a", "a", "g"), variant("bits", ["bits"], "g")]},
        ],
    )
)


def steps(text):
    return [step.split(":") for step in text.split()]


@pytest.mark.parametrize(
    ("text", "memory", "time"),
    [
        ("make:fast act:copy grad:a", (600, 200, 110), 4),
        ("make:slow act:over pack:v grad:bits", (100, 100, 104, 14), 6),
        ("make:slow act:over make:slow grad:a", (100, 100, 100, 110), 8),
        ("make:slow grad:a act:copy", (100, 110, 210), 5),
        ("make:slow make:slow act:copy grad:a", (100, 100, 200, 110), 8),
    ],
)
def test_memory_and_time_are_those_worked_out_by_hand(text, memory, time):
    replay = cm.simulate(PROBLEM, steps(text))
    assert (replay.memory_bytes, replay.peak_bytes, replay.time) == (memory, max(memory), time)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("make:slow act:over grad:a", "reads 'a'"),
        ("act:copy make:slow grad:a", "reads 'a'"),
        ("make:slow act:copy grad:a grad:a", "only once"),
        ("make:slow grad:a", "'act' never runs"),
        ("make:other", "no op 'make' with a variant 'other'"),
    ],
)
def test_a_broken_rule_is_named(text, fault):
    with pytest.raises(cm.CheckmateError, match=fault):
        cm.simulate(PROBLEM, steps(text))


def test_a_result_must_not_be_overwritten():
    problem = cm.Problem("", PROBLEM.values, ("a",), PROBLEM.ops)
    with pytest.raises(cm.CheckmateError, match="result 'a'"):
        cm.simulate(problem, steps("make:slow grad:a act:over"))


def test_a_solution_or_a_schedule_stands_for_its_steps():
    problem = chain(6)
    solution = cm.solve(problem, 400, time_limit=0.1)
    schedule = cm.Schedule(problem, solution, "f", "w", "cpu", (), False, 0, 700, 12.0)
    assert cm.simulate(problem, solution) == cm.simulate(problem, schedule) == cm.simulate(problem, solution.steps)
    assert cm.share_buffers(problem, solution).steps == solution.steps
    with pytest.raises(cm.CheckmateError, match=r"schedule's `\.problem`"):
        cm.simulate(schedule, solution)


@pytest.mark.parametrize("steps", [None, 3, "steps.json", {"steps": []}, [3], ["ab"], [("f0",)], [([], [])], chain(1)])
def test_what_is_no_list_of_steps_is_refused(steps):
    with pytest.raises(cm.CheckmateError, match=r"Expected a Solution|Step 0 must be"):
        cm.simulate(chain(1), steps)
