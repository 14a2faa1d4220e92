import numpy as np
import pytest

import checkmate_py as cm
from checkmate_py._core.budget import parse_budget, parse_size


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (600, 600), ("600", 600), ("600 bytes", 600), (np.int64(600), 600), ("1_000", 1000), (8e9, 8 * 10**9),
        ("6e8", 6 * 10**8), ("8GiB", 8 * 2**30), (" 8 gb ", 8 * 10**9), ("500M", 500 * 10**6), ("1.5KiB", 1536),
        ("4.35GB", 4_350_000_000), ("40%", 400), ("40 %", 400), (0.4, 400), ("0.4", 400), (1.0, 1000), (1, 1),
        ("150%", 1500), ("MIN", None),
    ],
)  # fmt: skip
def test_budgets_as_people_type_them(typed, expected):
    assert parse_budget(typed).in_bytes(eager_peak_bytes=1000) == expected


@pytest.mark.parametrize(
    "typed",
    ["", "lots", "8 parsecs", "-1", -5, 0, "0%", "0GB", True, None, [1], float("nan"), float("inf"), 40.0, "1,5GB"],
)
def test_a_budget_that_cannot_be_read_is_refused(typed):
    with pytest.raises(cm.CheckmateError, match="Cannot read the budget"):
        parse_budget(typed)


@pytest.mark.parametrize(("typed", "advice"), [(60.0, "'60%'"), ("62.5", "'62.5%'"), ("1,5GB", "with a point")])
def test_an_ambiguous_budget_is_refused_with_its_cause(typed, advice):
    with pytest.raises(cm.CheckmateError, match=advice):
        parse_budget(typed)


def test_a_reserve_is_a_size_and_may_be_zero():
    assert [parse_size(size, "it") for size in (0, "0", "2KiB")] == [0, 0, 2048]
    for wrong in ("10%", -1, "min"):
        with pytest.raises(cm.CheckmateError, match="Cannot read it"):
            parse_size(wrong, "it")
