"""The private APIs of PyTorch's dispatcher and autograd that live capture uses. Many are called for every op."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import cache
from operator import attrgetter
from typing import Any

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch import Tensor

from . import private

_C: Any = torch._C

storage_key: Callable[[Tensor], int] = _C._storage_id
version: Callable[[Tensor], int] = attrgetter("_version")
base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
backward_pass: Callable[[], int] = _C._current_graph_task_id
"""The number of the backward pass that is running, or -1."""
is_outside_function: Callable[[], bool] = _C._is_fwd_grad_enabled
"""Forward-mode derivatives are off just while the `forward` of a custom autograd Function runs."""
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
stream_of: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", int)
"""The current stream of the GPU with this index. A build without CUDA never asks."""
without_modes: Callable[[], Any] = _C._DisableTorchDispatch
without_subclass_methods: Callable[[], Any] = _C.DisableTorchFunctionSubclass

CHECKPOINT_GENERATOR = next(
    name
    for name in ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")
    if hasattr(torch.utils.checkpoint, name)
)
"""What `torch.utils.checkpoint` runs around a function, unless it is reentrant."""

_VERSIONS = _C.DispatchKey.ADInplaceOrView
_BATCHING = _C.DispatchKeySet(_C._parse_dispatch_key("VmapMode")) | _C.DispatchKeySet(_C.DispatchKey.FuncTorchVmapMode)


class Mode(private.TorchDispatchMode):
    """Mark its handler `never_compiled`, which costs nothing at each call."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """What the user compiles inside the model is still compiled."""
        return True


def never_compiled(function: Any) -> Any:
    """For a callback that can be reached from inside the user's own torch.compile."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def compiled_entry(op: Any) -> Callable[..., Any]:
    return getattr(op, "_op", op)


def alias(tensor: Tensor) -> Tensor:
    """The same memory and version counter, without the history. Inside a dispatch mode, `detach` drops the counter."""
    with _C._SetExcludeDispatchKeyGuard(_VERSIONS, False):
        return tensor.detach()


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def storage_users(tensor: Tensor) -> int:
    """How many other tensors lie in this one's memory."""
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata)) - _sole_use()


@cache
def _sole_use() -> int:
    tensor = torch.empty(0)
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata))


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def is_batched(tensor: Tensor) -> bool:
    """By `vmap`, or by the older one that `is_grads_batched=True` uses."""
    return bool(_C._functorch.is_batchedtensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor))


def without_batching() -> Any:
    """Lets forward's ops draw again inside a backward that runs under `vmap`."""
    return _C._ExcludeDispatchKeyGuard(_BATCHING)


@cache
def start_autograd() -> None:
    """Call it before any fake tensor is made, which makes up a GPU where there is none.

    Autograd would start a thread for that GPU, and then refuse to run in a forked child.
    """
    with torch.inference_mode(False), torch.enable_grad(), without_modes():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        torch.autograd.Variable._execution_engine.run_backward((leaf,), (leaf.detach(),), False, False, (), True, True)
    if private.IS_BEFORE_2_14 and threading.current_thread() is not threading.main_thread():
        _make_up_lasting_gpu()


def _make_up_lasting_gpu() -> None:
    """In torch 2.11 the thread that makes it up owns it, and after that thread's end any fake tensor may crash."""

    def own() -> None:
        _C._ensureCUDADeviceGuardSet()
        is_made.set()
        threading.Event().wait()

    is_made = threading.Event()
    threading.Thread(target=own, name="checkmate_py made-up GPU", daemon=True).start()
    is_made.wait()


# Hooks


def outer_saving_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The pack and unpack hooks that are in force."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


def is_checkpoint(pack: Callable[..., Any]) -> bool:
    return getattr(pack, "__module__", "") == torch.utils.checkpoint.__name__


def saving_hooks_are_barred() -> bool:
    return not _C._autograd._saved_tensors_hooks_is_enabled()


@contextlib.contextmanager
def around_every_module(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """For all threads. The public functions would leave entries behind in a table of flags."""
    tables: Any = torch.nn.modules.module
    key = -threading.get_ident()  # the same at every step, or Dynamo would compile again
    tables._global_forward_pre_hooks[key], tables._global_forward_hooks[key] = before, after
    try:
        yield
    finally:
        del tables._global_forward_pre_hooks[key], tables._global_forward_hooks[key]


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_backward_hooks() -> bool:
    tables: Any = torch.nn.modules.module
    return bool(tables._global_backward_hooks or tables._global_backward_pre_hooks)


def has_global_forward_hooks() -> bool:
    """Ours, from a live forward on another thread, have negative keys."""
    tables: Any = torch.nn.modules.module
    return any(key >= 0 for key in (*tables._global_forward_pre_hooks, *tables._global_forward_hooks))


def hook_count() -> int:
    """How many hooks of any kind the process has registered so far."""
    return torch.utils.hooks.RemovableHandle.next_id


def set_hook_table(tensor: Tensor, table: dict[int, Any]) -> None:
    """`register_hook` then adds to this table, and no longer tells the tensor's autograd node."""
    tensor._backward_hooks = table


def show_hook_table(tensor: Any) -> None:
    tensor.grad_fn._register_hook_dict(tensor)


@contextlib.contextmanager
def without_saving_hooks() -> Iterator[None]:
    lifted = []
    while (hooks := outer_saving_hooks()) is not None:
        lifted.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(lifted):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def in_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


# Autograd's nodes


def will_run(node: Any) -> bool:
    """In the backward pass that is running."""
    return bool(_C._will_engine_execute_node(node))


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def gradient_slots(node: Any) -> list[Any]:
    """The `shape` and `dtype` of each gradient that the node takes."""
    return node._input_metadata


def is_custom(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def function_of(node: Any) -> type:
    """The custom Function that made this node."""
    return node._forward_cls


def packed_by(node: Any) -> list[Any]:
    """For each tensor that the node saved under a hook, what the hook returned."""
    found = []
    for name in _attributes(node.__class__)[0]:
        with contextlib.suppress(RuntimeError):  # a backward inside forward has freed them
            slots = getattr(node, name)
            found += [s.data for s in (slots if type(slots) is tuple else (slots,)) if s and s.unpack_hook]
    return found


def settings_of(node: Any) -> list[Any]:
    """What a built-in node saved beside tensors, such as dimensions and sizes."""
    return [getattr(node, name) for name in _attributes(node.__class__)[1]]


@cache
def _attributes(kind: type) -> tuple[list[str], list[str]]:
    names = dir(kind)
    raw = [name for name in names if name.startswith("_raw_saved_")]
    return raw, [name for name in names if name.startswith("_saved_") and f"_raw{name}" not in raw]


def has_gradient_hooks(weight: Tensor) -> bool:
    """Whether anything runs once the weight's `.grad` is ready. torch.distributed.optim marks those that it steps."""
    return bool(weight._post_accumulate_grad_hooks) or hasattr(weight, "_in_backward_optimizers")
