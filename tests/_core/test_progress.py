import io
import logging
import sys
import threading
import time

import pytest

from checkmate_py._core import progress
from checkmate_py._core.progress import for_all_ranks, phase


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def at_once(monkeypatch):
    for name, value in (("_BAR_AFTER_S", 0), ("_LINE_AFTER_S", 0), ("_TICK_S", 0.01)):
        monkeypatch.setattr(progress, name, value)


def profile(name="Profiling"):
    with phase(name, 4, "ops") as shown:
        shown.update(3)
        shown.note("gap 2%")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_short_phase_says_nothing(capsys):
    profile()
    assert capsys.readouterr() == ("", "")


def test_a_log_gets_one_line_for_each_phase_of_each_thread(at_once, capsys):
    threads = [threading.Thread(target=profile, args=(name,)) for name in "ABC"]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    lines = sorted(capsys.readouterr().err.splitlines())
    assert lines == [f"checkmate_py: {name}: 0 s, 3 of 4 ops, gap 2%" for name in "ABC"]


def test_a_log_is_reminded_of_a_very_long_phase(at_once, monkeypatch):
    monkeypatch.setattr(progress, "_REMINDER_S", 0.01)
    monkeypatch.setattr(sys, "stderr", file := io.StringIO())
    with phase("Tracing"):
        wait_until(lambda: "Tracing, so far" in file.getvalue())


@pytest.mark.parametrize("kind", [Terminal, Notebook])
def test_a_screen_gets_a_bar_that_moves_by_itself_and_no_line(kind, at_once, monkeypatch):
    monkeypatch.setattr(progress, "find_spec", lambda _: None)
    monkeypatch.setattr(sys, "stderr", screen := kind())
    with phase("Solving", 30, "s") as shown:
        shown.note("gap 2%")
        wait_until(lambda: "s of 30 s allowed, gap 2% |" in screen.getvalue())
    assert "checkmate_py" not in screen.getvalue()


@pytest.mark.parametrize(("level", "records"), [(logging.INFO, 1), (logging.WARNING, 0)])
def test_the_loggers_level_sends_the_lines_to_logging_or_silences_them(level, records, at_once, capsys, caplog):
    with caplog.at_level(level, "checkmate_py"):
        profile()
    assert (len(caplog.records), capsys.readouterr().err) == (records, "")


def test_other_ranks_speak_only_of_what_they_do_for_all(at_once, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    profile("Tracing")
    with for_all_ranks():
        profile()
    assert capsys.readouterr().err == "checkmate_py: Profiling: 0 s, 3 of 4 ops, gap 2% (rank 3)\n"


@pytest.mark.parametrize("stream", [None, io.StringIO()])
def test_a_missing_or_closed_stderr_does_not_hide_the_works_own_error(stream, at_once, monkeypatch):
    stream and stream.close()
    monkeypatch.setattr(sys, "stderr", stream)
    with pytest.raises(ZeroDivisionError), phase("Tracing"):
        raise ZeroDivisionError
