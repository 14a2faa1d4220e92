"""Tells a model's own failure from one of ours."""

from .._core.errors import CheckmateError
from .._frontend.api import restore
from .._measure.trainee import Trainee
from .._torch.device import is_out_of_memory


def fault_of(trainee: Trainee) -> Exception | None:
    """What its step raises in eager. The model is no longer optimized afterwards."""
    restore(trainee.model)
    with trainee.undone():
        try:
            trainee.step()
        except Exception as error:  # the user's code can raise anything
            return None if is_out_of_memory(error) or isinstance(error, CheckmateError) else error
    return None


def reason_of(error: BaseException) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
