"""The ATen ops of one forward and backward pass, with sizes left as expressions until they are bound."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import sympy
import torch

from .._graph import Gradient, Layout, Ref, Value, map_leaves, refs_in
from .._graph.sizes import Formulas


@dataclass(frozen=True)
class Origin:
    """Where in the model an op comes from, and whether a gradient reaches it there."""

    module: str = ""
    line: str = ""
    has_gradient: bool = True


@dataclass(frozen=True)
class Record:
    """One op. `writes` pairs each tensor that it changes with the value that results.

    A graph input has one value throughout, changed or not.
    """

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    returns: tuple[Value | None, ...]
    writes: tuple[tuple[Ref, Value], ...]
    origin: Origin


@dataclass(frozen=True)
class Symbol:
    """Where a size comes from: argument `position` itself if `part` is empty, else its size or stride at `dim`."""

    symbol: sympy.Symbol
    position: int
    part: str = ""
    dim: int = 0


@dataclass(frozen=True)
class Question:
    """A call of a library's function after `position` ops, whose answer the trace has guessed: see `shortcuts`."""

    function: str
    guess: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int


@dataclass(eq=False)
class Trace:
    """The graph inputs are the arguments that Dynamo passes, followed by `constants`."""

    forward: list[Record] = field(default_factory=list)
    backward: list[Record] = field(default_factory=list)
    outputs: list[Ref] = field(default_factory=list)
    tangents: list[Value | None] = field(default_factory=list)
    gradients: list[Gradient] = field(default_factory=list)
    constants: list[torch.Tensor] = field(default_factory=list)
    symbols: list[Symbol] = field(default_factory=list)
    returned: list[Any] = field(default_factory=list)  # Dynamo's results: a Ref for each output, or a number
    questions: list[Question] = field(default_factory=list)
    folded: "Trace | None" = None  # the same step with norms folded into layers. It shares `constants`
    baked: "Trace | None" = None  # for inference: with the folded weights as constants, made from today's inputs
    function: Callable[..., Any] | None = None  # Dynamo's graph, which runs the same forward in eager
    is_reordered: bool = False  # a real kernel lays out its result in another order than its fake
    as_faked: "Trace | None" = None  # with the fakes' strides, on which the first release planned, if it draws alike
    inexact: str = ""  # why even its own ops may round otherwise than eager's
    feeds: dict[int, frozenset[int]] = field(default_factory=dict)  # for an output, the others computed from it
    has_separate_losses: bool = False  # two scalar outputs, whose backwards have no op in common
    functions: set[type] = field(default_factory=set)  # the custom autograd Functions whose backward was recorded
    formulas: Formulas | None = None  # if given, `bind` leaves sizes of theirs in place of numbers

    @cached_property
    def written(self) -> set[int]:
        """The graph inputs that the step changes."""
        values = (ref.value for record in self.forward + self.backward for ref, _ in record.writes)
        return {value.source for value in values if value.source is not None}

    @property
    def read(self) -> set[int]:
        """The graph inputs that forward reads or returns."""
        return set(self.input_layouts)

    @cached_property
    def input_layouts(self) -> dict[int, Layout]:
        refs = refs_in([self.outputs, *((record.args, record.kwargs) for record in self.forward)])
        return {ref.value.source: ref.value.whole.layout for ref in refs if ref.value.source is not None}

    def sizes(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """What tells one call of this trace from another."""
        return tuple(
            getattr(arguments[s.position], s.part)(s.dim) if s.part else arguments[s.position] for s in self.symbols
        )

    def with_formulas(self, formulas: Formulas) -> "Trace":
        return replace(self, formulas=formulas, folded=self.folded and self.folded.with_formulas(formulas))

    def bind(self, sizes: tuple[int, ...]) -> "Trace":
        """A copy with numbers throughout, and values of its own."""
        symbols = tuple(s.symbol for s in self.symbols)

        @cache
        def number(expression: sympy.Basic) -> Any:
            formula = _formula(expression, symbols)
            return self.formulas.given(formula) if self.formulas else formula(sizes)

        @cache
        def layout(old: Layout) -> Layout:
            return replace(old, size=bound(old.size), stride=bound(old.stride), offset=leaf(old.offset))

        @cache
        def value(old: Value) -> Value:
            return Value(layout(old.whole.layout), old.name, old.source)

        def leaf(item: Any) -> Any:
            if isinstance(item, Ref):
                return Ref(value(item.value), layout(item.layout))
            if isinstance(item, Value):
                return value(item)
            if isinstance(item, Record):
                args, kwargs, returns, writes = bound((item.args, item.kwargs, item.returns, item.writes))
                return Record(item.op, args, kwargs, returns, writes, item.origin)
            if isinstance(item, Gradient):
                return replace(item, ref=leaf(item.ref))
            return number(item) if isinstance(item, sympy.Basic) else item

        def bound(tree: Any) -> Any:
            return map_leaves(tree, leaf)

        parts = bound((self.forward, self.backward, self.outputs, self.tangents, self.gradients))
        return Trace(*parts[:5], constants=self.constants, returned=bound(self.returned))  # type: ignore[misc]


@lru_cache(maxsize=4096)
def _formula(expression: sympy.Basic, symbols: tuple[sympy.Symbol, ...]) -> Callable[[tuple[int, ...]], Any]:
    """The expression as a function of the symbols. Sums and products, which most are, are quicker without sympy."""
    if expression.is_Integer:
        number = int(expression)
        return lambda _: number
    if expression.is_Symbol:
        return operator.itemgetter(symbols.index(expression))
    if (expression.is_Add or expression.is_Mul) and all(part.is_integer for part in expression.args):
        parts, join = [_formula(part, symbols) for part in expression.args], sum if expression.is_Add else math.prod
        return lambda sizes: join([part(sizes) for part in parts])

    def evaluate(sizes: tuple[int, ...]) -> int | float | bool:
        result = expression.xreplace(dict(zip(symbols, map(sympy.Integer, sizes), strict=True)))
        if isinstance(result, bool | sympy.logic.boolalg.BooleanAtom):
            return bool(result)
        return int(result) if expression.is_integer else float(result)

    return evaluate
