"""Runs Dynamo's graph forward and backward on fake tensors, which take no memory, and records the ops."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import networkx as nx
import sympy
import torch
from torch import fx

from .._graph import Gradient, map_leaves, refs_in
from .._torch import private, private_autograd
from .effects import may_draw
from .folding import fold
from .places import frames_in, source_line
from .recorder import Recorder, Untraceable, plain
from .rounding import rounds_otherwise, rounds_otherwise_in_python
from .trace import Origin, Symbol, Trace

log = logging.getLogger("checkmate_py")


class TraceFailure(Exception):
    """`stack` is the text of the user's frames, innermost last, where they are known."""

    def __init__(self, reason: str, stack: str = "") -> None:
        super().__init__(reason)
        self.stack = stack


def trace_step(module: fx.GraphModule, inputs: Sequence[Any], frozen: bool = False) -> Trace:
    """Call this from Dynamo's compiler. If `frozen`, the weights among the inputs are not expected to change."""
    trace = _trace_with_folds(module, inputs, frozen, real_strides=True)
    if not frozen and (trace.is_reordered or (trace.folded and trace.folded.is_reordered)):
        with contextlib.suppress(TraceFailure):
            faked = _trace_with_folds(module, inputs, frozen, real_strides=False)
            if _draws(faked) == _draws(trace) and len(faked.constants) == len(trace.constants):
                trace.as_faked = faked
    return trace


def _draws(trace: Trace) -> list[tuple[Any, ...]]:
    """The layouts that each op that may draw works on."""
    records = (record for record in trace.forward + trace.backward if may_draw(record))
    return [tuple(ref.layout for ref in refs_in((record.args, record.kwargs))) for record in records]


def _trace_with_folds(module: fx.GraphModule, inputs: Sequence[Any], frozen: bool, real_strides: bool) -> Trace:
    examples = [_example(node) for node in module.graph.find_nodes(op="placeholder")]
    trace = _trace_either_way(module, examples, [], real_strides)
    trace.function = module
    if (folded := fold(module, trace.written, inputs if frozen else None)) is None:
        return trace
    try:
        if frozen:
            trace.baked = _trace_either_way(folded, examples, [], real_strides)
        else:
            trace.folded = _trace_either_way(folded, examples, trace.constants, real_strides)
    except TraceFailure as failure:
        log.warning("No norm is folded, because the folded graph cannot be traced: %s.", failure)
    return trace


def _example(placeholder: fx.Node) -> Any:
    """Dynamo passes a draw of Python's generator in double precision, though its example is in single."""
    example = placeholder.meta["example_value"]
    is_draw = isinstance(example, torch.Tensor) and example.dtype == torch.float32 and private.is_draw(placeholder)
    return example.double() if is_draw else example


def _trace_either_way(
    module: fx.GraphModule, examples: list[Any], constants: list[torch.Tensor], real_strides: bool
) -> Trace:
    try:
        return _trace(module, examples, constants, real_strides, contextlib.nullcontext())
    except TraceFailure:
        if not _symbols(examples):
            raise
    # A few composite ops take symbolic sizes only in their Python form, whose ops may differ from eager's.
    trace = _trace(module, examples, constants, real_strides, private.enable_python_dispatcher())
    trace.inexact = trace.inexact or rounds_otherwise_in_python(module)
    return trace


def _trace(
    module: fx.GraphModule, examples: list[Any], constants: list[torch.Tensor], real_strides: bool, dispatcher: Any
) -> Trace:
    trace = Trace(constants=constants, symbols=_symbols(examples))
    recorder = Recorder(trace, len(examples), real_strides)
    interpreter = _Interpreter(module, recorder)
    with _fake_tensors(), dispatcher, torch.enable_grad():
        try:
            arguments = [_fresh(example) for example in examples]
            for source, argument in enumerate(arguments):
                if isinstance(argument, torch.Tensor):
                    recorder.add(argument, source)
            with recorder:
                returned = list(interpreter.run(*arguments))
            interpreter.stack = ""
            if any(isinstance(a, torch.Tensor) and a.grad_fn is not None for a in arguments):
                raise Untraceable("it writes a result that needs a gradient into a buffer or an input")
            outputs = [item for item in returned if isinstance(item, torch.Tensor)]
            trace.returned = map_leaves(returned, lambda x: recorder.ref(x) if torch.is_tensor(x) else plain(x))
            trace.outputs = [recorder.ref(output) for output in outputs]
            _trace_backward(trace, recorder, arguments, outputs)
            trace.inexact = rounds_otherwise(module, recorder.autograd_nodes.values())
        except Exception as error:
            stack = interpreter.stack or interpreter.stack_of_autograd_node.get(recorder.last_autograd_node, "")
            raise TraceFailure(str(error).strip().partition("\n")[0] or repr(error), stack) from error
    return trace


@contextlib.contextmanager
def _fake_tensors() -> Iterator[None]:
    mode = private.fake_mode()
    allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        with mode:
            yield
    finally:
        mode.allow_non_fake_inputs = allowed
        torch.clear_autocast_cache()  # it now holds casts of fake weights


def _symbols(examples: list[Any]) -> list[Symbol]:
    found: dict[sympy.Symbol, Symbol] = {}
    for position, example in enumerate(examples):
        numbers = [(example, "", 0)]
        if isinstance(example, torch.Tensor) and example.layout == torch.strided:
            numbers = [(n, part, d) for part in ("size", "stride") for d, n in enumerate(getattr(example, part)())]
        for number, part, dim in numbers:
            if isinstance(number, torch.SymInt) and isinstance(number.node.expr, sympy.Symbol):
                found.setdefault(number.node.expr, Symbol(number.node.expr, position, part, dim))
    return list(found.values())


def _fresh(example: Any) -> Any:
    """A leaf with a storage of its own."""
    if not isinstance(example, torch.Tensor):
        return example
    if type(example) is not private.FakeTensor or example.layout != torch.strided or example.is_conj():
        raise Untraceable(
            f"an input or weight is not a plain dense tensor ({type(example).__name__}, {example.layout})"
        )
    with private.enable_python_dispatcher():
        tensor = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)
    return tensor.requires_grad_(example.requires_grad)


def _trace_backward(trace: Trace, recorder: Recorder, arguments: list[Any], outputs: list[torch.Tensor]) -> None:
    with private.enable_python_dispatcher():
        tangents = [torch.empty_like(output) if output.requires_grad else None for output in outputs]
    trace.tangents = [None if tangent is None else recorder.add(tangent) for tangent in tangents]
    roots = {at: output for at, output in enumerate(outputs) if output.requires_grad}
    leaves = {at: a for at, a in enumerate(arguments) if isinstance(a, torch.Tensor) and a.requires_grad}
    if not roots:
        return
    reached_from = _follow_autograd(recorder, roots, leaves)
    reached = {id(recorder.origin_of_autograd_node.get(number)) for number in recorder.autograd_nodes}
    trace.forward[:] = [
        record if id(record.origin) in reached else replace(record, origin=replace(record.origin, has_gradient=False))
        for record in trace.forward
    ]
    recorder.records, recorder.origin = trace.backward, Origin()
    incoming = [tangent for tangent in tangents if tangent is not None]
    with recorder, private.without_autocast(), torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(list(roots.values()), list(leaves.values()), incoming, allow_unused=True)
    trace.gradients = [
        Gradient(source, recorder.ref(gradient), reached_from[source])
        for source, gradient in zip(leaves, gradients, strict=True)
        if gradient is not None
    ]


def _follow_autograd(
    recorder: Recorder, roots: dict[int, torch.Tensor], leaves: dict[int, torch.Tensor]
) -> dict[int, frozenset[int]]:
    """For each leaf, the outputs that autograd can reach it from. The trace learns the rest of its shape."""
    trace = recorder.trace
    starts, ends = (
        {at: tuple(torch.autograd.graph.get_gradient_edge(t)[:2]) for at, t in d.items()} for d in (roots, leaves)
    )
    graph, pending = nx.DiGraph(), list[Any](starts.values())  # of autograd's edges: a node, and one of its outputs
    graph.add_nodes_from(pending)
    while pending:
        edge = pending.pop()
        following = [other for other in edge[0].next_functions if other[0] is not None]
        pending += [other for other in following if other not in graph]
        graph.add_edges_from((edge, other) for other in following)
    reach = {at: nx.descendants(graph, start) | {start} for at, start in starts.items()}
    feeds = {at: frozenset(other for other in reach if start in reach[other]) - {at} for at, start in starts.items()}
    trace.feeds = {at: others for at, others in feeds.items() if others}
    recorder.autograd_nodes = {private_autograd.node_number(node): node for node, _ in graph}
    losses = [{node for node, _ in reach[at] - set(ends.values())} for at, y in roots.items() if not y.ndim]
    trace.has_separate_losses = any(len(a) > 1 < len(b) and a.isdisjoint(b) for a, b in combinations(losses, 2))
    trace.functions = {private_autograd.function_of(node) for node, _ in graph if private_autograd.is_custom(node)}
    return {source: frozenset(at for at in reach if end in reach[at]) for source, end in ends.items()}


class _Interpreter(fx.Interpreter):
    """Keeps track of the user's module and line, and runs the user's own checkpoints as plain code."""

    def __init__(self, module: fx.GraphModule, recorder: Recorder) -> None:
        super().__init__(module)
        self.recorder = recorder
        self.extra_traceback = False
        self.stack = ""
        self.stack_of_autograd_node: dict[int | None, str] = {}

    def run_node(self, node: fx.Node) -> Any:
        self.stack = node.meta.get("stack_trace") or ""
        if private.uses_streams(node):
            raise Untraceable("it chooses or waits for a CUDA stream, and a schedule runs on the caller's stream alone")
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        origin = Origin(_module_name(paths[-1]) if paths else "", source_line(frames_in(self.stack)))
        self.recorder.origin = origin
        first = private.next_sequence_number()
        is_in_python = self.recorder.trace.symbols and private.needs_python_form(node.target)
        with private.enable_python_dispatcher() if is_in_python else contextlib.nullcontext():
            result = super().run_node(node)
        for number in range(first, private.next_sequence_number()):
            self.recorder.origin_of_autograd_node.setdefault(number, origin)
            self.stack_of_autograd_node[number] = self.stack
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if private.inlined(target):
            return _Interpreter(args[0], self.recorder).run(*args[1:])
        return super().call_function(target, args, kwargs)


def _module_name(path: str) -> str:
    """`layer1.0.conv1` from Dynamo's source text, such as `getattr(L['forward'].__self__.layer1, '0').conv1`."""
    words = [quoted or word for quoted, word in re.findall(r"'([^']*)'|(\w+)", path)]
    noise = {"getattr", "L", "G", "forward", "__self__", "self", "_modules", "__dict__"}
    return ".".join(word for word in words if word not in noise)
