import copy
import dataclasses
import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checks import QUICK, assert_same, optimized
from models import Lambda, Scored, convnet, images, perceptron, table
from torch import nn

import checkmate_py as cm
from checkmate_py._capture.places import place
from checkmate_py._core.problem import Op, Variant


def plan(model, x, budget="80%", **options):
    return cm.plan(model, (x,), budget=budget, time_limit=QUICK, **options)


def test_optimize_and_restore_keep_the_module_what_it_is():
    model = perceptron(2)
    before = type(model), inspect.signature(model.forward), list(model.state_dict()), list(map(id, model.parameters()))
    assert cm.optimize(model, "min", time_limit=QUICK) is model
    with torch.no_grad():
        model(table())
    assert cm.schedules(model) == []
    model(table())
    assert len(cm.schedules(model)) == 1
    assert before == (
        type(model),
        inspect.signature(model.forward),
        list(model.state_dict()),
        list(map(id, model.parameters())),
    )
    cm.restore(model)
    assert (cm.schedules(model), "forward" in vars(model)) == ([], False)
    assert type(model(table()).grad_fn).__name__ == "GeluBackward0"


def test_planning_leaves_everything_untouched(device, empty_cache):
    def forward(self, x):
        self.calls += 1
        return self.net(x)

    model, x = Lambda(forward, net=convnet(2, dropout=0.5), calls=0).to(device), images(device=device)
    model.net[0].weight.grad = torch.ones_like(model.net[0].weight)

    def state():
        generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]
        return copy.deepcopy((dict(model.state_dict()), [p.grad for p in model.parameters()], generators, model.calls))

    before, settings = state(), torch._dynamo.config.get_config_copy()
    plan(model, x)
    assert_same(state(), before, 0)
    assert torch._dynamo.config.get_config_copy() == settings


def test_planning_under_the_users_profiler_measures_the_same(tmp_path, monkeypatch):
    def workspaces(folder):
        monkeypatch.setenv("CHECKMATE_CACHE", str(tmp_path / folder))
        return [v.workspace for op in cm.extract(convnet(1), images()).ops for v in op.variants]

    with torch.profiler.profile(profile_memory=True) as profile:
        inside = workspaces("a")
        torch.ones(3).cumprod(0)
    assert inside == workspaces("b")
    assert "aten::cumprod" in {event.name for event in profile.events()}


def test_the_problem_has_each_kind_of_node_and_variant():
    problem = cm.extract(convnet(2), (images(),))
    variants = {op.name: {v.name: v for v in op.variants} for op in problem.ops}
    assert {op.kind for op in problem.ops} == {"forward", "backward", "intermediate", "boundary"}
    assert {op.module for op in problem.ops if op.name.startswith("convolution")} == {"0", "1", "4"}
    for name in ("convolution_2", "convolution_backward_1.input", "convolution_backward_1.weight"):
        assert {"default", "im2col", "slices-4"} <= variants[name].keys()
    assert variants["convolution_backward_1.input"]["shape-only"].inputs == ("native_batch_norm_backward_1",)
    assert problem.values["threshold_backward_1.bits"] * 32 == problem.values["relu_2"] == 8 * 8 * 16 * 16 * 4
    assert problem.values["max_pool2d_with_indices_1.compact"] * 8 == problem.values["max_pool2d_with_indices_1.1"]
    assert "from-statistics" in variants["native_batch_norm_1"]
    assert not any(
        v.name == "im2col" for op in cm.extract(convnet(2), (images(),), exact=True).ops for v in op.variants
    )


def test_names_and_the_fingerprint_do_not_depend_on_sizes():
    one, other = (plan(convnet(2), images(*shape), "200%", without=["layout"]) for shape in ((8, 16), (3, 24)))
    assert one.fingerprint == other.fingerprint != plan(convnet(3), images(), "200%").fingerprint
    assert [op.name for op in one.problem.ops] == [op.name for op in other.problem.ops]


def test_the_summary_says_what_a_person_asks():
    planned = plan(convnet(2), images(), "1MiB", reserve="256KiB", solver="keep-all")
    figures = {"peak_bytes": 600 * 1024, "time": 0.025, "lower_bound": 0.0225, "status": "feasible"}
    ops = [
        Op("a", (Variant("default", (), ("a",), 0),)),
        Op("b", (Variant("in-place", ("a",), ("b",), 0, overwrites="a", family="in-place"),)),
        Op("c", (Variant("im2col", ("a",), ("c",), 0, family="convolution"),)),
    ]
    steps = ("a", "default"), ("b", "in-place"), ("a", "default"), ("c", "im2col")
    schedule = dataclasses.replace(
        planned,
        problem=cm.Problem("Net", {}, (), tuple(ops), "a processor"),
        solution=dataclasses.replace(planned.solution, steps=steps, **figures),
        eager_peak_bytes=1500 * 1024,
        eager_time_s=0.02,
    )
    assert str(schedule).splitlines() == [
        "Schedule for Net on a processor",
        "  capture   trace",
        "  inputs    8x3x16x16:float32",
        "  budget    1.0 MiB, of which 256.0 KiB is reserved",
        "  eager     peak 1.5 MiB, step 20.0 ms (predicted)",
        "  planned   peak 600.0 KiB, step 25.0 ms (predicted)",
        "  overhead  +25.0% time for 40.0% of the memory",
        "  bound     22.5 ms, a gap of 10.0% (keep-all: feasible)",
        "  changed   1 of 4 steps recompute, 1 run in place; other variants: 1 convolution",
        "  results   as eager's, to rounding",
    ]


def test_a_loaded_schedule_runs_its_own_steps_and_serves_a_last_batch(tmp_path):
    plan(Scored(convnet()), images()).save(tmp_path / "s.pkl")
    model = cm.optimize(Scored(convnet()), schedule=cm.load(tmp_path / "s.pkl"), time_limit=QUICK)
    model(images()).backward()
    assert cm.schedules(model) == [cm.load(tmp_path / "s.pkl")]
    for batch in (5, 1):
        model(images(batch)).backward()
    assert {schedule.budget_bytes for schedule in cm.schedules(model)} == {cm.load(tmp_path / "s.pkl").budget_bytes}


@pytest.mark.parametrize(
    ("model", "x", "change", "fault"),
    [
        (convnet(3), images(), {}, "another model"),
        (convnet(2, width=4), images(), {}, "another model"),
        (convnet(2).eval(), images(), {}, "another mode"),
        (convnet(2), images(9), {}, "up to 8x3x16x16:float32.*9x3x16x16"),
        (convnet(2), images(), {"device_type": "cuda"}, "device type 'cuda'"),
    ],
)
def test_a_schedule_for_something_else_is_refused(model, x, change, fault):
    schedule = dataclasses.replace(plan(convnet(2), images(), "200%"), **change)
    with pytest.raises(cm.CheckmateError, match=fault):
        cm.optimize(model, schedule=schedule)(x)


def branches_on_data(self, x):
    return self.net(x) if x.sum() > 0 else x


def has_a_size_from_data(self, x):
    return self.net(x)[x[:, 0] > 0]


def reads_a_number(self, x):
    return self.net(x) * x.max().item()


def breaks_the_graph(self, x):
    return self.net(x), print(x)


@pytest.mark.parametrize("forward", [branches_on_data, has_a_size_from_data, reads_a_number, breaks_the_graph])
def test_an_untraceable_model_is_refused_with_the_users_line(forward):
    line = forward.__code__.co_firstlineno + 1
    with pytest.raises(cm.CheckmateError, match=rf"test_api\.py:{line}.*submodule"):
        optimized(Lambda(forward, net=perceptron(1)), capture="trace")(table())


def test_a_refusal_never_points_into_this_package():
    frames = [("mine.py", "1"), (inspect.getfile(cm.optimize), "2"), (inspect.getfile(nn.Linear), "3")]
    assert place(frames) == ", at mine.py:1"


def test_there_is_no_silent_fall_back_to_eager():
    model = optimized(perceptron(1), capture="trace")
    with torch.compiler.set_stance("force_eager"), pytest.raises(cm.CheckmateError, match="switched off"):
        model(table())
    with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(cm.CheckmateError, match="Cannot trace"):
        optimized(Lambda(branches_on_data, net=perceptron(1)), capture="trace")(table())


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda: cm.optimize("resnet50", "1GiB"), "torch.nn.Module"),
        (lambda: cm.optimize(nn.ReLU(), "min", schedule="file.pkl"), "a budget or a schedule, not both"),
        (lambda: cm.optimize(nn.ReLU(), "much"), "Cannot read the budget"),
        (lambda: cm.optimize(nn.ReLU(), schedule="file.pkl"), "checkmate_py.load"),
        (lambda: cm.optimize(nn.ReLU(), "min", solver="none"), "no solver"),
        (lambda: cm.optimize(nn.ReLU(), "min", reserve="5%"), "reserve"),
        (lambda: cm.plan(nn.Linear(3, 3), torch.ones(2, 3), torch.ones(2)), "`kwargs` a dict"),
        (lambda: cm.plan(nn.Linear(3, 3, device="meta"), (torch.ones(3, device="meta"),), budget="min"), "device meta"),
        (lambda: cm.plan(nn.Identity(), (torch.ones(3),), budget="min"), "nothing to plan"),
    ],
)
def test_bad_arguments_are_refused(call, fault):
    with pytest.raises(cm.CheckmateError, match=fault):
        call()


def test_a_second_plan_neither_profiles_nor_solves(empty_cache, monkeypatch):
    first = plan(convnet(2), images())
    monkeypatch.setattr("checkmate_py._planning.search.solve_with", None)
    monkeypatch.setattr("checkmate_py._measure.profile.standalone", None)
    assert plan(convnet(2), images()) == first


def test_profiles_are_kept_apart_by_thread_count(empty_cache):
    threads, counts = torch.get_num_threads(), []
    try:
        for count in (threads, threads + 1):
            torch.set_num_threads(count)
            cm.extract(perceptron(1), table())
            counts.append(len(list((empty_cache / "profiles").iterdir())))
    finally:
        torch.set_num_threads(threads)
    assert counts[1] == 2 * counts[0] > 0


@pytest.mark.parametrize(
    "damage", [lambda text: text[:40], lambda text: text.replace('"peak_bytes":', '"peak_bytes":1')]
)
def test_damaged_cache_entries_are_rebuilt(empty_cache, damage):
    def workspaces(schedule):
        return [v.workspace for op in schedule.problem.ops for v in op.variants]

    first = plan(perceptron(4), table(), exact=True)
    for entry in empty_cache.rglob("*.json"):
        entry.write_text(damage(entry.read_text()))
    assert workspaces(plan(perceptron(4), table(), exact=True)) == workspaces(first)
    assert all(json.loads(entry.read_text()) for entry in empty_cache.rglob("*.json"))


def test_a_cache_that_cannot_be_written_is_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CHECKMATE_CACHE", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="Cannot write to the cache"):
        assert plan(perceptron(1), table(), "200%").steps


def test_two_processes_share_one_solve(empty_cache):
    script = "import haste, checkmate_py as cm; from models import *\n"
    script += "print(cm.plan(convnet(), images(), budget=0.7, time_limit=1).solution)"
    command = [sys.executable, "-c", script]
    both = [
        subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True) for _ in range(2)
    ]
    first, second = (process.communicate()[0] for process in both)
    assert first == second != ""
    assert len(list((empty_cache / "schedules").iterdir())) == 1
