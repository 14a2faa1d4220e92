"""The published methods that `auto` is measured against. Importing a module registers its solvers."""

from . import checkmate, chen, dtr, gist, griewank, keep_all, monet, rotor  # noqa: F401
