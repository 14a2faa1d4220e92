"""Has Inductor compile a function of tensors, without Dynamo. All of it is private to PyTorch."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

_lock = threading.RLock()

_SETTINGS = {
    "emulate_precision_casts": True,  # eager rounds to half precision after each op, and a model may rely on that
    "realize_reads_threshold": 8,  # a norm's few vectors are no reason to store its result
    "size_asserts": False,
    "alignment_asserts": False,
    "triton.cudagraphs": False,
}


class Compiled(NamedTuple):
    """`call` takes the symbols' numbers and then the tensors, once `wait` has returned. It `serves` only some."""

    call: Callable[..., Sequence[torch.Tensor]]
    serves: Callable[[Sequence[int]], bool]
    wait: Callable[[], None]


def missing_compiler(device: torch.device) -> str:
    """What Inductor needs for this device and does not find. Else an empty string."""
    from torch._inductor import cpp_builder, exc
    from torch.utils._triton import has_triton

    if device.type != "cpu":
        return "" if has_triton() else "Triton is not installed, or does not support this GPU"
    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, RuntimeError):
        return "there is no C++ compiler (install g++ or clang++, or name one in CXX)"
    return ""


def compile_function(
    function: Callable[..., Sequence[torch.Tensor]], symbols: Sequence[int], examples: Callable[..., list[torch.Tensor]]
) -> Compiled:
    """`symbols` are typical numbers for the sizes that may change. Given those, `examples` makes empty inputs."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.source import ConstantSource
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
    from torch.utils._python_dispatch import _disable_current_modes

    shapes = ShapeEnv()
    mode, sources = FakeTensorMode(shape_env=shapes), [ConstantSource(f"size_{at}") for at in range(len(symbols))]
    sizes: list[Any] = [
        shapes.create_symintnode(shapes.create_symbol(n, source, DimDynamic.DYNAMIC), hint=n, source=source)
        for n, source in zip(symbols, sources, strict=True)
    ]
    with _lock, _disable_current_modes(), torch.no_grad(), config.patch(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")  # advice for code that the user has not written
        with mode, enable_python_dispatcher():
            inputs: list[Any] = [*sizes, *examples(*sizes)]
            graph = make_fx(lambda *given: function(*given))(*inputs)
        on_cpu = all(tensor.is_cpu for tensor in inputs[len(sizes) :])
        with tracing(TracingContext(mode)), _waiting_later(on_cpu) as wait:
            call: Any = compile_fx(graph, inputs)
    guards = shapes.produce_guards_expression(sizes) if sizes else None
    return Compiled(call, lambda numbers: not guards or shapes.evaluate_guards_expression(guards, numbers), wait)


@contextlib.contextmanager
def _waiting_later(is_wanted: bool) -> Iterator[Callable[[], None]]:
    """The C++ compiler is a process of its own, and can work while Inductor writes the next kernel."""
    from torch._inductor.async_compile import AsyncCompile

    usual, thread, pending = AsyncCompile.wait, threading.get_ident(), list[tuple[Any, Any]]()

    def note(self: Any, scope: dict[str, Any]) -> None:
        if is_wanted and threading.get_ident() == thread:
            pending.append((self, scope))
        else:
            usual(self, scope)

    def wait() -> None:
        for each in pending:
            usual(*each)
        pending.clear()

    AsyncCompile.wait = note  # type: ignore[method-assign]
    try:
        yield wait
    finally:
        AsyncCompile.wait = usual  # type: ignore[method-assign]
