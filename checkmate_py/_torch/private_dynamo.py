"""A look at what Dynamo does while it interprets a model's Python. All of it is private to PyTorch."""

import contextlib
import inspect
import random
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, TypeVar

import torch
from torch._dynamo import eval_frame, pgo, symbolic_convert, variables
from torch._dynamo.variables import builder

F = TypeVar("F", bound=Callable[..., Any])

OPS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.library.CustomOpDef)

_Interpreter: Any = symbolic_convert.InstructionTranslatorBase
_thread = threading.local()
_installing = threading.Lock()


@dataclass(frozen=True)
class Interpreted:
    """One call in the model's Python.

    `callee` is the function, class or object that is called, and None if it was made during the trace. For a method
    that Dynamo imitates, it is the object's class, and `method` the name. `caller` is the calling module's name,
    and `code` the calling function's.
    """

    callee: Any
    method: str
    caller: str
    code: CodeType
    _arguments: list[Any]

    def has_plain_arguments(self) -> bool:
        """Tensors, and constants that cannot change."""
        return all(map(_is_plain, self._arguments))

    def takes_buffer(self) -> bool:
        """A tensor from outside the trace that needs no gradient."""
        tensors = (v for v in (each.realize() for each in self._arguments) if isinstance(v, variables.TensorVariable))
        return any(tensor.source is not None and not tensor.requires_grad for tensor in tensors)

    def is_on_leaf(self) -> bool:
        return self._arguments[0].source is not None


def _is_plain(variable: Any) -> bool:
    variable = variable.realize()
    if isinstance(variable, variables.TupleVariable):
        return all(map(_is_plain, variable.items))
    return isinstance(
        variable, variables.TensorVariable | variables.ConstantVariable | variables.tensor.SymNodeVariable
    )


Listener = Callable[[Interpreted], contextlib.AbstractContextManager[None]]


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """The context that `listener` returns is put around each call that Dynamo interprets on this thread."""
    if not hasattr(_Interpreter.call_function, "is_ours"):
        _install()
    earlier, _thread.listener = getattr(_thread, "listener", None), listener
    try:
        yield
    finally:
        _thread.listener = earlier


def _install() -> None:
    def call_function(interpreter: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if (listener := getattr(_thread, "listener", None)) is None:
            return original(interpreter, function, args, kwargs)
        caller = str(interpreter.f_globals.get("__name__"))
        callee, method, own = _callee(function.realize())
        with listener(Interpreted(callee, method, caller, interpreter.f_code, [*own, *args, *kwargs.values()])):
            return original(interpreter, function, args, kwargs)

    with _installing:
        original = _Interpreter.call_function
        if not hasattr(original, "is_ours"):
            call_function.is_ours = True  # type: ignore[attr-defined]
            _Interpreter.call_function = call_function


def foresee_changes(changing_dims: Callable[[str, torch.Tensor], set[int]]) -> None:
    """Has Dynamo take these dimensions of an input, given with its name, as if it had seen them change.

    `maybe_mark_dynamic` would leave a mark on the user's tensor, and a guard for it.
    """

    def record(interpreter: Any, name: str, tensor: torch.Tensor) -> Any:
        if dims := changing_dims(name, tensor):
            size: Any = tuple(pgo.auto_dynamic if dim in dims else pgo.auto_unset for dim in range(tensor.ndim))
            pgo.update_automatic_dynamic(interpreter, name, pgo.FrameStateSizeEntry.make_size(size))
        return original(interpreter, name, tensor)

    with _installing:
        original = builder.record_automatic_dynamic
        if not hasattr(original, "is_ours"):
            record.is_ours = True  # type: ignore[attr-defined]
            builder.record_automatic_dynamic = record  # type: ignore[assignment]


def _callee(variable: Any) -> tuple[Any, str, list[Any]]:
    """What is called, the method's name, and the tensor whose method it is."""
    held = vars(variable)
    if isinstance(variable, variables.functions.FunctoolsPartialVariable):
        return _callee(variable.func.realize())
    if "descriptor" in held and "obj" in held:  # as after `reverse = Reverse.apply`
        kind = next((found for key, found in vars(variable.obj.realize()).items() if key in ("fn_cls", "value")), None)
        if isinstance(kind, type) and issubclass(kind, torch.autograd.Function):
            return kind, variable.descriptor.__name__, []
    if "obj" in held and "fn" not in held and (name := held.get("name") or held.get("method_name")):
        owner = variable.obj.realize()
        if isinstance(owner, variables.AutogradFunctionVariable):
            return owner.fn_cls, name, []
        with contextlib.suppress(NotImplementedError):
            return owner.python_type(), name, [owner]
    return next((held[name] for name in ("wrapper_obj", "fn", "value") if name in held), None), "", []


def _output() -> Any:
    return symbolic_convert.InstructionTranslator.current_tx().output


def frames_now() -> list[tuple[str, str]]:
    """Where Dynamo is in the model's code, innermost last."""
    return [(frame.filename, str(frame.lineno)) for frame in torch._guards.TracingContext.extract_stack()]


def node_count() -> int:
    """Of the graph so far, without its inputs."""
    return sum(node.op != "placeholder" for node in _output().current_tracer.graph.nodes)


def has_met_generator() -> bool:
    """Whether one of Python's generators has been used in any way."""
    output = _output()
    met = (getattr(variable, "random", None) for variable in output.side_effects.id_to_variable.values()
           if isinstance(variable, variables.RandomVariable))  # fmt: skip
    return bool(output.random_calls) or any(isinstance(item, random.Random) for item in met)


def is_assumed_constant(function: Any) -> bool:
    return bool(getattr(function, "_dynamo_marked_constant", False))


def is_data_of_tensor(node: torch.fx.Node) -> bool:
    return node.target is torch._C._autograd._get_data_attr  # type: ignore[attr-defined]


def is_numpys(node: torch.fx.Node) -> bool:
    """Whether it stands for one of NumPy's arrays or numbers."""
    source = getattr(node.meta.get("grapharg"), "source", None)
    is_made = node.op == "call_function" and str(getattr(node.target, "__name__", "")).startswith("wrapped_")
    return is_made or isinstance(source, torch._dynamo.source.NumpyTensorSource)


def autograd_code_of(function: Any) -> list[Any]:
    """The Python behind a custom Function's backward. torch.library wraps the user's in functions of its own."""
    cells = zip(function.backward.__code__.co_freevars, function.backward.__closure__ or (), strict=True)
    info = {name: cell.cell_contents for name, cell in cells}.get("info")
    found = (getattr(info, name, None) for name in ("_backward_fn", "_setup_context_fn"))
    return list(filter(None, found)) or [function.backward]


watching_frames = torch._C._dynamo.eval_frame.get_eval_frame_callback
"""Returns something true inside a `torch.compile`. It has no frame of its own, which Dynamo would compile."""


def is_exporting() -> bool:
    """In torch 2.11, the public function says yes to any trace of Dynamo's."""
    return torch.compiler._is_exporting_flag


def never_a_first_frame(function: F) -> F:
    """Dynamo starts no trace at this function. It still follows a call of it, and starts at what the function calls."""
    eval_frame.skip_code(function.__code__)
    return function


def compiles_with_inductor(*functions: Any) -> bool | None:
    """Of the first that `torch.compile` has returned. None if there is none."""
    return next(map(_uses_inductor, filter(None, map(_context_of, functions))), None)


def compile_again(module: torch.nn.Module) -> None:
    """`module.compile()` decides where Dynamo starts by the `forward` that the module has then."""
    if context := _context_of(module._compiled_call_impl):
        module._compiled_call_impl = context(module._call_impl)


def _context_of(function: Any) -> Any:
    getter = getattr(function, "__dict__", {}).get("get_compiler_config")
    return getter and inspect.getclosurevars(getter).nonlocals["self"]


def _uses_inductor(context: Any) -> bool:
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return isinstance(backend, torch._TorchCompileInductorWrapper)


def running_compile() -> tuple[list[torch.nn.Module], bool]:
    """The modules that are being called inside the nearest `torch.compile`, and whether that uses Inductor."""
    modules = []
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            modules.append(frame.f_locals["self"])
        elif frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(eval_frame):
            owner = getattr(frame.f_locals["fn"], "__self__", None)
            modules += [owner] if isinstance(owner, torch.nn.Module) else []
            return modules, _uses_inductor(frame.f_locals["self"])
    return modules, False
