"""What runs is what the schedule says."""

import copy
import re

import pytest
import torch
from checks import Dispatched, assert_same, optimized, with_steps
from models import Scored, convnet, images, perceptron, table
from torch import nn

import checkmate_py as cm


@pytest.mark.parametrize(
    ("algorithm", "relu", "convolutions", "backward_convolutions"),
    [("default", "default", [8], [8, 8]), ("slices-4", "in-place", [2] * 4, [2] * 8), ("im2col", "in-place", [], [])],
)
def test_the_scheduled_algorithm_and_in_place_flag_are_what_runs(
    algorithm, relu, convolutions, backward_convolutions, device
):
    model = Scored(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())).to(device)
    x = images(device=device).requires_grad_()
    eager = cm.plan(model, (x,), budget="1GiB", solver="keep-all")
    steps = [
        (op, algorithm if op.startswith("conv") else relu if op.startswith("relu") else v) for op, v in eager.steps
    ]
    ours = cm.optimize(copy.deepcopy(model), schedule=with_steps(eager, steps))
    ours(x)
    with Dispatched() as dispatched:
        ours(x).backward()
    assert dispatched.batches("convolution") == convolutions
    assert dispatched.batches("convolution_backward") == backward_convolutions
    assert bool(dispatched.batches("bmm")) == (algorithm == "im2col")
    assert (len(dispatched.batches("relu_")), len(dispatched.batches("relu"))) == (
        (1, 0) if relu == "in-place" else (0, 1)
    )
    model(x).backward()
    assert_same([p.grad for p in ours.parameters()], [p.grad for p in model.parameters()], 1e-5)


def test_each_scheduled_recomputation_is_dispatched():
    ours, x = optimized(Scored(perceptron(8))), table()
    with Dispatched() as dispatched:  # planning is not seen, either
        ours(x).backward()
    scheduled = sum(op.startswith("addmm") for op, _ in cm.schedules(ours)[0].steps)
    assert len(dispatched.batches("addmm")) == scheduled > 8


def test_a_random_op_and_a_batch_norm_that_run_again_replay(device):
    model, x = Scored(convnet(2, dropout=0.5)).to(device), images(device=device)
    eager = cm.plan(model, (x,), budget="1GiB", solver="keep-all", exact=True)
    turn = eager.steps.index(("boundary_1", "default")) + 1
    repeatable = {op.name for op in eager.problem.ops if not op.once}
    steps = [*eager.steps[:turn], *(step for step in eager.steps[:turn] if step[0] in repeatable), *eager.steps[turn:]]
    seen = []
    for twin in (cm.optimize(copy.deepcopy(model), schedule=with_steps(eager, steps)), model):
        torch.manual_seed(1)
        with Dispatched() as dispatched:
            twin(x).backward()
        draws = len(dispatched.batches("bernoulli_") + dispatched.batches("native_dropout"))
        assert draws == (2 if twin is model else 4)
        seen.append(([p.grad for p in twin.parameters()], list(twin.buffers()), torch.rand(2, device=device)))
    assert_same(*seen, 0)


def test_gradients_arrive_while_backward_is_still_running():
    ours, progress = optimized(Scored(perceptron(6)), "200%"), []
    for parameter in ours.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: progress.append(len(dispatched.batches("mm"))))
    with Dispatched() as dispatched:
        ours(table()).backward()
    assert len(set(progress)) >= 6


def test_one_trace_and_one_text_serve_many_shapes():
    ours = optimized(Scored(perceptron(2)), "200%", capture="trace")
    for rows in (512, 300, 200, 77):
        ours(table(rows)).backward()
    by_shape = ours.forward.engine._programs
    traces = {trace for trace, _ in by_shape}
    texts = {programs[0].forward.__code__ for programs, *_ in by_shape.values()}
    assert (len(by_shape), len(traces), len(texts)) == (4, 2, 2)  # the first shape is traced on its own


def test_names_from_the_model_stay_text_in_the_generated_code():
    ours = optimized(Scored(nn.Sequential()))
    ours.net.add_module("a\nraise SystemExit #", nn.Linear(16, 16))
    ours(table()).backward()
    code = cm.generated_code(ours)
    assert "aten.addmm.default(" in code
    assert not re.search(r"^\s*raise", code, re.MULTILINE)
