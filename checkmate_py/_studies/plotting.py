"""Figures are made without pyplot, so they touch no global state and need no display."""

import io
from typing import Any

from .._core.errors import CheckmateError

MIB = 2**20


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise CheckmateError("Plots need matplotlib. Install it with: pip install matplotlib") from error
    figure: Any = Figure(figsize=(width, height), dpi=110, layout="constrained")
    figure._repr_png_ = _Png(figure)  # a notebook shows it even if pyplot was never imported
    return figure


class _Png:
    def __init__(self, figure: Any) -> None:
        self.figure = figure

    def __call__(self) -> bytes:
        return as_bytes(self.figure, "png")


def as_bytes(figure: Any, kind: str) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format=kind)
    return buffer.getvalue()


def as_text(name: str) -> str:
    """matplotlib would read what lies between two dollar signs as a formula."""
    return name.replace("$", r"\$")
