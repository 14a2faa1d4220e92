"""The MILP over candidate steps t, variants k and values v. docs/solvers.md writes it out.

    R[t, k]  `runs`     1 if candidate t runs, as variant k
    S[t, v]  `stored`   1 if v is held from t to the next candidate that could touch it
    F[t, v]  `freed`    1 if v is freed or overwritten at t
    U[t]     `used`     the memory held after t, as a share of the budget

Only R is declared integer: once it is fixed, every read forces S to 1 back to the step that made the value.
Entries that the forced candidates decide are constants, so a large plan with a few free steps is a small MILP.
"""

import math
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pulp

from ..._core.paths import write_bytes
from ..numbered import NOTHING, NumberedProblem, Plan
from ..task import Clock
from . import backends
from .candidates import Candidate

Term = Any  # an int where the value is known, else a PuLP expression

# A back end accepts a row that is broken by its tolerance. After an answer that the replay rejects, the budget is
# lowered by these shares in turn.
_MARGINS = (0.0, 1e-6, 1e-4)
_LONGEST_SUM = 8


@dataclass(frozen=True)
class Answer:
    """`finished` says that the search ended: the plan is the best among the candidates, or none of them fits."""

    plan: Plan | None
    finished: bool
    picks: tuple[int, ...] = ()  # for each candidate, its variant or NOTHING
    bound: float | None = None  # on the time of plans among the candidates


@dataclass(frozen=True)
class _Event:
    at: int
    reads: Term
    makes: Term
    overwrites: Term


def _known(term: Term, value: int) -> bool:
    return isinstance(term, int) and term == value


class Milp:
    """Building raises OutOfTime if `clock` runs out."""

    def __init__(
        self,
        numbered: NumberedProblem,
        candidates: list[Candidate],
        budget_bytes: int,
        clock: Clock | None = None,
        relaxed: bool = False,
    ) -> None:
        self._check_time = (clock or Clock()).check
        self._category = pulp.LpContinuous if relaxed else pulp.LpInteger
        self._stored: dict[int, list[tuple[int, Term]]] = defaultdict(list)
        self.numbered, self.candidates, self.budget_bytes = numbered, candidates, budget_bytes
        self.model = pulp.LpProblem("checkmate", pulp.LpMinimize)
        self._scale = max(budget_bytes, 1)  # bytes as coefficients cause false infeasibility
        self._limit = self.model.add_variable("limit", 0, budget_bytes / self._scale)
        self.runs = [self._choose_variant(at, candidate) for at, candidate in enumerate(candidates)]
        self._count_runs()
        growth: list[list[Term]] = [[] for _ in candidates]
        events = self._events()
        for value in range(len(numbered.sizes)):
            self._check_time()
            self._store_and_free(value, events[value], growth)
        self._fit_memory(growth)
        self._minimize_time()

    def _require(self, slack: Term) -> None:
        """slack >= 0"""
        if isinstance(slack, int | float):
            if slack < 0:  # kept as a row, so that a written model is infeasible too
                self.model.addConstraint(self._limit <= -1)
        else:
            self.model.addConstraint(slack >= 0)

    def _choose_variant(self, at: int, candidate: Candidate) -> dict[int, Term]:
        if candidate.forced and len(candidate.variants) == 1:
            return {candidate.variants[0]: 1}
        runs = {k: self.model.add_variable(f"R_{at}_{k}", 0, 1, self._category) for k in candidate.variants}
        if len(runs) > 1:
            total = pulp.lpSum(runs.values())
            self.model.addConstraint(total == 1 if candidate.forced else total <= 1)
        return runs

    def _any_of(self, at: int, variants: list[int]) -> Term:
        if self.candidates[at].forced and len(variants) == len(self.runs[at]):
            return 1
        return pulp.lpSum(self.runs[at][k] for k in variants) if variants else 0

    def _count_runs(self) -> None:
        """Each op runs at least once unless it is optional, and at most once if it is marked so."""
        runs: list[list[Term]] = [[] for _ in self.numbered.of_op]
        for at, candidate in enumerate(self.candidates):
            runs[self.numbered.variants[candidate.variants[0]].op].append(self._any_of(at, list(candidate.variants)))
        for op, terms in enumerate(runs):
            if not self.numbered.optional[op] and not any(_known(term, 1) for term in terms):
                self._require(_sum(terms) - 1)
            if self.numbered.once[op]:
                self._require(1 - _sum(terms))

    def _events(self) -> dict[int, list[_Event]]:
        events = defaultdict(list)
        for at, candidate in enumerate(self.candidates):
            self._check_time()
            roles: dict[int, tuple[list[int], list[int], list[int]]] = defaultdict(lambda: ([], [], []))
            for k in candidate.variants:
                variant = self.numbered.variants[k]
                overwritten = () if variant.overwrites == NOTHING else (variant.overwrites,)
                for role, values in enumerate((variant.inputs, variant.outputs, overwritten)):
                    for value in values:
                        roles[value][role].append(k)
            for value, groups in roles.items():
                events[value].append(_Event(at, *(self._any_of(at, group) for group in groups)))
        return events

    def _store_and_free(self, value: int, events: list[_Event], growth: list[list[Term]]) -> None:
        """A value is read only while it is stored, stored only once it is made, and gone once it is overwritten."""
        is_result = int(value in self.numbered.results)
        known_after: list[int | None] = [is_result]
        for event in reversed(events[1:]):
            wanted = not _known(event.reads, 0) or (known_after[-1] != 0 and not _known(event.makes, 1))
            known_after.append(1 if _known(event.reads, 1) else None if wanted else 0)
        before: Term = 0
        for event, known in zip(events, reversed(known_after), strict=False):
            stored: Term = known
            if known is None:
                empty = _known(before, 0) and _known(event.makes, 0)
                stored = 0 if empty else self.model.add_variable(f"S_{event.at}_{value}", 0, 1)
            if not _known(event.reads, 0):
                self._require(before - event.reads)
            freed = before + event.makes - stored
            if not isinstance(freed, int):
                balance, freed = freed, self.model.add_variable(f"F_{event.at}_{value}", 0, 1)
                self.model.addConstraint(freed == balance)
            if isinstance(freed, int) or not _known(event.overwrites, 0):
                self._require(freed - event.overwrites)
            if self.numbered.sizes[value]:
                growth[event.at].append((event.makes - freed) * (self.numbered.sizes[value] / self._scale))
            self._stored[value].append((event.at, stored))
            before = stored
        if not events:
            self._require(-is_result)

    def _fit_memory(self, growth: list[list[Term]]) -> None:
        """What is held before a step, with its outputs and workspace and less what it overwrites, is in budget."""
        used, known = pulp.LpAffineExpression(), 0.0
        highest: float | None = None  # over the fixed steps since `used` last changed, which share one row
        for at, runs in enumerate(self.runs):
            self._check_time()
            extra = _sum([run * (self.numbered.variants[k].extra_bytes / self._scale) for k, run in runs.items()])
            if isinstance(extra, int | float):
                highest = max(known + extra, known + extra if highest is None else highest)
            else:
                self._require(self._limit - used - known - extra)
            change = _sum(growth[at])
            if highest is not None and (at == len(self.runs) - 1 or not isinstance(change, int | float)):
                self._require(self._limit - used - highest)
                highest = None
            if isinstance(change, int | float):
                known += change
                continue
            used = used + change
            if len(used) > _LONGEST_SUM:
                running = self.model.add_variable(f"U_{at}", 0)
                self.model.addConstraint(running == used + known)
                used, known = pulp.LpAffineExpression(running), 0.0

    def _minimize_time(self) -> None:
        times = [(run, self.numbered.variants[k].time) for runs in self.runs for k, run in runs.items()]
        free = [(run, time) for run, time in times if not isinstance(run, int)]
        self._fixed_time = sum(time for run, time in times if isinstance(run, int))
        unit = self._unit = sum(time for _, time in free) / max(len(free), 1) or 1.0
        self.model.setObjective(pulp.LpAffineExpression([(self._limit, 0), *((run, t / unit) for run, t in free)]))

    def solve(self, clock: Clock, backend: str = backends.HIGHS, whole: bool = False) -> Answer:
        warm = any(candidate.start != NOTHING for candidate in self.candidates)
        start = [
            (run, float(k == candidate.start))
            for candidate, runs in zip(self.candidates, self.runs, strict=True)
            for k, run in runs.items()
            if warm and not isinstance(run, int)
        ]
        for margin in _MARGINS:
            self._limit.upBound = max(self.budget_bytes / self._scale - margin, 0)
            ending = backends.run(self.model, clock, backend, start, whole)
            bound = max(self._fixed_time + ending.bound * self._unit, 0) if math.isfinite(ending.bound) else None
            if not ending.has_solution:
                return Answer(None, ending.finished and not margin, bound=bound)
            picks = tuple(next((k for k, run in runs.items() if _value(run) > 0.5), NOTHING) for runs in self.runs)
            plan = [k for k in picks if k != NOTHING]
            if self.numbered.is_valid(plan) and self.numbered.peak(plan) <= self.budget_bytes:
                return Answer(plan, ending.finished, picks, bound)
        return Answer(None, finished=False)

    def relax(self, clock: Clock, backend: str, share: float) -> float | None:
        """The time of a relaxed MILP with this share of the budget, or None if it was not solved."""
        self._limit.upBound = share * self.budget_bytes / self._scale
        ending = backends.run(self.model, clock, backend)
        return self._fixed_time + ending.bound * self._unit if ending.finished and ending.has_solution else None

    def stored(self) -> dict[int, list[tuple[int, float]]]:
        """The solved S: for each value, the candidates that could touch it, and how much of it is held after each."""
        return {value: [(at, _value(term)) for at, term in terms] for value, terms in self._stored.items()}

    def write(self, path: str | None) -> None:
        """As an LP or MPS file. Its objective is in units of the mean step, without the steps that are fixed."""
        if path is not None:
            with tempfile.TemporaryDirectory() as folder:
                draft = Path(folder, "model")
                (self.model.writeMPS if path.lower().endswith(".mps") else self.model.writeLP)(str(draft))
                write_bytes(path, draft.read_bytes())


def _value(term: Term) -> float:
    return pulp.value(term) or 0.0


def _sum(terms: list[Term]) -> Term:
    return sum(terms) if all(isinstance(term, int | float) for term in terms) else pulp.lpSum(terms)
