import re
import sys
import types
from pathlib import Path

import checkmate_py as cm
from checkmate_py._cli.main import main

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_example_runs(capsys):
    (example,) = blocks("README.md", "python")
    exec(example, {"__name__": "readme"})
    assert "Schedule for Sequential" in capsys.readouterr().out


def test_the_example_of_live_capture_runs(capsys):
    (example,) = blocks("docs/live.md", "python")
    exec(example, {"__name__": "live"})
    assert re.search(r"Schedule for compute_loss.*live", capsys.readouterr().out, re.DOTALL)


def test_the_examples_of_an_own_solver_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,), (commands,) = (blocks("docs/own-solver.md", language) for language in ("python", "sh"))
    exec(example, {"__name__": "own"})
    assert re.search(r"once_each +[\d.]+ +not-found.*within the budget", capsys.readouterr().out, re.DOTALL)
    for line in commands.replace("resnet18", "squeezenet1_1").replace("8x3x128x128", "4x3x64x64").splitlines():
        assert main(line.split()[1:]) == 0


def test_the_example_problem_is_solved_in_place(tmp_path):
    (tmp_path / "p.json").write_text(blocks("docs/formats.md", "json")[0])
    assert ("tanh", "in-place") in cm.solve(cm.load_problem(tmp_path / "p.json"), 5000).steps


def test_the_guide_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "guide", script := types.ModuleType("guide"))
    exec("\n".join(blocks("docs/getting-started.md", "python")), vars(script))
    assert "within the budget" in capsys.readouterr().out
    assert (tmp_path / "net.html").exists()


def test_the_readmes_commands_run_at_a_small_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [
        line for block in blocks("README.md", "sh") for line in block.splitlines() if line.startswith("checkmate-py")
    ]
    assert len(lines) >= 2
    for line in lines:
        small = line.replace("resnet50", "squeezenet1_1").replace("16x3x224x224", "4x3x64x64").replace("40%", "90%")
        assert main([*small.split()[1:], *(["--time-limit", "1"] if " solve " in line else [])]) == 0


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", ROOT / "data" / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
