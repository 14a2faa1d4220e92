"""What the host does on CUDA. No test here reads a tensor's values, so all run on the null GPU too."""

import copy
import ctypes
import dataclasses
import gc
import itertools
import os
import random
import threading
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from checks import QUICK, Dispatched, capture, memory_of, optimized, peak_of, with_steps
from conftest import IS_NULL_GPU, needs_gpu, set_allocator
from models import Lambda, Scored, convnet, images, perceptron
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import checkmate_py as cm
from checkmate_py._cli.main import main
from checkmate_py._measure.agreement import Reference
from checkmate_py._measure.trainee import Trainee
from checkmate_py._torch.device import hardware
from checkmate_py._variants import vendor

pytestmark = [pytest.mark.cuda, pytest.mark.no_values, needs_gpu]

MIB = 2**20
FIXED, EXPANDABLE = "expandable_segments:False", "expandable_segments:True"


def start_afresh():
    """As in a new process: nothing is cached, and no thread has a cuBLAS workspace."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    hardware.cache_clear()


@pytest.fixture(autouse=True)
def fresh_device():
    start_afresh()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def leave_free(nbytes):
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / torch.cuda.mem_get_info()[1])


def stack(width=256, depth=8):
    layers = (nn.Sequential(nn.Linear(width, width, device="cuda"), nn.GELU()) for _ in range(depth))
    return Lambda(lambda self, x: self.net(x).sum(), net=nn.Sequential(*layers))


def noise(*shape):
    return torch.randn(shape, device="cuda")


def assert_within_budget(model, *args):
    assert peak_of(model, *args) <= cm.schedules(model)[-1].budget_bytes


def kernels_of(model, *args, part):
    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if part in str(op) and "backward" not in str(op):
                seen.add((str(op), *(tuple(arg.shape) for arg in args if torch.is_tensor(arg) and arg.ndim == 4)))
            return op(*args, **(kwargs or {}))

    seen = set()
    with Kernels():
        model(*args).backward()
    model.zero_grad()
    return seen


def waits_in(work):
    if IS_NULL_GPU:
        count = ctypes.c_long.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), "null_syncs")
        before = count.value
        work()
        return count.value - before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


# Measuring


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_with_dropout_keeps_its_seed_where_the_kernel_put_it(dtype):
    layers = (nn.TransformerEncoderLayer(64, 2, 128, batch_first=True) for _ in range(2))
    model, x = Scored(nn.Sequential(*layers)).to("cuda", dtype), noise(4, 128, 64).to(dtype)
    ours = optimized(model)
    assert_within_budget(ours, x)
    assert kernels_of(ours, x, part="attention") == kernels_of(model, x, part="attention") != set()


def test_a_weight_that_fills_most_of_the_card_is_not_copied():
    leave_free(1024 * MIB)
    table = nn.Embedding(2**18, 640, device="cuda").requires_grad_(False)
    model = Lambda(lambda self, ids: self.top(self.table(ids)), table=table, top=stack(640, 2))
    ids = torch.zeros(512, dtype=torch.long, device="cuda")
    assert_within_budget(cm.optimize(model, "100MiB", time_limit=QUICK), ids)


def test_another_threads_allocations_are_no_workspace(tmp_path, monkeypatch):
    def forward(self, x):
        return self.net(x).t().sort().values.sum()

    def workspaces(folder):
        monkeypatch.setenv("CHECKMATE_CACHE", str(tmp_path / folder))
        return [v.workspace for op in cm.extract(model, x).ops for v in op.variants]

    def prefetch():
        while not done.wait(1e-4):
            batches[:] = [torch.empty(68 * MIB, dtype=torch.uint8, device="cuda")]

    model, x, done, batches = Lambda(forward, net=nn.Linear(256, 256).cuda()), noise(5000, 256), threading.Event(), []
    alone, thread = workspaces("a"), threading.Thread(target=prefetch)
    thread.start()
    try:
        assert workspaces("b") == alone
    finally:
        done.set()
        thread.join()
    assert MIB < max(alone) < 68 * MIB


def test_a_workspace_does_not_depend_on_the_blocks_that_are_cached():
    device = hardware(torch.device("cuda", 0))
    for cached in (0, 11 * MIB + 400_000):
        torch.cuda.empty_cache()
        torch.empty(cached, dtype=torch.uint8, device="cuda")
        found = device.requests(lambda: torch.empty(11 * MIB + 1, dtype=torch.uint8, device="cuda"), device.rounding())
        assert found == [11 * MIB + 1, -11 * MIB - 1]


def test_the_users_peak_and_history_and_profiler_are_left_alone(empty_cache):
    model = optimized(stack(), "80%")
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.memory._record_memory_history(context=None)
    try:
        torch.empty(900 * MIB, dtype=torch.uint8, device="cuda")
        model(noise(4096, 256)).backward()
        assert any(entry["size"] == 900 * MIB for entry in torch.cuda.memory._snapshot()["device_traces"][0])
    finally:
        torch.cuda.memory._record_memory_history(None)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        model(noise(3000, 256)).backward()
    assert cm.verify(model, noise(2000, 256)).peak_bytes > 0
    assert torch.cuda.max_memory_allocated() >= 900 * MIB


def test_planning_pins_no_large_segment(empty_cache):
    model, x = stack(depth=2), noise(200_000, 256)
    reserved = torch.cuda.memory_reserved()
    cm.plan(model, x, budget="200%", time_limit=QUICK)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - reserved < 80 * MIB < x.nbytes / 2  # two threads' cuBLAS workspaces


def test_an_ops_time_includes_its_launch_and_the_flush_exceeds_the_cache():
    device = hardware(torch.device("cuda", 0))
    assert device.op_time_s(lambda: threading.Event().wait(0.02)) >= 0.02
    assert device.cache_bytes() > torch.cuda.get_device_properties(0).L2_cache_size


# The budget


@pytest.mark.parametrize("profiled", [False, True])
def test_the_first_step_of_a_process_that_finds_everything_cached_is_within_the_budget(profiled):
    model, x = stack(), noise(4096, 256)
    schedule = cm.plan(model, x, budget="50%", time_limit=QUICK)
    start_afresh()
    with torch.autograd.profiler.profile(enabled=profiled):
        cm.optimize(model, schedule=schedule)(x)
    assert memory_of(lambda: model(x).backward(), "cuda")[0] <= schedule.budget_bytes < 50 * MIB


def test_each_convolution_has_run_on_backwards_thread_before_the_first_step(monkeypatch):
    model, x, threads = Scored(convnet(1)).cuda(), images(device="cuda"), []
    schedule = cm.plan(model, x, budget="200%", solver="keep-all")
    steps = [(op, "shape-only" if op.endswith(".input") else variant) for op, variant in schedule.steps]
    run = vendor.input_gradient
    monkeypatch.setattr(vendor, "input_gradient", lambda *args: threads.append(threading.get_ident()) or run(*args))
    loss = cm.optimize(model, schedule=with_steps(schedule, steps))(x)
    rehearsed = set(threads)
    threads.clear()
    loss.backward()
    assert threading.get_ident() not in threads and rehearsed > set(threads) != set()


ALLOCATORS = [
    "",
    "roundup_power2_divisions:2",
    "roundup_power2_divisions:[4:1,32:8,>:4]",
    "max_split_size_mb:24",
    "max_split_size_mb:24,max_non_split_rounding_mb:48",
]


@pytest.mark.parametrize("options", ALLOCATORS)
def test_every_block_lies_between_the_least_and_the_most_that_is_counted(options):
    set_allocator(options)
    rounding, rng, held, tight = hardware(torch.device("cuda", 0)).rounding(), random.Random(0), [], 0
    for _ in range(600):
        nbytes, before = int(2 ** rng.uniform(0, 27)), torch.cuda.memory_allocated()
        held.append(torch.empty(nbytes, dtype=torch.uint8, device="cuda"))
        block = torch.cuda.memory_allocated() - before
        assert rounding.least(nbytes) <= block <= rounding.most(nbytes)
        tight += block == rounding.least(nbytes)
        if len(held) > 12:
            del held[rng.randrange(12)]
    assert tight > 450


@pytest.mark.parametrize("options", ALLOCATORS[1::2])
def test_the_budget_holds_with_the_allocators_options_though_others_are_cached(options):
    model, x = stack(), noise(33000, 256)
    cm.plan(model, x, budget="400MiB", time_limit=QUICK)
    set_allocator(options)
    ours = optimized(model, "400MiB")
    ours(x)
    cached = [torch.empty(50 * MIB, dtype=torch.uint8, device="cuda") for _ in range(16)]
    del cached
    assert peak_of(ours, x) <= 400 * MIB


def test_a_share_is_of_eagers_peak_without_padding(tmp_path):
    model, x = stack(depth=12), noise(1100, 256)
    eager, ours = peak_of(model, x), optimized(model, "70%")
    assert peak_of(ours, x) <= 0.7 * eager
    assert cm.schedules(ours)[0].eager_peak_bytes == pytest.approx(eager, rel=0.1)
    cm.extract(model, x).save(tmp_path / "p.json")
    solution = cm.solve(cm.load_problem(tmp_path / "p.json"), "70%", time_limit=QUICK)
    assert solution.budget_bytes == cm.schedules(ours)[0].budget_bytes


def test_free_memory_is_what_the_cap_leaves_with_the_cached_blocks():
    leave_free(1024 * MIB)
    device = hardware(torch.device("cuda", 0))
    before, held = device.free_bytes(), torch.empty(300 * MIB, dtype=torch.uint8, device="cuda")
    assert before == pytest.approx(1024 * MIB, abs=64 * MIB)
    assert device.free_bytes() == before - held.nbytes
    del held
    assert device.free_bytes() == before


def test_auto_trains_with_accumulation_under_a_cap():
    leave_free(2560 * MIB)
    model, x = cm.optimize(stack(2048, 24), "auto", time_limit=QUICK), noise(4096, 2048)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(x).backward(), model(x).backward()
        optimizer.step()
        optimizer.zero_grad()
    (schedule,) = cm.schedules(model)
    assert schedule.recomputed and schedule.budget_bytes + 4 * sum(p.nbytes for p in model.parameters()) < 2560 * MIB


def test_a_cap_is_the_capacity_whatever_is_held():
    device = hardware(torch.device("cuda", 0))
    before = device.allocated_bytes()
    torch.cuda.set_per_process_memory_fraction(1024 * MIB / torch.cuda.mem_get_info()[1])
    held = torch.empty(300 * MIB, dtype=torch.uint8, device="cuda")
    assert device.allocated_bytes() == before + held.nbytes == torch.cuda.memory_allocated()
    assert device.capacity_bytes() == pytest.approx(1024 * MIB, abs=1)


def test_no_workspace_is_added_once_the_libraries_are_set_up():
    model, x, device = stack(), noise(64, 256), hardware(torch.device("cuda", 0))
    device.set_up_libraries()
    before = device.allocated_bytes()
    model(x).backward()
    model.zero_grad()
    assert device.allocated_bytes() == before


@pytest.mark.parametrize(("free_mib", "is_emptied"), [(700, True), (1400, False)])
def test_the_cache_is_emptied_before_other_sizes_only_if_it_is_crowded(free_mib, is_emptied):
    leave_free(free_mib * MIB)
    before = torch.cuda.memory_reserved()
    torch.empty(600 * MIB, dtype=torch.uint8, device="cuda")
    hardware(torch.device("cuda", 0)).before_other_sizes()
    assert torch.cuda.memory_reserved() == before + 600 * MIB * (not is_emptied)


@pytest.mark.parametrize(
    ("is_given", "capture", "allocator"),
    [
        *(
            (*case, allocator)
            for case in ((True, "trace"), (False, "trace"), (True, "live"))
            for allocator in ("", FIXED)
        ),
        (True, "trace", EXPANDABLE),
    ],
)
def test_planning_and_training_at_changing_sizes_fit_a_cap_of_the_memory(is_given, capture, allocator):
    set_allocator(allocator)
    scale = 5 if allocator == EXPANDABLE else 1  # where its margin is the smaller one
    cap_bytes, rng = torch.cuda.memory_reserved() + scale * 4096 * MIB, random.Random(0)
    leave_free(scale * 4096 * MIB)
    model = cm.optimize(stack(2048, 24), memory=cap_bytes if is_given else None, capture=capture, time_limit=QUICK)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    for count, rows in enumerate([9000, 14000, *(rng.randint(5000, 14000) for _ in range(10))], 1):
        model(noise(scale * rows, 2048)).backward()
        if count % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert any(schedule.recomputed for schedule in cm.schedules(model))
    assert torch.cuda.max_memory_allocated() > (0.85 if allocator == EXPANDABLE else 0.75) * cap_bytes


def test_the_margin_covers_the_partly_used_pages_of_expandable_segments():
    set_allocator(EXPANDABLE)
    parts = [torch.empty(mib * MIB, dtype=torch.uint8, device="cuda") for mib in (110, 19) * 30]
    del parts[1::2]
    torch.cuda.empty_cache()
    reserved_bytes = torch.cuda.memory_reserved()
    gap_bytes = reserved_bytes - torch.cuda.memory_allocated()
    assert 0.1 * reserved_bytes < gap_bytes < hardware(torch.device("cuda", 0)).margin_bytes(reserved_bytes)


def allocator_settings():
    return torch.cuda.memory._snapshot()["allocator_settings"]


@pytest.mark.parametrize(("capture", "free_mib"), [("trace", 2304), ("trace", 2816), ("live", 2048)])
def test_tensors_of_very_different_sizes_fit_a_cap_of_the_memory(capture, free_mib, caplog, steady_times):
    """A small tensor that outlives a large one would pin the segment that the next large one needs."""
    blocks = (4096, 3072, 1536, 1536, 768, 768, 768, 384, 384, 384, 384)
    widths = [64, *(width for wide in blocks for width in (wide, wide, wide // 6))]
    layers = (nn.Sequential(nn.Linear(*pair), nn.GELU()) for pair in itertools.pairwise(widths))
    model = Scored(nn.Sequential(*layers)).cuda()
    leave_free(free_mib * MIB)
    cm.optimize(model, memory=torch.cuda.memory_reserved() + free_mib * MIB, optimizer="sgd", capture=capture, work=100)
    for _ in range(3):
        model(noise(24000, 64)).backward()
    assert caplog.text.count("now uses expandable segments") == 1 and len(cm.schedules(model)) <= 2


@pytest.mark.parametrize(
    ("options", "rows", "is_switched"),
    [("", 900, False), (FIXED, 14000, False), ("max_split_size_mb:512", 14000, True)],
)
def test_the_allocator_is_switched_only_for_a_tight_pass_and_keeps_the_users_options(options, rows, is_switched):
    set_allocator(options)
    before = allocator_settings()["max_split_size"], hardware(torch.device("cuda", 0)).settings()
    model = cm.optimize(stack(2048, 12), memory=torch.cuda.memory_reserved() + 2048 * MIB, time_limit=QUICK)
    model(noise(rows, 2048)).backward()
    assert allocator_settings()["expandable_segments"] == is_switched
    assert (allocator_settings()["max_split_size"], hardware(torch.device("cuda", 0)).settings()) == before


def test_a_device_without_expandable_segments_keeps_its_fixed_ones(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("CUDA driver error: operation not supported")

    monkeypatch.setattr(torch, "empty", refuse)
    assert not hardware(torch.device("cuda", 0)).avoid_gaps() and not allocator_settings()["expandable_segments"]


def leave_gaps(count):
    """Each is 48 MiB, in a segment that the 16 MiB which are returned pin."""
    segments = [torch.empty(64 * MIB, dtype=torch.uint8, device="cuda") for _ in range(count)]
    segments.clear()
    parts = [torch.empty(16 * MIB, dtype=torch.uint8, device="cuda") for _ in range(4 * count)]
    return parts[::4]


def test_the_margin_covers_gaps_that_are_too_small_for_a_new_shape():
    set_allocator(FIXED)
    model, memory = stack(2048, 12), torch.cuda.memory_reserved() + 3072 * MIB
    leave_free(memory - torch.cuda.memory_reserved())
    cm.optimize(model, memory=memory, optimizer="sgd", time_limit=QUICK)(noise(9000, 2048)).backward()
    torch.cuda.empty_cache()
    pins = leave_gaps(20)
    model(noise(14000, 2048)).backward()
    assert cm.schedules(model)[-1].total.margin_bytes > len(pins) * 48 * MIB


def test_gaps_are_no_reason_to_refuse_a_pass(caplog):
    set_allocator(FIXED)
    model = cm.optimize(stack(), memory=torch.cuda.memory_reserved() + 1024 * MIB, time_limit=QUICK)
    model(noise(900, 256)).backward()
    pins = leave_gaps(16)
    for rows in (1400, 1500):
        model(noise(rows, 256)).backward()
    assert pins and caplog.text.count("gaps between") == 1


def test_max_batch_ends_at_the_cards_size():
    leave_free(1024 * MIB)
    model = Scored(nn.Sequential(nn.Linear(16, 2**16), nn.Tanh(), nn.Linear(2**16, 16))).cuda()
    weights = [weight.data_ptr() for weight in model.parameters()]
    limit = cm.max_batch(model, noise(4, 16), memory="1GiB", time_limit=0.05, without=["row-slices"])
    room_bytes, row_bytes = 1024 * MIB - hardware(torch.device("cuda", 0)).margin_bytes(1024 * MIB), 4 * 2**16
    assert 0.8 * room_bytes < 3 * row_bytes * limit.eager_batch < room_bytes
    assert limit.eager_batch < limit.batch < room_bytes / (2 * row_bytes) and limit.measured_bytes <= room_bytes
    assert [weight.data_ptr() for weight in model.parameters()] == weights


# Kernels


@pytest.mark.parametrize("batch", [1, 3])
def test_cudnns_norm_gets_dense_tensors_in_one_layout(batch, channels_last):
    class Layouts(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "cudnn_batch_norm" in str(op):
                seen.setdefault(args[0].shape[1], set()).add(args[0].stride())
            return op(*args, **(kwargs or {}))

    def forward(self, x):
        y = self.conv(x)
        return self.part(y[:, :3]).sum() + self.whole(y).sum()

    model = Lambda(forward, conv=nn.Conv2d(3, 8, 3), part=nn.BatchNorm2d(3), whole=nn.BatchNorm2d(8)).cuda()
    for share, seed in ((1, 0), (0.5, 1), (0.5, 2), (0.5, 3)):
        channels_last(share, seed)
        seen = {}
        with Layouts():
            optimized(model, "300%", seed=seed)(images(batch, device="cuda")).backward()
        assert [len(strides) for strides in seen.values()] == [1, 1]
        assert share < 1 or next(iter(seen[8]))[1] == 1


@pytest.mark.parametrize("kind", ["norms", "attention"])
def test_fused_regions_hold_the_budget_and_never_wait(kind, all_fused_uncompiled):
    if kind == "norms":
        model, x = Scored(convnet(3, 0.1, width=16)).cuda(), images(8, 32, "cuda")
    else:
        layers = (nn.TransformerEncoderLayer(64, 2, 128, batch_first=True) for _ in range(2))
        model, x = Scored(nn.Sequential(*layers)).to("cuda", torch.bfloat16), noise(4, 128, 64).bfloat16()
    assert_within_budget(ours := optimized(model, "150%", fuse=True), x)
    assert "fuse" in cm.schedules(ours)[0].rewrites and not waits_in(lambda: ours(x).backward())
    assert not kernels_of(ours, x, part="cudnn_batch_norm")


def test_back_end_flags_that_change_are_followed_within_the_budget():
    def forward(self, x):
        heads = self.net(x).flatten(2).mT.unflatten(2, (2, 8)).transpose(1, 2).contiguous()
        return F.scaled_dot_product_attention(heads, heads, heads).sum()

    model, x = Lambda(forward, net=convnet(2, width=16)).cuda(), images(8, 32, "cuda")
    ours, seen = optimized(model, "24MiB"), []
    for context in (torch.enable_grad, lambda: sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags) * 2:
        with context():
            assert peak_of(ours, x) <= 24 * MIB
            seen.append([{op for op, *_ in kernels_of(model, x, part=part)} for part in ("attention", "cudnn")])
            assert [{op for op, *_ in kernels_of(ours, x, part=part)} for part in ("attention", "cudnn")] == seen[-1]
    assert seen[0] != seen[1] != seen[2] != seen[0] and len(cm.schedules(ours)) == 3


def test_a_loaded_schedule_follows_the_flags_too():
    model, x = Scored(convnet(2)).cuda(), images(device="cuda")
    cm.optimize(model, schedule=cm.plan(model, x, budget="8MiB", time_limit=QUICK), time_limit=QUICK)
    with torch.backends.cudnn.flags(enabled=False):
        assert peak_of(model, x) <= 8 * MIB
        assert not kernels_of(model, x, part="cudnn")


def on_a_side_stream(self, x):
    with torch.cuda.stream(self.side):
        return self.net(x)


def after_a_side_stream(self, x):
    torch.cuda.current_stream().wait_stream(self.side)
    return self.net(x)


@pytest.mark.parametrize("forward", [on_a_side_stream, after_a_side_stream])
def test_a_model_that_uses_streams_has_no_trace(forward):
    model = cm.optimize(Lambda(forward, net=stack(depth=1), side=torch.cuda.Stream()), "min", capture="trace")
    with pytest.raises(cm.CheckmateError, match=r"test_cuda\.py:\d+.*CUDA stream.*submodule"):
        model(noise(8, 256))


def test_a_step_runs_on_the_callers_stream():
    class Streams(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "mm" in str(op):
                seen.add(torch.cuda.current_stream())
            return op(*args, **(kwargs or {}))

    model, x, side, seen = optimized(stack(depth=2)), noise(512, 256), torch.cuda.Stream(), set()
    with Streams():
        with torch.cuda.stream(side):
            loss = model(x)
        loss.backward()
    assert seen == {side}


@pytest.mark.parametrize(("conv", "matmul"), [(False, False), (True, False), (False, True), (True, True)])
def test_variants_and_verify_follow_the_precision_flags(conv, matmul, request):
    for switch, allowed in ((torch.backends.cudnn, conv), (torch.backends.cuda.matmul, matmul)):
        request.addfinalizer(partial(setattr, switch, "allow_tf32", switch.allow_tf32))
        switch.allow_tf32 = allowed
    model, x = Scored(convnet(1)).cuda(), images(device="cuda")
    names = {variant.name for node in capture(model, x)[0].rewritten({}).nodes for variant in node.variants}
    assert ("im2col" in names) == (conv == matmul)
    assert Reference(Trainee(model, (x,), {})).ulp == (2**-10 if conv else 2**-23)


def test_a_decision_after_a_running_sum_is_kept():
    model = Lambda(lambda self, x: self.net(x).cumsum(0).topk(2).values, net=nn.Linear(16, 16)).cuda()
    assert [op.once for op in cm.extract(model, noise(64, 16), exact=True).ops if op.name == "topk_1"] == [True]


# The host's work


def test_a_step_never_waits_for_the_device_and_has_few_nodes_and_checks():
    model, x = optimized(Scored(convnet(20)).cuda(), "50%", without=["layout"]), images(device="cuda")
    model(x).backward()
    assert waits_in(lambda: model(x).backward()) == 0
    assert waits_in(lambda: model(x).item()) == 1
    loss = model(x)
    node, count = loss.grad_fn, 0
    while node is not None:
        following = (other for other, _ in node.next_functions if type(other).__name__ == "_LinkBackward")
        node, count = next(following, None), count + 1
    assert 4 < count <= 18
    assert cm.generated_code(model).count("conform(") < 5


def test_steps_that_divide_by_a_scale_give_way_to_the_safe_ones():
    model, x = Scored(perceptron(2)).cuda(), noise(512, 16)
    safe = dataclasses.replace(
        cm.plan(model, x, budget="1GiB", solver="keep-all"), problem=capture(model, x)[0].problem({})
    )
    steps = [(op, "from-output" if "norm_backward" in op else variant) for op, variant in safe.steps]
    cm.optimize(model, schedule=dataclasses.replace(with_steps(safe, steps), safe_steps=safe.steps))(x)
    with Dispatched() as dispatched:
        assert waits_in(lambda: model(x).backward()) == 0
    assert dispatched.batches("native_layer_norm_backward") and not dispatched.batches("div_")


# Whole models

LANGUAGE_MODELS = """
import torch, transformers

def with_batch(model, masked):
    ids = torch.randint(999, (4, 512))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    return model.to(torch.bfloat16).train(), batch | ({"attention_mask": torch.ones_like(ids)} if masked else {})

def llama():
    config = transformers.LlamaConfig(
        num_hidden_layers=2, hidden_size=256, intermediate_size=1024, num_attention_heads=4, num_key_value_heads=2,
        vocab_size=999,
    )
    return with_batch(transformers.LlamaForCausalLM(config), masked=False)

def gpt2():
    config = transformers.GPT2Config(n_layer=2, n_embd=256, n_head=4, vocab_size=999, bos_token_id=0, eos_token_id=0)
    return with_batch(transformers.GPT2LMHeadModel(config), masked=True)
"""


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_language_model_runs_eagers_attention_and_waits_no_more(name):
    pytest.importorskip("transformers")
    builders = {}
    exec(LANGUAGE_MODELS, builders)
    net, batch = builders[name]()

    def forward(self, ids, *mask):
        return self.net(ids, attention_mask=mask[0] if mask else None, labels=ids, use_cache=False).loss

    model = Lambda(forward, net=net).cuda()
    ours = cm.optimize(copy.deepcopy(model), "200%", time_limit=QUICK)
    for length in (512, 300):  # the second is traced with symbolic sizes
        args = [batch[key][:, :length].contiguous().cuda() for key in ("input_ids", "attention_mask") if key in batch]
        assert kernels_of(ours, *args, part="attention") == kernels_of(model, *args, part="attention") != set()
        assert waits_in(lambda: ours(*args).backward()) <= waits_in(lambda: model(*args).backward())  # noqa: B023


@pytest.mark.parametrize("name", ["torchvision:resnet50", "llama", "gpt2"])
def test_solve_and_then_run(name, tmp_path, capsys):
    pytest.importorskip("torchvision" if ":" in name else "transformers")
    (tmp_path / "models.py").write_text(LANGUAGE_MODELS)
    model, inputs = (name, ["--input", "16x3x224x224"]) if ":" in name else (f"{tmp_path}/models.py:{name}", [])
    schedule = str(tmp_path / "s.pkl")
    assert main(["solve", model, *inputs, "--device=cuda", "--budget=75%", "--time-limit=1", "-o", schedule]) == 0
    assert cm.load(schedule).recomputed
    start_afresh()
    assert main(["run", model, schedule, "--steps=1", *([] if IS_NULL_GPU else ["--check"])]) == 0
    assert "within the budget" in capsys.readouterr().out
