"""Runs a schedule: `codegen` writes its steps as Python, and `autograd` puts that under `loss.backward()`."""

from .autograd import run_step
from .program import Program

__all__ = ["Program", "run_step"]
