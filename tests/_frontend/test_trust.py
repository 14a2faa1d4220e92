"""A trace is used only where it does what the model's Python does."""

import collections
import contextlib
import copy
import functools
import itertools
import logging
import math
import random
import sys
from subprocess import run

import numpy
import pytest
import torch
from checks import assert_same, optimized
from live_checks import outcome
from models import Lambda, loss_of, perceptron, table
from torch import nn

import checkmate_py as cm

SETTINGS = {"gain": 1.0}
GAIN = 1.0


def between(middle, **members):
    return Lambda(lambda m, x: m.last(middle(m, m.first(x))), first=perceptron(2), last=perceptron(2), **members)


def three_steps(model):
    """All that a backward could read changes between it and its forward."""
    global GAIN
    losses = []
    for step in range(3):
        GAIN = SETTINGS["gain"] = ReadsItsClass.gain = model.gain = 1.0
        losses.append(loss_of(model(table(64))))
        GAIN = SETTINGS["gain"] = ReadsItsClass.gain = model.gain = 2.0 + step
        losses[-1].backward()
    return losses


def captures_of(model, script=three_steps, **options):
    """Those that it takes to give eager's bits."""
    ours = optimized(model, **{"budget": "min", "exact": True} | options)
    results = []
    for twin in (ours, copy.deepcopy(model)):
        projection.cache_clear()
        results.append(outcome(twin, script))
    assert_same(*results, 0)
    return [schedule.capture for schedule in cm.schedules(ours)]


def scaled_by(gain):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, extra):
            ctx.extra = extra
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * gain(ctx), None

    return Scale


class ReadsItsClass(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ReadsItsClass.gain


READS_A_GLOBAL, READS_A_DICT = scaled_by(lambda _: GAIN), scaled_by(lambda _: SETTINGS["gain"])
READS_A_MODULE, READS_ITS_ARGUMENT = scaled_by(lambda ctx: ctx.extra.gain), scaled_by(lambda ctx: math.sqrt(ctx.extra))


def with_gain(backward):
    @functools.wraps(backward)
    def scaled(ctx, gradient):
        return backward(ctx, gradient) * GAIN

    return scaled


class Decorated(ReadsItsClass):
    backward = staticmethod(with_gain(lambda ctx, gradient: gradient))


class KeepsTensor(torch.autograd.Function):
    @staticmethod
    def forward(x, gain):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.gain = inputs[1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.gain, None


def drawn_gain(ctx, inputs, output):
    ctx.gain = random.random()


def copy_op(name, backward, setup_context=None):
    op = torch.library.custom_op(f"trust::{name}", mutates_args=(), schema="(Tensor x) -> Tensor")(lambda x: x.clone())
    op.register_fake(torch.empty_like)
    op.register_autograd(backward, setup_context=setup_context)
    return op


STATEFUL_OP, PURE_OP = copy_op("stateful", lambda _, dy: dy * GAIN), copy_op("pure", lambda _, dy: dy * 2)

DRAWING_OP = copy_op("drawing", lambda ctx, dy: dy * ctx.gain, drawn_gain)


@functools.cache
def projection(width):
    return torch.randn(width, width)


@torch.compiler.allow_in_graph
def opaque(x):
    return x * random.random()


@torch.compiler.assume_constant_result
def said_to_be_constant():
    return random.random()


def shuffled(_, x):
    order = list(range(16))
    random.shuffle(order)
    return x[:, order]


def hooked(_, x):
    x.register_hook(lambda gradient: gradient * GAIN)
    return x


def hooked_weight(m, x):
    m.first[0][0].weight.register_hook(lambda gradient: gradient * 2)
    return x


def rebound(m, x):
    m.last[0][0].weight.data = m.last[0][0].weight.data * 0.9
    return x


def decayed(m, x):
    m.first[1][0].weight.data.mul_(0.9)
    return x


def forgiving(_, x):
    try:
        return x @ torch.linalg.cholesky(x.T @ x - GAIN * 1e3 * torch.eye(16))
    except RuntimeError:
        return x


def suppressing(_, x):
    with contextlib.suppress(RuntimeError):
        x = x @ torch.linalg.cholesky(-torch.eye(16))
    return x


def remembering(m, x):
    m.recent.append(x.detach().mean(0))
    return x + sum(m.recent)


@functools.cache
def first_gain():
    return SETTINGS["gain"]


UNFAITHFUL = {
    "sample": (lambda _, x: x[:, random.sample(range(16), 16)], "sample of Python's generator"),
    "shuffle": (shuffled, "shuffle of Python's generator"),
    "choice by map": (lambda _, x: x * sum(map(random.choice, [[1, 2, 3], [4, 5]])), ""),
    "own generator": (lambda m, x: x * m.generator.choice([1, 2, 3]), ""),
    "numpy": (lambda _, x: x * torch.tensor(numpy.random.rand(16)).float(), "NumPy's rand"),
    "data assigned": (rebound, "assigns to a tensor's `.data`"),
    "hook on a weight": (hooked_weight, "puts a hook on a tensor"),
}
UNPROVEN = {
    "draw": (lambda _, x: x * random.uniform(1, 2), "uniform of Python's generator"),
    "data written": (decayed, "writes to a tensor through `.data`"),
    "hook": (hooked, "puts a hook on a tensor"),
    "global": (lambda _, x: READS_A_GLOBAL.apply(x, 1), "Scale may read Python state"),
    "dict": (lambda _, x: READS_A_DICT.apply(x, 1), "Scale may read Python state"),
    "module": (lambda m, x: READS_A_MODULE.apply(x, m), "Scale may read Python state"),
    "alias": (lambda _, x, apply=READS_A_GLOBAL.apply: apply(x, 1), "Scale may read Python state"),
    "class": (lambda _, x: ReadsItsClass.apply(x), "ReadsItsClass may read Python state"),
    "op": (lambda _, x: STATEFUL_OP(x), "may read Python state"),
    "op's context": (lambda _, x: DRAWING_OP(x), "drawn_gain may read Python state"),
    "decorator": (lambda _, x: Decorated.apply(x), "Decorated may read Python state"),
    "buffer on ctx": (lambda m, x: KeepsTensor.apply(x, m.alpha), "KeepsTensor may read Python state"),
    "suppress": (suppressing, "contextlib.suppress"),
    "numpy beside a scalar": (lambda _, x: x * (x.mean() / numpy.sqrt(3)), "NumPy's arrays"),
    "numpy beside integers": (lambda _, x: x * (torch.arange(16) * numpy.log(3)), "NumPy's arrays"),
    "cache": (lambda _, x: x @ projection(16), "projection, whose cache"),
    "cached number": (lambda _, x: x * first_gain(), "first_gain, whose cache"),
    "except": (forgiving, "with an `except`"),
    "deque": (remembering, "collections.append"),
    "is_leaf": (lambda _, x: x * (2 if x.is_leaf else 3), "`is_leaf`"),
    "arrays": (lambda m, x: x * torch.as_tensor(m.counts / 3).float(), "NumPy's arrays"),
    "is_compiling": (lambda _, x: x * (2 if torch.compiler.is_compiling() else 3), "is_compiling"),
    "allow_in_graph": (lambda _, x: opaque(x), "opaque, whose Python"),
    "assume_constant_result": (lambda _, x: x * said_to_be_constant(), "said_to_be_constant"),
}


@pytest.mark.parametrize("name", UNFAITHFUL | UNPROVEN)
def test_what_a_trace_may_get_wrong_runs_live(name, caplog):
    middle, reason = (UNFAITHFUL | UNPROVEN)[name]
    model = between(middle, generator=random.Random(0), recent=collections.deque(maxlen=2), counts=numpy.arange(16))
    model.register_buffer("alpha", torch.ones(()))
    assert set(captures_of(model)) == {"live"}
    (said,) = (message for message in caplog.messages if "captured live" in message)
    assert reason in said and ("test_trust.py:" in said or not reason)


@pytest.mark.parametrize("name", [name for name, (_, reason) in UNFAITHFUL.items() if reason])
def test_a_trace_that_is_sure_to_differ_is_refused(name):
    middle, reason = UNFAITHFUL[name]
    with pytest.raises(cm.CheckmateError, match=rf'{reason}.*test_trust\.py.*capture="live"'):
        optimized(between(middle), capture="trace")(table())


@pytest.mark.parametrize("options", [{"capture": "trace"}, {"arena": True}])
def test_a_trace_that_was_asked_for_says_once_what_it_assumes(options, caplog):
    ours = optimized(between(hooked), "200%", **options)
    for rows in (64, 32):
        ours(table(rows)).sum().backward()
    assert cm.schedules(ours)[0].capture == "trace"
    assert sum("may differ from eager: it puts a hook" in message for message in caplog.messages) == 1


def test_a_budget_that_live_capture_misses_points_to_the_trace():
    with pytest.raises(cm.BudgetTooSmall, match=r'puts a hook.*capture="trace"'):
        optimized(between(hooked), 1000)(table())


def counted(m, x):
    m.calls += 1
    return x * m.calls * next(m.counter)


FAITHFUL = {
    "function": lambda _, x: READS_ITS_ARGUMENT.apply(x, 2.0),
    "op": lambda _, x: PURE_OP(x),
    "once_differentiable": lambda _, x: KeepsTensor.apply(x, 2.0),
    "numpy first": lambda _, x: numpy.log(3) * x,
    "data read": lambda m, x: x * m.first[0][1].weight.data,
    "numpy on sizes": lambda _, x: x / numpy.sqrt(x.shape[1]),
    "library": lambda _, x: functools.reduce(torch.add, [x.sin(), x * math.pi, *itertools.repeat(x, 2)]),
}


@pytest.mark.parametrize("name", FAITHFUL)
def test_what_is_known_to_be_faithful_stays_traced(name, caplog):
    assert captures_of(between(FAITHFUL[name])) == ["trace"]
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


def test_python_counters_advance_as_in_eager():
    def script(m):
        m.calls, m.counter = 0, itertools.count(1)
        return three_steps(m), m.calls, next(m.counter)

    captures_of(between(counted), script)


def test_a_class_of_pytorchs_that_is_patched_later(monkeypatch):
    def script(m):
        three_steps(m)
        with monkeypatch.context() as patch:
            patch.setattr(nn.GELU, "forward", lambda _, x: x.sin())
            return three_steps(m)

    assert captures_of(perceptron(2), script) == ["trace", "trace"]


def test_a_lazy_model_starts_as_in_eager_and_is_traced_afterwards():
    model = nn.Sequential(nn.Dropout(0.1), nn.LazyLinear(16), nn.Dropout(0.1), nn.LazyLinear(4))
    assert captures_of(model) == ["live", "trace"]


def test_tracing_leaves_the_checks_of_distributions_on():
    script = (
        "import torch, checkmate_py\n"
        "checkmate_py.optimize(torch.nn.Linear(2, 2), 'min', time_limit=0.1)(torch.ones(2, 2))\n"
        "torch.distributions.Normal(0.0, -1.0)"
    )
    assert (
        "ValueError: Expected parameter scale"
        in run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


def test_a_lazy_model_is_planned_as_a_trace_and_not_frozen():
    with pytest.raises(cm.CheckmateError, match="lazy layers"):
        cm.freeze(nn.LazyLinear(4), table())
    assert cm.plan(nn.Sequential(nn.LazyLinear(4)), table(), budget="min", time_limit=0.1).capture == "trace"


class Unhappy(Exception):
    pass


def raising(*_):
    raise Unhappy("no")


@pytest.mark.parametrize("options", [{}, {"capture": "trace"}, {"arena": True}])
@pytest.mark.parametrize(
    "model, args, kwargs",
    [
        (perceptron(1), (), {}),
        (perceptron(1), (), {"wrong": table()}),
        (perceptron(1), (torch.ones(4, 3),), {}),
        (perceptron(1), (table().double(),), {}),
        (between(raising), (table(),), {}),
        (between(lambda m, x: m.missing(x)), (table(),), {}),
    ],
)
def test_an_ordinary_mistake_gets_eagers_error(model, args, kwargs, options):
    with pytest.raises(Exception) as eager:
        model(*args, **kwargs)
    for attempt in (optimized(model, **options), lambda *a, **k: cm.plan(model, a, k, **options)):
        with pytest.raises(eager.type) as ours:
            attempt(*args, **kwargs)
        assert str(ours.value) == str(eager.value)


def test_an_assert_on_a_tensor_raises_what_it_does_in_eager():
    namespace = {}
    exec("def check(_, x):\n    assert x.isnan().any(), 'no'\n    return x", namespace)  # pytest would rewrite it
    with pytest.raises(AssertionError, match="no"):
        optimized(between(namespace["check"]))(table())
