"""An integer program as plain lists for HiGHS, which builds many times faster than one of PuLP's."""

import math
from collections.abc import Iterable

import highspy
import numpy as np

Terms = list[tuple[int, float]]
"""Columns with their coefficients."""


class SparseProgram:
    """Minimizes. Each column is 0 or more."""

    def __init__(self) -> None:
        self._columns: list[tuple[float, float, bool]] = []
        self._limits: list[tuple[float, float]] = []
        self._starts, self._indices = [0], list[int]()
        self._coefficients: list[float] = []

    @property
    def size(self) -> int:
        return len(self._columns)

    def binary(self, cost: float = 0.0) -> int:
        self._columns.append((cost, 1.0, True))
        return len(self._columns) - 1

    def real(self, cost: float = 0.0, most: float = math.inf) -> int:
        self._columns.append((cost, most, False))
        return len(self._columns) - 1

    def require(self, terms: Iterable[tuple[int, float]], least: float = -math.inf, most: float = math.inf) -> None:
        row: dict[int, float] = {}
        for column, coefficient in terms:
            row[column] = row.get(column, 0.0) + coefficient
        self._indices += row
        self._coefficients += row.values()
        self._starts.append(len(self._indices))
        self._limits.append((least, most))

    def at_most(self, terms: Terms, others: Terms) -> None:
        self.require([*terms, *negated(others)], most=0)

    def load(self, highs: highspy.Highs, is_integer: bool) -> None:
        costs, mosts, integers = np.array(self._columns, float).reshape(-1, 3).T.copy()
        lower, upper = np.array(self._limits, float).reshape(-1, 2).T.copy()
        highs.passModel(
            self.size, len(lower), len(self._indices), int(highspy.MatrixFormat.kRowwise),
            int(highspy.ObjSense.kMinimize), 0.0, costs, np.zeros(self.size), mosts, lower, upper,
            np.array(self._starts, np.int32), np.array(self._indices, np.int32), np.array(self._coefficients, float),
            (integers * is_integer).astype(np.int32),
        )  # fmt: skip


def ones(columns: Iterable[int]) -> Terms:
    return [(column, 1.0) for column in columns]


def negated(terms: Terms) -> Terms:
    return [(column, -coefficient) for column, coefficient in terms]
