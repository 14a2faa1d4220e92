"""Where the memory of a whole training run goes."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from .budget import format_bytes
from .fields import Fields
from .names import joined


@dataclass(frozen=True)
class Total:
    """All beside the pass, within a limit of `memory_bytes`. The optimizer's temporaries are not there during a pass.

    `other_bytes` is whatever else the process holds on the device.
    """

    memory_bytes: int
    parameter_bytes: int
    buffer_bytes: int
    input_bytes: int
    gradient_bytes: int
    state_bytes: int
    temporary_bytes: int
    other_bytes: int
    margin_bytes: int
    optimizer: str

    @property
    def standing_bytes(self) -> int:
        """What is there at all times."""
        return self.parameter_bytes + self.buffer_bytes + self.input_bytes + self.state_bytes + self.other_bytes

    def __str__(self) -> str:
        parts = {
            "parameters": self.parameter_bytes,
            "buffers": self.buffer_bytes,
            "inputs": self.input_bytes,
            "gradients": self.gradient_bytes,
            f"optimizer state ({self.optimizer})": self.state_bytes,
            "the optimizer's step": self.temporary_bytes,
            "other tensors": self.other_bytes,
            "margin": self.margin_bytes,
        }
        return joined([f"{name} {format_bytes(nbytes)}" for name, nbytes in parts.items() if nbytes], ", ")


def total_to_data(total: Total) -> dict[str, Any]:
    return {name.removesuffix("_bytes"): figure for name, figure in asdict(total).items()}


def total_from_data(data: Any) -> Total:
    given = Fields(data, "'total'")
    sizes = {f.name: given.count(f.name.removesuffix("_bytes")) for f in fields(Total) if f.name.endswith("_bytes")}
    return Total(**sizes, optimizer=given.text("optimizer"))
