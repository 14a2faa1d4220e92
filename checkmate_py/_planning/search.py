"""Makes a new schedule for a captured call: chooses sets of rewrites, and has the solver work on each."""

import contextlib
import logging
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import combinations

from .._core.budget import Budget
from .._core.errors import BudgetTooSmall
from .._core.garbage import only_young_collections
from .._core.origin import Origin
from .._core.problem import Problem, Step
from .._core.schedule import Schedule
from .._core.solution import Solution
from .._graph import Graph
from .._measure.profile import CannotMeasure
from .._rewrites import FOLD, FUSE, LAYOUT, LOSS_HEAD, ROW_SLICES, Rewrites, rewrite
from .._solvers import Settings, could_fit, eager_cost, keep_variants, one_time_limit, solve_with
from .._torch.device import hardware
from .captured import CapturedCall
from .fusion_sites import fusion_sites
from .options import Options as Options  # models that version 1 saved name it here
from .refusal import traced_refusal
from .rewrite_sites import fast_rewrites, lean_rewrites
from .room import eager_problem, given_bytes, largest_op_bytes, limited_room, spare_bytes, unsliced_bytes

log = logging.getLogger("checkmate_py")

_HEAVY_SHARE = 1 / 8
_WIDE_SHARE = 1 / 3  # of the budget. An MLP whose wide values hold less is not tried in slices
_FUSED_FAVOUR, _FUSED_FAVOUR_S = 0.02, 1e-3  # a schedule without fused kernels must win by more than noise
_HURRIED_S = 0.01
_LEAN_SLACK = 0.03  # of a step. A tight budget wins that back, so without a time limit no second set is solved for it
_PLAIN_SHARE, _PLAIN_GAP = 0.1, 0.02
_TIGHT = Budget("share", 0.2)
_UNDOING_SHARE = 0.2  # of the time limit
_SAFE_GAP = 0.06  # will do for steps that run only while a scale is near zero
_UNDOING_GAIN = 0.005  # less than this is not worth checking the scales at every step


@dataclass(frozen=True)
class Eager:
    """Eager's predicted cost. `memory` has the time and the bytes of each step."""

    peak_bytes: int
    time_s: float
    forward_s: float
    memory: tuple[tuple[float, int], ...]

    @staticmethod
    def of(captured: CapturedCall) -> "Eager":
        return Eager.of_problem(captured.eager_problem)

    @staticmethod
    def of_problem(problem: Problem) -> "Eager":
        replay = eager_cost(problem)
        forward_s = sum(op.variants[0].time for op in problem.ops if op.kind == "forward")
        return Eager(
            replay.peak_bytes, replay.time, forward_s, tuple(zip(replay.times, replay.memory_bytes, strict=True))
        )


@dataclass(frozen=True)
class Found:
    rewrites: Rewrites
    problem: Problem
    solution: Solution
    safe_steps: tuple[Step, ...] = ()

    def as_schedule(self, captured: CapturedCall, eager: Eager, options: Options) -> Schedule:
        origin = origin_of(captured, eager, options, self.rewrites)
        return Schedule.of(self.problem, self.solution, origin, safe_steps=self.safe_steps)


def origin_of(captured: CapturedCall, eager: Eager, options: Options, rewrites: Rewrites) -> Origin:
    return Origin(
        captured.graph.fingerprint, captured.weights_digest, captured.graph.device.type, captured.inputs, options.exact,
        options.reserve_bytes, eager.peak_bytes, eager.time_s, {name: tuple(sites) for name, sites in rewrites.items()},
        options.drop_logits, options.arena, eager.memory,
    )  # fmt: skip


def new_schedule(captured: CapturedCall, options: Options) -> Schedule:
    """All the solves that this takes share one time limit. A user who has set none gets no search if eager fits."""
    waits = options.settings.is_patient
    options = replace(options, settings=replace(options.settings, settles_for_eager=not waits, wants_bound=waits))
    names = (LAYOUT, LOSS_HEAD, ROW_SLICES, FOLD) if _takes_rewrites(captured, options) else ()
    with one_time_limit(options.settings), only_young_collections():
        return _without_failures(captured, options, names)


def tight_problem(captured: CapturedCall, options: Options) -> tuple[Problem, Eager]:
    """The problem that a tight budget would be solved on."""
    options, without = replace(options, budget=_TIGHT), options.settings.without
    lean = _lean_rewrites(captured, options, without)
    with contextlib.suppress(CannotMeasure), limited_room(captured, lean, _TIGHT), only_young_collections():
        rewrites = [lean, *_fast_sets(captured, options, without, lean)][-1]
        problem = safe_problem(captured, rewrites, spare_bytes(captured, _TIGHT, 0))
        return problem, Eager.of_problem(eager_problem(captured, rewrites, problem))
    return safe_problem(captured, {}), Eager.of(captured)


def _without_failures(captured: CapturedCall, options: Options, names: tuple[str, ...]) -> Schedule:
    """If an op raises, the fewest rewrites are left out with which none does."""
    failures: list[CannotMeasure] = []
    for left_out in (each for count in range(len(names) + 1) for each in combinations(names, count)):
        without = (*options.settings.without, *left_out)
        lean = _lean_rewrites(captured, options, without)
        try:
            with limited_room(captured, lean, options.budget):
                schedule = _schedule(captured, options, _fast_sets(captured, options, without, lean), lean)
        except CannotMeasure as failure:
            failures.append(failure)
            continue
        for name in left_out:
            log.warning("The rewrite %s is left out: %s.", name, failures[0].reason)
        return schedule
    raise failures[-1]


def _schedule(captured: CapturedCall, options: Options, fast_sets: list[Rewrites], lean: Rewrites) -> Schedule:
    spare = spare_bytes(captured, options.budget, options.reserve_bytes)
    # This comes before eager's problem, so that eager's variants are timed beside the others.
    rewrites = fast_sets[0] if fast_sets else lean
    first = captured.problem(rewrites, spare if fast_sets else 0)
    eager, reserve = Eager.of_problem(eager_problem(captured, rewrites, first)), options.reserve_bytes
    low = options.budget.kind == "low"
    total = _low_bytes(captured.problem(lean), options.settings) if low else options.budget.in_bytes(eager.peak_bytes)
    budget = options.budget if total is None else Budget("bytes", max(total - reserve, 1))
    found = _search(captured, fast_sets, lean, budget, options.settings, spare)
    for fused in _fused(captured, options, lean, is_tight=True) if budget.kind == "min" else ():
        found = min(_search(captured, [], fused, budget, options.settings), found, key=_needed_bytes)
    for fewer in (
        {name: lean[name] for name in names} for count in range(len(lean)) for names in combinations(lean, count)
    ):
        fits = isinstance(found, Found) and budget.kind == "bytes"
        if not fits and _may_need_less(captured, fewer, _needed_bytes(found), eager):
            found = min(found, _search(captured, [], fewer, budget, options.settings), key=_needed_bytes)
    if isinstance(found, BudgetTooSmall):
        raise traced_refusal(found, captured, options, total or 0, new_schedule) from None
    if options.fuses and FUSE not in found.rewrites:
        log.warning("No kernels of %s are fused: that measures no faster, or does not fit the budget.", captured.name)
    return found.as_schedule(captured, eager, options)


def _needed_bytes(found: Found | BudgetTooSmall) -> int:
    return found.solution.budget_bytes if isinstance(found, Found) else found.smallest


def _may_need_less(captured: CapturedCall, fewer: Rewrites, needed_bytes: int, eager: Eager) -> bool:
    """The lean rewrites save activations, but hold a few copies of one weight or of its gradient."""
    heaviest = max((gradient.ref.value.nbytes for gradient in captured.graph.gradients), default=0)
    if needed_bytes <= eager.peak_bytes and heaviest < _HEAVY_SHARE * needed_bytes:
        return False
    return largest_op_bytes(captured.rewritten(fewer)) < min(needed_bytes, captured.profiler.room_bytes)


def _takes_rewrites(captured: CapturedCall, options: Options) -> bool:
    """Rewrites change the rounding, and the baselines stay as they were published."""
    return not captured.exact and options.settings.solver == "auto"


def _base(captured: CapturedCall, without: Collection[str]) -> tuple[Graph, Rewrites]:
    folded = None if FOLD in without else captured.folded
    return (folded, {FOLD: ["all"]}) if folded else (captured.graph, {})


def _lean_rewrites(captured: CapturedCall, options: Options, without: Collection[str]) -> Rewrites:
    graph, base = _base(captured, without)
    return {**base, **lean_rewrites(graph, without)} if _takes_rewrites(captured, options) else {}


def _fast_sets(captured: CapturedCall, options: Options, without: Collection[str], lean: Rewrites) -> list[Rewrites]:
    if options.settings.solver != "auto" or options.budget.kind == "min":
        return []
    if captured.exact:
        return [{}]
    graph, base = _base(captured, without)
    is_tight = spare_bytes(captured, options.budget, options.reserve_bytes) < math.inf
    is_hurried = LOSS_HEAD in lean and is_tight and not options.settings.is_patient
    slack_s = _LEAN_SLACK * eager_cost(captured.eager_problem).time if is_hurried else 0
    with captured.profiler.measuring():
        fast = fast_rewrites(graph, captured.profiler, without, lean.get(LOSS_HEAD, ()), slack_s)
    wide_bytes = unsliced_bytes(captured.rewritten(lean), ROW_SLICES) if ROW_SLICES in lean and is_tight else 0
    if wide_bytes > _WIDE_SHARE * given_bytes(captured, options.budget):
        fast = [fast[-1], {**fast[-1], ROW_SLICES: lean[ROW_SLICES]}]
    room_bytes, sets = captured.profiler.room_bytes, [{**base, **rewrites} for rewrites in fast]
    sets = [each for each in sets if room_bytes == math.inf or largest_op_bytes(captured.rewritten(each)) <= room_bytes]
    return [*(fused for each in sets for fused in _fused(captured, options, each, is_tight)), *sets]


def _fused(captured: CapturedCall, options: Options, rewrites: Rewrites, is_tight: bool) -> list[Rewrites]:
    """The rewrites with fused kernels added, if those are asked for and any pays."""
    if not options.fuses:
        return []
    graph = rewrite((FOLD in rewrites and captured.folded) or captured.graph, rewrites)
    with captured.profiler.measuring():
        sites = fusion_sites(graph, captured.profiler, options.settings.without, is_tight)
    return [{**rewrites, FUSE: sites}] if sites else []


def _low_bytes(problem: Problem, settings: Settings) -> int:
    """Halfway between the least memory with eager's convolutions and the least with any: the last bytes cost most."""
    hurried = settings if settings.function else replace(settings, time_limit=_HURRIED_S, work=None)
    both = hurried, replace(hurried, without=(*settings.without, "convolution"))
    return -(-sum(solve_with(problem, Budget("min"), each).budget_bytes for each in both) // 2)


def safe_problem(captured: CapturedCall, rewrites: Rewrites, spare: float = 0) -> Problem:
    """Without the variants that divide by a norm's scale."""
    undoing = {
        (node.name, variant.name)
        for node in captured.rewritten(rewrites).nodes
        for variant in node.variants
        if variant.undoes
    }
    return keep_variants(
        captured.problem(rewrites, spare), lambda op: [v for v in op.variants if (op.name, v.name) not in undoing]
    )


def _search(
    captured: CapturedCall, fast_sets: list[Rewrites], lean: Rewrites, budget: Budget, settings: Settings,
    spare: float = 0,
) -> Found | BudgetTooSmall:  # fmt: skip
    """The best of `fast_sets` or, if none of them fits, `lean` with all its variants."""
    fast_sets = [each for each in fast_sets if could_fit(captured.problem(each, spare), int(budget.amount))]
    if fast_sets and eager_cost(captured.problem(fast_sets[0], spare)).peak_bytes <= budget.amount:
        del fast_sets[1:]
    found, refusal = list[Found](), None
    for rewrites in fast_sets:
        if any(_counted_s(one) <= _least_s(captured.problem(rewrites, spare)) for one in found):
            continue
        try:
            found.append(_solve(captured, rewrites, budget, _share(settings, 1 / len(fast_sets)), spare))
        except BudgetTooSmall as error:
            is_last_resort = rewrites == lean and captured.problem(lean, spare) == captured.problem(lean)
            refusal = error if is_last_resort else refusal
    if found:
        return min(found, key=_counted_s)
    try:
        return refusal or _solve(captured, lean, budget, settings)
    except BudgetTooSmall as error:
        return error


def _counted_s(found: Found) -> float:
    time_s = found.solution.time
    return time_s * (1 - _FUSED_FAVOUR) - _FUSED_FAVOUR_S if FUSE in found.rewrites else time_s


def _least_s(problem: Problem) -> float:
    return sum(min(variant.time for variant in op.variants) for op in problem.ops if not op.optional)


def _share(settings: Settings, share: float) -> Settings:
    return replace(settings, time_limit=settings.time_limit * share)


def _solve(captured: CapturedCall, rewrites: Rewrites, budget: Budget, settings: Settings, spare: float = 0) -> Found:
    """First without the variants that divide by a scale. That schedule is the way out when a scale is near zero.

    On a GPU it is the only one, because the host would have to wait for a look at the scales.
    """
    whole, problem = captured.problem(rewrites, spare), safe_problem(captured, rewrites, spare)
    if FOLD in rewrites and (plain := _without_recomputation(problem, budget, settings)):
        return Found(rewrites, problem, plain)
    on_gpu = hardware(captured.graph.device).is_asynchronous
    if on_gpu or whole == problem or settings.solver != "auto" or "output-activated" in settings.without:
        return Found(rewrites, problem, solve_with(problem, budget, settings))
    share = _UNDOING_SHARE if settings.is_patient else 1 - _UNDOING_SHARE
    safe = solve_with(problem, budget, replace(_share(settings, 1 - share), good_gap=_SAFE_GAP))
    budget, rest = Budget("bytes", safe.budget_bytes), _share(settings, share)
    if _may_pay_to_undo(captured.rewritten(rewrites), problem, safe, settings):
        better = solve_with(whole, budget, rest, safe.steps)
        if {(op.name, v.name) for op in problem.ops for v in op.variants}.issuperset(better.steps):
            return Found(rewrites, whole, better)
        if better.time < safe.time * (1 - _UNDOING_GAIN):
            return Found(rewrites, whole, better, safe.steps)
    elif not settings.is_patient and safe.gap > settings.good_gap and eager_cost(problem).peak_bytes > budget.amount:
        safe = solve_with(problem, budget, rest, safe.steps)
    return Found(rewrites, problem, safe)


def _may_pay_to_undo(graph: Graph, problem: Problem, safe: Solution, settings: Settings) -> bool:
    """Without a time limit, the norms' inputs must be worth enough, at what `safe` pays for each byte that it saves."""
    repeats = len(safe.steps) > len(dict(safe.steps))
    if settings.is_patient or not repeats:
        return repeats
    unread = {
        value
        for node in graph.nodes
        for variant in node.variants
        if variant.undoes
        for value in set(node.variants[0].inputs) - set(variant.inputs)
    }
    saved_bytes = max(eager_cost(problem).peak_bytes - safe.peak_bytes, 1)
    return (
        sum(value.nbytes for value in unread) / saved_bytes * (safe.time - _least_s(problem))
        > _UNDOING_GAIN * safe.time
    )


def _without_recomputation(problem: Problem, budget: Budget, settings: Settings) -> Solution | None:
    """Folding often makes room enough. It is taken if no schedule could be faster by more than timing noise."""
    if budget.kind != "bytes" or "recompute" in settings.without:
        return None
    quick = replace(_share(settings, _PLAIN_SHARE), without=(*settings.without, "recompute"))
    with contextlib.suppress(BudgetTooSmall):
        solution = solve_with(problem, budget, quick)
        return solution if solution.gap <= _PLAIN_GAP else None
    return None
