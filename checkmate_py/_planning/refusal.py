"""Adds to a refusal what the model and the user's options say about it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from .._core.budget import Budget, format_bytes
from .._core.errors import BudgetTooSmall, OpTooLarge
from .._core.problem import Problem, Step
from .._core.schedule import InputSpec, Schedule
from .._core.shortfall import Shortfall, describe_peak, result_bytes
from .._core.simulator import simulate
from .._rewrites import LOSS_HEAD
from .._solvers import Unsolved, unrestricted
from .captured import CapturedCall
from .options import Options

if TYPE_CHECKING:
    from .live import LiveCall

_NEARLY = 0.9  # where forward and backward need about the same, the refusal names the plainer cause
_ONLY_THE_LOSS = "return only the loss"

_is_read = ContextVar("is_read", default=True)


@contextlib.contextmanager
def unread_refusals() -> Iterator[None]:
    """For a caller that only asks whether a budget fits. No other options are tried for the advice."""
    token = _is_read.set(False)
    try:
        yield
    finally:
        _is_read.reset(token)


def traced_refusal(
    error: BudgetTooSmall, captured: CapturedCall, options: Options, total_bytes: int,
    plan: Callable[[CapturedCall, Options], Schedule],
) -> BudgetTooSmall:  # fmt: skip
    """`error` is the solver's, which knows of no reserve."""
    assert isinstance(error, Unsolved)
    shortfall = _of_call(error.shortfall, captured.arguments, captured.inputs)
    shortfall = shortfall.of_whole_budget(total_bytes, options.reserve_bytes)
    shortfall = replace(shortfall, for_outputs=_for_outputs(captured, options))

    def least_bytes(other: Options) -> int:
        inexact = replace(captured, exact=False, _graphs={}, _problems={}) if captured.exact else captured
        return plan(inexact, other).budget_bytes

    return _with_options(shortfall, options, captured.exact, least_bytes).refusal()


def live_refusal(
    call: "LiveCall", options: Options, floor: tuple[Problem, Sequence[Step]], total_bytes: int, status: str,
    smallest_bytes: int, least_bytes: Callable[[Options], int],
) -> BudgetTooSmall:  # fmt: skip
    """`floor` is backward alone, after a forward that has kept nothing."""
    step, peak_bytes = call.step, simulate(*floor).peak_bytes
    is_in_forward = step.forward_bytes >= peak_bytes * (_NEARLY if step.is_bound_by_python else 1 / _NEARLY)
    cause = step.describe_forward() if is_in_forward else describe_peak(*floor)
    if step.pinned_bytes > smallest_bytes / 4:
        cause += f". {format_bytes(step.pinned_bytes)} cannot be replayed, and must be kept: {step.describe_pinned()}"
    needed_bytes = math.floor((smallest_bytes - options.reserve_bytes) * (1 - options.settings.margin))
    shortfall = Shortfall(
        f"This step of {step.name} does not fit", status, total_bytes, smallest_bytes, needed_bytes, cause,
        *result_bytes(floor[0]), reserve_bytes=options.reserve_bytes,
        for_outputs="" if step.gradients.outside_loss_bytes else _ONLY_THE_LOSS,
    )  # fmt: skip
    return _with_options(_of_call(shortfall, call.weights, call.inputs), options, False, least_bytes).refusal()


def _of_call(shortfall: Shortfall, arguments: Sequence[Any], inputs: Sequence[InputSpec]) -> Shortfall:
    """The gradients of inputs shrink with the batch, so they do not count as the parameters'."""
    trained = sum(item.nbytes for item in arguments if isinstance(item, torch.nn.Parameter) and item.requires_grad)
    batch = next((spec.shape[0] for spec in inputs if spec.shape), None)
    return replace(shortfall, gradient_bytes=min(shortfall.gradient_bytes, trained), is_one_sample=batch == 1)


def _for_outputs(captured: CapturedCall, options: Options) -> str:
    """Logits that are no output can be computed in slices."""
    outputs = [ref.layout for ref in captured.graph.outputs if ref.layout.dtype.is_floating_point]
    if any(layout.numel == 1 for layout in outputs):
        logits = "" if options.drop_logits else " (drop_logits=True leaves out the `logits` beside a `loss`)"
        return _ONLY_THE_LOSS + logits
    slices = not captured.exact and options.settings.solver == "auto" and LOSS_HEAD not in options.settings.without
    return "return the loss in place of the outputs (if they are logits)" if slices else ""


def _with_options(
    shortfall: Shortfall, options: Options, is_exact: bool, least_bytes: Callable[[Options], int]
) -> Shortfall:
    """Other options are advised only after they have been tried."""
    shortfall = replace(shortfall, is_given_in_bytes=options.budget.kind == "bytes")
    settings, changes = unrestricted(options.settings)
    changes = ["leave out `exact`"] * is_exact + changes
    if changes and shortfall.results_fit and _is_read.get():
        with contextlib.suppress(OpTooLarge):
            least = least_bytes(replace(options, budget=Budget("min"), settings=settings, exact=False))
            return replace(shortfall, otherwise=(" and ".join(changes), least))
    return shortfall
