"""Gets the solvers' compiled kernels ready before they are needed."""

import numpy as np

from .._core.compile_ahead import compile_ahead
from .baselines.rotor_table import Costs, Table, fill
from .local_search import anneal, compile_search


def warm_up() -> None:
    """Load the kernels, or compile them if this installation has not yet."""
    Table(Costs(np.zeros(1), *np.zeros((6, 1), np.int64)), 1)
    compile_search()


def start_warm_up() -> None:
    """Returns at once. Kernels that have never been compiled are compiled in the background."""
    compile_ahead(warm_up, fill, anneal)
