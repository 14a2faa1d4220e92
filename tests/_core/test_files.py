import dataclasses
import json
import os
import pickle
import subprocess
import sys

import pytest
from graphs import chain, chain_data, problem_data, random_problem, variant

import checkmate_py as cm
from checkmate_py._core import files
from checkmate_py._core.problem import problem_from_data
from checkmate_py._core.schedule import InputSpec


@pytest.fixture(scope="module")
def schedule():
    problem = chain(6)
    inputs = (InputSpec("args[0]", (2, 3), "float32"),)
    return cm.Schedule(problem, cm.solve(problem, 500, time_limit=0.1), "f", "w", "cpu", inputs, False, 8, 700, 12.0)


def refusal(load, path, content):
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(cm.CheckmateError) as error:
        load(path)
    assert path.name in str(error.value)
    return str(error.value)


def test_both_formats_hold_the_same_plain_data(schedule, tmp_path):
    for name in ("s.pkl", "s.json"):
        schedule.save(tmp_path / name)
        assert cm.load(tmp_path / name) == schedule
    data = json.loads((tmp_path / "s.json").read_text())
    assert pickle.loads((tmp_path / "s.pkl").read_bytes()) == data
    assert (data["version"], data["fingerprint"], data["inputs"][0]["shape"]) == (1, "f", [2, 3])


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_of_any_protocol_is_read(schedule, tmp_path, protocol):
    schedule.save(path := tmp_path / "s.pkl")
    path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes()), protocol))
    assert cm.load(path) == schedule


@pytest.mark.parametrize("seed", range(5))
def test_problems_come_back_whole(seed, tmp_path):
    random_problem(seed, 20).save(tmp_path / "p.json")
    assert cm.load_problem(tmp_path / "p.json") == random_problem(seed, 20)


def test_an_op_keeps_its_source_line(tmp_path):
    data = chain_data(2)
    data["ops"][0]["line"], data["ops"][1]["line"] = "model.py:184", 7
    (tmp_path / "p.json").write_text(json.dumps(data))
    cm.load_problem(tmp_path / "p.json").save(tmp_path / "q.json")
    first, *others = cm.load_problem(tmp_path / "q.json").ops
    assert first.line == "model.py:184" and {op.line for op in others} == {""}
    del vars(first)["line"]  # as earlier releases pickled it
    assert pickle.loads(pickle.dumps(first)).line == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_as_windows_saves_it(encoding, tmp_path):
    name = 'größe "[[' + "[" * 40 + "\\"
    text = json.dumps(chain_data(3) | {"name": name, "unknown": 1}, indent=2, ensure_ascii=False)
    (tmp_path / "p.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert cm.load_problem(tmp_path / "p.json") == dataclasses.replace(chain(3), name=name)


@pytest.mark.parametrize("name", ["s.pkl", "s.json"])
def test_every_truncation_is_refused(schedule, tmp_path, name):
    schedule.save(path := tmp_path / name)
    whole = path.read_bytes().rstrip()
    for length in range(1, len(whole), 7):
        assert "truncated" in refusal(cm.load, path, whole[:length])
    assert "empty" in refusal(cm.load, path, b"")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_that_holds_code_is_refused_and_not_run(tmp_path, protocol):
    for thing in (MakesFolder(tmp_path / "ran"), {"steps": [MakesFolder(tmp_path / "ran")]}, len, dict):
        assert "holds code" in refusal(cm.load, tmp_path / "s.pkl", pickle.dumps(thing, protocol))
    assert not (tmp_path / "ran").exists()


def test_files_past_the_limits_are_refused(tmp_path):
    assert "nested deeper" in refusal(cm.load_problem, tmp_path / "p.json", b"[" * 33 + b"]" * 33)
    assert "nested deeper" in refusal(cm.load_problem, tmp_path / "p.json", b"[" * 3_000_000)
    assert "must be an object" in refusal(cm.load_problem, tmp_path / "p.json", b"[" * 32 + b"]" * 32)
    assert "200,000" in refusal(cm.load_problem, tmp_path / "p.json", problem_data({}, [], [{}] * 200_001))
    loop, bomb = [], []
    loop.append(loop)
    for _ in range(20):
        bomb = [bomb] * 10
    assert "nested deeper" in refusal(cm.load, tmp_path / "s.pkl", pickle.dumps(loop))
    assert "repeats" in refusal(cm.load, tmp_path / "s.pkl", pickle.dumps(bomb))
    with (tmp_path / "big.json").open("wb") as file:
        file.truncate(256 * 2**20 + 1)
    with pytest.raises(cm.CheckmateError, match="256 MiB"):
        cm.load(tmp_path / "big.json")


@pytest.mark.parametrize("name", ["p.json", "p.pkl"])
def test_a_file_of_empty_objects_is_refused_and_the_densest_real_one_is_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_CONTAINERS", 1000)
    monkeypatch.setattr(files, "_CHUNK", 777)
    problem = problem_from_data(problem_data({}, [], [{"name": "", "variants": [variant("", [], [])]}]))
    problem = dataclasses.replace(problem, name='\\"' + "[" * 5000 + "\\")
    solution = cm.Solution((("", ""),) * 5000, 1, 0, 5000.0, "feasible", 0.0, "auto")
    dense = cm.Schedule(problem, solution, "f", "w", "cpu", (), False, 0, 0, 1.0)
    dense.save(path := tmp_path / name)
    assert cm.load(path) == dense
    for empty in (dict, list):
        files.write_data(path, chain_data(1) | {"name": problem.name[-2:], "ops": [empty() for _ in range(5000)]})
        assert "over 1,000 lists and objects" in refusal(cm.load_problem, path, path.read_bytes())


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/fd")
def test_a_pipe_is_read_up_to_the_limit(monkeypatch):
    def load(raw):
        reading, writing = os.pipe()
        with open(reading, "rb"):
            with open(writing, "wb") as file:
                file.write(raw)
            return cm.load_problem(f"/dev/fd/{reading}")

    raw = json.dumps(chain_data(60)).encode()
    assert load(raw) == chain(60)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", len(raw) - 1)
    with pytest.raises(cm.CheckmateError, match="larger than the limit"):
        load(raw)


CAPPED = """
import resource, sys, psutil
from checkmate_py import CheckmateError, load_problem
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 200 * 2**20,) * 2)
for path in sys.argv[1:]:
    try:
        print(load_problem(path))
    except CheckmateError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_a_file_that_would_fill_the_memory_is_refused(tmp_path):
    (tmp_path / "empty.json").write_text("[" + "{}," * 8_000_000 + "{}]")
    (tmp_path / "lists.json").write_text("[" + '["ab"],' * 3_000_000 + "[]]")
    chain(2).save(tmp_path / "small.json")
    done = subprocess.run([sys.executable, "-c", CAPPED, *sorted(tmp_path.iterdir())], capture_output=True, text=True)
    first, second, third = done.stdout.splitlines()
    assert "4,000,000 lists and objects" in first and "does not fit in the memory" in second and "4 ops" in third


def one_op(**fields):
    return problem_data({"a": 1, "b": 2}, [], [{"name": "op", "variants": [variant("v", [], "a") | fields]}])


def two_ops(first_reads, second_reads):
    pairs = (("a", first_reads), ("b", second_reads))
    return problem_data({"a": 1, "b": 1}, [], [{"name": n, "variants": [variant("v", r, n)]} for n, r in pairs])


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (one_op(time=-1), "'time' must be a finite number"),
        (one_op(time=float("nan")), "'time' must be a finite number"),
        (one_op(time=float("inf")), "'time' must be a finite number"),
        (one_op(time="1"), "'time' must be a finite number"),
        (one_op(time=None), "has no 'time'"),
        (one_op(workspace=-1), "'workspace' must be a whole number"),
        (one_op(workspace=0.5), "'workspace' must be a whole number"),
        (one_op(outputs=["c"]), "'c', which is not listed"),
        (one_op(inputs=["a"]), "cycle"),
        (one_op(inputs=["b"]), "no op makes"),
        (one_op(inputs=["b"], overwrites="b"), "not an input of an output's size"),
        (one_op() | {"values": {"a": float("nan")}}, "'a' must be a whole number"),
        (one_op() | {"values": {"a": -4}}, "'a' must be a whole number"),
        (one_op() | {"results": ["b"]}, "No op makes the result 'b'"),
        (one_op() | {"ops": one_op()["ops"] * 2}, "two ops named 'op'"),
        (one_op() | {"ops": [{"name": "op", "variants": []}]}, "no variants"),
        (one_op() | {"version": 2}, "newer"),
        (one_op() | {"format": "checkmate-schedule"}, "right file"),
        (two_ops("b", "a"), "cyclic: 'a' needs 'b' needs 'a'"),
        (two_ops("b", ""), "only a later op"),
        (b'{"ops": [], "ops": []}', "appears twice"),
    ],
)
def test_a_bad_problem_is_refused_with_its_cause(data, fault, tmp_path):
    assert fault in refusal(cm.load_problem, tmp_path / "p.json", data)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"version": 3}, "newer"),
        ({"steps": [["f0", "v"]]}, "never runs"),
        ({"steps": [["f0"]]}, "Step 0"),
        ({"budget": 100}, "over the budget"),
        ({"peak": 1}, "not those of the steps"),
        ({"eager_time": float("nan")}, "finite"),
        ({"inputs": [{"name": "x", "shape": [-1], "dtype": "float32"}]}, "'shape'"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause(schedule, change, fault, tmp_path):
    schedule.save(path := tmp_path / "s.json")
    assert fault in refusal(cm.load, path, json.loads(path.read_text()) | change)


def test_a_failed_write_leaves_the_old_file_whole(schedule, tmp_path, monkeypatch):
    (path := tmp_path / "s.pkl").write_text("old")
    broken = dataclasses.replace(schedule, solution=dataclasses.replace(schedule.solution, steps=schedule.steps[1:]))
    with pytest.raises(cm.CheckmateError):
        broken.save(path)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(cm.CheckmateError, match="No space left"):
        schedule.save(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_missing_files_and_unknown_endings_are_refused(schedule, tmp_path):
    with pytest.raises(cm.CheckmateError, match="No such file"):
        cm.load(tmp_path / "none.pkl")
    with pytest.raises(cm.CheckmateError, match=r"\.pkl or \.json"):
        schedule.save(tmp_path / "s.txt")


@pytest.mark.parametrize(
    "path", [3, None, b"s.json", "", "a\0.json", "\ud800.json", "x" * 300 + ".json", "~none9/s.json"]
)
def test_what_is_no_path_is_refused(schedule, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in (cm.load, cm.load_problem, schedule.save, schedule.problem.save, schedule.solution.save):
        with pytest.raises(cm.CheckmateError):
            use(path)
