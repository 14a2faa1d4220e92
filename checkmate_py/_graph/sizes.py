"""Sizes that remember how they were computed, so that work which was done at one shape serves others.

Lowering, rewrites, variants and the code generator compute with a `Size` as they would with a number. Its `Formulas`
note each operation, and each comparison with its answer. At a shape where all the answers are the same, that code
would have taken the same path, and its result needs only other numbers.

A `Size` is no `int`, so whatever would lose its formula raises a TypeError.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
Operation = Callable[[Any, Any], Any]


def _arithmetic(operation: Operation, neutral: int | None = None, is_reflected: bool = False) -> Any:
    def method(size: "Size", other: Any) -> Any:
        if type(other) is int and other == neutral:
            return size
        if not isinstance(other, Size | int | float):
            return NotImplemented
        return size.formulas.computed(operation, *((other, size) if is_reflected else (size, other)))

    return method


def _comparison(operation: Operation) -> Any:
    def method(size: "Size", other: Any) -> Any:
        if not isinstance(other, Size | int | float):
            return NotImplemented
        return size.formulas.decided(operation, size, other)

    return method


class Size:
    """`number` is what it is at the first shape, and `place` where it stands among the formulas' numbers."""

    __slots__ = ("formulas", "number", "place")

    def __init__(self, formulas: "Formulas", place: int, number: Any) -> None:
        self.formulas, self.place, self.number = formulas, place, number

    __add__ = __radd__ = _arithmetic(operator.add, 0)
    __mul__ = __rmul__ = _arithmetic(operator.mul, 1)
    __sub__, __rsub__ = _arithmetic(operator.sub, 0), _arithmetic(operator.sub, is_reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, 1), _arithmetic(operator.floordiv, is_reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, is_reflected=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, is_reflected=True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash(self.number)

    def __repr__(self) -> str:
        return f"size_{self.place}"


class Formulas:
    """All that was computed from `sizes`, which are the symbols of a trace at its first shape."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self._numbers: list[Any] = [sizes]
        self._places: dict[tuple[type, Any], int] = {}  # of constants
        self._sizes: dict[tuple[Operation, int, int], Size] = {}
        self._answers: dict[tuple[Operation, int, int], bool] = {}
        self._fixed: dict[int, Any] = {}  # by their identity, the objects in which a binding has found no size

    def given(self, formula: Callable[[tuple[int, ...]], Any]) -> Any:
        """A `Size` that is this function of the symbols."""
        return self._size((_call, self.place(formula), 0))

    def computed(self, operation: Operation, left: Any, right: Any) -> Size:
        return self._size((operation, self.place(left), self.place(right)))

    def decided(self, comparison: Operation, left: Any, right: Any) -> bool:
        key = comparison, self.place(left), self.place(right)
        if key not in self._answers:
            self._answers[key] = comparison(self._numbers[key[1]], self._numbers[key[2]])
        return self._answers[key]

    def at(self, sizes: tuple[int, ...]) -> "Binding | None":
        """None if some comparison comes out otherwise at these sizes."""
        numbers = [sizes, *self._numbers[1:]]
        try:
            for (operation, left, right), size in self._sizes.items():
                numbers[size.place] = operation(numbers[left], numbers[right])
        except ZeroDivisionError:  # on a path that these sizes would not take
            return None
        for (comparison, left, right), answer in self._answers.items():
            if comparison(numbers[left], numbers[right]) != answer:
                return None
        return Binding(numbers, self._fixed)

    def _size(self, key: tuple[Operation, int, int]) -> Size:
        if key not in self._sizes:
            self._numbers.append(key[0](self._numbers[key[1]], self._numbers[key[2]]))
            self._sizes[key] = Size(self, len(self._numbers) - 1, self._numbers[-1])
        return self._sizes[key]

    def place(self, item: Any) -> int:
        """Where a size or a constant stands among the numbers of a binding."""
        if type(item) is Size:
            return item.place
        place = self._places.setdefault((type(item), item), len(self._numbers))
        if place == len(self._numbers):
            self._numbers.append(item)
        return place


def _call(formula: Callable[[tuple[int, ...]], Any], sizes: tuple[int, ...]) -> Any:
    return formula(sizes)


class Binding:
    """The numbers at one shape, of the sizes that were computed before it was made."""

    def __init__(self, numbers: list[Any], fixed: dict[int, Any]) -> None:
        self.numbers, self._fixed = numbers, fixed

    def __call__(self, tree: T) -> T:
        """With numbers for the sizes in lists, tuples, dicts and dataclasses. A part without any is not copied.

        A part that is in the tree twice is so in the result too: values are told apart by their identity.
        """
        numbers, fixed, done = self.numbers, self._fixed, dict[int, Any]()

        def visit(item: Any) -> Any:
            kind: Any = type(item)
            if kind is Size:
                return numbers[item.place]
            if (names := _field_names(kind)) is None or id(item) in fixed:
                return item
            if id(item) not in done:
                old = [getattr(item, name) for name in names] if names else item.values() if kind is dict else item
                new = list(map(visit, old))
                if not all(map(operator.is_, old, new)):
                    parts = zip(item, new, strict=True) if kind is dict else new
                    done[id(item)] = kind(*parts) if names else kind(parts)
                else:
                    (fixed if names else done)[id(item)] = item
            return done.get(id(item), item)

        try:
            return visit(tree)
        finally:
            done.clear()  # `visit` refers to itself, and so would keep the copies until the next collection


def at_first_shape(number: Any) -> Any:
    """For a choice that is valid at any shape, whichever way it goes."""
    return number.number if type(number) is Size else number


def are_always_equal(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    """At every shape. Sizes that were computed in different ways count as different."""
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(a is b or (type(a) is type(b) is int and a == b) for a, b in pairs)


@cache
def _field_names(kind: type) -> tuple[str, ...] | None:
    """Empty for a plain container, and None for a leaf."""
    if kind in (list, tuple, dict):
        return ()
    names = tuple(field.name for field in fields(kind)) if is_dataclass(kind) else getattr(kind, "_fields", ())
    return names or None
