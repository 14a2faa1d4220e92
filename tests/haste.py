"""What makes the tests quick. The processes that they start use it too."""

import gc

import pytest

# Tracing makes millions of objects, and each collection would go through all of torch's and transformers'.
gc.set_threshold(100_000)


def hurry(patch=None):
    """Most tests need some tight schedule, and not the tightest."""
    patch = patch or pytest.MonkeyPatch()
    patch.setattr("checkmate_py._solvers.floor._MOVES_PER_OP", 150)
    patch.setattr("checkmate_py._solvers.floor._LEAST_MOVES", 0)
