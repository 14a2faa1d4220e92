"""HiGHS behind PuLP, with what PuLP's own class lacks: a warm start, the true status, and a way to stop."""

import threading
from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any

import highspy
import numpy as np
import pulp

from ..task import Clock, in_background

_RELATIVE_GAP = 1e-6
_POLL_S = 0.05
_GRACE_S = 0.3  # HiGHS's own time limit is soft


class Highs(pulp.HiGHS):
    def __init__(self, clock: Clock, start: Sequence[tuple[Any, float]] = ()) -> None:
        # HiGHS keeps a scheduler for each calling thread, and each run has a new thread, so `threads` is safe.
        super().__init__(msg=False, gapRel=_RELATIVE_GAP, gapAbs=0, threads=1)
        self.clock, self.start = clock, start
        self.has_solution = self.finished = False
        self._abandoned = threading.Event()

    def run(self, model: pulp.LpProblem) -> None:
        """Solve, and return by the deadline even if HiGHS does not."""
        solving = in_background(lambda: self.actualSolve(model))
        try:
            while not wait([solving], _POLL_S).done:
                if self.clock.left_s() < -_GRACE_S:
                    return
            self.has_solution, self.finished = solving.result()
        finally:
            self._abandoned.set()

    def actualSolve(self, lp: pulp.LpProblem) -> tuple[bool, bool]:
        self.createAndConfigureSolver(lp)
        self.buildSolverModel(lp)
        highs, lp.solverModel = lp.solverModel, None
        if self.start:
            columns = np.array([variable.index for variable, _ in self.start], np.int32)
            highs.setSolution(len(columns), columns, np.array([value for _, value in self.start]))
        highs.setOptionValue("time_limit", max(self.clock.left_s(), 0.0))
        highs.cbMipInterrupt.subscribe(lambda event: event.interrupt(self._abandoned.is_set()))
        highs.run()
        states = highspy.HighsModelStatus
        finished = highs.getModelStatus() in (states.kOptimal, states.kInfeasible)
        has_solution = highs.getInfo().primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
        if has_solution:
            values = highs.getSolution().col_value
            for variable in lp.variables():
                variable.varValue = values[variable.index]
        return has_solution, finished
