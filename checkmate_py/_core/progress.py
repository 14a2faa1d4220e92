"""Progress bars, shown on a terminal or in a notebook once work has taken a second."""

import sys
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
