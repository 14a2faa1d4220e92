"""The tensors that an op is measured on, without running the step.

Weights and inputs are the real ones. Activations are noise. Indices, offsets and masks are computed by as much of
forward as leads to them, because a wrong one can trip an assert that kills the CUDA context, or make an op look free.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._execute.codegen import standalone
from .._graph import Graph, GraphVariant, Layout, Node, Value
from .._rewrites import FUSE
from .._rewrites.slicing import slice_bytes
from .._torch import private
from .._torch.ops import is_pointwise

_NOISE_BLOCK = 65_521
_NOISE = np.random.default_rng(0).uniform(0.1, 0.9, 2 * _NOISE_BLOCK).astype(np.float32)
_SMALL_BYTES, _SHARED_BYTES = 2**20, 2**18
# Ops that cost the same on any integers, and ops whose notes to their backward are valid whatever the activations.
_TAKE_ANY = {"_to_copy", "all", "any", "cat", "clone", "copy_", "native_dropout_backward", "sum"}
_MAKE_NOTES = ("attention", "batch_norm", "dropout", "max_pool")

_Kind = tuple[int, torch.dtype, torch.device]


class Samples:
    """`arguments` are the graph's inputs. `real_layouts` has the outputs that are not as the trace has them."""

    def __init__(self, arguments: Sequence[Any], real_layouts: Mapping[Value, Layout]) -> None:
        self._arguments, self._real_layouts = arguments, real_layouts
        self._random = np.random.default_rng(0)
        self._noises: dict[tuple[_Kind, int], Tensor] = {}  # numbered, as an op may read several of one kind
        self._overwritten: set[tuple[_Kind, int]] = set()

    def computed(
        self, graph: Graph, node: Node, variants: Sequence[GraphVariant], everything: bool
    ) -> dict[Value, Tensor]:
        """What the variants read that cannot be made up or, with `everything`, all that they read."""
        wanted = _wanted(node, variants, everything)
        makers = _makers(graph, wanted, everything) if wanted else []
        last_read = {value: at for at, variant in enumerate(makers) for value in variant.reads}
        known: dict[Value, Tensor] = {}
        for at, variant in enumerate(makers):
            # An in-place op works on a copy, since its input may be wanted too.
            made = standalone(replace(variant, overwrites=None))(*self.operands(graph, variant, known))
            known.update(zip((value for value in variant.outputs if value.layout), made, strict=True))
            known = {value: t for value, t in known.items() if value in wanted or last_read.get(value, 0) > at}
            del made
        return known

    def operands(
        self, graph: Graph, variant: GraphVariant, known: dict[Value, Tensor]
    ) -> tuple[dict[int, Tensor], list[Tensor]]:
        """The arguments of the variant as a `standalone` function. What `known` lacks is made up."""
        tensors, counts = {}, Counter[_Kind]()
        for value in (value for value in variant.reads if value.layout):
            layout = self._layout(value)
            if value not in known and value.source is None and _is_shared(layout):
                counts[_kind(layout)] += 1
                tensors[value] = self._shared(layout, counts[_kind(layout)], value is variant.overwrites)
                continue
            if value not in known:
                known[value] = self._make_up(layout) if value.source is None else self._input(graph, value.source)
            tensors[value] = known[value]
        sources = {value.source: tensor for value, tensor in tensors.items() if value.source is not None}
        return sources, [tensors[value] for value in variant.inputs if value.layout]

    def keep_for(self, variants: Sequence[GraphVariant]) -> None:
        """Call this before each op. Of the large tensors of noise, it lets go all that these variants cannot take."""
        layouts = ([self._layout(value) for value in variant.inputs if value.layout] for variant in variants)
        wanted = reduce(or_, (Counter(map(_kind, each)) for each in layouts), Counter[_Kind]())
        places = {(kind, number) for kind, number in self._noises if number <= wanted[kind]} - self._overwritten
        self._noises, self._overwritten = {place: self._noises[place] for place in places}, set()

    def _layout(self, value: Value) -> Layout:
        return self._real_layouts.get(value, value.whole.layout)

    def _shared(self, layout: Layout, number: int, is_overwritten: bool) -> Tensor:
        """Filling a large tensor takes as long as many an op, so one serves all the variants, and the next op."""
        place = _kind(layout), number
        if place not in self._noises:
            self._noises[place] = self._make_up(layout)
        if is_overwritten:
            self._overwritten.add(place)
        return self._noises[place].as_strided(layout.size, layout.stride)

    def _input(self, graph: Graph, source: int) -> Tensor:
        """Small ones are all copied, because some ops write to their statistics without saying so."""
        tensor = self._arguments[source].detach()
        layout = Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)
        if source not in graph.written and layout.nbytes > _SMALL_BYTES:
            return tensor
        span = tensor.as_strided((layout.nbytes // layout.dtype.itemsize,), (1,))
        return span.clone().as_strided(layout.size, layout.stride)

    def _make_up(self, layout: Layout) -> Tensor:
        """Floats lie inside (0, 1), where probabilities, logarithms and roots are all defined. Integers are one."""
        flat = torch.empty(layout.nbytes // layout.dtype.itemsize, dtype=layout.dtype, device=layout.device)
        if layout.dtype.is_floating_point or layout.dtype.is_complex or layout.dtype == torch.bool:
            noise = torch.from_numpy(self._noise(min(len(flat), _NOISE_BLOCK) or 1))
            block = (noise > 0.5 if layout.dtype == torch.bool else noise).to(layout.device, layout.dtype)
            whole = len(flat) - len(flat) % len(block)
            flat[:whole].view(-1, len(block)).copy_(block)
            flat[whole:].copy_(block[: len(flat) - whole])
        else:
            flat.fill_(1)
        return flat.as_strided(layout.size, layout.stride)

    def _noise(self, length: int) -> np.ndarray:
        start = self._random.integers(_NOISE_BLOCK)
        return _NOISE[start : start + length]


def _kind(layout: Layout) -> _Kind:
    return layout.nbytes, layout.dtype, layout.device


def _is_shared(layout: Layout) -> bool:
    return layout.dtype.is_floating_point and layout.nbytes >= _SHARED_BYTES


def makers_for(graph: Graph, node: Node, variants: Sequence[GraphVariant]) -> list[GraphVariant]:
    """The variants that run, in this order, to make what these read and what cannot be made up."""
    wanted = _wanted(node, variants, everything=False)
    return _makers(graph, wanted, everything=False) if wanted else []


def _wanted(node: Node, variants: Sequence[GraphVariant], everything: bool) -> set[Value]:
    read = {value for variant in variants for value in variant.operands if value.source is None}
    return read if everything else set() if _takes_any(node) else {value for value in read if value.is_discrete}


def usual_variant(node: Node) -> GraphVariant:
    """Eager's or, of a sliced region, the one with the smallest slices."""
    return min(node.variants, key=slice_bytes)


def _aten_name(variant: GraphVariant) -> str:
    op = variant.function
    return private.op_name(op) if isinstance(op, private.OpOverload) and op.namespace == "aten" else ""


def _takes_any(node: Node) -> bool:
    variant = node.variants[0]
    name = _aten_name(variant)
    is_plain = name in _TAKE_ANY or bool(name and is_pointwise(variant.function)) or variant.family == FUSE
    return node.optional or variant.function is None or is_plain


def _makers(graph: Graph, wanted: Collection[Value], everything: bool) -> list[GraphVariant]:
    """The variants that lead to `wanted`, writes to the graph's inputs included. Gradients are left to be made up."""
    needed, makers = set(wanted), []
    for node in reversed(graph.nodes):
        variant = usual_variant(node)
        made = needed.intersection(variant.outputs)
        discrete = [value.is_discrete for value in made]
        is_gradient = node.kind == "backward" and node.once and not any(discrete)
        if not made or node.optional or node is graph.boundary or (is_gradient and not everything):
            continue
        takes_noise = not everything and all(discrete) and any(part in _aten_name(variant) for part in _MAKE_NOTES)
        needed -= made
        needed.update(value for value in variant.operands if value.is_discrete or not takes_noise)
        if graph.written.intersection(value.source for value in variant.reads):
            needed.update(variant.waits_for)
        makers.append(variant)
    return makers[::-1]
