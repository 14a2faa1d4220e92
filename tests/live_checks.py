"""Holds a live model against eager: the same bits, and every step within the budget."""

import copy
import random

import numpy
import torch
from checks import QUICK, assert_same, memory_of

import checkmate_py as cm


def seed(number):
    torch.manual_seed(number)
    numpy.random.seed(number)
    random.seed(number)


def live(model, budget="min", **options):
    return cm.optimize(copy.deepcopy(model), budget, **{"capture": "live", "time_limit": QUICK} | options)


def outcome(model, script):
    seed(3)
    returned = script(model)
    gradients = [p.grad.to_dense() if p.grad is not None else None for p in model.parameters()]
    return returned, gradients, dict(model.state_dict()), torch.rand(2), random.random(), numpy.random.rand()


def assert_same_bits(model, script, budget="min", replays=True, **options):
    """`script` runs twice, since the first step is the one that has no plan."""
    eager, ours = copy.deepcopy(model), live(model, budget, **options)
    for _ in range(2):
        assert_same(outcome(ours, script), outcome(eager, script), 0)
    schedule = cm.schedules(ours)[-1]
    assert schedule.capture == "live" and (schedule.recomputed or not replays)
    return ours


def step_peak(model, loss_of, device="cpu"):
    def step():
        seed(5)
        loss_of(model).backward()
        model.zero_grad()

    return memory_of(step, device)[0]


def assert_fits(model, loss_of, share, **options):
    """In a share of eager's measured peak, from the first step on, and with eager's bits."""
    eager = copy.deepcopy(model)
    budget = int(share * step_peak(eager, loss_of))
    ours = live(model, budget, **options)
    assert max(step_peak(ours, loss_of) for _ in range(2)) <= budget
    step_peak(eager, loss_of)
    assert_same(*(outcome(twin, lambda m: loss_of(m).backward()) for twin in (ours, eager)), 0)
    assert cm.schedules(ours)[-1].capture == "live"
    return ours
