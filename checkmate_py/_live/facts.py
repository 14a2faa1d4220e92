"""What live capture must know of an op. It is worked out once for each."""

from dataclasses import dataclass
from typing import Any

import torch

from .._torch import private, private_autograd
from .._torch.ops import BATCH_NORMS, is_pointwise

Place = int | str
"""An argument's position, or its name if it can only be given by name."""

_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "record_stream"}
_RESIZERS = {"resize_", "resize_as_", "set_"}
_BLANKS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_FILLERS = {
    "copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "random_", "exponential_", "geometric_",
    "log_normal_", "cauchy_",
}  # fmt: skip
_SELECTORS = {"index", "index_put", "index_put_", "masked_select", "masked_scatter", "masked_scatter_"}
# Threads add these up in any order, so a second run may give other bits.
_UNREPEATABLE = {"put", "_index_put_impl", "index_put"}
_UNREPEATABLE_ON_CUDA = {
    "index_add", "index_copy", "index_reduce", "scatter", "scatter_add", "scatter_reduce", "cumsum", "bincount",
    "histc", "median", "nanmedian", "kthvalue", "max_unpool2d", "max_unpool3d", "_embedding_bag", "segment_reduce",
    "_ctc_loss", "_cudnn_ctc_loss", "nll_loss2d_forward", "cudnn_convolution_transpose",
}  # fmt: skip
_STATEFUL = {"_cudnn_rnn", "miopen_rnn"}


@dataclass(frozen=True, eq=False, slots=True)
class Facts:
    op: Any
    run: Any
    name: str
    is_view: bool = False
    is_known: bool = False  # it depends on its arguments and the generator alone, and changes only what it writes
    is_usual: bool = False  # known, and nothing below applies
    writes: tuple[Place, ...] = ()
    statistics: tuple[int, ...] = ()  # running statistics, which it writes unless it is in evaluation mode
    draws: bool = False
    generator: Place | None = None
    is_blank: bool = False  # its result holds no data yet
    is_special: bool = False  # it takes `repeats` to tell whether a second run gives the same bits
    is_stateful: bool = False  # its dropout has a generator of its own
    fills: bool = False  # it writes without reading what was there
    selects: bool = False  # a mask among its arguments decides sizes
    is_literal: bool = False  # it brings in a tensor made from Python's or NumPy's data
    follows_flags: bool = False
    mixes: bool = False  # it is more than arithmetic on single elements

    def repeats(self, args: tuple[Any, ...], kwargs: dict[str, Any], on_gpu: bool) -> bool:
        """Whether a second run of this call gives the same bits."""
        stem = self.name.removesuffix("_")
        if stem in _UNREPEATABLE:
            return not (args[3] if len(args) > 3 else kwargs.get("accumulate"))
        if self.is_stateful:
            return not any(type(arg) is float and arg for arg in args)
        if on_gpu and (stem in _UNREPEATABLE_ON_CUDA or "backward" in stem or (stem == "convolution" and args[6])):
            return torch.are_deterministic_algorithms_enabled()
        return True


FACTS: dict[int, Facts] = {}
"""By the op's `id`, which is quicker than its hash. The facts keep the op alive."""


def learn(op: Any) -> Facts:
    FACTS[id(op)] = facts = _of(op) if isinstance(op, private.OpOverload) else Facts(op, op, op.name())
    return facts


def _of(op: Any) -> Facts:
    schema, name, is_aten = private.schema(op), private.op_name(op), op.namespace == "aten"
    places = {a.name: a.name if a.kwarg_only else at for at, a in enumerate(schema.arguments)}
    writes = tuple(places[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    stem, is_literal = name.removesuffix("_"), is_aten and name == "lift_fresh"
    returns_alias = bool(schema.returns) and all(result.alias_info for result in schema.returns)
    is_view = (returns_alias and not writes) or name in _UNMARKED_VIEWS or torch.Tag.inplace_view in op.tags
    if is_aten and is_view and not is_literal and name not in _RESIZERS and not _is_composite(op):
        return Facts(op, private_autograd.compiled_entry(op), name, is_view=True)
    if is_aten and name.startswith(("batch_norm_gather_stats", "batch_norm_update_stats")):
        writes = places["running_mean"], places["running_var"]
    if op.namespace == "c10d":  # these schemas do not say what they write
        writes = (0,)
    is_known = (is_aten and (not writes or (writes == (0,) and len(schema.returns) == 1))) or (
        op.namespace == "bitsandbytes" and not writes
    )
    is_known = is_known and name not in _RESIZERS and not is_literal
    is_convolution = "convolution" in name
    may_vary = stem in _UNREPEATABLE | _UNREPEATABLE_ON_CUDA | _STATEFUL or "backward" in stem or is_convolution
    traits: dict[str, Any] = {
        "writes": writes,
        "statistics": (3, 4) if op in BATCH_NORMS and not writes else (),
        "draws": torch.Tag.nondeterministic_seeded in op.tags,
        "is_blank": is_aten and name in _BLANKS,
        "is_special": may_vary,
        "is_stateful": stem in _STATEFUL,
        "fills": name in _FILLERS,
        "selects": name in _SELECTORS,
        "is_literal": is_literal,
        "follows_flags": is_convolution,
    }
    return Facts(
        op,
        private_autograd.compiled_entry(op),
        name,
        is_known=is_known,
        is_usual=is_known and not any(traits.values()),
        generator=places.get("generator"),
        mixes=is_aten and not is_pointwise(op) and name not in ("index", "copy_"),
        **traits,
    )


def _is_composite(op: Any) -> bool:
    """`reshape` and `to` say that they return a view, and may copy. They come here only in inference mode."""
    return bool(op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd))
