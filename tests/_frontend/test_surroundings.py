"""What happens around a traced call, and between its forward and backward."""

import contextlib
import copy

import pytest
import torch
from checks import QUICK, assert_same, memory_of, optimized, peak_of
from live_checks import outcome
from models import Lambda, Scored, loss_of, perceptron, table
from torch import nn
from torch.nn.modules import module as all_modules
from torch.utils.checkpoint import checkpoint

import checkmate_py as cm


def assert_as_eager(model, script, tolerance=0, budget="min", **options):
    ours = optimized(model, budget, exact=not tolerance, **options)
    assert_same(outcome(ours, script), outcome(copy.deepcopy(model), script), tolerance)
    return ours


def captures(model):
    return [schedule.capture for schedule in cm.schedules(model)]


def step(model):
    loss_of(model(table())).backward()


def doubled_in_linear(module, _, output):
    return output * 2 if isinstance(module, nn.Linear) else None


def negated_in_norms(module, gradients, _):
    return (-gradients[0],) if isinstance(module, nn.LayerNorm) else None


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Full backward hook")
@pytest.mark.parametrize(
    "around",
    [
        lambda _: all_modules.register_module_forward_hook(doubled_in_linear),
        lambda _: all_modules.register_module_full_backward_hook(negated_in_norms),
        lambda m: m[1][1].register_full_backward_hook(negated_in_norms),
        lambda m: m[1].register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * 2,)),
        lambda _: torch.autograd.graph.save_on_cpu(),
        lambda _: torch.autograd.detect_anomaly(),
    ],
)
def test_only_the_calls_that_a_trace_would_get_wrong_are_live(around, monkeypatch):
    monkeypatch.setattr(all_modules, "_global_is_full_backward_hook", None)

    def script(m):
        step(m)
        with around(m):
            step(m)
        step(m)

    ours = assert_as_eager(perceptron(), script)
    assert captures(ours) == ["trace", "live"] and ours.forward.engine.schedule.capture == "trace"


def test_a_backward_hook_on_a_model_that_a_function_calls():
    model = perceptron()

    def script(m, wrap):
        function = wrap(lambda x: loss_of(m(x)))
        function(table()).backward()
        m[1][1].register_full_backward_hook(negated_in_norms)
        function(table()).backward()

    def planned(function):
        return cm.optimize(function, "min", exact=True, time_limit=QUICK)

    assert_same(*(outcome(copy.deepcopy(model), lambda m, w=w: script(m, w)) for w in (planned, lambda f: f)), 0)


def test_a_trace_refuses_a_later_backward_hook():
    ours = optimized(perceptron(), capture="trace")
    step(ours)
    ours[1][1].register_full_backward_hook(negated_in_norms)
    with pytest.raises(cm.CheckmateError, match=r'1\.1 has a backward hook.*capture="live"'):
        step(ours)


def test_anomaly_detection_names_the_op():
    ours = optimized(Lambda(lambda m, x: (m.net(x) * 0).sqrt().mul(0).sum(), net=perceptron(1)))
    with pytest.warns(UserWarning), torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="SqrtBackward"):
        ours(table()).backward()


def unrolled(model, x, is_reentrant=False):
    for _ in range(8):
        x = checkpoint(model, x, use_reentrant=is_reentrant)
    loss_of(x).backward()


@pytest.mark.parametrize("capture", ["auto", "trace"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_around_the_first_call(capture, is_reentrant):
    model = nn.Sequential(perceptron(2), nn.Dropout(0.1), *[nn.BatchNorm1d(16)] * (capture == "auto"))
    assert_as_eager(model, lambda m: unrolled(m, table().requires_grad_(), is_reentrant), capture=capture)


def test_a_checkpoint_around_a_traced_model_frees_what_it_does_in_eager():
    model, x = perceptron(6), table(2048)
    ours = optimized(model, "60%")
    loss_of(ours(x)).backward()
    for twin in (ours, model):
        unrolled(twin, x)
    assert memory_of(lambda: unrolled(ours, x))[0] <= memory_of(lambda: unrolled(model, x))[0]


# State that moves


def centred(m, x):
    for layer in m.net:
        x = layer(x - m.centre.mean(0) if m.is_reduced else x - m.centre)
    return loss_of(x * m.scale)


def with_centre(shape, is_reduced=False):
    model = Lambda(centred, net=perceptron(6), is_reduced=is_reduced)
    model.register_buffer("centre", torch.randn(shape))
    model.register_buffer("scale", torch.ones(16))
    return model


@pytest.mark.parametrize("shape, is_reduced", [((16,), False), ((512, 16), False), ((2**15, 16), True)])
@pytest.mark.parametrize("through", [lambda buffer: buffer.data, lambda buffer: buffer])
def test_a_buffer_may_move_before_backward(shape, is_reduced, through):
    def script(m):
        for _ in range(2):
            loss = m(table())
            through(m.centre).add_(torch.randn(16))
            m.scale.data.mul_(2)  # eager's backward reads this one itself, and so sees the new value
            loss.backward()

    ours = assert_as_eager(with_centre(shape, is_reduced), script)
    (schedule,) = cm.schedules(ours)
    assert schedule.capture == "trace" and schedule.recomputed and peak_of(ours, table()) <= schedule.budget_bytes


def test_room_for_copies_does_not_cost_eagers_own_budget():
    ours = optimized(Scored(nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256).eval())), "100%", exact=True)
    assert peak_of(ours, torch.randn(4, 256)) <= cm.schedules(ours)[0].budget_bytes


def taught(m, x):
    with torch.no_grad() if m.way == "no_grad" else contextlib.nullcontext():
        target = m.teacher(x).detach() if m.way == "detach" else m.teacher(x)
    return loss_of(m.student(x * target) * target)


def with_teacher(way):
    return Lambda(taught, student=perceptron(6), teacher=perceptron(1).requires_grad_(way != "frozen"), way=way)


def test_a_schedule_that_computes_a_teacher_again_is_not_taken_from_the_cache(monkeypatch, empty_cache, caplog):
    def teacher_runs(schedule):
        (name,) = (op.name for op in schedule.problem.ops if op.module.startswith("teacher") and "addmm" in op.name)
        return [op for op, _ in schedule.steps].count(name)

    with monkeypatch.context() as patch:
        patch.setattr("checkmate_py._planning.captured.guard_state", lambda *_: None)
        careless = cm.plan(with_teacher("frozen"), table(), budget="min", time_limit=QUICK)
    assert teacher_runs(careless) > 1
    assert teacher_runs(cm.plan(with_teacher("frozen"), table(), budget="min", time_limit=QUICK)) == 1
    stored = cm.optimize(with_teacher("frozen"), schedule=careless)
    assert peak_of(stored, table()) <= careless.budget_bytes and "stored schedule computes teacher" in caplog.text


@pytest.mark.parametrize("way", ["frozen", "no_grad", "detach"])
def test_a_teacher_may_move_before_backward(way):
    def script(m):
        loss = m(table())
        for weight in m.teacher.parameters():
            weight.data.mul_(0.5)
        loss.backward()

    (schedule,) = cm.schedules(assert_as_eager(with_teacher(way), script))
    assert schedule.capture == "trace" and schedule.recomputed


def test_casts_of_frozen_weights_are_still_made_again():
    model = Scored(nn.Sequential(nn.Linear(16, 16), perceptron(6).requires_grad_(False)))
    with torch.autocast("cpu", torch.bfloat16):
        problem = cm.extract(model, table())
    assert not [op.name for op in problem.ops if op.kind == "forward" and op.once and op.name.startswith("to_copy")]


# Outputs that the model has used itself


def with_hidden(m, x):
    m.stashed = early = m.first(x)
    hidden = m.middle(early)
    return m.last(hidden), hidden


def halved(gradient):
    return gradient / 2


def hooked(m, x):
    y, hidden = m(x)
    hidden.register_hook(halved), m.stashed.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    (loss_of(y) + loss_of(hidden)).backward()


def retained(m, x):
    y, hidden = m(x)
    hidden.retain_grad(), m.stashed.retain_grad(), hidden.register_hook(halved)
    (loss_of(y) + loss_of(hidden)).backward()
    return hidden.grad, m.stashed.grad


def asked_for(m, x):
    y, hidden = m(x)
    return torch.autograd.grad(loss_of(y) + loss_of(hidden), hidden), torch.autograd.grad(m(x)[0].sum(), m.stashed)


def used_alone(m, x):
    _, hidden = m(x)
    hidden.retain_grad(), hidden.register_hook(halved)
    loss_of(hidden).backward()
    return hidden.grad


def changed_first(m, x):
    _, hidden = m(x)
    hidden = hidden.exp_()
    hidden.retain_grad(), hidden.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    loss_of(hidden).backward()
    return hidden.grad


def removed(m, x):
    y, hidden = m(x)
    hidden.register_hook(halved).remove()
    loss_of(y).backward()


@pytest.mark.parametrize(
    "script, goes_live",
    [
        (hooked, True),
        (retained, True),
        (asked_for, True),
        (used_alone, False),
        (changed_first, False),
        (removed, False),
    ],
)
def test_a_hook_on_a_hidden_state_gets_its_whole_gradient(script, goes_live):
    model, x = Lambda(with_hidden, first=perceptron(2), middle=perceptron(2), last=nn.Tanh()), table()
    ours = assert_as_eager(model, lambda m: [script(m, x) for _ in range(2)], 1e-5)
    assert captures(ours) == ["trace", "live"][: 1 + goes_live]
    with pytest.raises(cm.CheckmateError, match='capture="live"') if goes_live else contextlib.nullcontext():
        script(optimized(model, capture="trace"), x)


@pytest.mark.parametrize("changed, used, is_refused", [(0, 1, True), (1, 0, True), (0, 0, False), (1, 2, False)])
def test_an_output_that_is_changed_in_place_under_another_is_right_or_refused(changed, used, is_refused):
    def script(m):
        outputs = m(table())
        outputs[changed].mul_(2)
        loss_of(outputs[used]).backward()

    model = Lambda(lambda m, x: (y := m.net(x) * 2, y[:, :8], y[:, 8:]), net=perceptron(2))
    with pytest.raises(cm.CheckmateError, match="shares its memory") if is_refused else contextlib.nullcontext():
        assert_as_eager(model, script)


@pytest.mark.parametrize("reduce", [loss_of, lambda y: y])
def test_heads_that_share_nothing_take_a_backward_each(reduce):
    def script(m):
        for _ in range(2):
            for output in m(x):
                loss_of(output).backward()

    model, x = Lambda(lambda m, x: (reduce(m.a(x)), reduce(m.b(x))), a=perceptron(2), b=perceptron(2)), table()
    assert captures(assert_as_eager(model, script))[-1] == "live"


def test_one_head_may_take_its_step_before_the_others_backward():
    def script(m):
        first, second = m(table())
        loss_of(first).backward(retain_graph=True)
        torch.optim.SGD(m.a.parameters(), 0.1).step()
        loss_of(second).backward()

    model = Lambda(lambda m, x: (m.a(x), m.b(x)), a=perceptron(2), b=perceptron(2))
    assert captures(assert_as_eager(model, script)) == ["trace"]


def test_a_frozen_model_keeps_state_that_forward_rebinds():
    def forward(m, x):
        y = m.linear(x) + m.carry
        if len(x) == 3:
            m.carry = x.mean(0)
        return y

    model = Lambda(forward, linear=nn.Linear(16, 16))
    model.register_buffer("carry", torch.zeros(16))
    frozen = cm.freeze(model, table(4), time_limit=QUICK)
    for x in map(table, (4, 3, 3, 4)):
        assert_same(frozen(x), model(x).detach(), 1e-5)
