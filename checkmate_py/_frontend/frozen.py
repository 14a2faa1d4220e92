"""A forward-only copy of a model, for inference."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._core.budget import Budget
from .._core.errors import CheckmateError
from .._planning.captured import Call
from .._planning.options import Options
from .._planning.planner import Planner
from .._torch import private
from .api import check_module, read_call, restore
from .planned import PlannedForward, is_being_converted

_TIME_LIMIT_S = 5


class Frozen(nn.Module):
    """The model's copy is no submodule, so that nothing trains it or changes its mode. It is traced for new shapes."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__()
        self.forward = _FrozenForward(model, Planner(options), vars(model).get("forward"))
        self.training = False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Frozen":
        """After `to`, the folded weights are made again."""
        old = vars(self)["forward"]
        self.forward = _FrozenForward(old.module._apply(fn), old.planner, old.own_forward)
        return self


class _FrozenForward(PlannedForward):
    is_frozen = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_being_converted(args):
            return self._as_eager(args, kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return self._run(_detached((args, kwargs)))

    def prepare(self, call: Call) -> None:
        with torch.inference_mode(False), torch.no_grad():
            call = _detached(call)
            self._with_engine(call, lambda engine: engine.prepare(call))


def _detached(call: Call) -> Call:
    return private.tree_map_only(Tensor, lambda tensor: tensor.detach() if tensor.requires_grad else tensor, call)


def freeze(
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    budget: int | float | str | None = None,
    *,
    arena: bool = False,
    **solver_options: Any,
) -> nn.Module:
    """A forward-only module that computes what `model` does in evaluation mode. `model` is left as it was.

    Norms and constant arithmetic are folded into the layers before them, and the ops are ordered for a low peak.
    Without a budget, nothing is recomputed.
    """
    model, call = check_module(model), read_call(model, args, kwargs)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise CheckmateError(
            "freeze cannot trace TorchScript. Pass the module as it was before, or use torch.jit.freeze."
        )
    if any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values())):
        raise CheckmateError("The model has lazy layers without weights. Call it once before freeze.")
    defaults = {"time_limit": _TIME_LIMIT_S} | ({"without": ["recompute"]} if budget is None else {})
    options = Options.read(1 if budget is None else budget, defaults | solver_options, arena=arena)
    if budget is None:
        options = replace(options, budget=Budget("low"))
    # Tensors that a forward left behind, such as weight norm's, cannot be copied while they have a history.
    history = (item for module in model.modules() for item in vars(module).values() if isinstance(item, Tensor))
    twin = copy.deepcopy(model, {id(item): item.detach().clone() for item in history if not item.is_leaf})
    frozen = Frozen(restore(twin).eval().requires_grad_(False), options)
    vars(frozen)["forward"].prepare(call)
    return frozen
