"""Writes variants as straight-line Python.

The text holds only names that are made here. Sizes, scalars and functions are looked up in a table beside it, so
the same text serves every shape, and nothing from a model or a file is ever executed as code.
"""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from types import CodeType
from typing import Any

from .._graph import GraphVariant, Layout, Ref, Value, refs_in, runtime
from .._graph.sizes import Binding
from .._torch import private
from .arena import place

_RUNTIME = ("blank", "conform", "copy", "reinterpret", "replay", "view", "zeros")


class Writer:
    """Graph inputs are read from a list `x`. Every other value is a local variable."""

    def __init__(self, conforms: Callable[[GraphVariant], bool] = lambda _: False) -> None:
        """The outputs of a variant that `conforms` to the trace's layouts are not checked."""
        self._conforms = conforms
        self.lines: list[str] = []
        self.table: dict[str, Any] = {}
        self._variables: dict[Value, str] = {}
        self._functions: dict[Any, str] = {}
        self._layouts: dict[int, str] = {}  # by their identity

    def line(self, text: str) -> None:
        self.lines.append(f"    {text}")

    def variable(self, value: Value) -> str:
        if value.source is not None:
            return f"x[{value.source}]"
        return self._variables.setdefault(value, f"v{len(self._variables)}")

    def variables(self, values: Iterable[Value]) -> str:
        return f"[{', '.join(map(self.variable, values))}]"

    def constant(self, item: Any) -> str:
        name = f"c{len(self.table)}"
        name = self._layouts.setdefault(id(item), name) if type(item) is Layout else name
        self.table[name] = item
        return name

    def at(self, binding: Binding) -> "Writer":
        """With the same text, and the table for one shape."""
        twin = copy.copy(self)
        twin.table = binding(self.table)
        return twin

    def _function(self, function: Any) -> str:
        if function not in self._functions:
            name = f"{_identifier(private.op_name(function))}_{len(self.table)}"
            self._functions[function], self.table[name] = name, function
        return self._functions[function]

    def expression(self, item: Any) -> str:
        if isinstance(item, Ref):
            return self._tensor(item.value, item.layout)
        if item is None or isinstance(item, bool):
            return repr(item)
        if isinstance(item, list | tuple) and any(refs_in(item)):
            return f"[{', '.join(map(self.expression, item))}]"
        return self.constant(item)

    def _tensor(self, value: Value, layout: Layout) -> str:
        base = value.whole.layout
        if layout.is_always(base):
            return self.variable(value)
        plain = layout.dtype == base.dtype and not (layout.conj or layout.neg or base.conj or base.neg)
        return f"{'view' if plain else 'reinterpret'}({self.variable(value)}, {self.constant(layout)})"

    def free(self, values: Iterable[Value]) -> None:
        if names := [self.variable(value) for value in values if value.layout is not None]:
            self.line(f"del {', '.join(names)}")

    def emit(self, variant: GraphVariant, again: bool = False, offsets: Mapping[Value, int] | None = None) -> None:
        """`again` marks a later run of an op, which must not repeat a side effect or draw new numbers.

        `offsets` are the places of new values in the block `a`.
        """
        for old, new in variant.updates:
            layout = new.whole.layout
            if offsets and new in offsets:
                made = f"place(a, {self.constant(offsets[new])}, {self.constant(layout)})"
                made = made if old is None else f"copy({self.variable(old)}, {self.constant(layout)}, {made})"
            elif old is None:
                made = f"blank({self.constant(layout)})"
            elif old is variant.overwrites:
                made = self._tensor(old, layout)
            else:
                made = f"copy({self.variable(old)}, {self.constant(layout)})"
            self.line(f"{self.variable(new)} = {made}")
        if variant.function is not None:
            self._assign(variant, self.invocation(variant, again))

    def invocation(self, variant: GraphVariant, again: bool = False) -> str:
        function = self._function(variant.function)
        arguments = [self.expression(item) for item in (again and variant.args_again) or variant.args]
        arguments += [f"{_identifier(key)}={self.expression(item)}" for key, item in variant.kwargs.items()]
        if again and variant.generator_state is not None:
            device = self.constant(variant.outputs[0].whole.layout.device)
            function, arguments = "replay", [self.variable(variant.generator_state), device, function, *arguments]
        return f"{function}({', '.join(arguments)})"

    def _assign(self, variant: GraphVariant, result: str) -> None:
        if not any(variant.returns):
            self.line(result)
            return
        made = [(at, value) for at, value in enumerate(variant.returns) if value is not None]
        trusted = self._conforms(variant)

        def assign(value: Value, text: str) -> None:
            checked = text if trusted else f"conform({text}, {self.constant(value.layout)})"
            self.line(f"{self.variable(value)} = {checked}")

        if len(variant.returns) == 1 and not _returns_list(variant.function):
            assign(made[0][1], result)
            return
        self.line(f"r = flatten({result})" if _returns_list(variant.function) else f"r = {result}")
        for at, value in made:
            assign(value, f"r[{at}]")
        self.line("del r")

    def source(self, signature: str) -> str:
        return "\n".join([f"def {signature}:", *self.lines]) + "\n"

    def build(self, signature: str, **stand_ins: Any) -> Callable[..., Any]:
        namespace = {name: getattr(runtime, name) for name in _RUNTIME} | self.table
        namespace |= {name: private.entry_point(function) for function, name in self._functions.items()}
        namespace |= {"flatten": private.tree_leaves, "place": place} | stand_ins
        exec(_compile(self.source(signature)), namespace)
        return namespace.pop(signature.partition("(")[0])

    def listing(self, signature: str) -> str:
        """The source with its table filled in, for reading."""

        def spell(match: re.Match[str]) -> str:
            item = self.table.get(match[0])
            if isinstance(item, Layout):
                return f"<{'x'.join(map(str, item.size))}>"
            if callable(item):
                return str(item) if isinstance(item, private.OpOverload) else _qualified(item)
            return match[0] if item is None else repr(item)

        lines = (line.partition("#") for line in self.source(signature).splitlines())
        return "\n".join(re.sub(r"\w+", spell, code) + mark + comment for code, mark, comment in lines) + "\n"

    def comment(self, text: str) -> None:
        self.line(f"# {re.sub(r'[^A-Za-z0-9_.:() -]', '?', text)}")


def _qualified(function: Any) -> str:
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def _identifier(name: str) -> str:
    return re.sub(r"\W|^\d", "_", name, flags=re.ASCII)


@cache
def _returns_list(function: Any) -> bool:
    returns = private.schema(function).returns if isinstance(function, private.OpOverload) else ()
    return any(str(entry.type).startswith("List") for entry in returns)


@lru_cache(maxsize=256)
def _compile(source: str) -> CodeType:
    return compile(source, "<checkmate schedule>", "exec")


def standalone(variant: GraphVariant, **stand_ins: Any) -> Callable[[dict[int, Any], list[Any]], list[Any]]:
    """One variant as a function of the graph inputs and its other tensors, running just what a schedule would run.

    `stand_ins` replace functions of the runtime.
    """
    writer = Writer()
    writer.line(f"{writer.variables(value for value in variant.inputs if value.layout)} = given")
    writer.emit(variant)
    writer.line(f"return {writer.variables(value for value in variant.outputs if value.layout)}")
    return writer.build("step(x, given)", **stand_ins)
