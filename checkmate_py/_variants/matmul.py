"""A convolution with a kernel of one, on channels-last tensors: one matrix product, with no workspace."""

import torch
from torch import Tensor

from .vendor import bias_gradient


def _rows(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).flatten(0, -2)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(_rows(x), weight.flatten(1).T, out=_rows(out))
    else:
        torch.addmm(bias, _rows(x), weight.flatten(1).T, out=_rows(out))


def input_gradient(grad: Tensor, weight: Tensor, out: Tensor) -> None:
    torch.mm(_rows(grad), weight.flatten(1), out=_rows(out))


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, has_bias: bool) -> tuple[Tensor, Tensor | None]:
    return torch.mm(_rows(grad).T, _rows(x)).view(weight.shape), bias_gradient(grad) if has_bias else None
