"""Has the kernels that planning a model will need compiled while that model is traced."""

from torch import nn

from .. import _kernels, _solvers

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def start_warm_up(model: nn.Module, exact: bool) -> None:
    """It returns at once. A kernel that is not foreseen here is compiled at its first call."""
    if any(weight.is_cpu for weight in model.parameters()):
        _kernels.start_warm_up(not exact and any(isinstance(module, _BATCH_NORMS) for module in model.modules()))
    _solvers.start_warm_up()
