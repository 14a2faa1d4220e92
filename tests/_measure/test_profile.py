"""What ops are measured on, and which of PyTorch's flags that depends on."""

import contextlib
import copy
import logging
import random
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checks import QUICK, assert_trains_as_eager, capture, optimized, peak_of, train
from models import Lambda, Scored, convnet, images, loss_of, random_model, table
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import checkmate_py as cm
from checkmate_py._graph import runtime
from checkmate_py._measure import profile, samples, stopwatch, worst_cases
from checkmate_py._measure.samples import Samples
from checkmate_py._rewrites.slicing import row_slices
from checkmate_py._variants import bit_kernels

SEEN = []


@torch.library.custom_op("checkmate_tests::experts", mutates_args=())
def experts(x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    SEEN.append((weight.data_ptr(), ends.tolist()))
    return x * weight[0]


experts.register_fake(lambda x, weight, ends: torch.empty_like(x))
experts.register_autograd(lambda ctx, grad: (grad, None, None))


def test_offsets_are_valid_and_weights_are_the_real_ones(empty_cache, device):
    def forward(self, x):
        hidden = self.router(x)
        chosen = hidden[:, :4].topk(2).indices.flatten().sort().values
        return experts(hidden, self.weight, torch.histc(chosen.float(), 4, 0, 3).cumsum(0, dtype=torch.int32))

    model = Lambda(forward, router=nn.Linear(16, 16), weight=nn.Parameter(torch.ones(2**15, 16), False)).to(device)
    SEEN.clear()
    cm.extract(model, table(device=device))
    assert SEEN
    for address, ends in SEEN:
        assert address == model.weight.data_ptr()
        assert 128 < ends[0] < ends[1] < ends[2] < ends[3] == 1024


def test_counts_that_must_add_up_do(device):
    def forward(self, x, counts):
        return self.net(x).repeat_interleave(counts + 1, dim=0, output_size=1024)[counts.cumsum(0)]

    x, counts = table(device=device), torch.tensor([0, 2] * 256, device=device)
    model = Lambda(forward, net=nn.Linear(16, 16)).to(device)
    assert_trains_as_eager(model, lambda m: loss_of(m(x, counts)).backward(), 1e-6)


def after_a_write(self, x, ids):
    return self.table(ids.clamp_(min=0))


def among_the_unmasked(self, x, ids):
    return self.table(self.net(x).masked_fill(torch.arange(16) >= 4, -torch.inf).argmax(1))


def counted_by_a_comparison(self, x, ids):
    scores = self.net(x)
    return self.table((scores == scores.amax(1, keepdim=True)).sum(1) - 1)


@pytest.mark.parametrize("forward", [after_a_write, among_the_unmasked, counted_by_a_comparison])
def test_indices_are_valid_at_the_first_attempt(forward, empty_cache, monkeypatch):
    """A GPU allows no second one."""

    def computed(self, graph, node, variants, everything):
        assert not everything, node.name
        return usual(self, graph, node, variants, everything)

    usual, ids = Samples.computed, torch.tensor([-1, 3] * 8)
    monkeypatch.setattr(Samples, "computed", computed)
    assert cm.extract(Lambda(forward, net=nn.Linear(16, 16), table=nn.Embedding(4, 8)), (table(), ids)).ops
    assert ids.min() == -1


def test_an_op_that_fails_on_noise_is_measured_on_real_activations():
    def forward(self, x):
        y = self.net(x)
        return torch.linalg.cholesky(y.T @ y + torch.eye(16))

    assert_trains_as_eager(Lambda(forward, net=nn.Linear(16, 16)), lambda m: loss_of(m(table())).backward())


def test_a_draw_of_pythons_generator_is_traced_as_it_is_passed():
    def script(model):
        random.seed(0)
        model(table()).backward()

    model = Lambda(lambda self, x: self.net(x).sum() * random.uniform(0.5, 1), net=nn.Linear(16, 16))
    assert_trains_as_eager(model, script, 1e-6)


def test_a_label_that_is_out_of_range_is_named(empty_cache):
    model = Lambda(lambda self, x, labels: F.cross_entropy(self.net(x), labels), net=nn.Linear(16, 4))
    with pytest.raises(IndexError, match="Target 7 is out of bounds"):
        optimized(model)(table(), torch.full((512,), 7))


def test_a_large_input_that_the_step_writes_is_measured_on_a_copy(empty_cache):
    model, x = Lambda(lambda self, x: self.net(x.add_(1)), net=nn.Linear(16, 16)), table(2**15)
    before = x.clone()
    cm.extract(model, x)
    assert torch.equal(x, before)


@pytest.fixture
def unchecked(monkeypatch):
    """Leaves out the layout checks that a GPU's steps leave out."""
    monkeypatch.setattr("checkmate_py._frontend.traced._UNCHECKED_ON", {"cpu"})


@pytest.mark.parametrize("seed", range(3))
def test_training_without_the_checks_that_measuring_has_made(seed, unchecked, channels_last):
    channels_last(0.6, seed)
    batches = [torch.randn(batch, 4, 8, 8).double() for batch in (6, 1)]
    ours = assert_trains_as_eager(
        random_model(random.Random(seed), 7).double(), lambda m: train(m, batches), 1e-9, "150%"
    )
    code = cm.generated_code(ours)
    assert code.count("conform(") < code.count(" = aten.") / 2


def test_an_op_from_elsewhere_is_always_checked(unchecked):
    @torch.library.custom_op("checkmate_tests::turned", mutates_args=())
    def turned(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t() if x[0, 0] > 2 else x.clone()

    turned.register_fake(torch.empty_like)
    model, x = Lambda(lambda self, x: self.net(turned(x).flatten()[:16]), net=nn.Linear(16, 16)), table()
    ours = assert_trains_as_eager(model, lambda m: [loss_of(m(given)).backward() for given in (x * 0, x + 9)])
    assert cm.generated_code(ours).count("conform(") == 1


@pytest.mark.parametrize("sums", ["index_add", "scatter_add", "index_put"])
def test_a_decision_after_a_sum_with_atomics_is_kept(sums):
    def forward(self, x, rows):
        y = self.net(x)
        if sums == "index_put":
            return y.index_put((rows,), y, accumulate=True).topk(2).values
        return getattr(y, sums)(0, rows if sums == "index_add" else rows[:, None].expand(-1, 16), y).topk(2).values

    problem = cm.extract(Lambda(forward, net=nn.Linear(16, 16)), (table(), torch.randint(9, (512,))), exact=True)
    assert {op.name: op.once for op in problem.ops if op.name in ("topk_1", f"{sums}_1")} == {
        "topk_1": True,
        f"{sums}_1": False,
    }


def test_no_convolution_is_run_as_a_coarser_product(request):
    def offers_products():
        graph = capture(convnet(1), images())[0].rewritten({})
        return any(variant.name == "im2col" for node in graph.nodes for variant in node.variants)

    assert offers_products()
    request.addfinalizer(partial(setattr, torch.backends.mkldnn.matmul, "fp32_precision", "none"))
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    assert not offers_products()


def test_a_back_end_that_is_switched_off_later_is_measured_again(monkeypatch):
    model = Scored(nn.Sequential(nn.Conv2d(16, 16, 5), nn.Tanh(), nn.Conv2d(16, 16, 5)))
    ours, x = optimized(model, "100%", exact=True), torch.randn(8, 16, 32, 32)
    before = peak_of(ours, x)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert 2 * before < peak_of(ours, x) <= cm.schedules(ours)[-1].budget_bytes


@contextlib.contextmanager
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "change", [partial(torch.backends.nnpack.flags, False), three_threads], ids=["nnpack", "threads"]
)
def test_other_settings_that_change_later_are_measured_again(change, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", change is three_threads)
    model = Scored(nn.Sequential(nn.Conv2d(32, 32, 5), nn.Tanh(), nn.Conv2d(32, 32, 5)))
    ours, x, measured = optimized(model, exact=True), torch.randn(16, 32, 12, 12), set()
    ours(x)
    monkeypatch.setattr(profile, "machine", lambda *args, usual=profile.machine: measured.add(1) or usual(*args))
    with change():
        assert peak_of(ours, x) <= cm.schedules(ours)[-1].budget_bytes
    assert measured


def test_backward_uses_the_libraries_that_forward_was_planned_with():
    class Flags(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "convolution" in str(op):
                seen.add(torch.backends.mkldnn.enabled)
            return op(*args, **(kwargs or {}))

    ours, seen = optimized(Scored(convnet(2)), exact=True), set()
    with torch.backends.mkldnn.flags(enabled=False):
        loss = ours(images())
    with Flags():
        loss.backward()
    assert seen == {False} and torch.backends.mkldnn.enabled


@pytest.mark.parametrize(
    "changed", [runtime, bit_kernels, row_slices, samples, stopwatch, profile, worst_cases], ids=lambda m: m.__name__
)
def test_measurements_go_stale_when_a_kernels_source_changes(changed, monkeypatch):
    before, read = profile._kernels_digest(), Path.read_bytes
    assert profile._kernels_digest.__wrapped__() == before
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path == Path(changed.__file__)))
    assert profile._kernels_digest.__wrapped__() != before


def test_tracing_logs_no_traceback(monkeypatch):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "handlers", [handler])
    logger = logging.getLogger("a_model")
    model = Lambda(lambda self, x: logger.warning("x") or self.net(x), net=nn.Linear(16, 16))
    cm.plan(copy.deepcopy(model), table(), budget="200%", time_limit=QUICK)
    assert [record.getMessage() for record in records] == []
