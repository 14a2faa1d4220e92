"""Decides whether a trace does what the model's Python does.

Dynamo runs Python code faithfully, and imitates all else. So a trace is trusted only if every call in it goes to more
Python code, to PyTorch, or to a pure part of the standard library. The few parts of PyTorch that a trace gets wrong are
named here too.
"""

import collections
import contextlib
import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from .._torch import private, private_dynamo
from .._torch.private_dynamo import Interpreted
from .numpy_use import unsafe_uses
from .places import Frames, frames_in, is_users, place
from .purity import PURE_PACKAGES, catches_errors, is_pure, package_of, stores_attributes
from .trace import Trace

# They ask whether they are being traced, and compute the same either way.
_TRACING_AWARE = {"accelerate", "checkmate_py", "diffusers", "einops", "kernels", "peft", "timm", "torch",
                  "torchvision", "transformers"}  # fmt: skip
_TRACING_QUESTIONS = {"is_compiling", "is_dynamo_compiling"}
_IMITATED = sys.stdlib_module_names - PURE_PACKAGES - {"logging"}
_CACHED = type(functools.cache(id))
_HOOKS = {"register_hook", "register_post_accumulate_grad_hook"}
_REBINDING = {"set_", "shallow_copy_data_"}
_FAITHFUL_DRAWS = {"random", "randint", "randrange", "uniform"}  # Dynamo draws these again for each call
# Switches whose whole effect is on which ops get recorded.
_SWITCHES = re.compile(
    "grad_enabled|autocast|inference_mode|sdpa|nesting|saved_tensors_hooks|functorch|decompositions|dual_level"
    "|_log_api_usage|synchronize|_assert|_check"
)


@dataclass(frozen=True)
class Doubt:
    """Why a traced step may differ from eager's. If it `is_certain`, it does."""

    reason: str
    is_certain: bool = False


class Inspector:
    """Tells `on_doubt` of each. `modules` are those that the traces have called."""

    def __init__(self, on_doubt: Callable[[Doubt], None]) -> None:
        self._on_doubt = on_doubt
        self.modules = weakref.WeakValueDictionary[int, nn.Module]()
        self._forwards: dict[type[nn.Module], Any] = {}
        self._patches = 0

    def patches(self) -> int:
        """How often a module's class has had its `forward` replaced. Dynamo does not watch PyTorch's own classes."""
        if any(kind.forward is not forward for kind, forward in self._forwards.items()):
            self._forwards, self._patches = {kind: kind.forward for kind in self._forwards}, self._patches + 1
        return self._patches

    def _doubt(self, what: str, frames: Frames | None = None, is_certain: bool = False) -> None:
        frames = private_dynamo.frames_now() if frames is None else frames
        self._on_doubt(Doubt(f"{what}{place(frames)}", is_certain))

    @contextlib.contextmanager
    def around(self, call: Interpreted) -> Iterator[None]:
        callee = call.callee
        if isinstance(callee, nn.Module):
            self.modules[id(callee)] = callee
            self._forwards.setdefault(type(callee), type(callee).forward)
        elif callee is not None:
            self._check_call(call)
        is_cached = isinstance(callee, _CACHED) and not _is_aware(callee.__wrapped__.__module__)
        is_tried = not _is_aware(call.caller) and catches_errors(call.code)
        before = private_dynamo.node_count() if is_cached or is_tried else 0
        yield
        has_ops = (is_cached or is_tried) and private_dynamo.node_count() > before
        if is_cached and (has_ops or not is_pure(callee.__wrapped__)):
            self._doubt(f"it calls {callee.__name__}, whose cache a trace goes around")
        elif is_tried and has_ops:
            self._doubt("it runs ops in a function with an `except`, which a trace would never reach")

    def _check_call(self, call: Interpreted) -> None:
        callee, is_aware = call.callee, _is_aware(call.caller)
        name = call.method or str(getattr(callee, "__name__", type(callee).__name__))
        if call.method == "apply" and issubclass(callee, torch.autograd.Function):
            if not _is_self_contained(callee, call):
                self._doubt(_reads_state(callee))
            return
        if call.method:
            callee = next((kind for kind in callee.__mro__ if name in vars(kind)), callee)
        package = package_of(callee)
        if package == "torch" and name in _HOOKS:
            self._doubt("it puts a hook on a tensor", is_certain=call.is_on_leaf())
        elif not is_aware and (name in _TRACING_QUESTIONS or private_dynamo.is_assumed_constant(callee)):
            self._doubt(f"it calls {name}, which answers a trace otherwise than eager")
        elif package == "random":
            self._doubt(f"it calls {name} of Python's generator", is_certain=name not in _FAITHFUL_DRAWS)
        elif package == "numpy" and "numpy.random" in _home_of(callee):
            self._doubt(f"it calls NumPy's {name}, for which a trace uses torch's generator", is_certain=True)
        elif not is_aware and (package in _IMITATED or callee is collections.deque or callee is contextlib.suppress):
            self._doubt(f"it calls {package}.{name}, which a trace only imitates")

    def check_graph(self, module: fx.GraphModule) -> None:
        """Call this from Dynamo's compiler."""
        for graph in (inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule)):
            for node in (node for node in graph.nodes if node.op.startswith("call")):
                self._check_node(node)
            for node in unsafe_uses(graph):
                self._doubt(
                    "it computes with NumPy's arrays or numbers, which a trace turns into tensors", _frames(node)
                )
        if private_dynamo.has_met_generator():
            self._doubt("it uses Python's generator", [])

    def _check_node(self, node: fx.Node) -> None:
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        example: Any = node.meta.get("example_value")
        frames = _frames(node)
        if name in _REBINDING:
            self._doubt("it assigns to a tensor's `.data`, or calls `set_`", frames, is_certain=True)
        elif private_dynamo.is_data_of_tensor(node) and private.version(node.meta["example_value"]):
            self._doubt("it writes to a tensor through `.data`", frames)
        elif name == "_assert_async" and is_users(frames):
            self._doubt("it has an `assert` on a tensor, whose error a trace would change", frames)
        elif node.target is getattr and node.args[1] in ("is_leaf", "retains_grad") and is_users(frames):
            self._doubt(f"it reads a tensor's `{node.args[1]}`, which a trace takes to stay as it is", frames)
        elif node.op != "call_function":
            return
        elif (package := package_of(node.target)) not in PURE_PACKAGES | _TRACING_AWARE | {"numpy"}:
            self._doubt(f"it calls {package}.{name}, whose Python would run only once", frames)
        elif package == "torch" and example is None and not (node.all_input_nodes or _SWITCHES.search(name)):
            self._doubt(f"it calls {name}, which would take effect only once", frames)

    def check_backward(self, trace: Trace) -> None:
        """Dynamo does not see the autograd code of a custom op, which has run once, to be recorded."""
        for part in (part for function in trace.functions for part in private_dynamo.autograd_code_of(function)):
            if not is_pure(part):
                code = getattr(inspect.unwrap(part), "__code__", None)
                self._doubt(_reads_state(part), [(code.co_filename, str(code.co_firstlineno))] if code else [])
        if trace.has_separate_losses:
            self._doubt("it returns losses that share no op, and so may each get a backward of their own", [])


def _frames(node: fx.Node) -> Frames:
    return frames_in(node.meta.get("stack_trace") or "")


def _home_of(function: Any) -> str:
    return f"{getattr(function, '__module__', '')} {type(getattr(function, '__self__', None))}"


def _is_self_contained(function: Any, call: Interpreted) -> bool:
    """Whether a custom Function's backward can read only what its forward was given, as it was then."""
    forwards = function.forward, function.setup_context
    keeps_buffer = call.takes_buffer() and any(map(stores_attributes, forwards))
    return call.has_plain_arguments() and all(map(is_pure, (*forwards, function.backward))) and not keeps_buffer


def _is_aware(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _TRACING_AWARE or package in sys.stdlib_module_names


def _reads_state(function: Any) -> str:
    name = getattr(function, "__name__", function)
    return f"{name} may read Python state in backward, which a trace holds as it was in forward"
