"""MONeT (Shah et al. 2021): a sweep of recomputation before each backward op, jointly with every variant."""

from ..index import Plan
from ..plans import leanest, plain_plan, turn_of
from ..staged import lowest_peak, make_stages, solve_stages
from ..task import Outcome, Task, solver
from .gist import encoded_plan


def _floor(task: Task) -> Plan | None:
    return task.best([lowest_peak(task, task.index, base(task.index), leanest) for base in (plain_plan, encoded_plan)])


@solver("monet", _floor)
def monet(task: Task) -> Outcome:
    index = task.index
    plain = plain_plan(index)
    if not plain:
        return Outcome(plain)
    first_backward = index.choices[plain[turn_of(index, plain)]].op
    return solve_stages(task, index, make_stages(index, list(range(len(index.of_op))), first_backward))
