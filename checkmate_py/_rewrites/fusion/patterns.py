"""Finds formulas that give each of several lists of numbers, in as few symbols as it can.

Inductor merges loops, and sees that a view costs nothing, only if it knows that a stride is the product of sizes.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement
from typing import Any, NamedTuple


class Term(NamedTuple):
    """`factor` times the numbers at the places `of`, plus `shift`."""

    factor: Any
    of: tuple[int, ...] = ()
    shift: int = 0


class Pattern:
    """`symbols` and `floats` are the places of the numbers that can be anything."""

    def __init__(self, seen: Sequence[Sequence[Any]]) -> None:
        columns = list(zip(*seen, strict=True))
        self.symbols, self.floats, self._terms = list[int](), list[int](), dict[int, Term]()
        earlier: dict[tuple[int, ...], int] = {}
        for at in sorted(range(len(columns)), key=lambda at: sum(map(abs, columns[at]))):
            column = columns[at]
            if len(set(column)) == 1:
                self._terms[at] = Term(column[0])
            elif isinstance(column[0], float):
                self.floats.append(at)
            elif term := next(_terms_for(column, earlier), None):
                self._terms[at] = term
                earlier.setdefault(column, at)
            else:
                self.symbols.append(at)
                earlier[column] = at

    def numbers(self, free: Sequence[Any]) -> list[Any]:
        """All of them, from those at `symbols` and `floats`."""
        known = dict(zip((*self.symbols, *self.floats), free, strict=True))
        for at, (factor, of, shift) in self._terms.items():
            product = math.prod((known[other] for other in of), start=factor)
            known[at] = product + shift if shift else product
        return [known[at] for at in range(len(known))]

    def gives(self, numbers: Sequence[Any]) -> bool:
        return self.numbers([numbers[at] for at in (*self.symbols, *self.floats)]) == list(numbers)


def _terms_for(column: tuple[int, ...], earlier: dict[tuple[int, ...], int]) -> Iterator[Term]:
    for count in (1, 2):
        for chosen in combinations_with_replacement(earlier, count):
            products = [math.prod(row) for row in zip(*chosen, strict=True)]
            if all(n == column[0] // products[0] * p for n, p in zip(column, products, strict=True)):
                yield Term(column[0] // products[0], tuple(earlier[each] for each in chosen))
    for other, at in earlier.items():
        if len({n - m for n, m in zip(column, other, strict=True)}) == 1:
            yield Term(1, (at,), column[0] - other[0])
