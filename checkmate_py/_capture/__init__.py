"""From a module to a Graph.

`dynamo` turns Python into torch calls and guards them, `tracer` records the ATen ops of their forward and
backward, `trace` fills in sizes, and `lower`, with `effects`, makes the graph.
"""

from .dynamo import Capture, check_traceable, is_capturing
from .lower import lower
from .trace import Trace

__all__ = ["Capture", "Trace", "check_traceable", "is_capturing", "lower"]
