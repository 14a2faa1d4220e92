"""`torch.compile` of a planned model."""

import copy

import pytest
import torch
from checks import QUICK, assert_same, train
from models import Lambda, perceptron, table
from torch import nn

import checkmate_py as cm

pytestmark = pytest.mark.usefixtures("all_fused_uncompiled")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def network():
    return nn.Sequential(perceptron(2), nn.Tanh(), nn.Linear(16, 16))


def planned(model, **options):
    return cm.optimize(model, "300%", time_limit=QUICK, **options)


def in_place(model, **settings):
    model.compile(**settings)
    return model


def on_forward(model, **settings):
    model.forward = torch.compile(model.forward, **settings)
    return model


def as_function(model):
    return lambda x: model(x)


ORDERS = {
    "compile last": lambda m, options, **settings: torch.compile(planned(m, **options), **settings),
    "compile first": lambda m, options, **settings: planned(torch.compile(m, **settings), **options),
    "in place, last": lambda m, options, **settings: in_place(planned(m, **options), **settings),
    "in place, first": lambda m, options, **settings: planned(in_place(m, **settings), **options),
    "forward, first": lambda m, options, **settings: planned(on_forward(m, **settings), **options),
    "a function, last": lambda m, options, **settings: torch.compile(planned(as_function(m), **options), **settings),
    "a function, first": lambda m, options, **settings: planned(torch.compile(as_function(m), **settings), **options),
}


def trained(wrap, model, tolerance):
    """What `wrap` makes of the model, after steps that are eager's."""
    batches, twin = [table(), table()], copy.deepcopy(model)
    wrapped = wrap(twin)
    caller = Lambda(lambda _, x: wrapped(x), twin=twin)
    assert_same(*((train(each, batches), list(each.parameters())) for each in (caller, model)), tolerance)
    return wrapped


def notes(caplog):
    return [record.getMessage() for record in caplog.records if "torch.compile" in record.getMessage()]


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_compile_means_fuse(order, fullgraph, caplog):
    ours = trained(lambda m: ORDERS[order](m, {}, fullgraph=fullgraph), network(), 1e-5)
    ours = ours.__wrapped__ if order == "a function, last" else ours
    assert "fuse" in cm.schedules(ours)[-1].rewrites and not notes(caplog)


def test_a_model_that_has_trained_is_planned_again_once_it_is_compiled():
    ours = trained(planned, network(), 1e-5)
    assert "fuse" not in cm.schedules(ours)[-1].rewrites
    train(torch.compile(ours), [table()])
    assert "fuse" in cm.schedules(ours)[-1].rewrites


@pytest.mark.parametrize("order", ["compile last", "compile first"])
@pytest.mark.parametrize(("options", "cause"), [({"exact": True}, "exact=True"), ({"capture": "live"}, "live")])
def test_one_line_says_why_compile_fuses_nothing(order, options, cause, caplog):
    ours = trained(lambda m: ORDERS[order](m, options), network(), 1e-5 * ("capture" in options))
    assert "fuse" not in cm.schedules(ours)[-1].rewrites
    assert [cause in note for note in notes(caplog)] == [True]


@pytest.mark.parametrize("order", ["compile last", "compile first"])
def test_a_compiled_model_without_a_trace_runs_live(order, caplog):
    model = Lambda(lambda self, x: self.net(x) * float(x.max()), net=network())
    assert cm.schedules(trained(lambda m: ORDERS[order](m, {}), model, 1e-5))[-1].capture == "live"
    assert ["captured live" in note for note in notes(caplog)] == [True]


@pytest.mark.parametrize("order", ["compile last", "compile first"])
def test_a_compiled_model_runs_without_a_compiler(order, no_compiler, caplog):
    trained(lambda m: ORDERS[order](m, {}), network(), 1e-5)
    assert ["no C++ compiler" in note for note in notes(caplog)] == [True]


def test_a_stored_schedule_is_not_planned_again(caplog):
    schedule = cm.plan(model := network(), (table(),), budget="300%", time_limit=QUICK)
    ours = trained(lambda m: torch.compile(cm.optimize(m, schedule=schedule)), model, 1e-5)
    assert cm.schedules(ours) == [schedule]
    assert ["stored schedule" in note for note in notes(caplog)] == [True]


def test_a_planned_part_of_a_compiled_model_runs_its_own_schedule(caplog):
    def wrap(model):
        planned(model[0])
        return torch.compile(model)

    ours = trained(wrap, nn.Sequential(network(), nn.Linear(16, 16)), 1e-5)
    assert "fuse" not in cm.schedules(ours.get_submodule("0"))[-1].rewrites
    assert ["part of a larger model" in note for note in notes(caplog)] == [True]


def test_a_compiled_planned_model_evaluates():
    ours, x = torch.compile(planned(copy.deepcopy(model := nn.Linear(16, 16))), fullgraph=True), table()
    with torch.no_grad():
        assert_same(ours(x), model(x), 1e-6)
