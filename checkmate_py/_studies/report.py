"""One self-contained page about a schedule. It has no script, and every name on it is escaped."""

import base64
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from .._core.budget import format_bytes
from .._core.errors import CheckmateError
from .._core.names import describe_op, module_name
from .._core.paths import PathLike, suffix_of, write_bytes
from .._core.schedule import Schedule, summary
from .._core.solution import Solution
from . import figures
from .analysis import NO_MODULE, Analysis
from .plotting import as_bytes

_MOST_HELD = 15
_STYLE = """
.checkmate { font: 15px/1.45 system-ui, sans-serif; max-width: 1060px; margin: 0 auto; padding: 0 1em 2em; }
.checkmate img { max-width: 100%; }
.checkmate table { border-collapse: collapse; }
.checkmate th, .checkmate td { padding: 3px 14px 3px 0; text-align: left; vertical-align: top; }
.checkmate td { border-top: 1px solid #8884; }
.checkmate h1 { font-size: 1.5em; }
.checkmate th, .checkmate td:first-child { white-space: nowrap; }
"""


class Report:
    """A schedule's page, and its figures for matplotlib. A notebook displays it."""

    def __init__(self, schedule: Schedule) -> None:
        self._analysis = Analysis(schedule)

    def memory_figure(self) -> Any:
        """Memory over time by kind, against eager and the budget."""
        return figures.memory(self._analysis)

    def matrix_figure(self) -> Any:
        """The R and S matrices."""
        return figures.matrices(self._analysis)

    def html(self) -> str:
        title = escape(summary(self._analysis.schedule)[0])
        head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>'
        return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{self._repr_html_()}</body></html>\n'

    def save(self, path: PathLike) -> None:
        check_page_name(path)
        write_bytes(path, self.html().encode(errors="replace"))

    def _repr_html_(self) -> str:
        title, rows = summary(self._analysis.schedule)
        parts = [
            f"<style>{_STYLE}</style><h1>{escape(title)}</h1>", _table((), rows.items()),
            "<h2>Memory over time</h2>", _image(self.memory_figure(), "Memory over time, by kind"),
            "<h2>At the peak</h2>", self._peak(), "<h2>The floor</h2>", self._floor(),
            "<h2>What runs and what is stored</h2>", _image(self.matrix_figure(), "The R and S matrices"),
            "<h2>By module</h2>", self._modules(),
        ]  # fmt: skip
        return '<div class="checkmate">' + "\n".join(parts) + "</div>"

    def _values(self, values: Sequence[str], workspace: int) -> str:
        analysis, rest = self._analysis, values[_MOST_HELD:]
        rows = []
        for value in values[:_MOST_HELD]:
            op, size = analysis.names.origin(value), format_bytes(analysis.sizes[value])
            rows.append((_module(op.module), op.line, analysis.names.value(value), analysis.kind_of(value), size))
        if rest:
            rows.append((f"{len(rest)} smaller ones", "", "", "", format_bytes(analysis.names.bytes_of(rest))))
        rows.append(("", "", "", "workspace", format_bytes(workspace)))
        return _table(("module", "line", "tensor", "kind", "size"), rows)

    def _peak(self) -> str:
        analysis = self._analysis
        if not analysis.ran:
            return "<p>The schedule has no steps.</p>"
        at = analysis.replay.peak_step
        op, variant = analysis.ran[at]
        where = f"step {at + 1} of {len(analysis.ran)}: {describe_op(op)}, with the variant {variant.name}"
        text = f"The peak of {format_bytes(analysis.replay.peak_bytes)} is at {where}."
        return f"<p>{escape(text)}</p>{self._values(analysis.held_at_peak(), variant.workspace)}"

    def _floor(self) -> str:
        analysis = self._analysis
        if (found := analysis.floor()) is None:
            return ""
        nbytes, op, variant = found
        results = sum(analysis.sizes[value] for value in analysis.schedule.problem.results)
        text = (
            f"No schedule of this graph fits below {format_bytes(max(nbytes, results))}. Outputs and new gradients, "
            f"which are held to the end, take {format_bytes(results)}. The op that needs most on its own is "
            f"{describe_op(op)}: {format_bytes(nbytes)} with its leanest variant, {variant.name}."
        )
        touched = [v for v in (*variant.inputs, *variant.outputs) if analysis.sizes[v] and v != variant.overwrites]
        return f"<p>{escape(text)}</p>{self._values(touched, variant.workspace)}"

    def _modules(self) -> str:
        def listed(counts: Counter[str]) -> str:
            return ", ".join(name if count == 1 else f"{name} ({count}x)" for name, count in counts.items())

        rows = (
            (_module(name), row.line, *(format_bytes(n) if n else "" for n in (row.kept_bytes, row.packed_bytes)),
             *map(listed, (row.recomputed, row.in_place, row.algorithms)))
            for name, row in self._analysis.modules().items()
        )  # fmt: skip
        return _table(("module", "line", "kept", "of it packed", "recomputed", "in place", "algorithms"), rows)


def report(schedule: Schedule | Solution) -> Report:
    """A page about `schedule`: `save(path)`, `html()`, `memory_figure()` and `matrix_figure()`."""
    if isinstance(schedule, Schedule):
        return Report(schedule)
    from .._solvers import as_schedule  # they take a second to load

    return Report(as_schedule(schedule))


def check_page_name(path: PathLike) -> None:
    if suffix_of(path) not in (".html", ".htm"):
        raise CheckmateError(f"A report is a web page. End the name {path} in .html.")


def _module(path: str) -> str:
    return module_name(path) or NO_MODULE


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, texts: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    return "<table>" + "\n".join([line("th", head) if head else "", *(line("td", row) for row in rows)]) + "</table>"


def _image(figure: Any, description: str) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(as_bytes(figure, "png")).decode()}">'
