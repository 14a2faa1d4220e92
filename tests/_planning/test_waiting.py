"""What planning waits for, and what it does not."""

import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from checks import QUICK
from models import Lambda, Scored, perceptron, table
from torch import nn

import checkmate_py as cm
from checkmate_py._planning import search
from checkmate_py._solvers import one_time_limit

PATIENCE_S = 120


@pytest.mark.parametrize("other", [lambda: perceptron(2), lambda: perceptron(3, 8)], ids=["depth", "width"])
def test_a_thread_plans_while_another_models_solve_goes_on(other, empty_cache, monkeypatch):
    def solve_with(*args):
        if not is_solving.is_set():
            is_solving.set()
            assert has_planned.wait(PATIENCE_S), "the other thread waited for this solve"
        return usual(*args)

    def plan(net):
        return cm.plan(Scored(net), torch.randn(512, net[0][0].in_features), budget="200%", time_limit=QUICK)

    usual, is_solving, has_planned = search.solve_with, threading.Event(), threading.Event()
    monkeypatch.setattr(search, "solve_with", solve_with)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(plan, perceptron(3))
        assert is_solving.wait(PATIENCE_S)
        try:
            assert plan(other()).steps
        finally:
            has_planned.set()
        assert slow.result().steps


@pytest.fixture
def solves(monkeypatch, empty_cache):
    """The time limit that each solve draws on. The sliced head is made to cost a little more than eager's."""

    def solve_with(problem, budget, settings, *start):
        with one_time_limit(settings) as limit:
            seen.append(limit)
        return usual(problem, budget, settings, *start)

    def best_s(profiler, graph, node, groups):
        return [1e-9 * node.name.endswith("slices")]

    seen, usual = [], search.solve_with
    monkeypatch.setattr(search, "solve_with", solve_with)
    monkeypatch.setattr("checkmate_py._planning.rewrite_sites._best_s", best_s)
    return seen


def classifier():
    def forward(self, x):
        return F.cross_entropy(self.head(self.net(x)), torch.arange(len(x)) % 32)

    return Lambda(forward, net=perceptron(8), head=nn.Linear(16, 32))


def test_all_the_solves_of_a_plan_share_one_time_limit(solves):
    cm.plan(classifier(), table(), budget="60%", time_limit=QUICK)
    assert len(solves) > 1 and len(set(map(id, solves))) == 1


def test_without_a_time_limit_a_cheap_sliced_head_is_just_taken(solves):
    schedule = cm.plan(classifier(), table(), budget="60%", without="output-activated")
    assert len(solves) == 1 and "loss-head" in schedule.rewrites


def test_tracing_is_shown_and_the_collector_is_put_back(monkeypatch, caplog):
    monkeypatch.setattr("checkmate_py._core.progress._LINE_AFTER_S", 0)
    model, before = cm.optimize(Scored(perceptron(1)), "200%", time_limit=QUICK), gc.get_threshold()
    with caplog.at_level(logging.INFO, "checkmate_py"):
        for _ in range(2):
            model(table()).backward()
    assert sum(message.startswith("Tracing") for message in caplog.messages) == 1
    assert gc.get_threshold() == before
