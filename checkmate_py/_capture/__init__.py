"""From a module to a Graph.

`dynamo` turns Python into torch calls and guards them, `tracer` records the ATen ops of their forward and
backward, `trace` fills in sizes, and `lower`, with `effects`, makes the graph. `trust` says
whether the trace can be believed.
"""

from .dynamo import Capture, check_traceable, is_capturing
from .foresight import Foresight
from .lower import lower
from .state import guard_state, note_state
from .trace import Trace
from .trust import Doubt

__all__ = [
    "Capture",
    "Doubt",
    "Foresight",
    "Trace",
    "check_traceable",
    "guard_state",
    "is_capturing",
    "lower",
    "note_state",
]
