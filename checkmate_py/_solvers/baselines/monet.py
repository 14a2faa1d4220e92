"""MONeT (Shah et al. 2021): a sweep of recomputation before each backward op, jointly with every variant."""

from ..numbered import Plan
from ..plans import leanest, plain_plan, turn_of
from ..staged import lowest_peak, make_stages, solve_stages
from ..task import Outcome, Task, solver
from .gist import encoded_plan


def _floor(task: Task) -> Plan | None:
    bases = task.while_allowed((plain_plan, encoded_plan), plans=3)
    return task.best([lowest_peak(task, task.numbered, base(task.numbered), leanest) for base in bases])


@solver("monet", _floor)
def monet(task: Task) -> Outcome:
    numbered = task.numbered
    plain = plain_plan(numbered)
    if not plain:
        return Outcome(plain)
    first_backward = numbered.variants[plain[turn_of(numbered, plain)]].op
    return solve_stages(task, numbered, make_stages(numbered, list(range(len(numbered.of_op))), first_backward))
