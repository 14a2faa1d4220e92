"""What a solver says of a budget that is too small."""

import dataclasses
import pickle

import pytest
from graphs import chain, problem_data, variant

import checkmate_py as cm
from checkmate_py._core.problem import problem_from_data
from checkmate_py._solvers.task import SOLVERS, Outcome


def refusal(problem, budget, **options):
    with pytest.raises(cm.BudgetTooSmall) as error:
        cm.solve(problem, budget, **{"time_limit": 0.1} | options)
    return error.value


def described(weight_bytes):
    def op(name, kind, inputs, **more):
        return {"name": name, "kind": kind, "variants": [variant("default", inputs, [name])], **more}

    layer = {"module": "layers.3.mlp.up_proj", "line": "net.py:184"}
    ops = [op("mm_1", "forward", [], **layer), op("mm_2", "backward", ["mm_1"], **layer)]
    return problem_from_data(problem_data({"mm_1": 8192, "mm_2": weight_bytes}, ["mm_2"], ops))


def test_it_names_modules_and_lines():
    text = str(refusal(described(512), 4096))
    assert "set at mm in layers.3.mlp.up_proj (backward, net.py:184)" in text
    assert "holding the result of mm in layers.3.mlp.up_proj (8.0 KiB) and the new gradients (512 B" in text
    assert "mm_" not in text and text.endswith("Raise the budget, or use a smaller batch.")


def test_no_smaller_batch_is_advised_if_the_gradients_alone_are_too_much():
    text = str(refusal(described(2**20), 2**19))
    assert "gradients alone take 1.0 MiB" in text and text.endswith("Raise the budget, or train fewer parameters.")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"without": "recompute"}, "leave out `without` (it then fits)"),
        ({"solver": "keep-all"}, "use the solver auto (it then fits)"),
        ({"margin": 0.6}, "lower the margin"),
    ],
)
def test_an_option_is_blamed_only_if_the_budget_works_without_it(options, advice):
    assert advice in str(refusal(chain(8), 600, **options))
    assert cm.solve(chain(8), 600, time_limit=0.1).peak_bytes <= 600
    assert advice not in str(refusal(chain(8), 250, **options))


def test_more_time_is_advised_only_if_the_clock_stopped_an_integer_program(monkeypatch):
    gives_up = dataclasses.replace(SOLVERS["checkmate"], run=lambda _: Outcome(None), floor=SOLVERS["keep-all"].floor)
    monkeypatch.setitem(SOLVERS, "checkmate", gives_up)
    assert "time limit" in str(refusal(chain(8), 600, solver="checkmate", time_limit=1e-9))
    assert "time limit" not in str(refusal(chain(8), 600, solver="checkmate", time_limit=600))
    assert "time limit" not in str(refusal(chain(8), 250, solver="checkmate", time_limit=1e-9))
    assert "time limit" not in str(refusal(chain(8), 250, time_limit=1e-9))


def test_a_plain_number_is_bytes_and_the_refusal_suggests_its_unit():
    assert cm.solve(chain(4, size=10), 40, time_limit=0.1).budget_bytes == 40
    assert all("write '60%'" in str(refusal(chain(4), budget)) for budget in (60, "60"))
    assert "write '500MiB'" in str(refusal(chain(4, size=2**20), 500))
    assert all("plain number" not in str(refusal(chain(4), budget)) for budget in ("10%", 250))


def test_it_pickles_as_the_public_error():
    error = refusal(chain(4), 250)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(error), type(copy), str(copy)) == (cm.BudgetTooSmall, cm.BudgetTooSmall, str(error))
