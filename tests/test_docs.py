import re
from pathlib import Path

import checkmate_py as cm

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_example_runs(capsys):
    (example,) = blocks("README.md", "python")
    exec(example, {"__name__": "readme"})
    assert "Schedule for Sequential" in capsys.readouterr().out


def test_the_example_problem_is_solved_in_place(tmp_path):
    (tmp_path / "p.json").write_text(blocks("docs/formats.md", "json")[0])
    assert ("tanh", "in-place") in cm.solve(cm.load_problem(tmp_path / "p.json"), 5000).steps
