"""A user's own solver, and answers that are found apart from the model."""

import copy
import dataclasses
import io
import threading
import time
from functools import partial

import pytest
import torch
from checks import QUICK, assert_same, assert_trains_as_eager, peak_of
from graphs import chain
from models import Scored, convnet, images, perceptron, table
from torch import nn

import checkmate_py as cm


def in_order(problem, budget_bytes, time_limit):
    return [(op.name, op.variants[0].name) for op in problem.ops if not op.optional]


def evicting(problem, budget_bytes, time_limit):
    return cm.solve(problem, budget_bytes, solver="dtr", time_limit=time_limit).steps


def fixed(steps):
    return lambda *_: steps


def test_it_is_called_once_on_the_callers_thread_with_what_it_may_use():
    calls = []

    def spy(problem, budget_bytes, time_limit):
        calls.append((threading.current_thread(), budget_bytes, time_limit, all(op.once for op in problem.ops)))
        assert isinstance(problem.ops[0], cm.Op) and isinstance(problem.ops[0].variants[0], cm.Variant)
        problem.values.clear()
        yield from in_order(problem, budget_bytes, time_limit)

    found = cm.solve(problem := chain(4), 1000, solver=spy, time_limit=7, margin=0.25, without="recompute")
    assert calls == [(threading.current_thread(), 750, 7, True)] and problem == chain(4)
    assert (found.solver, found.status, found.peak_bytes, found.time, found.lower_bound) == (
        "spy",
        "optimal",
        500,
        8,
        8,
    )


def test_it_gets_the_bound_of_the_other_solvers_and_may_return_a_solution():
    theirs = cm.solve(chain(12), 500, solver="dtr")
    ours = cm.solve(chain(12), 500, solver=fixed(theirs))
    assert ours == dataclasses.replace(theirs, solver="<lambda>") and ours.lower_bound > 24


IN_ORDER = in_order(chain(3), 0, 0)


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (
            [IN_ORDER[0], *IN_ORDER[2:]],
            r"<lambda> is not valid. Step 1 \('f2', 'v'\) reads 'f1', which is not made yet",
        ),
        ([*IN_ORDER, IN_ORDER[4]], "Step 6: op 'g1' may run only once, and ran at step 4"),
        ([("f0", "fast")], "Step 0: there is no op 'f0' with a variant 'fast'. That op has: 'v'"),
        (["f0", "f1"], "Step 0 must be an op's name and a variant's name"),
        (IN_ORDER[:-1], "'g0' never runs"),
        (3, "a list of steps"),
    ],
)
def test_a_wrong_answer_is_refused_by_its_step(answer, fault):
    with pytest.raises(cm.CheckmateError, match=fault):
        cm.solve(chain(3), 1000, solver=fixed(answer))


def test_no_other_plan_stands_in_for_one_that_does_not_fit():
    with pytest.raises(cm.BudgetTooSmall, match=r"Step 5 \('f5', 'v'\) of the solver in_order needs 600 bytes") as over:
        cm.solve(chain(8), 500, solver=in_order)
    assert (over.value.smallest, over.value.status) == (900, "not-found")
    with pytest.raises(cm.BudgetTooSmall, match=r"returned no schedule.*by the solver auto is 300") as none:
        cm.solve(chain(8), 5000, solver=fixed(None))
    assert "margin" not in str(none.value)


def test_its_smallest_budget_is_found_by_asking_it():
    def picky(problem, budget_bytes, time_limit):
        return cm.solve(problem, budget_bytes // 100 * 100, work=50) if budget_bytes >= 500 else None

    assert cm.solve(chain(8), "min", solver=picky).budget_bytes == 500


def test_its_own_errors_arrive_as_they_are_and_a_wrong_signature_at_once():
    with pytest.raises(ZeroDivisionError):
        cm.optimize(Scored(perceptron()), "70%", solver=lambda *_: 1 / 0)(table())
    with pytest.raises(cm.CheckmateError, match=r"must take the arguments \(problem, budget_bytes, time_limit\)"):
        cm.optimize(perceptron(), "70%", solver=lambda problem, budget: [])


def test_a_trial_that_it_simulates_is_not_taken_for_its_answer():
    with pytest.raises(cm.CheckmateError, match=r"^Step 0"):
        cm.solve(chain(3), 1000, solver=lambda problem, *_: cm.simulate(problem, IN_ORDER[1:]))


def test_it_always_gets_some_time():
    limits = []

    def slow(problem, budget_bytes, time_limit):
        time.sleep(0.03)
        limits.append(time_limit)
        return evicting(problem, budget_bytes, 1)

    cm.solve(chain(8), "min", solver=slow, time_limit=0.012)
    assert len(limits) > 2 and limits == pytest.approx([0.001] * len(limits))


@pytest.mark.parametrize("capture", ["trace", "live"])
@pytest.mark.parametrize("limit", [{"budget": "60%"}, {"memory": "8GiB"}])
def test_every_refusal_of_a_model_names_the_solver(capture, limit):
    with pytest.raises(cm.BudgetTooSmall, match="The solver <lambda> returned no schedule"):
        cm.plan(Scored(perceptron(8)), table(4096), solver=fixed(None), capture=capture, **limit)


def test_a_live_model_with_its_loss_outside_runs_the_given_steps_and_names_a_repair(caplog):
    model, x = nn.Sequential(perceptron(8), nn.Linear(16, 48)), table(4096)
    solution = cm.solve(cm.extract(model, x, capture="live"), "70%", solver=evicting)
    cm.optimize(model, schedule=solution)
    for _ in range(2):
        model(x).sum().backward()
    assert [schedule.steps for schedule in cm.schedules(model)] == [solution.steps]
    model(table(5000)).sum().backward()
    assert cm.schedules(model)[-1].solution.solver == "repair" and "from the solver evicting" in caplog.text


def test_a_solution_as_a_dict_leaves_its_problem_out():
    solution = cm.solve(chain(3), 1000, solver=in_order)
    assert "problem" not in dataclasses.asdict(solution) and dataclasses.replace(solution).problem == chain(3)


def test_a_function_is_never_taken_for_the_solver_of_its_name():
    def auto(*arguments, unused):
        return in_order(*arguments)

    schedule = cm.plan(Scored(perceptron()), table(), budget="200%", solver=partial(auto, unused=1))
    assert schedule.solution.solver == "auto (yours)" and list(schedule.steps) == in_order(schedule.problem, 0, 0)


@pytest.mark.parametrize("capture", ["trace", "live"])
def test_a_model_trains_by_its_steps_which_are_never_cached(capture, device):
    answers = []

    def noting(*arguments):
        answers.append(evicting(*arguments))
        return answers[-1]

    model, x = Scored(perceptron(8)).to(device), table(4096, device)
    for _ in range(2):
        answers.clear()
        ours = assert_trains_as_eager(
            model, lambda twin: twin(x).backward(), budget="60%", solver=noting, capture=capture
        )
        assert peak_of(ours, x) <= (schedule := cm.schedules(ours)[-1]).budget_bytes
        assert schedule.recomputed and schedule.steps == answers[-1] and schedule.solution.solver == "noting"


def test_a_saved_model_keeps_its_schedule_and_asks_for_the_function():
    model, file = cm.optimize(Scored(perceptron(6)), "60%", solver=lambda *given: evicting(*given)), io.BytesIO()
    loss = model(x := table())
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert loaded(x) == loss and copy.deepcopy(model)(table(900)) > 0
    with pytest.raises(cm.CheckmateError, match="a saved model holds no function"):
        loaded(table(900))


@pytest.mark.parametrize(("capture", "exact"), [("trace", False), ("trace", True), ("live", True)])
def test_a_solution_of_an_extracted_problem_runs_and_has_a_report(capture, exact, device, tmp_path, caplog):
    model, x = Scored(perceptron(8)).to(device), table(4096, device)
    cm.extract(model, x, exact=exact, capture=capture).save(tmp_path / "p.json")
    solution = cm.solve(cm.load_problem(tmp_path / "p.json"), "60%", time_limit=QUICK)
    ours = cm.optimize(copy.deepcopy(model), schedule=solution)
    assert peak_of(ours, x) <= solution.budget_bytes and cm.verify(ours, x).ok
    (schedule,) = cm.schedules(ours)
    assert (schedule.steps, schedule.exact, schedule.capture) == (solution.steps, exact, capture)
    assert "Schedule for Scored" in cm.report(solution).html() and "again" not in caplog.text
    with pytest.raises(cm.CheckmateError, match="It is for a model 'Scored', with the inputs 4096x16:float32"):
        cm.optimize(Scored(perceptron(3)).to(device), schedule=solution)(x)


def test_another_solution_of_a_schedules_problem_runs_with_its_rewrites(channels_last):
    channels_last(1)
    model, x = Scored(convnet(4)), images()
    schedule = cm.plan(model, x, budget="90%", time_limit=QUICK)
    solution = cm.solve(schedule.problem, "200%", solver=in_order)
    assert cm.verify(cm.optimize(model, schedule=solution), x).ok
    assert [(each.steps, "layout" in each.rewrites) for each in cm.schedules(model)] == [(solution.steps, True)]


def test_steps_that_divide_by_a_zero_scale_are_solved_again(caplog):
    model, x = Scored(perceptron(3)), table()
    problem = cm.extract(model, x)
    steps = [(op, "from-output" if "norm_backward" in op else way) for op, way in in_order(problem, 0, 0)]
    ours = cm.optimize(copy.deepcopy(model), schedule=cm.solve(problem, "200%", solver=fixed(steps)))
    assert ours(x) > 0 and "divide" not in caplog.text
    for twin in (model, ours):
        torch.nn.init.zeros_(twin.net[1][1].weight)
        twin(x).backward()
    assert_same(*([weight.grad for weight in twin.parameters()] for twin in (ours, model)), 1e-4)
    assert caplog.text.count("divide by a norm's scale") == 1


def test_a_problem_without_a_model_has_a_report_and_cannot_run():
    solution = cm.solve(chain(8), 500, time_limit=QUICK)
    page = cm.report(solution).html()
    assert "step 16 (predicted)" in page and "as eager" not in page
    with pytest.raises(cm.CheckmateError, match="does not say which model"):
        cm.optimize(perceptron(), schedule=solution)
    with pytest.raises(cm.CheckmateError, match="which problem"):
        cm.report(dataclasses.replace(solution, problem=None))
