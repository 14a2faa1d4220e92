"""The result of `compare`, as text, CSV and a plot."""

import csv
import io
from dataclasses import dataclass, field, fields
from html import escape
from typing import Any

from .._core.budget import format_bytes, unit_hint
from .._core.errors import CheckmateError
from .._core.paths import PathLike, check_writable, suffix_of, write_bytes
from .._core.problem import Step
from .._core.solution import Solution
from .plotting import MIB, as_bytes, as_text, new_figure

FAILED, OUT_OF_TIME = "failed", "out-of-time"
_PICTURES = (".png", ".svg", ".pdf")
_MARKERS = "osD^vP*Xph<>"


@dataclass(frozen=True)
class Cell:
    """One method at one budget. A method that takes no budget has None. Times are over eager's."""

    method: str
    budget_bytes: int | None
    status: str
    peak_bytes: int | None = None
    time_share: float | None = None
    lower_bound_share: float | None = None
    solve_s: float | None = None
    measured_peak_bytes: int | None = None
    measured_time_share: float | None = None
    note: str = ""
    ran_out_of_time: bool = False
    solution: Solution | None = field(default=None, repr=False)

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.solution.steps if self.solution else ()


@dataclass(frozen=True, repr=False)
class Comparison:
    name: str
    eager_peak_bytes: int
    cells: tuple[Cell, ...]
    plain_numbers: tuple[int, ...] = ()  # the budgets that were given in bytes
    rewrites: tuple[str, ...] = ()  # that the problem has had

    def _rows(self) -> list[list[str]]:
        budgets = sorted({cell.budget_bytes for cell in self.cells if cell.budget_bytes is not None}, reverse=True)
        found = {(cell.method, cell.budget_bytes): cell for cell in self.cells}
        methods = dict.fromkeys(cell.method for cell in self.cells if cell.budget_bytes is not None)
        rows = [["budget", *(f"{format_bytes(b)} ({b / max(self.eager_peak_bytes, 1):.0%})" for b in budgets)]]
        rows += [[method, *(self._entry(found.get((method, budget))) for budget in budgets)] for method in methods]
        bounds = self._bounds()
        return [*rows, ["lower bound", *(f"{bounds[b]:.3f}" if b in bounds else "" for b in budgets)]]

    def _entry(self, cell: Cell | None) -> str:
        if cell is None or cell.status == FAILED or (cell.time_share is None and cell.measured_time_share is None):
            return cell.status if cell else ""
        parts = [] if cell.time_share is None else [f"{cell.time_share:.3f}{'*' * cell.ran_out_of_time}"]
        if cell.measured_time_share is not None:
            parts.append(f"[{cell.measured_time_share:.2f} at {format_bytes(cell.measured_peak_bytes or 0)}]")
        return " ".join(parts)

    def _bounds(self) -> dict[int, float]:
        """A bound at one budget holds at every smaller one."""
        known = [(c.budget_bytes, c.lower_bound_share) for c in self.cells if c.budget_bytes and c.lower_bound_share]
        return {budget: max(bound for other, bound in known if other >= budget) for budget, _ in sorted(known)}

    def _notes(self) -> list[str]:
        others = (f"{cell.method}: {self._entry(cell)}" for cell in self.cells if cell.budget_bytes is None)
        failures = (f"{cell.method} failed: {cell.note}" for cell in self.cells if cell.status == FAILED)
        met = {cell.budget_bytes for cell in self.cells if cell.peak_bytes is not None}
        unmet = (cell.budget_bytes or 0 for cell in self.cells if cell.budget_bytes not in met)
        hints = [unit_hint(nbytes, 0) for nbytes in unmet if nbytes in self.plain_numbers]
        is_cut = any(cell.ran_out_of_time and cell.time_share is not None for cell in self.cells)
        remarks = [
            "* ran out of time: this is the best that the solver had by then" * is_cut,
            f"Every solver has the gain of these rewrites: {', '.join(self.rewrites)}" * bool(self.rewrites),
        ]
        return [*others, *dict.fromkeys(failures), *filter(None, [*remarks, *dict.fromkeys(hints)])]

    def _title(self) -> str:
        measured = any(cell.measured_time_share is not None for cell in self.cells)
        return f"{self.name}: time over eager's, predicted{' [and measured, with the peak]' if measured else ''}"

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip() for row in rows)
        return "\n".join([self._title(), *lines, *self._notes()])

    def _repr_html_(self) -> str:
        head, *rows = ([escape(text) for text in row] for row in self._rows())
        body = "".join(f"<tr><th>{row[0]}</th><td>{'</td><td>'.join(row[1:])}</td></tr>" for row in rows)
        table = (
            f"<table><caption>{escape(self._title())}</caption><tr><th>{'</th><th>'.join(head)}</th></tr>{body}</table>"
        )
        return table + "".join(f"<p>{escape(note)}</p>" for note in self._notes())

    def csv(self) -> str:
        writer = csv.writer(text := io.StringIO())
        columns = [each.name for each in fields(Cell) if each.repr]
        writer.writerow(["problem", *columns])
        rows = ([self.name, *(getattr(cell, column) for column in columns)] for cell in self.cells)
        writer.writerows(map(_not_a_formula, row) for row in rows)
        return text.getvalue()

    def figure(self) -> Any:
        """A matplotlib figure of time against memory, with the lower bound."""
        figure = new_figure(8, 4.6)
        axes = figure.subplots()
        for at, method in enumerate(dict.fromkeys(cell.method for cell in self.cells)):
            cells = [cell for cell in self.cells if cell.method == method]
            style = {"marker": _MARKERS[at % len(_MARKERS)], "color": f"C{at % 10}", "zorder": 3 - at / 100}
            predicted = sorted((c.peak_bytes / MIB, c.time_share) for c in cells if c.peak_bytes and c.time_share)
            measured = [(c.measured_peak_bytes / MIB, c.measured_time_share) for c in cells if c.measured_peak_bytes]
            if predicted:
                axes.plot(*zip(*predicted, strict=True), **style, label=as_text(method))
            if measured:
                label = None if predicted else as_text(method)
                axes.plot(*zip(*measured, strict=True), **style, linestyle="", markerfacecolor="none", label=label)
        if bounds := self._bounds():
            axes.plot([budget / MIB for budget in bounds], list(bounds.values()), "k--_", label="lower bound")
        hollow = "; hollow marks are measured" if any(cell.measured_peak_bytes for cell in self.cells) else ""
        axes.set(
            xlabel="peak memory (MiB)",
            ylabel="step time over eager's",
            title=f"{as_text(self.name)}: predicted{hollow}",
        )
        axes.grid(alpha=0.3)
        if axes.lines:
            figure.legend(loc="outside right upper")
        return figure

    def save(self, path: PathLike) -> None:
        """Write the table as .csv, or the figure as .png, .svg or .pdf."""
        suffix = check_name(path)
        raw = self.csv().encode(errors="replace") if suffix == ".csv" else as_bytes(self.figure(), suffix[1:])
        write_bytes(path, raw)


def check_name(path: PathLike) -> str:
    suffix = suffix_of(path)
    if suffix != ".csv" and suffix not in _PICTURES:
        raise CheckmateError(f"Cannot tell the format of {path}. End the name in .csv, {', '.join(_PICTURES)}.")
    check_writable(path)
    if suffix in _PICTURES:
        new_figure(1, 1)
    return suffix


def _not_a_formula(item: object) -> object:
    """A spreadsheet would run a text that starts like one."""
    risky = isinstance(item, str) and (item.lstrip().startswith(("=", "+", "-", "@")) or item.startswith(("\t", "\r")))
    return f"'{item}" if risky else item
