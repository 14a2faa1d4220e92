"""No command writes over what it reads, or finds out after its work that it cannot write."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

import pytest
from graphs import chain

import checkmate_py as cm
from checkmate_py._cli.main import main
from checkmate_py._core.paths import check_writable

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links and permissions")

WORK = ("problems.solve", "commands.build", "models.build", "studies.compare", "studies.report")
COMMANDS = {
    "solve-problem p.json --budget 600 -o": ".json",
    "solve-problem p.json --budget 600 --solver checkmate --write-model": ".lp",
    "solve net.py:net --budget 50% -o": ".pkl",
    "export net.py:net -o": ".json",
    "max-batch net.py:net --memory 1GiB -o": ".pkl",
    "compare p.json -o": ".csv",
    "report s.json -o": ".html",
}


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    chain(2).save("p.json")
    solution = cm.Solution((("f0", "v"), ("g0", "v")), 200, 200, 2.0, "optimal", 2.0, "auto")
    cm.Schedule(chain(1), solution, "f", "w", "cpu", (), False, 0, 200, 2.0).save("s.json")
    Path("net.py").write_text("def net(): pass")
    for work in WORK:
        monkeypatch.setattr(f"checkmate_py._cli.{work}", lambda *_, **__: pytest.fail("the work has started"))

    def contents():
        return {path: path.read_bytes() for path in tmp_path.iterdir() if os.path.isfile(path)}

    def run(line):
        before = contents()
        assert (main(shlex.split(line)), contents()) == (2, before)
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(("command", "suffix"), COMMANDS.items())
def test_an_input_is_never_an_output(refusal, command, suffix):
    source = command.split()[1].partition(":")[0]
    os.symlink(source, f"soft{suffix}")
    os.link(source, f"hard{suffix}")
    os.symlink(".", "here")
    for name in (f"soft{suffix}", f"hard{suffix}", f"here/soft{suffix}"):
        assert f"would replace the input {source}" in refusal(f"{command} {name}")


def test_other_spellings_of_an_input(refusal, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("p.json", "./p.json", f"../{tmp_path.name}/p.json", tmp_path / "p.json", "~/p.json"):
        assert "would replace" in refusal(f"solve-problem p.json --budget 600 -o {name}")
    os.rename("s.json", "s.html")
    Path("config.json").write_text("{}")
    for line in ("export net:net -o net.py", "export hf:. -o config.json", "report s.html"):
        assert "would replace" in refusal(line)


def test_two_outputs_are_never_one_file(refusal):
    os.symlink("t.csv", "t.svg")
    assert "same file" in refusal("compare p.json -o t.csv -o t.svg")
    assert "same file" in refusal("solve-problem p.json --budget 600 --solver monet --write-model m.lp -o ./m.lp")


@pytest.mark.parametrize(("command", "suffix"), COMMANDS.items())
def test_an_output_that_cannot_be_written_is_found_first(refusal, command, suffix):
    os.mkdir(f"folder{suffix}")
    os.symlink(f"loop{suffix}", f"loop{suffix}")
    os.symlink("none/file", f"dangling{suffix}")
    faults = {
        "x" * 300: "too long", "folder": "a folder", "loop": "symbolic links", "dangling": "does not exist",
        "p.json/out": "Not a directory", "none/out": "does not exist",
    }  # fmt: skip
    for name, fault in faults.items():
        assert fault in refusal(f"{command} {name}{suffix}")
    assert "a folder" in refusal(f"{command} new{suffix}/")
    assert "path" in refusal(f"{command} ''")


@pytest.mark.parametrize(("mode", "exists"), [(0o000, False), (0o555, False), (0o555, True)])
def test_a_folder_that_cannot_be_entered_or_changed(mode, exists):
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "out.json")
        if exists:
            path.touch()
            path.chmod(0o666)
        os.chmod(folder, mode)
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            with pytest.raises(cm.CheckmateError, match="Permission denied"):
                check_writable(path)
        finally:
            os.seteuid(user)
            os.chmod(folder, 0o700)
