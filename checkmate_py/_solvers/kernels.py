"""Gets the solvers' compiled kernels ready before they are needed."""

import numpy as np

from .._core.compile_ahead import Job
from .baselines.rotor_table import Costs, Table, fill
from .local_search import anneal, compile_search


def warm_up() -> None:
    """Load the kernels, or compile them if this installation has not yet."""
    Table(Costs(np.zeros(1), *np.zeros((6, 1), np.int64)), 1)
    compile_search()


WARM_UP = Job(warm_up, (fill, anneal))
