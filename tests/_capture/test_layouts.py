"""A trace has eager's strides and offsets, or the model is live."""

import pytest
import torch
import torch.nn.functional as F
from checks import assert_trains_as_eager, capture, optimized
from torch import nn

import checkmate_py as cm


class After(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers, self.gain = function, nn.Sequential(*layers), nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return self.function(self.layers(x * self.gain))


def on(*batches):
    def script(model):
        outputs = [model(batch) for batch in batches]
        sum(output.abs().square().sum() for output in outputs).backward()
        return outputs

    return script


def permuted(*shape, order):
    return torch.empty_permuted(shape, order).normal_()


def captures(model):
    return {schedule.capture for schedule in cm.schedules(model)}


NORMS = {
    "batch": (lambda: nn.BatchNorm1d(12), (12, 20), (0, 2, 1)),
    "frozen batch": (lambda: nn.BatchNorm2d(12).eval(), (12, 5, 4), (0, 1, 3, 2)),
    "group": (lambda: nn.GroupNorm(3, 12), (12, 10, 14), (0, 2, 3, 1)),
    "instance": (lambda: nn.InstanceNorm1d(12, affine=True), (12, 20), (0, 2, 1)),
    "layer": (lambda: nn.LayerNorm(20), (12, 20), (2, 0, 1)),
}


@pytest.mark.parametrize("scaled_down", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_a_mask_after_a_norm_of_a_permuted_tensor_is_eagers_at_two_shapes(name, scaled_down, monkeypatch):
    make, shape, order = NORMS[name]
    if scaled_down:
        monkeypatch.setattr("checkmate_py._capture.strides._SMALL_BYTES", 2**18)
    batches = [permuted(rows, *shape, order=order) for rows in ((160, 150) if scaled_down else (4, 3))]
    ours = assert_trains_as_eager(After(lambda h: F.dropout(h).flatten(1), make()), on(*batches))
    assert captures(ours) == {"trace"}


def test_asking_for_strides_draws_nothing_and_needs_no_room_for_a_large_call():
    x, state = torch.empty(1).expand(2**15, 2**10, 2**10), torch.get_rng_state()
    model = After(lambda h: torch.normal(h, 1.0), nn.BatchNorm1d(2**10))
    model.forward = lambda x: model.function(model.layers(x.clone().transpose(1, 2) * model.gain))
    assert capture(model, x)[0].graph.outputs[0].layout.is_contiguous
    assert torch.equal(torch.get_rng_state(), state)


class Window(After):
    def forward(self, x):
        return self.function(x) * self.gain


@pytest.mark.parametrize(
    ("function", "how"),
    [
        (lambda x: x.as_strided((3, 2), (1, 2)), "trace"),
        (lambda x: x[2:].view(torch.int16)[1::2].float(), "trace"),
        (lambda x: torch.view_as_complex(x[2:].view(-1, 2)).conj().imag, "trace"),
        (lambda x: (x + 1)[1:].as_strided((3,), (2,), 2), "trace"),
        (lambda x: x.as_strided((3,), (2,), 1), "live"),
        (lambda x: x.as_strided((10,), (1,)), "live"),
        (lambda x: x + x.storage_offset(), "live"),
        (lambda x: torch.as_strided_copy(x, (3,), (2,), 1), "live"),
    ],
)
def test_inputs_that_start_inside_their_storage(function, how):
    memory = torch.randn(24)
    assert captures(assert_trains_as_eager(Window(function), on(memory[:8], memory[4:12]))) == {how}


def test_an_offset_into_an_input_is_refused_by_name():
    with pytest.raises(cm.CheckmateError, match=r"as_strided.* offset"):
        optimized(Window(lambda x: x.as_strided((3,), (2,), 1)), capture="trace")(torch.randn(8))


@pytest.mark.parametrize(
    "function",
    [
        lambda h: torch.exp(1j * h).conj().imag.sin(),
        lambda h: (z := torch.complex(h, h.cos())).mH @ z.conj(),
        lambda h: torch.linalg.solve(torch.complex(h, h.cos()), 1j * h, left=False)[1:].imag.sin(),
        lambda h: torch.complex(h, h.cos()).conj().mul_(2 + 1j).sin(),
    ],
)
def test_conjugate_and_negative_views(function):
    assert captures(assert_trains_as_eager(After(function), on(torch.randn(6, 6)))) == {"trace"}


def test_a_product_in_place_that_runs_again_rounds_its_number_as_eager_does():
    x = torch.randn(64, 64).bfloat16()
    model = After(lambda h: torch.ops.aten.mul_.Scalar(h, 0.693)).bfloat16()
    (node,) = (node for node in capture(model, x)[0].graph.nodes if node.name == "mul_2")
    assert not torch.equal(torch.ops.aten.mul.Scalar(x, 0.693), torch.ops.aten.mul_.Scalar(x.clone(), 0.693))
    assert {variant.function for variant in node.variants} == {torch.ops.aten.mul_.Scalar}


@pytest.mark.parametrize("how", ["trace", "live"])
def test_a_batch_norm_with_strided_statistics_is_not_run_without_them(how):
    norms = [nn.BatchNorm2d(6) for _ in range(4)]
    for norm in norms:
        norm.running_mean, norm.running_var = torch.zeros(12)[::2], torch.ones(12)[::2]
    assert_trains_as_eager(After(torch.sin, *norms), on(torch.randn(16, 6, 9, 9)), capture=how)


@pytest.mark.parametrize(
    "function",
    [
        lambda h: h.prod(1),
        lambda h: h.masked_fill(h > 0, h[0, 0]),
        lambda h: torch.addcdiv(h, h.sin(), h.exp(), value=0.3),
    ],
)
def test_what_a_trace_rounds_otherwise_is_live_if_it_must_be_exact(function):
    script = on(torch.randn(32, 8))
    assert captures(assert_trains_as_eager(After(function), script)) == {"live"}
    assert captures(assert_trains_as_eager(After(function), script, 1e-5)) == {"trace"}


@pytest.mark.parametrize("draws", [False, True])
def test_a_schedule_for_the_fakes_strides_still_runs_unless_it_draws_another_mask(draws, monkeypatch, empty_cache):
    model = After(lambda h: F.dropout(h, 0.5 * draws).transpose(1, 2).reshape(-1, 12).sin(), nn.BatchNorm1d(12))
    x = permuted(16, 12, 20, order=(0, 2, 1))
    with monkeypatch.context() as patch:
        patch.setattr("checkmate_py._capture.strides._can_ask", lambda *_: False)
        stored = cm.plan(model, (x,), budget="1GiB", time_limit=0.1)
    assert stored.fingerprint != capture(model, x)[0].graph.fingerprint
    ours = assert_trains_as_eager(model, on(x), 1e-4, budget=None, schedule=stored)
    assert (len(cm.schedules(ours)) > 1) == draws


def test_interpolate_is_exact_at_a_second_shape():
    model = After(lambda h: F.interpolate(h, scale_factor=1.5, mode="bilinear"), nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3))
    assert_trains_as_eager(model, lambda m: [on(torch.randn(n, 3, 3 * n, 3 * n))(m) for n in (4, 3)])
