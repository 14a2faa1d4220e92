"""Live capture: the user's Python and PyTorch's autograd stay in charge, and only what is kept is ours.

`recorder` sees each ATen call of a forward, and `ledger` follows the storages. `values` can replay the calls.
`gradients` reads backward off autograd's graph, and `problem` puts both to the solvers, with the figures from `costs`.
`backward` serves the saved tensors by the solvers' answer.
"""

from .backward import Program
from .costs import Costs
from .forward import Forward, is_recording, record
from .problem import LiveStep, Room
from .scopes import Directory

__all__ = ["Costs", "Directory", "Forward", "LiveStep", "Program", "Room", "is_recording", "record"]
