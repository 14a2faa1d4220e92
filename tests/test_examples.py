import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """As `python NAME.py`, but in this process, which has the libraries loaded."""

    def output(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return output


@pytest.mark.long
@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"side_by_side", "demo"}))
def test_each_example_trains_as_eager(name, run):
    output = run(name)
    assert output.endswith("The training is the same.\n")
    assert name != "trl_dpo" or ("loss-head" in output and "row-slices" in output)


def test_the_demo_trains(run):
    output = run("demo", "--model=squeezenet1_1", "--batch=4", "--side=64", "--budget=90%", "--time-limit=1")
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert losses[-1] < losses[0] - 0.1 and "within the budget" in output
