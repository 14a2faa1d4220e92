"""Has the kernels that planning a model will need compiled while that model is traced."""

from torch import nn

from .. import _kernels, _solvers
from .._core.compile_ahead import compile_ahead

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def start_warm_up(model: nn.Module, exact: bool) -> None:
    """It returns at once. A kernel that is not foreseen here is compiled at its first call."""
    is_on_cpu = any(weight.is_cpu for weight in model.parameters())
    has_norms = is_on_cpu and not exact and any(isinstance(module, _BATCH_NORMS) for module in model.modules())
    compile_ahead(*[_kernels.NORMS] * has_norms, *[_kernels.BITS] * is_on_cpu, _solvers.WARM_UP)
