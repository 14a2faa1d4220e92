"""Runs a comparison's schedules on the model, beside what PyTorch itself offers."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .._core.progress import phase
from .._frontend.api import check_module, optimize, read_call, restore
from .._frontend.steps import capture_step
from .._measure.trainee import Trainee, median_times_s
from .._planning.search import Options
from .._torch import private
from .table import FAILED, Cell
from .twin import twin

_ROUNDS = 5


class Contest:
    """All solvers get the same problem: eager's graph with its variants, and no rewrites."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any, capture: str) -> None:
        self.model, self.call = check_module(model), read_call(model, args, kwargs)
        options = Options.read(1, {}, capture=capture)
        self.step = capture_step(model, self.call, options)
        self.problem = self.step.with_origin(self.step.safe_problem(), options)

    def measured(self, solved: list[Cell]) -> list[Cell]:
        eager, predicted = self._copy(), self.step.eager()
        entries = [(cell, cell.solution and partial(optimize, schedule=cell.solution)) for cell in solved]
        entries += [(Cell("eager", None, "measured"), restore), (Cell("blocks", None, "measured"), _checkpoint_blocks)]  # type: ignore[list-item]
        for budget in dict.fromkeys(cell.budget_bytes or 0 for cell in solved):
            share = min(budget / predicted.peak_bytes, 1.0)
            entries.append((Cell("torch.compile", budget, "measured"), partial(compile_within, share)))
        cells = []
        with phase("Measuring", len(entries), "runs") as bar, eager.undone():
            for cell, prepare in entries:
                cells.append(self._run(cell, prepare, eager) if prepare else cell)
                bar.update()
        return cells

    def _copy(self) -> Trainee:
        return twin(Trainee(self.model, *self.call))

    def _run(self, cell: Cell, prepare: Callable[[nn.Module], object], eager: Trainee) -> Cell:
        try:
            trainee = self._copy()
            prepare(trainee.model)
            trainee.step()
            cell = replace(cell, measured_peak_bytes=trainee.peak_bytes())
            times = median_times_s({"eager": eager.step, "it": trainee.step}, _ROUNDS, eager.device)
        except Exception as error:  # a rival that cannot run this model is a result too
            return replace(cell, status=FAILED, note=str(error).strip().partition("\n")[0] or repr(error))
        return replace(cell, measured_time_share=times["it"] / times["eager"])


def compile_within(share: float, model: nn.Module, compiler: str = "aot_eager_decomp_partition") -> None:
    """By default with eager's kernels, as ours has. The share is of the saved activations, not of the peak."""
    forward = model.forward

    def call(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    compiled = torch.compile(private.private_copy(call), backend=compiler, dynamic=False)

    def budgeted(*args: Any, **kwargs: Any) -> Any:
        with private.compile_budget(share):
            return compiled(*args, **kwargs)

    model.forward = budgeted


def _checkpoint_blocks(model: nn.Module) -> None:
    blocks = list(_blocks(model))
    if not blocks:
        raise ValueError("the model has no repeated blocks")
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """What a person would pick: the outermost modules with layers inside that have a sibling of their class."""
    children = [child for child in module.children() if any(True for _ in child.children())]
    counts = Counter(map(type, children))
    for child in children:
        inner = list(_blocks(child))
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict) or (inner and type(child) is nn.Sequential)
        yield from [child] if counts[type(child)] > 1 and not is_list else inner
