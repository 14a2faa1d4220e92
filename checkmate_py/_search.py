"""Makes a new schedule for a case: chooses among its forms, and has the solver work on each."""

from dataclasses import dataclass, replace

from ._budget import Budget, format_bytes, parse_budget, parse_size
from ._case import Case
from ._errors import BudgetTooSmall, CheckmateError, brief
from ._extract import build_problem
from ._forms import fast_forms, lean_form
from ._problem import Problem, Step
from ._rewrites import Form
from ._schedule import Schedule
from ._solution import Solution
from ._solvers import Settings, check_settings, could_fit, eager_cost, keep_variants, solve_with

_UNDOING_SHARE = 0.2  # of the time limit
_UNDOING_GAIN = 0.005  # less than this is not worth checking the scales at every step


@dataclass(frozen=True)
class Options:
    budget: Budget
    settings: Settings
    exact: bool = False
    reserve_bytes: int = 0
    drop_logits: bool = False

    @staticmethod
    def read(budget: object, exact: bool, reserve: object, drop_logits: bool, solver_options: dict) -> "Options":
        for name, flag in (("exact", exact), ("drop_logits", drop_logits)):
            if not isinstance(flag, bool):
                raise CheckmateError(f"`{name}` must be True or False, found {brief(flag)}.")
        settings = check_settings(solver_options)
        return Options(parse_budget(budget), settings, exact, parse_size(reserve, "the reserve"), drop_logits)


@dataclass(frozen=True)
class _Found:
    form: Form
    problem: Problem
    solution: Solution
    safe_steps: tuple[Step, ...] = ()


def new_schedule(case: Case, options: Options) -> Schedule:
    # Rewrites change the rounding, and the baselines are left as they were published.
    rewrites = not case.exact and options.settings.solver == "auto"
    lean = lean_form(case.graph, options.settings.without) if rewrites else {}
    forms = fast_forms(case.graph, options.settings.without) if rewrites and options.budget.kind != "min" else []
    case.problem((forms or [lean])[0])  # first, so that eager's calls are timed beside their variants
    eager = eager_cost(build_problem(case.graph, case.name))
    total, reserve = options.budget.in_bytes(eager.peak_bytes), options.reserve_bytes
    budget = options.budget if total is None else Budget("bytes", max(total - reserve, 1))
    try:
        found = _search(case, forms, lean, budget, options.settings)
    except BudgetTooSmall as error:
        if not reserve:
            raise
        smallest = error.smallest + reserve
        note = f"With the reserve of {format_bytes(reserve)}, the budget must be {smallest} bytes. Without it:"
        raise BudgetTooSmall(f"{note} {error}", smallest, error.status) from None
    return Schedule(
        found.problem, found.solution, case.graph.fingerprint, case.weights_digest, case.graph.device.type,
        case.inputs, options.exact, reserve, eager.peak_bytes, eager.time,
        {name: tuple(sites) for name, sites in found.form.items()}, found.safe_steps, options.drop_logits,
    )  # fmt: skip


def _search(case: Case, forms: list[Form], lean: Form, budget: Budget, settings: Settings) -> _Found:
    """The best of `forms` or, if none of them fits, `lean`."""
    forms = [form for form in forms if could_fit(case.problem(form), int(budget.amount))]
    if forms and eager_cost(case.problem(forms[0])).peak_bytes <= budget.amount:
        del forms[1:]
    found, refusal = [], None
    for form in forms:
        try:
            found.append(_solve(case, form, budget, replace(settings, time_limit=settings.time_limit / len(forms))))
        except BudgetTooSmall as error:
            refusal = error if form == lean else refusal
    if refusal and not found:
        raise refusal
    return min(found, key=lambda one: one.solution.time) if found else _solve(case, lean, budget, settings)


def _solve(case: Case, form: Form, budget: Budget, settings: Settings) -> _Found:
    """First without the variants that divide by a scale. That schedule is the way out when a scale is near zero."""
    whole = case.problem(form)
    undoing = {(node.name, call.name) for node in case.shaped(form).nodes for call in node.calls if call.undoes}
    problem = keep_variants(whole, lambda op: [v for v in op.variants if (op.name, v.name) not in undoing])
    if not undoing or settings.solver != "auto" or "output-activated" in settings.without:
        return _Found(form, problem, solve_with(problem, budget, settings))
    first, second = (
        replace(settings, time_limit=settings.time_limit * s) for s in (1 - _UNDOING_SHARE, _UNDOING_SHARE)
    )
    safe = solve_with(problem, budget, first)
    if len(safe.steps) > len(dict(safe.steps)):
        better = solve_with(whole, Budget("bytes", safe.budget_bytes), second, start=safe.steps)
        if undoing.isdisjoint(better.steps):
            return _Found(form, whole, better)
        if better.time < safe.time * (1 - _UNDOING_GAIN):
            return _Found(form, whole, better, safe.steps)
    return _Found(form, problem, safe)
