"""Eager's schedule."""

from .. import plans
from ..task import Outcome, Task, solver


@solver("keep-all", direct=True)
def keep_all(task: Task) -> Outcome:
    return Outcome(plans.keep_all(task.numbered), exhausted=True)
