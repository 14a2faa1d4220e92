"""A schedule as two generated functions: one for forward, and a generator that runs backward bucket by bucket."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .._core.problem import Step
from .._graph import Gradient, Graph, GraphVariant, Node, Ref, Value, runtime
from .._graph.sizes import Binding, at_first_shape
from .._torch.device import hardware
from .codegen import Writer
from .overlap import overlapping_outputs

_FORWARD = "forward(x, a)"
_BACKWARD = "backward(x, a, saved, tangents)"
_MOST_BUCKETS = 16  # each costs the host about as much as ten ops


@dataclass(frozen=True)
class _Run:
    node: Node
    variant: GraphVariant
    again: bool
    offsets: dict[Value, int]

    @property
    def reads(self) -> list[Value]:
        """A later run of a batch norm is not given the running statistics."""
        if self.again and self.variant.args_again is not None:
            return list(GraphVariant("", None, self.variant.args_again).reads)
        return list(self.variant.reads)


@dataclass(frozen=True)
class Bucket:
    """Steps of backward, after which `gradients` go to autograd. `sources` are the graph inputs that they read."""

    runs: list[_Run]
    gradients: list[Gradient]
    sources: list[int]


class Program:
    """`steps` must have passed the simulator. They only pick among the graph's own variants.

    The `conforming` ones were measured to give the trace's layouts, so their outputs need no check. If the graph
    has sizes in place of numbers, only what `at` returns can run.
    """

    def __init__(
        self, graph: Graph, steps: Sequence[Step], conforming: Collection[Step] = (), arena_bytes: int = 0,
        offsets: Mapping[tuple[int, str], int] = {},
    ) -> None:  # fmt: skip
        self.graph, self.arena_bytes = graph, arena_bytes
        self._graph = graph  # with its sizes
        self._binding: Binding | None = None
        variants = {(node.name, variant.name): (node, variant) for node in graph.nodes for variant in node.variants}
        self._conforming = {id(variants[step][1]) for step in conforming}
        runs, seen = [], set()
        for at, step in enumerate(steps):
            node, variant = variants[step]
            placed = {value: offsets[at, value.name] for value in variant.outputs if (at, value.name) in offsets}
            runs.append(_Run(node, variant, step[0] in seen, placed))
            seen.add(step[0])
        turn = next(at for at, run in enumerate(runs) if run.node is graph.boundary)
        backward = [self._from_copies(run) for run in runs[turn + 1 :]]
        self.buckets = _released(backward, graph) if graph.releases else _buckets(backward, graph.gradients)
        self.sources = {source for bucket in self.buckets for source in bucket.sources}
        tangents = set(graph.boundary.variants[0].outputs)
        wanted = _live_before(backward, {gradient.ref.value for gradient in graph.gradients})
        self._saved = [value for value in wanted if value not in tangents and value.layout is not None]
        self.overwritten_saved = {at for at, value in enumerate(self._saved) if _is_overwritten(value, backward)}
        outputs = {ref.value for ref in graph.outputs}
        self.shared_saved = [at for at, value in enumerate(self._saved) if value in outputs]
        self._undone = [run.variant.undoes for run in runs if run.variant.undoes]
        self._forward_writer = self._write_forward(runs[:turn])
        self._backward_writers: dict[frozenset[int], Writer] = {}
        self._backwards: dict[frozenset[int], Callable[..., Iterator[list[Any]]]] = {}
        self._steady: dict[frozenset[int], list[set[int]]] = {}

    def at(self, binding: Binding) -> "Program":
        """For one shape. It shares the text, and its graph has no ops."""
        twin = copy.copy(self)
        outputs, tangents, gradients = binding((self.graph.outputs, self.graph.tangents, self.graph.gradients))
        twin.graph = replace(self.graph, nodes=[], outputs=outputs, tangents=tangents, gradients=gradients)
        twin._binding, twin._backwards, twin._undone = binding, {}, binding(self._undone)
        return twin

    @cached_property
    def forward(self) -> Callable[..., tuple[list[Any], list[Any]]]:
        return self._bound(self._forward_writer).build(_FORWARD)

    @cached_property
    def saved(self) -> list[Value]:
        """What forward leaves for backward."""
        return self._binding(self._saved) if self._binding else self._saved

    @cached_property
    def overlapping(self) -> list[tuple[int, int]]:
        return overlapping_outputs(self.graph)

    def _bound(self, writer: Writer) -> Writer:
        return writer.at(self._binding) if self._binding else writer

    def _backward_writer(self, used_outputs: frozenset[int]) -> Writer:
        if used_outputs not in self._backward_writers:
            self._backward_writers[used_outputs] = self._write_backward(used_outputs)
        return self._bound(self._backward_writers[used_outputs])

    def _from_copies(self, run: _Run) -> _Run:
        """Forward's ops read a buffer as forward saw it. The copy of graph input `n` has the number `~n`."""
        copied = [value for value in run.variant.reads if value.source in self.graph.copied]
        if run.node.kind == "backward" or not copied:
            return run
        copies = {value: replace(value, source=~(value.source or 0)) for value in copied}
        variant = run.variant.with_refs(lambda ref: Ref(copies.get(ref.value, ref.value), ref.layout))
        if id(run.variant) in self._conforming:
            self._conforming.add(id(variant))
        return replace(run, variant=variant)

    def may_run(self, inputs: list[Any]) -> bool:
        """Whether every norm whose backward runs from its output can be undone, with the weights as they are.

        On a GPU the host would have to wait for the answer, so there it is no.
        """
        if not self._undone or hardware(self.graph.device).is_asynchronous:
            return not self._undone

        def tensor(ref: Ref | None) -> Any:
            source = ref.value.source if ref else None
            return None if ref is None or source is None else runtime.view(inputs[source].detach(), ref.layout)

        pairs = (list(map(tensor, pair)) for pair in self._undone)
        return runtime.can_undo(list(pairs))

    def backward(self, used_outputs: frozenset[int]) -> Callable[..., Iterator[list[Any]]]:
        """Backward for the outputs that were given a gradient. It yields each bucket's gradients."""
        if used_outputs not in self._backwards:
            self._backwards[used_outputs] = self._backward_writer(used_outputs).build(_BACKWARD)
        return self._backwards[used_outputs]

    def steady_sources(self, used_outputs: frozenset[int]) -> list[set[int]]:
        """For each bucket, the graph inputs that must be as in forward. Those that the step writes have snapshots."""
        if used_outputs not in self._steady:
            self._steady[used_outputs] = [
                {value.source for run in runs for value in run.reads if value.source is not None} - self.graph.written
                for runs, _ in self._without_unused(used_outputs)[0]
            ]
        return self._steady[used_outputs]

    def listing(self) -> str:
        every_output = frozenset(at for at, value in enumerate(self.graph.tangents) if value is not None)
        forward, backward = self._bound(self._forward_writer), self._backward_writer(every_output)
        return f"{forward.listing(_FORWARD)}\n\n{backward.listing(_BACKWARD)}"

    def _writer(self) -> Writer:
        conforming = self._conforming
        return Writer(lambda variant: id(variant) in conforming)

    def _write_forward(self, runs: list[_Run]) -> Writer:
        writer = self._writer()
        kept = {*self._saved, *(ref.value for ref in self.graph.outputs)}
        _write_runs(writer, runs, kept, absent=set())
        writer.line(f"return {writer.expression(self.graph.outputs) if self.graph.outputs else '[]'}, "
                    f"{writer.variables(self._saved)}")  # fmt: skip
        return writer

    def _write_backward(self, used_outputs: frozenset[int]) -> Writer:
        tangents = {at: value for at, value in enumerate(self._graph.tangents) if value is not None}
        buckets, absent = self._without_unused(used_outputs)
        live_after, live = [], dict[Value, None]()
        for runs, gradients in reversed(buckets):
            live_after.append(set(live))
            live = _live_before(runs, {*live, *(g.ref.value for g in gradients if g is not None)})

        writer = self._writer()
        given = [*self._saved, *(tangents[at] for at in sorted(used_outputs))]
        writer.line(f"{writer.variables(given)} = saved + tangents")
        writer.line("saved.clear(), tangents.clear()")
        writer.free(value for value in given if value not in live)
        for (runs, gradients), kept in zip(buckets, reversed(live_after), strict=True):
            ready = [gradient.ref for gradient in gradients if gradient is not None]
            _write_runs(writer, runs, kept | {ref.value for ref in ready}, absent)
            for ref in ready:
                if ref.value in absent:
                    writer.line(f"{writer.variable(ref.value)} = zeros({writer.constant(ref.value.layout)})")
            # Autograd copies a gradient that anything else refers to, so the only reference goes in the list.
            writer.line(f"ready = [{', '.join(writer.expression(g and g.ref) for g in gradients)}]")
            writer.free(ref.value for ref in ready if ref.value not in kept)
            writer.line("yield ready")
        return writer

    def _without_unused(
        self, used_outputs: frozenset[int]
    ) -> tuple[list[tuple[list[_Run], list[Gradient | None]]], set[Value]]:
        """The buckets less the work for outputs that got no gradient, and the values that are then never made.

        As in eager, a step whose incoming gradients are all absent does not run, and others see zeros.
        """
        tangents = {at: value for at, value in enumerate(self._graph.tangents) if value is not None}
        flowing = set(tangents.values())
        absent = {value for at, value in tangents.items() if at not in used_outputs}
        skipped = set()
        for run in (run for bucket in self.buckets for run in bucket.runs):
            incoming = [value for value in run.variant.inputs if value in flowing]
            made = [value for value in run.variant.outputs if value.layout is not None]
            if incoming:
                flowing.update(made)
                if absent.issuperset(incoming):
                    absent.update(made)
                    skipped.add(id(run))

        buckets, needed = [], set[Value]()
        for bucket in reversed(self.buckets):
            gradients = [gradient if gradient.outputs & used_outputs else None for gradient in bucket.gradients]
            needed.update(gradient.ref.value for gradient in gradients if gradient is not None)
            runs = []
            for run in reversed(bucket.runs):
                has_effect = run.variant.token is not None and not run.again
                if id(run) not in skipped and (has_effect or needed.intersection(run.variant.outputs)):
                    needed.difference_update(run.variant.outputs)
                    needed.update(run.variant.inputs)
                    runs.append(run)
            buckets.append((runs[::-1], gradients))
        return buckets[::-1], absent


def _live_before(runs: list[_Run], live_after: set[Value]) -> dict[Value, None]:
    """In a repeatable order, so that the generated text is the same each time."""
    live = dict.fromkeys(sorted(live_after, key=lambda value: value.name))
    for run in reversed(runs):
        for value in run.variant.outputs:
            live.pop(value, None)
        live.update(dict.fromkeys(run.variant.inputs))
    return live


def _is_overwritten(value: Value, runs: list[_Run]) -> bool:
    first = next((run.variant for run in runs if run.variant.overwrites is value or value in run.variant.outputs), None)
    return first is not None and first.overwrites is value


def _write_runs(writer: Writer, runs: list[_Run], kept: set[Value], absent: set[Value]) -> None:
    """Each value is freed after its last reading."""
    live, dead_after = set(kept) - absent, []
    for run in reversed(runs):
        dead_after.append([value for value in (*run.variant.inputs, *run.variant.outputs) if value not in live])
        live = live.difference(run.variant.outputs).union(run.variant.inputs) - absent
    for run, dead in zip(runs, reversed(dead_after), strict=True):
        where = f" in {run.node.module}" if run.node.module else ""
        writer.comment(f"{run.node.name}{where}: {run.variant.name}{' (again)' if run.again else ''}")
        for value in run.variant.inputs:
            if value in absent:
                writer.line(f"{writer.variable(value)} = zeros({writer.constant(value.layout)})")
        writer.emit(run.variant, run.again, run.offsets)
        writer.free(dead)


def _buckets(runs: list[_Run], gradients: list[Gradient]) -> list[Bucket]:
    """A gradient is handed over once neither it nor its input is read again: a hook may change both.

    Small ones wait for more, as they do in DDP's buckets.
    """
    last = {value.source if value.source is not None else value: at for at, run in enumerate(runs)
            for value in (*run.reads, *run.variant.outputs)}  # fmt: skip
    due: dict[int, list[Gradient]] = {}
    for gradient in gradients:
        due.setdefault(max(last.get(gradient.ref.value, -1), last.get(gradient.source, -1)) + 1, []).append(gradient)
    if due:
        due[len(runs)] = due.pop(max(due))  # any steps after the last gradient go with it
    least_bytes = _bytes_of(gradients) / _MOST_BUCKETS
    buckets, start, ready = [], 0, list[Gradient]()
    for end in sorted(due):
        ready += due[end]
        if end < len(runs) and len(due) > _MOST_BUCKETS and _bytes_of(ready) < least_bytes:
            continue
        buckets.append(_bucket(runs[start:end], ready))
        start, ready = end, []
    return buckets


def _bytes_of(gradients: list[Gradient]) -> int:
    return sum(at_first_shape(gradient.ref.value.nbytes) for gradient in gradients)


def _released(runs: list[_Run], graph: Graph) -> list[Bucket]:
    """The schedule says when the weights' gradients are handed over. Any others go at the end."""
    left, releases = {gradient.ref.value: gradient for gradient in graph.gradients}, set(graph.releases)
    parts: list[tuple[list[_Run], list[Gradient]]] = [([], [])]
    for run in runs:
        if run.node in releases:
            parts[-1][1].extend(left.pop(value) for value in run.variant.inputs if value in left)
            parts.append(([], []))
        else:
            parts[-1][0].append(run)
    if left:
        parts[-1][1].extend(left.values())
    else:
        last_runs, _ = parts.pop()
        parts[-1][0].extend(last_runs)
    return [_bucket(*part) for part in parts]


def _bucket(runs: list[_Run], gradients: list[Gradient]) -> Bucket:
    sources = {value.source for run in runs for value in run.reads if value.source is not None}
    return Bucket(runs, gradients, sorted(sources))
