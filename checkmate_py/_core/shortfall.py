"""Why a budget is too small, and what would help: the words of `BudgetTooSmall`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .budget import format_bytes, unit_hint
from .errors import BudgetTooSmall
from .names import NEW_GRADIENTS, OUTPUTS, Names, describe_op, joined
from .problem import Problem, Step
from .simulator import simulate

_NOTABLE = 0.2  # of the lowest peak: a part this large is worth shrinking
_LOWER = 0.95  # other options are named if they fit, or lower the smallest budget to this share


@dataclass(frozen=True)
class Shortfall:
    """The solver knows the first fields. Whoever knows the model and the user's options fills in the others.

    `budget_bytes` and `smallest_bytes` include the reserve and the margin, and `peak_bytes` does not.
    """

    verdict: str
    status: str
    budget_bytes: int
    smallest_bytes: int
    peak_bytes: int
    cause: str
    gradient_bytes: int
    output_bytes: int
    ran_out_of_time: bool = False
    is_own: bool = False  # the verdict is on the answer of the user's own solver
    is_autos: bool = False  # the smallest budget, as the solver gave no steps
    is_given_in_bytes: bool = False
    reserve_bytes: int = 0
    for_outputs: str = ""  # how the outputs could take less, if they can
    is_one_sample: bool = False
    otherwise: tuple[str, int] | None = None  # other options, and the smallest budget that was found with them

    @property
    def results_fit(self) -> bool:
        """If not, no option can help."""
        return self.gradient_bytes + self.output_bytes <= self._room_bytes

    def of_whole_budget(self, total_bytes: int, reserve_bytes: int) -> "Shortfall":
        """From a solver's, which knows of no reserve."""
        smallest_bytes = self.smallest_bytes + reserve_bytes
        return replace(self, budget_bytes=total_bytes, smallest_bytes=smallest_bytes, reserve_bytes=reserve_bytes)

    def refusal(self) -> BudgetTooSmall:
        error = BudgetTooSmall(str(self), self.smallest_bytes, self.status)
        error._shortfall = self
        return error

    @staticmethod
    def behind(error: BudgetTooSmall) -> "Shortfall | None":
        return error._shortfall

    def __str__(self) -> str:
        reserve = f", with the reserve of {format_bytes(self.reserve_bytes)}" if self.reserve_bytes else ""
        sentences = (
            f"{self.verdict} within {self.budget_bytes} bytes ({format_bytes(self.budget_bytes)}; status: "
            f"{self.status}).",
            self._unit_hint,
            f"The smallest budget found{' by the solver auto' * self.is_autos} is {_exactly(self.smallest_bytes)}"
            f"{reserve}. It is set {self.cause}.",
            *self._facts(),
            f"{joined(['Raise the budget', *self.other_ways()], ', or ')}.",
        )
        return " ".join(filter(None, sentences))

    @property
    def _room_bytes(self) -> int:
        return self.budget_bytes - self.reserve_bytes

    @property
    def _unit_hint(self) -> str:
        return unit_hint(self.budget_bytes, self.smallest_bytes) if self.is_given_in_bytes else ""

    def _is_notable(self, nbytes: int) -> bool:
        return nbytes > _NOTABLE * self.peak_bytes

    def _facts(self) -> list[str]:
        facts = []
        if self.gradient_bytes > self._room_bytes > 0 or self._is_notable(self.gradient_bytes):
            facts.append(
                f"The parameters' gradients alone take {format_bytes(self.gradient_bytes)}, at any batch size."
            )
        if self._is_notable(self.output_bytes):
            facts.append(f"The outputs keep {format_bytes(self.output_bytes)} in use until backward ends.")
        if self.otherwise and self.budget_bytes < self.otherwise[1] <= _LOWER * self.smallest_bytes:
            facts.append(f"If you {self.otherwise[0]}, the smallest budget is {_exactly(self.otherwise[1])}.")
        if self.ran_out_of_time:
            facts.append("The time limit ended the search, so a longer one may find a schedule.")
        return facts

    def other_ways(self) -> list[str]:
        """What would help, beside more memory."""
        ways, room = list[str](), self._room_bytes
        if self.otherwise and self.otherwise[1] <= self.budget_bytes:
            ways.append(f"{self.otherwise[0]} (it then fits)")
        if 0 <= (spare := self.budget_bytes - (self.smallest_bytes - self.reserve_bytes)) < self.reserve_bytes:
            ways.append(f"lower the reserve to {spare} bytes")
        if self.peak_bytes <= room < self.smallest_bytes - self.reserve_bytes:
            ways.append("lower the margin")
        if room <= 0 or self._unit_hint:
            return ways
        smaller = "use smaller inputs" if self.is_one_sample else "use a smaller batch"
        if self.gradient_bytes >= room:
            also = f" and {smaller}" if self.peak_bytes - self.gradient_bytes > room else ""
            return [*ways, f"train fewer parameters{also}"]
        if self.for_outputs and self._is_notable(self.output_bytes):
            ways.append(self.for_outputs)
        return [*ways, smaller, *(["train fewer parameters"] if self._is_notable(self.gradient_bytes) else [])]


def _exactly(nbytes: int) -> str:
    return f"{nbytes} bytes ({format_bytes(nbytes)})"


def describe_peak(problem: Problem, steps: Sequence[Step]) -> str:
    """Follows "It is set"."""
    replay = simulate(problem, steps)
    name, variant_name = steps[replay.peak_step]
    op = next(op for op in problem.ops if op.name == name)
    variant = next(variant for variant in op.variants if variant.name == variant_name)
    held = Names(problem).listed(value for value in replay.held_at_peak if value != variant.overwrites)
    return f"at {describe_op(op)}, which needs {format_bytes(variant.workspace)} of workspace while holding {held}"


def result_bytes(problem: Problem) -> tuple[int, int]:
    """Of the new gradients, and of the outputs with theirs."""
    names = Names(problem)
    return names.bytes_of(names.results_in(NEW_GRADIENTS)), names.bytes_of(names.results_in(OUTPUTS))
