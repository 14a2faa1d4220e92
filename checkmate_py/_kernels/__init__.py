"""The compiled loops behind the CPU's variants. They take arrays, so another process can compile them without torch."""

from types import ModuleType
from typing import Any

from .._core.compile_ahead import Job
from . import bit_loops, norm_loops


def _loops(module: ModuleType) -> list[Any]:
    return [item for item in vars(module).values() if hasattr(item, "py_func")]


NORMS = Job(norm_loops.warm_up_norms, _loops(norm_loops))
BITS = Job(bit_loops.warm_up_bits, _loops(bit_loops))
