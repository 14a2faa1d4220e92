"""Every use of PyTorch's private APIs, so that a new release of it is checked against one file."""

import contextlib
import heapq
import logging
import traceback
import types
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.comptime import comptime
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import profiler_legacy
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

__all__ = [
    "FakeTensor", "HigherOrderOperator", "OpOverload", "TorchDispatchMode", "comptime", "enable_python_dispatcher",
    "keystr", "tree_flatten_with_path", "tree_leaves", "tree_map_only",
]  # fmt: skip

MOST_TRACES = 128

IS_BEFORE_2_14 = torch.__version__ < "2.14.dev0"  # the attribute compares as a version, not as text

LIBRARY_PATH = torch._C.__file__

TRACING_ERRORS = (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit)

# Common ops whose Python bindings take the same arguments, and parse them in half the time.
_BINDINGS = {
    torch.ops.aten.add_.Tensor: torch.Tensor.add_,
    torch.ops.aten.convolution.default: torch.convolution,
    torch.ops.aten.cudnn_batch_norm.default: torch.cudnn_batch_norm,
    torch.ops.aten.relu_.default: torch.relu_,
}

_LOGGER_METHODS = ("debug", "info", "warning", "error", "exception", "log", "warning_once", "info_once")


# Dynamo


@contextlib.contextmanager
def _configured(config: Any, **settings: Any) -> Iterator[None]:
    """`config.patch` does the same, but leaves a context variable behind at every call."""
    before = {name: getattr(config, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(config, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(config, name, value)


class _WithLoggerMethods(set[Any]):
    """The user's ignored functions and, unlisted, the loggers' methods: torch 2.11 tries to sort what is listed."""

    def __contains__(self, item: object) -> bool:
        ours = (getattr(logging.Logger, name) for name in _LOGGER_METHODS if hasattr(logging.Logger, name))
        return super().__contains__(item) or any(item is method for method in ours)


@contextlib.contextmanager
def dynamo_settings() -> Iterator[None]:
    """A context in which models are traced. The user's own settings come back when it ends.

    In torch 2.11 all threads share the settings, so no other thread may compile meanwhile.
    """
    with (
        torch._dynamo.convert_frame.compile_lock,
        _configured(torch.distributions.Distribution, _validate_args=False),
        _configured(
            torch._dynamo.config,
            ignore_logging_functions=_WithLoggerMethods(torch._dynamo.config.ignore_logging_functions),
            skip_nnmodule_hook_guards=False,  # a hook that is added later must be noticed
            specialize_float=True,
            allow_unspec_int_on_nn_module=True,
            recompile_limit=MOST_TRACES,
            suppress_errors=False,
            optimize_ddp=False,  # it would cut the graph at each of DDP's buckets
            skip_fsdp_guards=False,
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,  # the model's own checkpoints run once
        ),
    ):
        yield


def compile_budget(share: float) -> Any:
    """A context in which torch.compile saves this share of the activations."""
    return _configured(torch._functorch.config, activation_memory_budget=share)


def compiled(function: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    """The first `torch.compile` of a process would switch off the checks of all distributions for good."""
    with _configured(torch.distributions.Distribution, _validate_args=False):
        return torch.compile(private_copy(function), backend=backend, fullgraph=True)


def private_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps graphs and limits by code object, what it learnt of sizes by name, and both alive in globals."""
    assert isinstance(function, types.FunctionType)
    name = f"{function.__name__}_{uuid.uuid4().hex}"
    code = function.__code__.replace(co_name=name)
    return types.FunctionType(code, dict(function.__globals__), name, None, function.__closure__)


def silence_fake_errors(when: Callable[[], bool]) -> None:
    """Fake tensors log a traceback for each error that they also raise."""
    logging.getLogger("torch._subclasses.fake_tensor").addFilter(lambda record: not (record.exc_info and when()))


def dynamo_is_off() -> bool:
    stance = torch._dynamo.eval_frame._stance.stance
    return bool(torch._dynamo.config.disable) or stance in ("force_eager", "eager_on_recompile", "eager_then_compile")


def is_trace_limit(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit)


def user_stack(error: BaseException) -> list[traceback.FrameSummary]:
    return list(getattr(error, "real_stack", None) or [])


def compiler_error(error: BaseException) -> BaseException | None:
    return getattr(error, "inner_exception", None)


def fake_mode() -> Any:
    """In Dynamo's compiler: the mode whose size guards Dynamo will install."""
    return torch._guards.TracingContext.get().fake_mode


def is_models_own(node: torch.fx.Node) -> bool:
    """Whether this input of Dynamo's graph is reached through the traced function's `forward`, as weights are."""
    return node.op == "placeholder" and str(node.target).lower().startswith("l_forward_")


def is_draw(node: torch.fx.Node) -> bool:
    """Whether this input of Dynamo's graph is a number from Python's generator."""
    return str(node.target).startswith("random_value_")


def inlined(target: Any) -> bool:
    """Wrappers whose first argument is a graph that can simply be run."""
    return isinstance(target, HigherOrderOperator) and target.name() in ("tag_activation_checkpoint", "wrap")


def needs_python_form(target: Any) -> bool:
    """Whether this call in Dynamo's graph would turn symbols into numbers, as the C++ `matmul` of torch 2.11 does."""
    return IS_BEFORE_2_14 and getattr(target, "__name__", target) in ("linear", "matmul")


def uses_streams(node: torch.fx.Node) -> bool:
    """Whether this node of Dynamo's graph runs on a stream that the model chose, or orders one against another."""
    handles = (other.meta.get("example_value") for other in node.all_input_nodes)
    name = str(node.target)
    return (
        "stream" in (node.meta.get("custom") or {})
        or any(isinstance(handle, torch.Stream | torch.Event) for handle in handles)
        or (node.op == "call_function" and name.startswith("streams.") and "synchronize_device" not in name)
    )


# Flags of torch.backends


def attention_priority() -> tuple[int, ...]:
    return tuple(torch._C._get_sdp_priority_order())


def set_library_flags(cudnn: bool, benchmark: bool, mkldnn: bool) -> None:
    """The public contexts also put every other flag back to its default."""
    torch._C._set_cudnn_enabled(cudnn)
    torch._C._set_cudnn_benchmark(benchmark)
    torch._C._set_mkldnn_enabled(mkldnn)


# Ops and tensors


def schema(op: OpOverload) -> Any:
    return op._schema


def op_name(op: Any) -> str:
    """`add` for aten.add.Tensor, and a plain function's own name."""
    return str(op.overloadpacket.__name__ if isinstance(op, OpOverload) else op.__name__)


def entry_point(function: Any) -> Any:
    """The compiled function behind an op, which is called without a Python frame. Any other function as it is."""
    return _BINDINGS.get(function, function._op) if type(function) is OpOverload else function


def storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def storage_keys(items: Sequence[Any]) -> list[int | None]:
    """The same for each real tensor, without making its storage's Python object."""
    return [torch._C._storage_id(item) if isinstance(item, torch.Tensor) else None for item in items]  # type: ignore[attr-defined]


def dense_storage_keys(items: Iterable[Any]) -> Iterator[int]:
    """Those of the items that are tensors with one storage."""
    for item in items:
        if isinstance(item, torch.Tensor):
            with contextlib.suppress(RuntimeError):
                yield torch._C._storage_id(item)  # type: ignore[attr-defined]


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def negative_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


def dispatch_modes() -> list[Any]:
    return list(torch.utils._python_dispatch._get_current_dispatch_mode_stack())


@contextlib.contextmanager
def modes_set_aside() -> Iterator[list[Any]]:
    """Lift the user's dispatch modes: under one, Dynamo would skip the model and run it eagerly."""
    if not torch._C._len_torch_dispatch_stack():
        yield []
        return
    with _disable_current_modes() as modes:
        yield modes


@contextlib.contextmanager
def modes_put_back(modes: list[Any]) -> Iterator[None]:
    dispatch = torch.utils._python_dispatch
    for mode in reversed(modes):
        dispatch._push_mode(mode)
    try:
        yield
    finally:
        for _ in modes:
            dispatch._pop_mode()


# Autograd


def next_sequence_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def running_sequence_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def graph_is_retained() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Modules and distributed jobs


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


# The profiler and the allocator


def profiler_is_on() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def allocations(work: Callable[[], object], device_type: str) -> list[int]:
    """The bytes that this thread, and autograd's for it, take from (+) and give to (-) the allocator, in order.

    The legacy profiler's state belongs to one thread, so it can run on another beside the user's own profiler.
    """
    start_allocations()
    try:
        work()
    finally:
        sizes = stop_allocations(device_type)
    return sizes


def start_allocations() -> None:
    config = torch._C._profiler.ProfilerConfig(
        profiler_legacy.ProfilerState.CPU, False, True, False, False, False, torch._C._profiler._ExperimentalConfig()
    )
    torch._C._autograd._enable_profiler_legacy(config)


def stop_allocations(device_type: str) -> list[int]:
    threads: list[list[Any]] = torch._C._autograd._disable_profiler_legacy()
    found = ([event for event in events if event.kind() == "memory_alloc"] for events in threads)
    ordered = heapq.merge(*found, key=lambda event: event.start_us())
    return [size for event in ordered if (size := getattr(event, f"{device_type}_memory_usage")())]


def allocator_options() -> str:
    """The latest options that the CUDA allocator was given. torch 2.11 does not tell without a snapshot."""
    return str(getattr(torch._C, "_accelerator_getAllocatorSettings", str)())


def set_allocator_options(options: str) -> None:
    """Most options that are left out go back to their defaults."""
    torch._C._accelerator_setAllocatorSettings(options)


def cuda_snapshot() -> dict[str, Any]:
    """Always of all pools: asking for one corrupts Python's reference counts."""
    return dict(torch.cuda.memory._snapshot())


def cuda_history_is_on() -> bool:
    return bool(torch._C._cuda_isHistoryEnabled())


@contextlib.contextmanager
def cuda_history() -> Iterator[None]:
    torch.cuda.memory._record_memory_history("all", context=None, clear_history=True)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(None)
