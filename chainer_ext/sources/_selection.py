"""The columns of a batch, chosen but not yet read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy

from chainer_ext.batching import Batch, Layout, Ragged, check_bounds, gather
from chainer_ext.core import Array, Example, Indices

#: A column as its rows, and a function that gives them stacked.
Values = tuple[list[Example], Callable[[], object]]


class Chosen(Protocol):
    def stack(self) -> Any:
        """An array, a `Ragged`, or a list of values."""

    def values(self) -> Values:
        """What indexing the dataset gives row by row."""


class Rows:
    """Rows of an array, which the dataset gives as views."""

    __slots__ = ("array", "rows")

    def __init__(self, array: Array, rows: Indices) -> None:
        self.array, self.rows = array, rows

    def stack(self) -> Any:
        return gather(self.array, self.rows)

    def values(self) -> Values:
        array, rows = self.array, self.rows
        if not isinstance(array, numpy.ndarray):
            check_bounds(rows, len(array))
        elif array.ndim == 1:
            column = self.stack()  # Scalars are copies, of this moment.
            return list(column.flat), lambda: column
        return [array[row] for row in rows.tolist()], self.stack


class Joined(NamedTuple):
    """Rows of several arrays of one form, and the places of each one's rows in the batch."""

    parts: list[Rows]
    places: list[Indices]
    size: int

    def stack(self) -> Any:
        first = self.parts[0].array
        column = numpy.empty((self.size, *first.shape[1:]), first.dtype)
        for part, places in zip(self.parts, self.places):
            column[places] = gather(part.array, part.rows)
        return column

    def values(self) -> Values:
        if self.parts[0].array.ndim == 1:
            column = self.stack()
            return list(column.flat), lambda: column
        values: list[Example] = [None] * self.size
        for part, places in zip(self.parts, self.places):
            for place, row in zip(places.tolist(), part.rows.tolist()):
                values[place] = part.array[row]
        return values, self.stack


class Copied(NamedTuple):
    """Rows that the dataset gives as copies."""

    stack: Callable[[], Any]

    def values(self) -> Values:
        column = self.stack()
        column = column.compact() if type(column) is Ragged else column
        return list(column), lambda: column


class Selection:
    __slots__ = ("columns", "layout")

    def __init__(self, layout: Layout, columns: list[Chosen]) -> None:
        self.layout, self.columns = layout, columns

    def stack(self) -> list[Any]:
        return [column.stack() for column in self.columns]

    def batch(self) -> Batch:
        """Rows as the dataset would give them. Nothing large is copied until columns are wanted."""
        fields, stacks = zip(*[column.values() for column in self.columns])
        return Batch.of(self.layout, list(fields), lambda: [stack() for stack in stacks])
