"""The columns of a batch, chosen but not yet read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Union

import numpy

from chainer_ext.data.batches import Batch, Column, Columns, Ragged, Uploads, check_bounds, gather
from chainer_ext.protocols import Array, Example, Indices
from chainer_ext.user_code.inspection import Layout


class ColumnError(Exception):
    """Another library has failed to read some rows of a column."""


#: What a gather raises for the data's sake: an index out of range, examples that do not stack, a
#: padding that does not fit, a damaged file. The rows are then read one by one, which names the
#: example. Any other error is a fault of ours, and must not pass as lost speed.
GATHER_ERRORS = (LookupError, ValueError, OverflowError, ColumnError)


class Views:
    """Rows of an array, which the dataset gives as views."""

    def __init__(self, array: Array, indices: Indices) -> None:
        self.array, self.indices = array, indices

    def stack(self, uploads: Uploads | None = None) -> Column:
        return gather(self.array, self.indices, uploads)  # type: ignore[no-any-return]

    def views(self) -> list[Example] | None:
        if not isinstance(self.array, numpy.ndarray):
            check_bounds(self.indices, len(self.array))
        elif self.array.ndim == 1:
            return None  # NumPy's scalars are copies.
        return [self.array[index] for index in self.indices.tolist()]


class Copies(NamedTuple):
    """Rows that the dataset gives as copies."""

    stack: Callable[[], Column]

    def views(self) -> None:
        return None


class Joined(NamedTuple):
    """Rows of several datasets. With the parts end to end, the i-th goes to row ``places[i]``."""

    parts: Sequence[ColumnSelection]
    places: Indices

    def stack(self) -> Column:
        column, start = None, 0
        for part in self.parts:  # One at a time, so that each is copied while it is in the cache.
            if type(rows := part.stack()) is not numpy.ndarray:
                return self._join_unlike()
            if column is None:
                column = numpy.empty((len(self.places), *rows.shape[1:]), rows.dtype)
            elif rows.dtype != column.dtype or rows.shape[1:] != column.shape[1:]:
                return self._join_unlike()
            column[self.places[start : start + len(rows)]] = rows
            start += len(rows)
            del rows  # So that the next part can have its memory.
        assert column is not None
        return column

    def _join_unlike(self) -> Column:
        parts = [part.stack() for part in self.parts]
        ragged = [part for part in parts if isinstance(part, Ragged)]
        forms = {(part.values.dtype, part.values.shape[1:]) for part in ragged}
        if len(ragged) == len(parts) and len(forms) == 1:
            return Ragged.join(ragged, self.places)
        return self._interleave([x.compact() if isinstance(x, Ragged) else x for x in parts])

    def views(self) -> list[Example] | None:
        views = [part.views() for part in self.parts]
        if not any(views):
            return None
        return self._interleave([x or _copied(part) for x, part in zip(views, self.parts)])

    def _interleave(self, parts: Sequence[Column]) -> list[Example]:
        values = [value for part in parts for value in part]
        return [values[place] for place in self.places.argsort().tolist()]


ColumnSelection = Union[Views, Copies, Joined]


def _stack(column: ColumnSelection, uploads: Uploads) -> Column:
    return column.stack(uploads) if isinstance(column, Views) else column.stack()


def _copied(column: ColumnSelection) -> Column:
    stacked = column.stack()
    return stacked.compact() if isinstance(stacked, Ragged) else stacked


class Selection(NamedTuple):
    layout: Layout
    columns: list[ColumnSelection]

    def stack(self) -> Columns:
        uploads: Uploads = {}
        return Columns(self.layout, [_stack(column, uploads) for column in self.columns])

    def rows(self) -> Batch:
        """As the dataset would give them. Views are stacked only if a converter asks for that."""
        fields: list[Sequence[Example]] = []
        columns: list[Column | Callable[[], Column]] = []
        uploads: Uploads = {}
        for column in self.columns:
            if views := column.views():
                fields.append(views)
                columns.append(partial(_stack, column, uploads))
            else:
                copies = _copied(column)
                fields.append(list(copies))
                columns.append(copies)
        return Batch.of(self.layout, fields, columns)
