"""The comparison that the other tests rely on."""

import pytest
import torch
from checks import assert_same


@pytest.mark.parametrize("size", [1e3, 1.0, 1e-3])
def test_a_small_gradient_is_held_to_its_own_size(size):
    want = [torch.ones(3), torch.full((3,), size)]
    assert_same([want[0], want[1] * (1 + 1e-4)], want, 1e-3)
    with pytest.raises(AssertionError):
        assert_same([want[0], want[1] * (1 + 1e-2)], want, 1e-3)


def test_a_gradient_that_is_only_rounding_must_stay_so():
    want = [torch.ones(3), torch.full((3,), 1e-8)]
    assert_same([want[0], -want[1]], want, 1e-3)
    for got, tolerance in ((torch.full((3,), 1e-4), 1e-3), (-want[1], 0)):
        with pytest.raises(AssertionError):
            assert_same([want[0], got], want, tolerance)
