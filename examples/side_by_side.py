"""What the examples share: each trains twice, as eager and as planned, and the two must agree at every step."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import checkmate_py as cm

Train = Callable[[bool], tuple[nn.Module, list[dict[str, Tensor]]]]
"""Is told whether to optimize. Returns the model, and what it saw at each step."""


def gradients(model: nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def compare(train: Train, tolerance: float) -> None:
    (_, eager), (model, planned) = train(False), train(True)
    print(cm.schedules(model)[0])
    for step, (want, got) in enumerate(zip(eager, planned, strict=True)):
        errors = {name: float((got[name].float() - want[name]).norm() / want[name].float().norm()) for name in want}
        print(f"step {step}:", ", ".join(f"{name} differs by {error:.1e}" for name, error in errors.items()))
        if not all(error <= tolerance for error in errors.values()):
            raise SystemExit(f"That is more than the {tolerance:g} that rounding explains.")
    print("The training is the same.")
