"""The errors that users see."""

from typing import Any


class CheckmateError(Exception):
    """A refusal. The message names the cause and the way out."""


class BudgetTooSmall(CheckmateError):
    """No schedule was found within the budget. `smallest` is a budget, in bytes, that works.

    `status` is "infeasible" if it is proved that nothing fits, and "not-found" otherwise.
    """

    def __init__(self, message: str, smallest: int, status: str) -> None:
        super().__init__(message)
        self.smallest, self.status = smallest, status
        self._shortfall: Any = None  # the facts behind the message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.smallest, self.status)


class CannotTrace(CheckmateError):
    """The model has no faithful trace, and can be captured live. `reason` is the cause alone, with the user's line.

    Unless it `is_certain`, there is a trace, which is just not known to be faithful.
    """

    def __init__(self, message: str, reason: str, is_certain: bool = True) -> None:
        super().__init__(message or f"Cannot trace the model: {reason}.")
        self.reason, self.is_certain = reason, is_certain

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.reason, self.is_certain)


class AutogradError(CheckmateError, RuntimeError):
    """Eager raises a RuntimeError for the same faults."""


class OpTooLarge(CheckmateError):
    """An op could not be measured, because it does not fit in the device's memory on its own."""


class InvalidSchedule(CheckmateError):
    """The steps break a rule of their problem."""


def brief(thing: object, limit: int = 60) -> str:
    """A user's value, quoted and cut to fit in a message."""
    try:
        text = repr(thing)
    except ValueError:  # an integer past Python's limit on digits
        return "a huge number"
    return text if len(text) <= limit else text[: limit - 3] + "..."
