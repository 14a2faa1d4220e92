"""After something goes wrong, the model still works and nothing is left behind."""

import copy
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import QUICK, assert_same, memory_of, optimized
from models import Scored, convnet, images, perceptron, table
from torch.utils._python_dispatch import TorchDispatchMode

import checkmate_py as cm


def gradients(model, x):
    model.zero_grad()
    torch.manual_seed(1)
    model(x).backward()
    return [parameter.grad for parameter in model.parameters()]


class FailsAt(TorchDispatchMode):
    def __init__(self, name, count, error):
        super().__init__()
        self.name, self.count, self.error = name, count, error

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count -= op.overloadpacket.__name__ == self.name
        if self.count == 0:
            self.count = -1
            raise self.error("made up")
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize(("name", "count"), [("convolution", 3), ("native_batch_norm_backward", 2)])
def test_a_step_that_fails_leaves_nothing_and_the_next_is_right(name, count, error):
    eager, x = Scored(convnet(4, 0.2)), images()
    ours = optimized(eager, exact=True)
    gradients(ours, x), ours.zero_grad()

    def failing_step():
        try:
            with FailsAt(name, count, error):
                ours(x).backward()
        except error:
            ours.zero_grad()
        else:
            pytest.fail("The step did not fail.")

    gc.disable()
    try:
        assert memory_of(failing_step)[1] < x.nbytes / 4
    finally:
        gc.enable()
    assert_same(gradients(ours, x), gradients(eager, x), 0)


@pytest.mark.parametrize(
    "where",
    ["_capture.tracer._trace_backward", "_torch.device.Cpu.time_s", "_solvers.solving.wait", "_core.disk_cache.write"],
)
def test_ctrl_c_during_planning(where, empty_cache):
    def interrupt(*_):
        raise KeyboardInterrupt

    eager, x = Scored(convnet(2, 0.2)), images()
    ours, generator = optimized(eager, "70%", exact=True), torch.get_rng_state()
    module, _, name = f"checkmate_py.{where}".rpartition(".")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if module in sys.modules:
            patch.setattr(sys.modules[module], name, interrupt)
        else:
            patch.setattr(f"{module}.{name}", interrupt)
        ours(x)
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.is_grad_enabled()
    assert_same([gradients(ours, x), list(ours.buffers())], [gradients(eager, x), list(eager.buffers())], 0)
    for thread in threading.enumerate():
        if thread.name == "checkmate-solver":
            thread.join(60)
            assert not thread.is_alive()


def test_memory_is_flat_over_a_thousand_steps():
    model, x = optimized(Scored(convnet(1, 0.1))), images(2, 6)

    def steps(count):
        for _ in range(count):
            model(x).backward()
        gc.collect()
        return sys.getallocatedblocks(), sum(
            isinstance(item, torch.UntypedStorage) or type(item) is torch.Tensor for item in gc.get_objects()
        )

    before, after = steps(300), steps(1000)  # the first steps fill small caches of Python and torch
    assert after[0] - before[0] < 500
    assert after[1] <= before[1]
    assert memory_of(lambda: steps(50))[1] == 0


def test_a_planned_model_moves_to_another_dtype_or_device(device):
    eager = Scored(perceptron(4))
    ours, x = optimized(eager, "70%", exact=True), table()
    gradients(ours, x)
    eager, ours, x = (thing.to(device, torch.float64) for thing in (eager, ours, x))
    assert_same(gradients(ours, x), gradients(eager, x), 0)
    assert [schedule.inputs[0].dtype for schedule in cm.schedules(ours)] == ["float32", "float64"]


def test_two_threads_plan_at_once(empty_cache):
    models, x = [Scored(perceptron(depth)) for depth in (3, 4)], table()
    planned = [optimized(model, "80%", exact=True) for model in (*models, models[0])]
    settings = torch._dynamo.config.get_config_copy()
    with ThreadPoolExecutor(4) as pool:
        shared = [pool.submit(cm.plan, models[1], x, budget="80%", time_limit=QUICK) for _ in range(2)]
        found = list(pool.map(lambda model: gradients(model, x), planned))
    assert shared[0].result() == shared[1].result()
    assert_same(found, [gradients(copy.deepcopy(model), x) for model in (*models, models[0])], 0)
    assert torch._dynamo.config.get_config_copy() == settings


def test_the_users_own_compiled_functions_are_not_compiled_again():
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    double(table())
    cm.restore(model := optimized(Scored(perceptron(1))))
    cm.optimize(model, "min", time_limit=QUICK)(double(table())).backward()
    double(table())
    assert len(graphs) == 1
