"""A slice of benchmarks/sweep.py."""

import random

import pytest
import torch
import torch_samples
from torch_samples import APART, GOOD, SETTINGS, entries, outcomes, samples_of

DRAWN = 12  # ops and modules in each setting

# Each stands for a way in which a trace or a replay can go wrong.
HARD = {
    "plain": ["nn.functional.rrelu", "nn.FractionalMaxPool2d", "_native_batch_norm_legit", "as_strided_scatter"],
    "transposed": ["nn.functional.conv_transpose2d", "nn.functional.pad.replicate", "maximum", "prod", "addcdiv"],
    "in-place": ["mul", "nn.functional.dropout", "masked_fill"],
    "complex": ["mul", "linalg.solve", "pinverse"],
}


def rows_of(names, setting, most):
    samples = [sample for name in names if name in entries() for sample in samples_of(name, setting, most)[0]]
    return outcomes(samples, setting)


def assert_none_fails(rows):
    assert [row for row in rows if row[2] not in (*GOOD, *APART)] == []
    assert {outcome for _, capture, outcome, _ in rows if capture == "live"} >= {"live"}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_seeded_slice(setting):
    rows = rows_of(random.Random(setting).sample(sorted(entries()), DRAWN), setting, 1)
    assert_none_fails(rows)
    assert any(outcome == "trace" for _, _, outcome, _ in rows)


@pytest.mark.parametrize("setting", SETTINGS)
def test_ops_that_are_hard_to_get_right(setting):
    assert_none_fails(rows_of(HARD[setting], setting, 2))


@pytest.mark.parametrize("capture", ["auto", "live"])
def test_a_wrong_replay_is_found(capture, monkeypatch):
    """So the sample's op does run again."""
    monkeypatch.setattr("checkmate_py._graph.runtime.replay", lambda _, __, function, *args: function(*args))
    monkeypatch.setattr("checkmate_py._live.recorder.generator_now", lambda *_: None)
    sample = torch_samples.Sample(
        "noise", torch.nn.functional.dropout, [torch.randn(2**16, requires_grad=True)], {}, False
    )
    assert ("noise", capture, "differs") in [row[:3] for row in outcomes([sample], "plain")]
