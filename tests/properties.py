"""Holds a random model against eager: its results, buffers and generator, and its measured peak against its budget."""

import contextlib
import copy
import dataclasses
import logging
import random

import pytest
import torch
from checks import memory_of, size_of
from random_models import make_case

import checkmate_py as cm
from checkmate_py._measure.profile import Profiler, signature

EFFORT = {"auto": {"work": 30}, "live": {"time_limit": 0.02}}
ULPS = 64


@contextlib.contextmanager
def drawn_times(seed):
    """With times drawn from the seed, a case repeats, and the solver also picks variants that are slow here."""

    def measure(self, graph, node, variants, timed=True):
        found = usual(self, graph, node, variants, False)
        return [
            m and dataclasses.replace(m, time_s=time_s(variant)) for m, variant in zip(found, variants, strict=True)
        ]

    def time_s(variant):
        return random.Random(f"{seed}{signature(variant)}").uniform(1e-4, 1e-3) / (
            100 if variant.family == "layout" else 1
        )

    usual = Profiler.measure
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Profiler, "measure", measure)
        yield


@contextlib.contextmanager
def nothing_left_out():
    """What raises is left out of a plan with a warning. Here that means that its conditions are too wide."""
    messages, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("checkmate_py")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    assert not [message for message in messages if "left out" in message or "not folded" in message], messages


def run(model, case, is_planned=False):
    """What each step gives, by name. The second step at each shape is measured."""
    seen, scale = {}, torch.tensor(0.75, dtype=torch.float32)
    torch.manual_seed(1)
    for at, (x, mask) in enumerate(case.batches):

        def step(at=at, x=x, mask=mask):
            with torch.autocast("cpu", enabled=case.autocast):
                loss = model(x, mask)
            loss.backward(scale)
            seen[f"step {at}: loss"] = loss.detach()

        if is_planned and at % 2:
            peak_bytes, budget_bytes = memory_of(step)[0], cm.schedules(model)[-1].budget_bytes
            assert peak_bytes <= budget_bytes, f"step {at}: {peak_bytes} bytes in a budget of {budget_bytes}"
        else:
            step()
        for name, tensor in (("the input", x), *model.named_parameters()):
            seen[f"step {at}: gradient of {name}"], tensor.grad = tensor.grad, None
        seen.update({f"step {at}: buffer {name}": buffer.clone() for name, buffer in model.named_buffers()})
        seen[f"step {at}: generator"] = torch.get_rng_state()
    return seen


def allowed_errors(case, want):
    """Some ulps of the largest tensor, and of what moving the weights by one ulp does to each."""
    eps, model = case.ulp, copy.deepcopy(case.model)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1 + eps * torch.randn_like(weight))
    moved = run(model, case)
    floats = {name: tensor for name, tensor in want.items() if tensor is not None and tensor.is_floating_point()}
    largest = max(map(size_of, floats.values()))
    return {name: ULPS * (eps * largest + size_of(moved[name] - tensor)) for name, tensor in floats.items()}


def check_seed(seed, fuse=False):
    """Raises if a promise is broken. Returns the capture that was asked for, and the one that was used."""
    case = make_case(seed)
    if fuse and not case.is_exact:
        case.options["fuse"] = True
    want = run(copy.deepcopy(case.model), case)

    def planned(budget):
        model = cm.optimize(copy.deepcopy(case.model), budget, **case.options, **EFFORT[case.options["capture"]])
        return run(model, case, is_planned=True), cm.schedules(model)[-1].capture

    with drawn_times(seed), nothing_left_out():
        try:
            got, capture = planned(case.budget)
        except cm.BudgetTooSmall:
            assert case.budget == "85%"
            got, capture = planned("min")
    allowed = {} if case.is_exact or capture == "live" else allowed_errors(case, want)
    for name, tensor in want.items():
        torch.testing.assert_close(
            got[name], tensor, rtol=0, atol=allowed.get(name, 0), equal_nan=True, msg=f"{name}: {{}}".format
        )
    return case.options["capture"], capture


def check_releases(seed):
    """In the least memory, a pass frees each gradient as it goes, and reads no weight that a hook has stepped."""
    case = make_case(seed)
    (x, mask), capture = case.batches[0], case.options["capture"]
    options = {"capture": capture, "exact": True, "optimizer": "sgd", **EFFORT[capture]}

    def autocast():
        return torch.autocast("cpu", enabled=case.autocast)

    def descend(weight):
        weight.detach().sub_(weight.grad, alpha=1e-3)

    def train(model):
        def step():
            with autocast():
                loss = model(x, mask)
            loss.backward()
            x.grad = None

        torch.manual_seed(1)
        step()
        peak_bytes = memory_of(step)[0]
        for weight in (weight for weight in model.parameters() if weight.requires_grad and capture != "live"):
            weight.register_post_accumulate_grad_hook(descend)
        step()
        return peak_bytes, [(weight, weight.grad) for weight in model.parameters()]

    ours = copy.deepcopy(case.model)
    with drawn_times(seed), autocast():
        with pytest.raises(cm.BudgetTooSmall) as refusal:
            cm.plan(ours, (x, mask), memory=1, **options)
        smallest = refusal.value.smallest
        del refusal
        schedule = cm.plan(ours, (x, mask), memory=smallest, **options)
    peak_bytes, got = train(cm.optimize(ours, schedule=schedule))
    assert peak_bytes <= schedule.budget_bytes
    torch.testing.assert_close(got, train(copy.deepcopy(case.model))[1], rtol=0, atol=0, equal_nan=True)
