"""What comes before a call when the user has limited the whole run's memory, or declared the largest batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._core.errors import BudgetTooSmall
from .._planning.captured import Call, input_specs
from .._planning.planner import Planner
from .._torch import private
from .engine import Engine


class Largest:
    """The largest batch. It waits on the CPU, where it takes none of a GPU's memory."""

    def __init__(self, call: Call) -> None:
        self._devices = {leaf.device for leaf in private.tree_leaves(call) if isinstance(leaf, Tensor)}
        self.call: Call = private.tree_map_only(Tensor, lambda tensor: _moved(tensor, torch.device("cpu")), call)
        self.planned: set[Any] = set()  # the modes for which it has been

    def like(self, call: Call) -> Call:
        """On the devices of a real call. Of that call's kwargs, it takes the settings and scalars that it lacks."""
        paths = {path: leaf.device for path, leaf in _tensors(call)}
        usual = next((d for d in (*paths.values(), *self._devices) if d.type != "cpu"), torch.device("cpu"))
        leaves, structure = private.tree_flatten_with_path(self.call)
        moved = [_moved(leaf, paths.get(path, usual)) if isinstance(leaf, Tensor) else leaf for path, leaf in leaves]
        args, kwargs = structure.unflatten(moved)
        settings = {name: value for name, value in call[1].items() if not any(t.ndim for _, t in _tensors(value))}
        return args, settings | kwargs


def _tensors(tree: Any) -> list[tuple[Any, Tensor]]:
    return [(path, leaf) for path, leaf in private.tree_flatten_with_path(tree)[0] if isinstance(leaf, Tensor)]


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(device).requires_grad_(tensor.requires_grad)


def run_within_limits(module: nn.Module, engine: Engine, planner: Planner, call: Call, largest: Largest | None) -> Any:
    account = planner.account
    if account and account.hooks.has_news:
        account.hooks.has_news = False
        for schedule in [schedule for schedule in planner.schedules if schedule.recomputed]:
            planner.forget(schedule)
        engine.forget()
    if largest and (mode := (module.training, account and account.has_gradients)) not in largest.planned:
        _prepare_largest(module, engine, planner, largest.like(call))
        largest.planned.add(mode)
    with _counted(module, planner, call):
        return engine.run(call)


def prepare_within_limits(module: nn.Module, engine: Engine, planner: Planner, call: Call) -> None:
    with _counted(module, planner, call):
        engine.prepare(call)


@contextlib.contextmanager
def _counted(module: nn.Module, planner: Planner, call: Call) -> Iterator[None]:
    if planner.account is None:
        yield
        return
    planner.account.begin(module, call, planner.caller)
    was_refused = False
    try:
        yield
    except BudgetTooSmall:
        was_refused = True
        raise
    finally:
        planner.account.end(was_refused)


def _prepare_largest(module: nn.Module, engine: Engine, planner: Planner, call: Call) -> None:
    planner.largest = input_specs(call)
    try:
        prepare_within_limits(module, engine, planner, call)
    except BudgetTooSmall as error:
        shapes = ", ".join(map(str, planner.largest))
        raise BudgetTooSmall(
            f"The largest batch ({shapes}) does not fit. {error}", error.smallest, error.status
        ) from None
