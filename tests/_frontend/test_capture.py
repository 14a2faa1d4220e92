"""Which capture a model gets, and the whole interface on a live one."""

import copy
import functools
import io
import json
import logging
import types

import pytest
import torch
from checks import QUICK, assert_same, optimized
from live_checks import live, outcome, step_peak
from models import Lambda, Scored, convnet, images, loss_of, perceptron, table
from torch import nn
from torch.autograd import forward_ad

import checkmate_py as cm
from checkmate_py._cli.main import main


def gated(m, x):
    hidden = m.net(x)
    return loss_of(hidden if hidden.mean() > 0 else -hidden)


def untraceable(depth=8):
    return Lambda(gated, net=perceptron(depth))


def captures(model):
    return [schedule.capture for schedule in cm.schedules(model)]


def test_auto_traces_what_it_can_and_says_once_why_it_cannot(caplog):
    traced, ours = optimized(Scored(perceptron()), "80%"), optimized(untraceable(), "80%")
    for model in (traced, ours, ours):
        model(table()).backward()
    assert (captures(traced), captures(ours)) == (["trace"], ["live"])
    assert all(f"capture   {captures(model)[0]}" in str(cm.schedules(model)[0]) for model in (traced, ours))
    (record,) = (record for record in caplog.records if record.levelno > logging.INFO)
    assert f"test_capture.py:{gated.__code__.co_firstlineno + 2}" in record.message and "branching" in record.message
    assert "\n" not in record.message


def test_trace_refuses_and_names_the_other_way():
    with pytest.raises(cm.CheckmateError, match=r'test_capture\.py.*capture="live"'):
        optimized(untraceable(), capture="trace")(table())
    with pytest.raises(cm.CheckmateError, match="'auto', 'trace' or 'live', found 'eager'"):
        optimized(untraceable(), capture="eager")


def test_a_faulty_call_gets_eagers_error_and_leaves_the_model_traced():
    ours = optimized(perceptron(), "90%")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        ours(torch.randn(8, 3))
    ours(table())
    assert captures(ours) == ["trace"]


def test_a_backward_hook_that_comes_later_is_honoured():
    def script(m):
        loss_of(m(table())).backward()
        m[1].register_full_backward_hook(lambda _, gradients, __: (-gradients[0],))
        loss_of(m(table())).backward()

    model = perceptron()
    ours = optimized(model, "90%", exact=True)
    assert_same(outcome(ours, script), outcome(model, script), 0)
    assert captures(ours) == ["trace", "live"]


def test_forward_mode_derivatives_go_live():
    def script(m):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(m(forward_ad.make_dual(table(), table()))).tangent

    model = perceptron(2)
    assert_same(outcome(optimized(model, "200%"), script), outcome(model, script), 1e-5)


def penalize(m):
    x = images().requires_grad_()
    loss = loss_of(m(x))
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    (loss + 1e3 * slope.square().sum()).backward()


def test_a_gradient_penalty_on_a_model_that_was_traced():
    model = convnet(2, dropout=0.2)
    ours, calls = optimized(model, "90%", exact=True), []
    ours[0].weight.register_hook(calls.append)
    for _ in range(2):
        assert_same(outcome(ours, penalize), outcome(model, penalize), 1e-5)
    assert captures(ours) == ["trace", "live"] and len(calls) == 2


def rows_of_a_jacobian(model):
    x = images(4).requires_grad_()
    return torch.autograd.grad(model(x).flatten()[:3], x, torch.eye(3), is_grads_batched=True)


def rows_by_vmap(model):
    x = images(4).requires_grad_()
    y = model(x).flatten()[:3]
    return torch.vmap(lambda row: torch.autograd.grad(y, x, row))(torch.eye(3))


@pytest.mark.parametrize("script", [rows_of_a_jacobian, rows_by_vmap])
def test_a_batch_of_gradients_through_dropout(script):
    model = convnet(4, dropout=0.2)
    ours = optimized(model, "min", exact=True)
    for _ in range(3):
        assert_same(outcome(ours, script), outcome(model, script), 0)
    assert captures(ours) == ["trace", "live"] and cm.schedules(ours)[-1].recomputed
    with pytest.raises(cm.CheckmateError, match=r'batch of gradients.*capture="live"'):
        script(optimized(model, "200%", capture="trace"))


def test_a_penalty_that_a_trace_cannot_give_is_refused_once():
    ours = optimized(nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 4, 3)), nn.Tanh()), "200%")
    with pytest.raises(cm.CheckmateError, match=r'spectral norm.*capture="live"'):
        penalize(ours)
    penalize(ours)


def test_a_forward_that_a_trainer_puts_in_our_place_is_planned():
    """As TRL does, the new one calls the old only for some arguments."""
    ours = optimized(Scored(perceptron(8)), "50%")
    old = ours.forward

    @functools.wraps(Scored.forward)
    def fused(self, x, is_fused=False):
        return self.net(x).sum() if is_fused else old(x)

    ours.forward = theirs = types.MethodType(fused, ours)
    assert ours.train() is ours and not ours.eval().net.training
    ours.forward(table(), is_fused=True).backward()
    assert cm.schedules(ours)[0].recomputed
    assert_same(ours(x := table()), Scored.forward(ours, x), 1e-5)
    assert cm.restore(ours).forward is theirs and "train" not in vars(ours)


@pytest.mark.parametrize("option", ["arena", "drop_logits"])
def test_what_needs_a_trace_says_why_there_is_none(option):
    with pytest.raises(cm.CheckmateError, match=rf'`{option}=True` needs a trace.*capture="live"'):
        live(perceptron(), **{option: True})
    why = rf"`{option}=True` needs a trace.*test_capture\.py"
    with pytest.raises(cm.CheckmateError, match=why):
        optimized(untraceable(), **{option: True})(table())
    with pytest.raises(cm.CheckmateError, match=why):
        cm.plan(untraceable(), table(), **{option: True})


def test_a_live_model_has_no_generated_code():
    ours = optimized(untraceable(2))
    ours(table())
    with pytest.raises(cm.CheckmateError, match=r"no generated code.*test_capture\.py"):
        cm.generated_code(ours)


# Schedules and studies


@pytest.mark.parametrize("suffix", ["json", "pkl"])
def test_a_live_schedule_is_planned_stored_and_run(suffix, tmp_path, monkeypatch):
    model, x = Scored(convnet(8, dropout=0.1)), images()
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    cm.plan(model, x, budget="50%", capture="live", time_limit=QUICK).save(path := tmp_path / f"s.{suffix}")
    assert_same((model.state_dict(), torch.get_rng_state()), before, 0)
    schedule = cm.load(path)
    monkeypatch.delattr("checkmate_py._planning.live.solve_with")
    cm.optimize(model, schedule=schedule)
    assert max(step_peak(model, lambda m: m(x)) for _ in range(2)) <= schedule.budget_bytes
    verdict = cm.verify(model, x)
    assert verdict.ok and verdict.drift == 0 and verdict.budget_bytes == schedule.budget_bytes
    assert "native_batch_norm" in cm.report(schedule).html()


def test_a_live_schedule_has_a_version_that_earlier_releases_refuse(tmp_path, monkeypatch):
    for capture in ("trace", "live"):
        cm.plan(perceptron(2), table(), budget="200%", capture=capture).save(tmp_path / f"{capture}.json")
    data = json.loads((tmp_path / "live.json").read_text())
    for change in ({"version": 1}, {"capture": "other"}):
        (tmp_path / "changed.json").write_text(json.dumps(data | change))
        with pytest.raises(cm.CheckmateError, match="cannot have the capture"):
            cm.load(tmp_path / "changed.json")
    monkeypatch.setattr("checkmate_py._core.schedule.VERSION", 1)
    assert cm.load(tmp_path / "trace.json").capture == "trace"
    with pytest.raises(cm.CheckmateError, match="Upgrade"):
        cm.load(tmp_path / "live.json")


def test_a_live_schedule_serves_its_own_model_and_capture():
    schedule = cm.plan(perceptron(3), table(), budget="90%", capture="live", time_limit=QUICK)
    with pytest.raises(cm.CheckmateError, match="another model"):
        cm.optimize(perceptron(4), schedule=schedule)(table())
    with pytest.raises(cm.CheckmateError, match="planned with capture='live'"):
        cm.optimize(perceptron(3), schedule=schedule, capture="trace")


def test_a_saved_live_model_stays_live():
    ours, x = optimized(untraceable(), "60%"), table()
    ours(x).backward()
    torch.save(ours, stored := io.BytesIO())
    twin = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    assert step_peak(twin, lambda m: m(x)) <= cm.schedules(ours)[0].budget_bytes and captures(twin) == ["live"]


def test_a_second_process_takes_the_solution_from_the_cache(monkeypatch, empty_cache):
    first = cm.plan(untraceable(), table(), budget="60%", time_limit=QUICK)
    monkeypatch.delattr("checkmate_py._planning.live.solve_with")
    assert cm.plan(untraceable(), table(), budget="60%", time_limit=QUICK).steps == first.steps


def test_the_solvers_work_on_a_live_problem(tmp_path):
    cm.extract(untraceable(), table()).save(tmp_path / "p.json")
    problem = cm.load_problem(tmp_path / "p.json")
    solvers = ["auto", "dtr", "rotor", "chen-greedy"]
    cells = cm.compare(problem, budgets=["70%"], solvers=solvers, jobs=1, time_limit=0.5).cells
    assert all(cell.peak_bytes <= 0.7 * problem.eager_peak_bytes for cell in cells)


def test_compare_runs_live_schedules(monkeypatch):
    monkeypatch.setattr("checkmate_py._studies.contest.compile_within", lambda *_: None)
    study = cm.compare(untraceable(), table(), budgets=["60%"], solvers=["dtr"], measure=True, jobs=1)
    assert 0 < study.cells[0].measured_peak_bytes <= study.cells[0].budget_bytes


def test_max_batch_of_a_live_model():
    limit = cm.max_batch(untraceable(), table(8), memory="1MiB", optimizer="sgd", max_overhead=5, time_limit=QUICK)
    assert limit.schedule.capture == "live" and limit.measured_bytes <= 2**20 and limit.batch > 2 * limit.eager_batch


def test_the_commands_take_the_capture(tmp_path, capsys):
    model, path = ["models:perceptron", "--input", "512x16"], str(tmp_path / "s.json")
    assert main(["solve", *model, "--budget", "80%", "--capture", "live", "--time-limit", "0.1", "-o", path]) == 0
    assert main(["run", model[0], path, "--check", "--steps", "1"]) == 0
    assert "capture   live" in capsys.readouterr().out
    assert main(["run", model[0], path, "--capture", "trace"]) != 0


# Functions


def distillation(student, teacher, temperature):
    def loss(x, *, weight=1.0):
        """A loss over two views."""
        with torch.no_grad():
            target = teacher(x)
        return weight * loss_of((student(x) + student(-x)) * temperature - target)

    return loss


@pytest.mark.parametrize("capture", ["trace", "live"])
def test_one_budget_covers_a_function_and_all_its_models(capture):
    parts = nn.ModuleList([perceptron(8), nn.Sequential(perceptron(2), nn.BatchNorm1d(16))])
    parts.temperature, x = nn.Parameter(torch.tensor(0.7)), table(2048)
    twin = copy.deepcopy(parts)
    eager = distillation(*parts, parts.temperature)
    budget = step_peak(copy.deepcopy(parts), lambda m: distillation(*m, m.temperature)(x)) // 2
    ours = cm.optimize(distillation(*twin, twin.temperature), budget, capture=capture, exact=True, time_limit=QUICK)
    assert (ours.__name__, ours.__doc__) == ("loss", eager.__doc__)
    results = [outcome(m, lambda _, f=f: f(x, weight=2.0).backward()) for m, f in ((twin, ours), (parts, eager))]
    assert_same(*results, 0)
    before = copy.deepcopy(twin.state_dict())
    verdict = cm.verify(ours, x, {"weight": 2.0})
    assert verdict.ok and verdict.drift == 0 and verdict.peak_bytes <= verdict.budget_bytes == budget
    assert cm.plan(ours, x, {"weight": 2.0}, budget, capture=capture, time_limit=QUICK).problem.name == "loss"
    assert_same(twin.state_dict(), before, 0)
    assert captures(ours) == [capture] and not cm.schedules(twin)
    assert not cm.schedules(cm.restore(ours)) and ours(x).requires_grad


def test_methods_and_partials_can_be_optimized():
    planned = functools.partial(cm.optimize, budget="80%", capture="live", time_limit=QUICK)

    class Trainer:
        net = cm.optimize(perceptron(), "min")

        @planned
        def loss(self, x):
            return loss_of(self.net(x))

    trainer = Trainer()
    for function in (trainer.loss, planned(trainer.loss), planned(functools.partial(Trainer.loss, trainer))):
        function(table()).backward()
        assert captures(function) == ["live"] and cm.verify(function, table()).ok
    assert not cm.schedules(Trainer.net)
    with pytest.raises(cm.CheckmateError, match="Module or a function"):
        cm.optimize(nn.Linear, "min")
