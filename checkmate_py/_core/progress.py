"""Progress bars, shown on a terminal or in a notebook once work has taken a second."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


def progress_bar(description: str, total: float, unit: str) -> Any:
    from tqdm.auto import tqdm

    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        delay=1,
        leave=False,
        disable=False if "ipykernel" in sys.modules else None,
        bar_format="{desc}: {bar} {n:.0f}/{total:.0f} {unit}{postfix}",
    )


class Phase:
    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def update(self, count: int = 1) -> None:
        self._bar.update(count)

    def note(self, text: str) -> None:
        self._bar.set_postfix_str(text, refresh=False)


@contextlib.contextmanager
def phase(name: str, total: float = 0, unit: str = "") -> Iterator[Phase]:
    """A stretch of work that the user may have to wait for. With a `total`, `update` counts what is done."""
    with progress_bar(name, total, unit) as bar:
        yield Phase(bar)
