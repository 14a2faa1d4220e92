"""Eager's schedule."""

from . import seeds
from .task import Outcome, Task, solver


@solver("keep-all")
def keep_all(task: Task) -> Outcome:
    plan = seeds.keep_all(task.index)
    return Outcome(plan if task.fits(plan) else None)
