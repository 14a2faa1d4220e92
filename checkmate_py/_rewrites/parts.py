"""What each op of a loss head does on one slice of rows, in terms of the graph's tensors."""

from dataclasses import dataclass, field
from typing import Any

from .._graph import Ref
from .row_slices import Role


@dataclass(frozen=True)
class Operand:
    ref: Ref
    role: Role
    fill: int = 0


@dataclass(frozen=True)
class Part:
    """A node's work on one slice."""

    function: Any
    args: tuple[Any, ...]
    result: Operand
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def operands(self) -> list[Operand]:
        return [arg for arg in self.args if isinstance(arg, Operand)]
