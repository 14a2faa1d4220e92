"""Runs a schedule: `codegen` writes its steps as Python, and `autograd` puts that under `loss.backward()`."""

from .arena import Arena
from .autograd import run_step
from .program import Program
from .rerun import Rerun

__all__ = ["Arena", "Program", "Rerun", "run_step"]
