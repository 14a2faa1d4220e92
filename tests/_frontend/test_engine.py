"""The front end works with any engine, and a saved model holds none."""

import io
import pickletools
import zipfile

import pytest
import torch
from checks import QUICK, assert_same, optimized
from models import Scored, perceptron, table

import checkmate_py as cm


class EagerEngine:
    """It has the interface, and nothing else."""

    __slots__ = ("forward", "released", "schedule")

    def __init__(self, forward, schedule):
        self.forward, self.schedule, self.released = forward, schedule, 0

    def run(self, call):
        return self.forward(*call[0], **call[1])

    def prepare(self, call):
        pass

    def listings(self):
        return ["as eager"]

    def release(self):
        self.released += 1


def test_another_engine_serves_the_whole_front_end(monkeypatch):
    model, x = Scored(perceptron(6)), table()
    schedule = cm.plan(model, x, budget="60%", time_limit=QUICK)
    monkeypatch.setattr("checkmate_py._frontend.planned.start_engine", lambda _, f, *__: EagerEngine(f, schedule))
    ours = optimized(model)
    verdict = cm.verify(ours, x)
    assert (verdict.drift, verdict.budget_bytes, verdict.ok) == (0, schedule.budget_bytes, False)
    assert (cm.generated_code(ours), ours.forward.engine.released) == ("as eager", 1)
    assert_same(cm.freeze(model, x)(x), model(x).detach(), 0)


def saved(model):
    torch.save(model, stored := io.BytesIO())
    return io.BytesIO(stored.getvalue())


def our_names_in(file):
    with zipfile.ZipFile(file) as archive:
        (data,) = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    return {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL" and "checkmate_py" in name}


def test_a_saved_model_names_few_classes():
    """Each is a path that every later release must keep."""
    ours, x = optimized(perceptron(2)), table()
    ours(x)
    assert our_names_in(saved(ours)) == {"checkmate_py._frontend.planned PlannedForward"}
    assert our_names_in(saved(cm.freeze(ours, x, time_limit=QUICK))) == {
        "checkmate_py._frontend.frozen Frozen",
        "checkmate_py._frontend.frozen _FrozenForward",
    }


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_saved_model_comes_back_whole(is_loaded):
    model, options = perceptron(4), {"exact": True, "reserve": 100, "without": ["in-place"], "time_limit": QUICK}
    given = {"schedule": cm.plan(model, table(), budget="90%", **options)} if is_loaded else {"budget": "90%"}
    cm.optimize(model, **given, **options)(table())
    twin = torch.load(saved(model), weights_only=False)
    ours, theirs = (dict(vars(each.forward.planner)) for each in (twin, model))
    assert ours.pop("caller") is not theirs.pop("caller")  # a call of the twin is no second call of the model
    assert ours == theirs
    assert twin.forward.module is twin


def test_a_model_from_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("checkmate_py._planning.planner._VERSION", 3)
        file = saved(optimized(perceptron(1)))
    with pytest.raises(cm.CheckmateError, match="Upgrade checkmate_py"):
        torch.load(file, weights_only=False)
