"""Measures a call of forward that has not been seen before, on its real arguments."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch import private, private_autograd
from .._torch.allocator import highest
from .costs import Cost, Costs, Key
from .facts import Facts
from .forms import form_of, made_up, strides_of
from .ledger import Ledger


def measure_call(
    ledger: Ledger,
    costs: Costs,
    key: Key,
    facts: Facts,
    args: Any,
    kwargs: dict[str, Any],
    draw: tuple[torch.Generator, torch.Generator] | None,
) -> Cost:
    """Runs it a few times on the side, and leaves no trace. `draw` is its generator, and a copy of how that was."""
    args = [_detached(arg) for arg in args]
    kwargs = {name: _detached(arg) for name, arg in kwargs.items()}
    stand_in_bytes = 0
    for place in (*facts.writes, *facts.statistics):
        if isinstance(place, int) and (real := args[place]) is not None:
            strides = strides_of(real.shape, form_of(real.shape, real.stride()))
            args[place] = made_up(real.dtype, real.shape, strides, real.device)
            stand_in_bytes += costs.counted(args[place].untyped_storage().nbytes())
    has_gradients, sizes, is_one_tensor = torch.is_grad_enabled(), list[int](), [False]

    def work() -> None:
        with torch.set_grad_enabled(has_gradients), private.without_autocast():
            result = facts.run(*args, **kwargs)
        sizes[:] = _new_sizes(costs, result, (args, kwargs))
        is_one_tensor[:] = [type(result) is Tensor and len(sizes) == 1 and _is_ordinary(result)]

    try:
        time_s, peak_bytes = costs.measure(work)
    finally:
        if draw is not None:
            draw[0].set_state(draw[1].get_state())
    if draw is not None and costs.device.type == "cpu":  # a replay holds two of the generator's states
        peak_bytes += 2 * draw[1].get_state().nbytes
    ledger.note_need(stand_in_bytes + peak_bytes)
    workspace = max(peak_bytes - sum(sizes), 0)
    if (mask_bytes := _most_for_masks(facts, args)) and costs.device == args[0].device:
        workspace = max(workspace, costs.counted(mask_bytes) * (facts.name != "nonzero"))
        peak_bytes = max(peak_bytes, costs.counted(mask_bytes) + costs.counted(args[0].nbytes))
    return costs.add(key, Cost(time_s, peak_bytes, workspace, is_one_tensor=is_one_tensor[0]))


def _most_for_masks(facts: Facts, args: Any) -> int:
    """The indices that the call makes of its masks, if a later step's are true throughout."""
    masks = [args[0]] if facts.name == "nonzero" else private.tree_leaves(args[1:]) if facts.selects else []
    masks = [m for m in masks if isinstance(m, Tensor) and (m.dtype == torch.bool or facts.name == "nonzero")]
    return sum(torch.int64.itemsize * mask.ndim * mask.numel() for mask in masks)


def watch_call(costs: Costs, key: Key, work: Callable[[], Any]) -> tuple[Any, Cost]:
    """Runs it once, for real. Under the user's own profiler its workspace cannot be seen, and is left for next time."""
    results, can_see, start = [], not private.profiler_is_on(), time.perf_counter()
    if can_see:
        blocks = private.allocations(lambda: results.append(work()), costs.device.type)
    else:
        blocks, results = [], [work()]
    time_s, new_bytes = time.perf_counter() - start, sum(_new_sizes(costs, results, getattr(work, "args", ())))
    peak_bytes = max(highest(blocks, costs.rounding.most), new_bytes)
    cost = Cost(time_s, peak_bytes, peak_bytes - new_bytes)
    return results.pop(), costs.add(key, cost) if can_see else cost


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())


def _detached(arg: Any) -> Any:
    if isinstance(arg, list | tuple):
        return [_detached(item) for item in arg]
    return arg.detach() if isinstance(arg, Tensor) else arg


def _new_sizes(costs: Costs, results: Any, arguments: Any) -> list[int]:
    old, sizes = set(private.dense_storage_keys(private.tree_leaves(arguments))), {}
    for tensor in private.tree_leaves(results):
        for key in private.dense_storage_keys([tensor]):
            if key not in old and tensor.device == costs.device and not private_autograd.has_own_dispatch(type(tensor)):
                sizes[key] = costs.rounding.most(tensor.untyped_storage().nbytes())
    return list(sizes.values())
