"""An integer program that no valid schedule can beat, in any order and with any variants.

Take some required ops, the *cuts*, each of which cannot run before the one before it. Their first runs split any
schedule into phases. Whatever a phase reads was made in it or held across the cut before it, and what is held at a
cut fits in the budget beside that step. The program knows nothing of the order inside a phase.

Every schedule gives a solution that costs no more. Where an op's variants make nested sets of outputs, its runs in a
phase count as one: the first of those that make the most. Otherwise each variant that runs in the phase counts once.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from ..bounds import step_bytes
from ..numbered import NOTHING, NumberedProblem
from ..precedence import Precedence
from ..task import Clock
from . import backends
from .sparse import SparseProgram, Terms, negated, ones

_SAFETY = 1e-6  # of the bound and of the budget, against the back end's tolerances
_MOST_INTEGER = 30_000  # columns. Past it the LP is solved, which is tight where no one value weighs much
_TINY_SHARE = 5e-4  # the smallest values, up to this share of the budget together, are held for free

Runs = dict[int, int]
"""For each variant, the column that says whether it runs."""


@dataclass
class Phase:
    """As columns: the steps before a cut, the values that are held across it, and the cut's own step."""

    runs: Runs = field(default_factory=dict)
    held: dict[int, int] = field(default_factory=dict)
    cut: Runs = field(default_factory=dict)
    there: dict[int, Terms] = field(default_factory=dict)  # the ways in which each value is there at the start


class Relaxation:
    """The steps of the `crowded` ops must also fit beside what is held all through their phase.

    Building raises OutOfTime if `clock` runs out.
    """

    def __init__(
        self, numbered: NumberedProblem, precedence: Precedence, budget_bytes: int, cuts: Sequence[int],
        crowded: Collection[int], clock: Clock,
    ) -> None:  # fmt: skip
        self.numbered, self.program, self.phases = numbered, SparseProgram(), list[Phase]()
        self.unit = sum(variant.time for variant in numbered.variants) / len(numbered.variants) or 1.0
        self.tiny = _tiny_values(numbered, budget_bytes)
        self._precedence, self._budget_bytes, self._crowded, self._clock = precedence, budget_bytes, crowded, clock
        self._scale = max(budget_bytes, 1)  # bytes as coefficients cause false infeasibility
        self._choices = [self._worth_running(op) for op in range(len(numbered.of_op))]
        self._runs: list[list[int]] = [[] for _ in numbered.of_op]
        self._has_run: set[int] = set()
        self._turns: dict[int, tuple[int, int]] = {}  # the first and last phase that a required op can first run in
        self._certain: set[int] = set()  # the tiny values that have been made by now
        self._supply: dict[int, Terms] = defaultdict(list)  # the ways in which each value can be there
        for cut in [*cuts, None]:
            self._add_phase(cut)
        for op, runs in enumerate(self._runs):
            if numbered.once[op] and len(runs) > 1:
                self.program.require(ones(runs), most=1)
        self._keep_for_what_is_put_off()

    def solve(
        self, gap: float, known_time: float = math.inf, is_enough: Callable[[float], bool] = lambda bound: False
    ) -> backends.Ending:
        """The ending's bound is a time, and infinite if nothing fits. Solutions above `known_time` are not sought."""
        time_of = self.unit * (1 - _SAFETY)
        ending = backends.run_sparse(
            self.program, self._clock, gap, self.program.size <= _MOST_INTEGER, known_time / self.unit,
            lambda bound: is_enough(bound * time_of),
        )  # fmt: skip
        return replace(ending, bound=max(ending.bound * time_of, 0.0))

    def _worth_running(self, op: int) -> list[int]:
        """Where the op's memory is not counted, only the fastest of the variants that do the same."""
        self._clock.check()
        numbered = self.numbered
        fitting = [k for k in numbered.useful[op] if step_bytes(numbered, k) <= self._budget_bytes]
        if op in self._crowded:
            return fitting
        kept: list[int] = []
        for k in sorted(fitting, key=lambda k: numbered.variants[k].time):
            now = numbered.variants[k]
            if not any(
                other.outputs == now.outputs
                and other.overwrites in (NOTHING, now.overwrites)
                and set(other.inputs) <= set(now.inputs)
                for other in map(numbered.variants.__getitem__, kept)
            ):
                kept.append(k)
        return kept

    def _add_runs(self, op: int, variants: list[int], cut: int | None) -> Runs:
        possible = (k for k in variants if cut is None or not self._precedence.variant_waits(k, cut))
        runs = {k: self.program.binary(self.numbered.variants[k].time / self.unit) for k in possible}
        self._runs[op] += runs.values()
        if runs and op not in self._has_run and not self.numbered.optional[op]:
            self._turns[op] = self._turns.get(op, (len(self.phases) - 1,))[0], len(self.phases) - 1
        return runs

    def _add_phase(self, cut: int | None) -> None:
        numbered, phase = self.numbered, Phase(there={value: list(ways) for value, ways in self._supply.items()})
        self.phases.append(phase)
        of_op = {
            op: runs
            for op, choices in enumerate(self._choices)
            if op != cut and not (numbered.once[op] and op in self._has_run)
            if (runs := self._add_runs(op, choices, cut))
        }
        makers: dict[int, Runs] = defaultdict(dict)
        for runs in of_op.values():
            phase.runs.update(runs)
            for k, run in runs.items():
                for value in numbered.variants[k].outputs:
                    makers[value][k] = run
        groups = [(op, group) for op, runs in of_op.items() for group in self._exclusive(op, runs)]
        for op, group in groups:
            self._clock.check()
            self._read_what_is_there(op, group, makers)
        for value, runs in makers.items():
            self._supply[value] += ones(runs.values())
        self._hold(phase, cut)
        self._read_after_overwriting(of_op, groups, self._lose_what_is_overwritten(phase))
        self._fit_inside(phase, [group for op, group in groups if op in self._crowded], makers)
        self._finish_ops(cut)
        if cut is not None:
            self._add_cut(phase, cut)

    def _exclusive(self, op: int, runs: Runs) -> list[Runs]:
        """Groups of runs of which at most one counts."""
        outputs = sorted((set(self.numbered.variants[k].outputs) for k in runs), key=len)
        if not self.numbered.once[op] and not all(a <= b for a, b in pairwise(outputs)):
            return [{k: run} for k, run in runs.items()]
        if len(runs) > 1:
            self.program.require(ones(runs.values()), most=1)
        return [runs]

    def _readings(self, runs: Runs) -> dict[int, Terms]:
        readings: dict[int, Terms] = defaultdict(list)
        for k, run in runs.items():
            for value in self.numbered.variants[k].inputs:
                if value not in self._certain:
                    readings[value].append((run, 1.0))
        return readings

    def _read_what_is_there(self, op: int, group: Runs, makers: dict[int, Runs]) -> None:
        for value, reading in self._readings(group).items():
            ways = list(self._supply[value])
            for k, run in makers.get(value, {}).items():
                packed = self._packed_by(op, self.numbered.variants[k].op)
                if packed is not None:
                    ways += self._supply[packed]
                elif k not in group:
                    ways.append((run, 1.0))
            self.program.at_most(reading, ways)

    def _packed_by(self, packer: int, unpacker: int) -> int | None:
        """What `unpacker` needs and only `packer` makes. It can feed the packer only if that was held."""
        numbered = self.numbered
        if unpacker <= packer or len({numbered.variants[k].outputs for k in numbered.useful[packer]}) > 1:
            return None
        needed = set.intersection(*(set(numbered.variants[k].inputs) for k in numbered.useful[unpacker]))
        own = (v for v in sorted(needed - self.tiny) if numbered.producers[v] == numbered.useful[packer])
        return next(own, None)

    def _hold(self, phase: Phase, cut: int | None) -> None:
        """After the last phase the results are held."""
        for value in sorted(self.numbered.results if cut is None else self._supply):
            if value not in self.tiny and (cut is None or self._supply[value]):
                phase.held[value] = self.program.binary()
                self.program.at_most([(phase.held[value], 1.0)], self._supply[value])
            if cut is None and value not in self._certain:
                self.program.require(self._supply[value] if value in self.tiny else [(phase.held[value], 1.0)], least=1)

    def _lose_what_is_overwritten(self, phase: Phase) -> dict[int, Terms]:
        """Each overwriting uses up a copy, as does holding one. A further copy takes a run that is not yet counted.

        Gives the number of copies of each value that may be overwritten.
        """
        numbered, uses, further = self.numbered, defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
        for k, run in phase.runs.items():
            if numbered.variants[k].overwrites != NOTHING and numbered.variants[k].overwrites not in self.tiny:
                uses[numbered.variants[k].overwrites].append(run)
        prices: dict[tuple[int, tuple[int, ...]], float] = {}
        for variant in map(numbered.variants.__getitem__, phase.runs):
            if not numbered.once[variant.op] and (made := tuple(value for value in variant.outputs if value in uses)):
                prices[variant.overwrites, made] = min(variant.time, prices.get((variant.overwrites, made), math.inf))
        for (overwritten, made), price in prices.items():
            run = self.program.real(price / self.unit)
            for value in made:
                further[value].append(run)
            if overwritten in uses:
                uses[overwritten].append(run)
        copies = {value: self._supply[value] + ones(further[value]) for value in uses}
        for value, runs in uses.items():
            held = [phase.held[value]] if value in phase.held else []
            self.program.at_most(ones(runs + held), copies[value])
        return copies

    def _read_after_overwriting(
        self, of_op: dict[int, Runs], groups: list[tuple[int, Runs]], copies: dict[int, Terms]
    ) -> None:
        """An op cannot read the copy that was overwritten by the first run of an op that it waits for."""
        variants, writers = self.numbered.variants, defaultdict[int, list[tuple[int, int]]](list)
        for op, runs in of_op.items():
            if len({variants[k].outputs for k in runs}) == 1:  # so its first run in the phase is the one that counts
                for k in (k for k in runs if variants[k].overwrites in copies):
                    writers[variants[k].overwrites].append((op, runs[k]))
        for reader, group in groups:
            for value, reading in self._readings(group).items():
                before = [(op, run) for op, run in writers[value] if self._precedence.precedes(op, reader)]
                if before:
                    earlier = [run for op in dict(before) for run in self._runs[op][: -len(of_op[op])]]
                    self.program.at_most(reading + ones(run for _, run in before), copies[value] + ones(earlier))

    def _fit_inside(self, phase: Phase, groups: list[Runs], makers: dict[int, Runs]) -> None:
        """What is held after the phase and not made in it is there at each of its steps."""
        if not groups or len(self.phases) == 1:
            return
        program, through = self.program, dict(phase.held)
        for value in sorted(phase.held.keys() & makers.keys()):
            through[value] = program.real(most=1)
            program.at_most([(phase.held[value], 1.0)], ones([through[value], *makers[value].values()]))
        total = program.real()
        program.at_most(self._memory(through, {}), [(total, 1.0)])
        for group in groups:
            besides = {}
            for value, reading in self._readings(group).items():
                besides[value] = program.real(most=1)
                program.at_most(reading, ones([besides[value], *([through[value]] if value in through else [])]))
            self._fit([(total, 1.0), *self._memory(besides, group)])

    def _finish_ops(self, cut: int | None) -> None:
        """The ops that the cut waits for have run. After the last phase, all that are required have."""
        numbered = self.numbered
        for op, runs in enumerate(self._runs):
            is_due = not numbered.optional[op] if cut is None else self._precedence.precedes(op, cut)
            if is_due and op not in self._has_run:
                self.program.require(ones(runs), least=1)
                self._note_run(op)

    def _note_run(self, op: int) -> None:
        self._has_run.add(op)
        firsts = [k for k in self.numbered.useful[op] if not self._precedence.variant_waits(k, op)]
        if firsts:
            self._certain |= self.tiny.intersection(*(self.numbered.variants[k].outputs for k in firsts))

    def _add_cut(self, phase: Phase, cut: int) -> None:
        numbered = self.numbered
        phase.cut = self._add_runs(cut, numbered.useful[cut], cut)
        self.program.require(ones(phase.cut.values()), least=1, most=1)
        self._supply.update((value, [(held, 1.0)]) for value, held in phase.held.items())
        for value, reading in self._readings(phase.cut).items():
            self.program.at_most(reading, self._supply[value])
        self._fit(self._memory(phase.held, phase.cut))
        for k, run in phase.cut.items():
            variant = numbered.variants[k]
            for value in variant.outputs:
                self._supply[value].append((run, 1.0))
            if variant.overwrites in phase.held:
                self._supply[variant.overwrites] += negated([(run, 1.0)])
        self._note_run(cut)

    def _keep_for_what_is_put_off(self) -> None:
        """An op that is still to run needs its inputs held or made later. Whole numbers imply that, but fractions
        would spread an op over many phases, and hold only one such fraction of its inputs.
        """
        numbered = self.numbered
        made_later: dict[int, list[int]] = defaultdict(list)
        run_later: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for at, phase in reversed(list(enumerate(self.phases))[1:]):
            self._clock.check()
            for k, run in (phase.runs | phase.cut).items():
                run_later[numbered.variants[k].op].append((k, run))
                for value in numbered.variants[k].outputs:
                    made_later[value].append(run)
            for op in (op for op, (first, last) in self._turns.items() if first <= at < last):
                later = run_later[op]
                inputs = [set(numbered.variants[k].inputs) - self.tiny for k, _ in later]
                for value in sorted(set.union(*inputs) if numbered.once[op] else set.intersection(*inputs)):
                    ways = phase.there.get(value, []) + ones(made_later[value])
                    if numbered.once[op]:
                        reading = (run for k, run in later if value in numbered.variants[k].inputs)
                        self.program.at_most(ones(reading), ways)
                    else:
                        self.program.require(ways + ones(self._runs[op][: -len(later)]), least=1)

    def _memory(self, values: dict[int, int], runs: Runs) -> Terms:
        numbered = self.numbered
        terms = [(column, numbered.sizes[value]) for value, column in values.items()]
        terms += [(run, numbered.variants[k].extra_bytes) for k, run in runs.items()]
        return [(column, nbytes / self._scale) for column, nbytes in terms if nbytes]

    def _fit(self, memory: Terms) -> None:
        self.program.require(memory, most=self._budget_bytes / self._scale * (1 + _SAFETY))


def _tiny_values(numbered: NumberedProblem, budget_bytes: int) -> set[int]:
    values = sorted(range(len(numbered.sizes)), key=numbered.sizes.__getitem__)
    totals = accumulate(numbered.sizes[value] for value in values)
    return {value for value, total in zip(values, totals, strict=True) if total <= _TINY_SHARE * budget_bytes}
