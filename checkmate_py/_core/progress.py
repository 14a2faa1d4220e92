"""Says what a long wait is for: with a bar on a terminal or in a notebook, and with a line for each phase in a log."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

log = logging.getLogger("checkmate_py")

_BAR_AFTER_S, _LINE_AFTER_S = 1.0, 2.0
_TICK_S = 0.25
_REMINDER_S = 60.0

_is_for_all = ContextVar("is_for_all", default=False)


class Phase:
    """Only holds the figures, so any thread may set them at any rate."""

    def __init__(self, name: str, total: float, unit: str) -> None:
        self.name, self.total, self.unit = name, total, unit
        self._began, self._count, self._note = time.monotonic(), 0, ""

    def update(self, count: int = 1) -> None:
        self._count += count

    def note(self, text: str) -> None:
        self._note = text

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def done(self) -> float:
        return min(self.elapsed_s if self.unit == "s" else self._count, self.total)

    def __str__(self) -> str:
        if self.unit == "s":
            parts = [f"{self.elapsed_s:.0f} s of {self.total:.3g} s allowed"]
        else:
            parts = [f"{self.elapsed_s:.0f} s", f"{self._count} of {self.total:.0f} {self.unit}" if self.total else ""]
        return ", ".join(filter(None, (*parts, self._note)))


@contextlib.contextmanager
def phase(name: str, total: float = 0, unit: str = "") -> Iterator[Phase]:
    """Work that the user may have to wait for. `update` counts towards `total`, but for the unit "s": time passes.

    Nothing is shown of a short phase, or if the user has set the logger's level above INFO.
    """
    shown, ended = Phase(name, total, unit), threading.Event()
    if log.level > logging.INFO or (_rank() and not _is_for_all.get()):
        yield shown
        return
    watcher = threading.Thread(target=_watch, args=(shown, ended), daemon=True, name="checkmate-progress")
    watcher.start()
    try:
        yield shown
    finally:
        ended.set()
        watcher.join()
        if shown.elapsed_s >= _LINE_AFTER_S:
            _write_line(f"{name}: {shown}")


@contextlib.contextmanager
def for_all_ranks() -> Iterator[None]:
    """Other ranks wait for this work, so it is shown on any rank. What each does for itself is shown by the first."""
    token = _is_for_all.set(True)
    try:
        yield
    finally:
        _is_for_all.reset(token)


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if getattr(distributed, "is_initialized", bool)():
        return distributed.get_rank()  # type: ignore[union-attr]
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def _is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


def _is_watched() -> bool:
    with contextlib.suppress(AttributeError, ValueError):  # stderr may be None, or closed
        return _is_notebook() or sys.stderr.isatty()
    return False


def _watch(shown: Phase, ended: threading.Event) -> None:
    if ended.wait(_BAR_AFTER_S):
        return
    if not _is_watched():
        while not ended.wait(_REMINDER_S):
            _write_line(f"{shown.name}, so far: {shown}")
        return
    with _bar(shown) as bar:
        while not ended.wait(_TICK_S):
            bar.n = shown.done
            bar.set_description_str(f"{shown.name}: {shown}")


def _bar(shown: Phase) -> Any:
    if _is_notebook() and find_spec("ipywidgets"):
        from tqdm.notebook import tqdm
    else:
        from tqdm import tqdm

    layout = "{desc} |{bar}|" if shown.total else "{desc}"
    text = f"{shown.name}: {shown}"
    return tqdm(desc=text, total=shown.total or None, initial=shown.done, leave=False, bar_format=layout)


def _write_line(text: str) -> None:
    """Through logging where that would show it. A full disk or a closed pipe must not end the training."""
    text += f" (rank {rank})" if (rank := _rank()) else ""
    if log.isEnabledFor(logging.INFO) and log.hasHandlers():
        log.info("%s", text)
    elif not _is_watched():
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(f"checkmate_py: {text}\n")
            sys.stderr.flush()
