"""A schedule's figures."""

from typing import Any

import numpy as np

from .analysis import Analysis
from .plotting import MIB, new_figure

_COLOURS = {"gradients": "#dd8452", "activations": "#4c72b0", "workspace": "#55a868"}


def memory(analysis: Analysis) -> Any:
    figure, schedule = new_figure(9.5, 4), analysis.schedule
    scale, unit = (1000, " (ms)") if schedule.fingerprint else (1, "")  # a problem may have any unit
    axes, edges, below = figure.subplots(), np.cumsum([0, *analysis.replay.times]) * scale, 0
    for kind, nbytes in analysis.memory_by_kind().items():
        top = below + nbytes / MIB
        axes.stairs(top, edges, baseline=below, fill=True, color=_COLOURS[kind], label=kind)
        below = top
    if schedule.eager_memory:
        times, eager = np.array(schedule.eager_memory).T
        axes.stairs(eager / MIB, np.cumsum([0, *times]) * scale, baseline=None, color="0.45", label="eager")
    axes.axhline(schedule.solution.budget_bytes / MIB, color="#c44e52", linestyle="--", label="budget")
    if analysis.turn < len(analysis.ran):
        axes.axvline(edges[analysis.turn], color="black", linestyle=":", linewidth=1, label="backward begins")
    axes.set(xlabel=f"predicted time{unit}", ylabel="predicted memory (MiB)", xlim=(0, None), ylim=(0, None))
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    return figure


def matrices(analysis: Analysis) -> Any:
    figure = new_figure(9.5, 4.8)
    runs, stores = figure.subplots(1, 2, sharey=True)
    columns = {op.name: at for at, op in enumerate(analysis.schedule.problem.ops)}
    points = np.array([(columns[op.name], at) for at, (op, _) in enumerate(analysis.ran)]).reshape(-1, 2)
    again, size = np.array(analysis.is_again, bool), float(np.clip(250 / max(len(points), 1), 1.2, 6))
    runs.plot(*points[~again].T, "s", markersize=size, color="0.25", label="first run")
    runs.plot(*points[again].T, "s", markersize=size, color="#c44e52", label="recomputed")
    for kind in ("activations", "gradients"):
        held = [b for b in analysis.buffers if analysis.sizes[b.value] and analysis.kind_of(b.value) == kind]
        at = [columns[analysis.maker[buffer.value].name] for buffer in held]
        ends = [b.first_step for b in held], [b.last_step for b in held]
        stores.vlines(at, *ends, color=_COLOURS[kind], linewidth=size * 0.6, label=kind)
    runs.set(title="R: what runs at each step", xlabel="op", ylabel="step", ylim=(len(points), -1))
    stores.set(title="S: what is stored at each step", xlabel="value, by the op that makes it", xlim=runs.get_xlim())
    runs.legend(loc="upper right", markerscale=6 / size)
    stores.legend(loc="upper right")
    return figure
