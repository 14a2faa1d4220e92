"""Simulated annealing over the sequence of steps, compiled by numba.

`tables` lays out the data, `sequence` edits it, `moves` proposes changes, `kernel` accepts or undoes them, and
`search` is the face that solvers use. `compiler` makes one program of them.
"""

from .kernel import anneal
from .search import Search, compile_search, setup_s

__all__ = ["Search", "anneal", "compile_search", "setup_s"]
