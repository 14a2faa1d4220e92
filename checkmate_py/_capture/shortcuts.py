"""Lets a traced transformers model take the shortcuts that it takes in eager.

In eager it looks at the attention mask and the positions and, if nothing is padded or packed, builds no square mask.
That allows flash attention. Under a tracer it cannot look, and never takes the shortcut.

So the trace is made on a guess, and notes what the library would have looked at. Before each step those few tensors
are computed and the library's own function is asked. After a wrong guess the call starts again, with another trace.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import torch

from .._execute.codegen import Writer
from .._graph import GraphVariant, refs_in
from .._torch import private
from .eager_variants import eager_variants
from .recorder import recorder_in_use
from .trace import Question, Trace

_LIBRARY = "transformers.masking_utils"
_SHORTCUTS = {  # each function, and what it returns to take its shortcut
    "_ignore_causal_mask_sdpa": True,
    "_ignore_bidirectional_mask_sdpa": True,
    "find_packed_sequence_indices": None,
}
_MOST_SHAPES = 512

_originals: dict[str, Callable[..., Any]] = {}
_thread = threading.local()
_installing = threading.Lock()


class WrongGuess(Exception):
    """`guesses` are the right ones."""

    def __init__(self, guesses: str) -> None:
        self.guesses = guesses


def watch_library(is_capturing: Callable[[], bool]) -> None:
    """Outside a capture the library's functions do as before. They stay wrapped, since Dynamo guards on them."""
    library = sys.modules.get(_LIBRARY)
    with _installing:
        for name, shortcut in _SHORTCUTS.items():
            if name not in _originals and hasattr(library, name):
                _originals[name] = getattr(library, name)
                setattr(library, name, _watched(name, _originals[name], shortcut, is_capturing))


def _watched(name: str, original: Any, shortcut: object, is_capturing: Callable[[], bool]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and is_capturing():
            taken = _next_guess()
            _ask(name, taken, *args, **kwargs)
            if taken:
                return shortcut
        return original(*args, **kwargs)

    return function


def start_guessing(guesses: str) -> None:
    """For the trace that starts now. `guesses` has a "y" or an "n" for each question, and any others are "y"."""
    _thread.guesses = iter(guesses)


@torch.compiler.assume_constant_result
def _next_guess() -> bool:
    return next(_thread.guesses, "y") == "y"


@torch.compiler.allow_in_graph
@torch.fx.node.has_side_effect
def _ask(name: str, guess: bool, *args: Any, **kwargs: Any) -> None:
    if recorder := recorder_in_use():
        recorder.note_question(name, guess, args, kwargs)


class Checker:
    """Holds a trace's guesses against the library's answers."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._answerers = lru_cache(_MOST_SHAPES)(self._answerers_for)

    def check(self, arguments: Sequence[Any]) -> None:
        trace, inputs = self._trace, [*arguments, *self._trace.constants]
        with torch.no_grad(), private.without_autocast():
            answers = [answer(inputs) for answer in self._answerers(trace.sizes(arguments))]
        if answers != [question.guess for question in trace.questions]:
            raise WrongGuess("".join("y" if answer else "n" for answer in answers).rstrip("y"))

    def _answerers_for(self, sizes: tuple[int, ...]) -> list[Callable[[list[Any]], bool]]:
        trace = self._trace
        asked = [(question.args, question.kwargs) for question in trace.questions]
        start = Trace(trace.forward[: trace.questions[-1].position], symbols=trace.symbols, returned=asked).bind(sizes)
        variants = [eager_variants(record, {ref.value for ref, _ in record.writes})[0] for record in start.forward]
        bound = (replace(q, args=a, kwargs=k) for q, (a, k) in zip(trace.questions, start.returned, strict=True))
        return [_answerer(question, variants[: question.position], trace.written) for question in bound]


def _answerer(question: Question, before: list[GraphVariant], written: set[int]) -> Callable[[list[Any]], bool]:
    """The answer is no, which is never wrong, if it would take a layer of the model or a random draw to find out."""
    needed, variants = {ref.value for ref in refs_in((question.args, question.kwargs))}, list[GraphVariant]()
    for variant in reversed(before):
        if needed.intersection(variant.outputs):
            needed.update(variant.reads)
            variants.insert(0, variant)
    sources = {value.source for value in needed if value.source is not None}
    if sources & written or not all(map(_is_plain, variants)):
        return lambda _: False

    writer = Writer()
    for variant in variants:
        writer.emit(variant)
    ask = GraphVariant("", _originals[question.function], question.args, question.kwargs)
    writer.line(f"return {writer.invocation(ask)}")
    reply = writer.build("reply(x)")

    def answer(inputs: list[Any]) -> bool:
        weights = any(isinstance(inputs[source], torch.nn.Parameter) for source in sources)
        return not weights and reply(inputs) is _SHORTCUTS[question.function]

    constant = cache(partial(answer, []))  # positions that count up need no look, and so no wait for a GPU
    return answer if sources else lambda _: constant()


def _is_plain(variant: GraphVariant) -> bool:
    op = variant.function
    return op is None or (op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags)  # type: ignore[attr-defined]
