"""The budget holds at every live step: the first, and those with other branches or sizes."""

import copy
import gc
import itertools
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from checks import Dispatched, memory_of
from live_checks import assert_fits, live, step_peak
from models import Lambda, Scored, convnet, images, loss_of, perceptron, random_model, table
from torch import nn

import checkmate_py as cm


def on(*args):
    return lambda model: model(*args)


@pytest.mark.parametrize("share", [0.8, 0.55, 0.35])
def test_the_prediction_is_the_measured_peak(share):
    x = images(16)
    ours = assert_fits(Scored(convnet(12, dropout=0.1)), on(x), share)
    assert step_peak(ours, on(x)) == pytest.approx(cm.schedules(ours)[-1].peak_bytes, rel=0.03)


def test_a_share_is_one_of_eagers_peak_and_grows_with_the_input():
    model = Scored(perceptron(12))
    ours = live(model, "50%")
    for rows in (1024, 4096):
        eager, measured = (step_peak(twin, on(table(rows))) for twin in (model, ours))
        assert measured <= cm.schedules(ours)[-1].budget_bytes == pytest.approx(eager / 2, rel=0.05)


def test_dropout_masks_are_kept_as_bytes_and_not_drawn_again():
    model, x = Scored(nn.Sequential(nn.Linear(16, 64), *(nn.Dropout(0.1) for _ in range(24)))), table(4096)
    ours = assert_fits(model, on(x), 0.55, time_limit=60, work=2000)
    with Dispatched() as dispatched:
        ours(x).backward()
    assert len(dispatched.batches("bernoulli_")) == 24


def test_with_room_for_everything_nothing_is_replayed_after_the_first_step():
    ours = live(Scored(perceptron(6)), "150%")
    ours(table()).backward()
    with Dispatched() as dispatched:
        ours(table()).backward()
    assert len(dispatched.batches("addmm")) == 6


def test_measured_times_decide_what_is_kept(monkeypatch, empty_cache):
    """No op is kept or replayed by its kind."""
    from checkmate_py._live import Costs

    add, model = Costs.add, Scored(perceptron(12))
    for slow, quick in (("addmm", "gelu"), ("gelu", "addmm")):

        def timed(self, key, cost, slow=slow):
            cost.time_s = 1 if getattr(key[0], "name", "") == slow else 0.001
            return add(self, key, cost)

        monkeypatch.setattr(Costs, "add", timed)
        schedule = cm.plan(model, table(), budget="75%", capture="live", work=300, seed=len(slow))
        counts = {
            name: sum(f"/{name}_" in op and "python" not in op for op, _ in schedule.steps) for name in (slow, quick)
        }
        assert counts[slow] == 12 and schedule.recomputed


def test_other_sizes_fit_without_a_second_solve(monkeypatch):
    model = Scored(perceptron(16))
    budget = step_peak(model, on(table(4096))) // 3
    ours = live(model, budget)
    assert step_peak(ours, on(table(600))) <= budget
    monkeypatch.delattr("checkmate_py._planning.live.solve_with")
    for rows in (900, 4096, 1, 3000, 4096, 2100, 4096):
        assert step_peak(ours, on(table(rows))) <= budget


def test_a_wide_branch_that_no_step_has_taken_fits():
    def forward(m, x, is_wide):
        return loss_of((m.wide if is_wide else m.narrow)(m.trunk(x)))

    wide = nn.Sequential(nn.Linear(16, 96), nn.Tanh(), nn.Linear(96, 16), perceptron(6))
    model, x = Lambda(forward, trunk=perceptron(12), narrow=perceptron(1), wide=wide), table(2048)
    budget = int(0.7 * step_peak(model, on(x, False)))
    ours = live(model, budget)
    assert all(step_peak(ours, on(x, is_wide)) <= budget for is_wide in (False, False, True, True, False))


def test_skipped_layers_leave_the_plan_for_the_others():
    def forward(m, x, skipped):
        for at, layer in enumerate(m.net):
            x = x if at in skipped else x + layer(x)
        return loss_of(x)

    model, x = Lambda(forward, net=perceptron(10)), table(2048)
    budget = step_peak(model, on(x, ())) // 2
    ours = live(model, budget)
    for skipped in ((2, 5), (), (7,), (0, 1), ()):
        assert step_peak(ours, on(x, skipped)) <= budget
    assert len(cm.schedules(ours)) == 1


def hoarding(m, x):
    """Python holds every layer's output until the end."""
    return loss_of(sum(list(itertools.accumulate(m.net, lambda hidden, layer: layer(hidden) * 2, initial=x))[1:]))


@pytest.mark.parametrize(
    "model, cause",
    [
        (Scored(perceptron(6)), r"set at \S+ in net\S+ \(\w+ward.* while holding .* \(\d+.0 KiB\)"),
        (Lambda(hoarding, net=perceptron(16)), r"in forward at .* own code holds \d+ tensors, such as"),
    ],
)
def test_a_refusal_names_what_holds_the_memory_and_a_budget_that_works(model, cause):
    x = table(2048)
    with pytest.raises(cm.BudgetTooSmall, match=cause) as refusal:
        live(model, 1000)(x)
    ours = live(model, smallest := refusal.value.smallest)
    assert 0.8 * smallest < max(step_peak(ours, on(x)) for _ in range(3)) <= smallest
    with pytest.raises(cm.BudgetTooSmall, match=cause):
        ours(table(4096))
    assert step_peak(ours, on(x)) <= smallest


def test_a_custom_backwards_workspace_counts_once_it_has_run():
    class Greedy(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(lambda _, gradient: gradient.repeat(12, 1)[: len(gradient)] * 2)

    model, x = Lambda(lambda m, x: loss_of(Greedy.apply(m.net(x))), net=perceptron(16)), table(2048)
    budget = step_peak(model, on(x)) // 2
    ours = live(model, budget)
    ours(x).backward()
    assert step_peak(ours, on(x)) <= budget


def test_a_teachers_activations_are_not_held():
    def forward(m, x):
        hidden = x
        for layer in m.teacher:
            hidden = hidden + layer(hidden)
        return loss_of(m.student(x) - hidden)

    model = Lambda(forward, student=perceptron(12), teacher=perceptron(24).requires_grad_(False))
    assert_fits(model, on(table(2048)), 0.4)


def test_a_dequantized_weight_is_remade():
    def forward(m, x):
        for codes in m.codes:
            x = F.linear(x, codes.float() * m.scale).tanh()
        return loss_of(x)

    codes = (nn.Parameter(torch.randint(-9, 9, (256, 256), dtype=torch.int8), False) for _ in range(16))
    model = Lambda(forward, codes=nn.ParameterList(codes), scale=torch.full((256, 1), 0.01))
    assert_fits(model, on(torch.randn(8, 256, requires_grad=True)), 0.25)


@pytest.mark.parametrize("source", ["a copy", "an unseen fill"])
def test_weights_that_come_and_go(source):
    """As under ZeRO-3, they are filled for their layer's forward, and again for its backward."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, fill):
            ctx.save_for_backward(weight)
            ctx.fill = fill
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            (weight,) = ctx.saved_tensors
            weight.data = ctx.fill()
            result, weight.data = gradient @ weight.t(), torch.empty(0)
            return result, None, None

    def forward(m, x):
        for weight, values in zip(m.weights, stored, strict=True):

            def fill(values=values):
                if source == "a copy":
                    return values.clone()
                (gathered := torch.empty(256, 256)).numpy()[:] = values.numpy()
                return gathered

            weight.data = fill()
            x = (F.linear(x, weight) if source == "a copy" else Product.apply(x, weight, fill)).sin().tanh()
            weight.data = torch.empty(0)
        return loss_of(x)

    stored = torch.randn(12, 256, 256) / 16
    model = Lambda(forward, weights=nn.ParameterList(nn.Parameter(torch.empty(0), False) for _ in stored))
    assert_fits(model, on(torch.randn(256, 256, requires_grad=True)), 0.4 if source == "a copy" else 0.75)


def test_a_gradient_penalty_inside_the_model_is_within_the_budget():
    def forward(m, x):
        (slope,) = torch.autograd.grad(m.net(x).sum(), x, create_graph=True)
        return slope.square().mean()

    net = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(16)))
    assert_fits(Lambda(forward, net=net), on(table(2048).requires_grad_()), 0.6)


def test_a_retained_graph_runs_again_within_the_budget():
    model, x = Scored(perceptron(16)), table(2048)
    budget = step_peak(model, on(x)) // 2
    ours = live(model, budget)

    def twice():
        loss = ours(x)
        loss.backward(retain_graph=True)
        loss.backward()

    ours(x).backward()
    assert memory_of(twice)[0] <= budget


def test_nothing_waits_for_the_garbage_collector():
    ours, x = live(convnet(dropout=0.1)), images()

    def steps():
        for has_backward in (True, False, True, False):
            loss = loss_of(ours(x))
            if has_backward:
                loss.backward()
        ours.zero_grad()

    steps()
    assert gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        assert memory_of(steps)[1] == 0
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_the_short_way_through_the_recorder_notes_what_the_long_one_does(monkeypatch):
    from checkmate_py._live import Forward, dispatch

    def forward(m, x):
        hidden = m.net(torch.cat([x, x * 0.5]) + m.shift)
        return loss_of(F.gelu(torch.stack([hidden, -hidden], 1), approximate="tanh").sum(1) * 3.0)

    ours = live(Lambda(forward, net=perceptron(6), shift=nn.Parameter(torch.ones(16))), "60%")
    seen, identity = [], Forward.identity
    for _ in range(3):
        ours(table()).backward()
    monkeypatch.setattr(Forward, "identity", lambda self: seen.append(identity(self)) or seen[-1])
    ours(table()).backward()
    monkeypatch.setattr(dispatch, "_record_usual", lambda *_: dispatch._UNUSUAL)
    ours(table()).backward()
    assert len(seen) == 2 and seen[0] == seen[1]
    assert len(ours.forward.engine._recording.costs.recipes) >= 8


def test_modules_that_are_made_in_each_forward_do_not_pile_up():
    net, made = perceptron(6), weakref.WeakSet()

    def loss(x):
        made.add(criterion := nn.CrossEntropyLoss(torch.ones(16)))
        return criterion(net(x), torch.zeros(len(x), dtype=torch.long))

    ours = cm.optimize(loss, "70%", capture="live", time_limit=0.1)
    for _ in range(4):
        ours(table()).backward()
    assert not made and len(cm.schedules(ours)) == 1


@pytest.mark.parametrize("seed", range(6))
def test_random_models_stay_within_their_least_budget(seed):
    model = Scored(random_model(random.Random(100 + seed), 10))
    ours = live(model)
    for batch in (64, 64, 90, 33):
        peak = step_peak(ours, on(torch.randn(batch, 4, 8, 8)))
        assert peak <= ours.forward.engine.schedule.budget_bytes


def test_a_copy_plans_nothing_anew(monkeypatch):
    x = table(2048)
    ours = assert_fits(Scored(perceptron(12)), on(x), 0.5)
    monkeypatch.delattr("checkmate_py._planning.live.solve_with")
    assert step_peak(copy.deepcopy(ours), on(x)) <= cm.schedules(ours)[0].budget_bytes


def test_ops_have_the_users_source_lines_and_only_the_first_step_looks_for_them(monkeypatch):
    class Lines(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x).tanh()
            return nn.functional.gelu(hidden).sum()

    ours, first = live(Lines(8, 8)), Lines.forward.__code__.co_firstlineno
    ours(torch.randn(8, 8)).backward()
    monkeypatch.setattr("checkmate_py._live.forward.FirstScope", None)
    ours(torch.randn(64, 8)).backward()
    assert len(cm.schedules(ours)) == 2
    for schedule in cm.schedules(ours):
        lines = {op.name: op.line for op in schedule.problem.ops}
        assert lines["tanh_1"] == lines["TanhBackward_1"] == f"test_budget_holds.py:{first + 1}"
        assert lines["GeluBackward_1"] == f"test_budget_holds.py:{first + 2}"


def test_all_of_eagers_peak_is_enough_beside_the_copies_of_small_inputs():
    class Scaled(nn.Linear):
        def forward(self, x, scale):
            return super().forward(x * scale).sum()

    ours = live(Scaled(8, 8), "100%")
    ours(torch.randn(64, 8), torch.randn(8)).backward()
    (schedule,) = cm.schedules(ours)
    assert schedule.eager_peak_bytes < schedule.budget_bytes <= schedule.eager_peak_bytes + (64 + 1) * 8 * 4
