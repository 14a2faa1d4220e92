"""The first seeds of the property test. benchmarks/random_seeds.py runs any others."""

import itertools

import pytest
import torch
from properties import check_releases, check_seed
from random_models import make_case

from checkmate_py._graph import runtime
from checkmate_py._measure.profile import Measurement, Profiler


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(36))
def test_a_random_model_trains_as_eager_within_its_budget(seed):
    asked, used = check_seed(seed)
    assert used == {"auto": "trace", "live": "live"}[asked]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(8))
def test_a_random_model_releases_its_gradients_in_time(seed):
    check_releases(seed)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", [seed for seed in range(30) if not make_case(seed).is_exact])
def test_a_random_model_trains_as_eager_in_fused_regions(seed, all_fused_uncompiled):
    assert check_seed(seed, fuse=True) == ("auto", "trace")


def first_traced_seed(exact):
    for seed in itertools.count():
        case = make_case(seed)
        if case.budget == "min" and case.ulp < 1e-9 and case.options == {"capture": "auto", "exact": exact}:
            return seed


@pytest.mark.parametrize(("exact", "error"), [(True, 1e-14), (False, 1e-9)])
def test_a_wrong_result_is_noticed(exact, error, monkeypatch):
    def conform(tensor, layout, usual=runtime.conform):
        result = usual(tensor, layout)
        return result.mul_(1 + error) if result is not None and result.is_floating_point() else result

    monkeypatch.setattr(runtime, "conform", conform)
    with pytest.raises(AssertionError, match="step 0: loss"):
        check_seed(first_traced_seed(exact))


def test_a_workspace_that_is_not_counted_is_noticed(monkeypatch, empty_cache):
    def conform(tensor, layout, usual=runtime.conform):
        torch.empty(4096, dtype=torch.uint8)
        return usual(tensor, layout)

    monkeypatch.setattr(runtime, "conform", conform)
    monkeypatch.setattr(Profiler, "_memory", lambda *_: Measurement())
    with pytest.raises(AssertionError, match="bytes in a budget of"):
        check_seed(first_traced_seed(exact=True))
