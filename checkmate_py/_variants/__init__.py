"""Other ways to run an op. Importing a module registers its variants, and they are offered in this order."""

# isort: off
from . import convolution, norms, compiled_norm, activations, shape_only, intermediates, in_place, draws  # noqa: F401
from .out_kernels import use_out_kernels
from .registry import PROVIDERS, split_nodes, with_variants

__all__ = ["PROVIDERS", "split_nodes", "use_out_kernels", "with_variants"]
