"""The compiled loops behind the CPU's variants. They take arrays, so another process can compile them without torch."""

from .._core.compile_ahead import compile_ahead
from . import bit_loops, norm_loops


def start_warm_up(has_norms: bool) -> None:
    """One process does it all, since starting the compiler costs as much as three loops."""
    modules = (norm_loops, bit_loops) if has_norms else (bit_loops,)
    loops = [item for module in modules for item in vars(module).values() if hasattr(item, "py_func")]
    compile_ahead(warm_up_all if has_norms else bit_loops.warm_up_bits, *loops)


def warm_up_all() -> None:
    norm_loops.warm_up_norms()
    bit_loops.warm_up_bits()
