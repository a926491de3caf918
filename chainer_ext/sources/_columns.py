"""Sees through Chainer's dataset classes to the arrays below, to read a batch column by column.

The dataset is looked at anew for each batch, so that edits to it count as they would in
``dataset[i]``. Only exact types match, since a subclass may override how examples are read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import chainer
import numpy
from chainer import datasets
from chainer.dataset import tabular

from chainer_ext.batching import Batch, Layout, check_bounds, gather, is_plain
from chainer_ext.core import Array, Dataset, Example, Indices

_BARE, _TUPLE = Layout(None), Layout(tuple)


class Rows(NamedTuple):
    """A column of a batch: rows of an array, chosen but not yet read."""

    array: Array
    rows: Indices

    def stack(self) -> Array:
        return gather(self.array, self.rows)  # type: ignore[no-any-return]

    def values(self) -> tuple[list[Example], Callable[[], Array]]:
        """What indexing gives row by row, and how to stack that later."""
        array, rows = self
        if not isinstance(array, numpy.ndarray):
            check_bounds(rows, len(array))
        elif array.ndim == 1:
            column = self.stack()  # Scalars are copies, of this moment.
            return list(column.flat), lambda: column
        return [array[row] for row in rows.tolist()], self.stack


class Selection(NamedTuple):
    layout: Layout
    columns: list[Rows]

    def stack(self) -> list[Array]:
        return [column.stack() for column in self.columns]

    def batch(self) -> Batch:
        """Rows as the dataset would give them. Nothing large is copied until columns are wanted."""
        fields, stacks = zip(*[column.values() for column in self.columns])
        return Batch.of(self.layout, list(fields), lambda: [stack() for stack in stacks])


def select(dataset: Dataset, rows: Indices) -> Selection | None:
    """The columns of these rows, or None if they must be read one by one."""
    selector = SELECTORS.get(type(dataset))
    return None if selector is None else selector(dataset, rows)


def _array(array: Array, rows: Indices) -> Selection | None:
    return Selection(_BARE, [Rows(array, rows)]) if is_plain(array.dtype) else None


def _beside(layout: Layout, parts: Iterable[Dataset], rows: Indices) -> Selection | None:
    columns = []
    for part in parts:
        found = select(part, rows)
        if found is None or found.layout.kind is not None:
            return None
        columns += found.columns
    return Selection(layout, columns)


def _subset(subset: Any, rows: Indices) -> Selection | None:
    if "get_example" in vars(subset):
        return None
    found = _look_up(subset._order, rows % max(subset._size, 1) + int(subset._start))
    inside = -subset._size <= rows.min() and rows.max() < subset._size
    return select(subset._dataset, found) if inside and found is not None else None


def _look_up(order: Any, rows: Indices) -> Indices | None:
    if order is None:
        return rows
    is_array = type(order) is numpy.ndarray
    found = order[rows] if is_array else numpy.array([order[row] for row in rows.tolist()])
    return found.astype(numpy.intp) if found.ndim == 1 and found.dtype.kind in "iu" else None


def _tabular(table: Any, parts: Iterable[Dataset], rows: Indices) -> Selection | None:
    """Unlike the other classes, tabular ones flatten parts that have several columns."""
    found = [select(part, rows) for part in parts]
    columns = [column for part in found if part for column in part.columns]
    if (keys := getattr(table, "_key_indices", None)) is not None and all(found):
        columns = [columns[key] for key in keys]
    layout = Layout(table.mode, tuple(table.keys) if table.mode is dict else ())
    return Selection(layout, columns) if columns and all(found) else None


def _tabular_slice(table: Any, rows: Indices) -> Selection | None:
    order = table._indices
    found = _look_up(range(len(table._dataset))[order] if type(order) is slice else order, rows)
    return None if found is None else _tabular(table, [table._dataset], found)


SELECTORS: dict[type, Callable[[Any, Indices], Selection | None]] = {
    **dict.fromkeys([numpy.ndarray, numpy.memmap, chainer.backends.cuda.ndarray], _array),
    datasets.TupleDataset: lambda d, rows: _beside(_TUPLE, d._datasets, rows),
    datasets.DictDataset: lambda d, rows: _beside(
        Layout(dict, tuple(d._datasets)), d._datasets.values(), rows
    ),
    datasets.SubDataset: _subset,
    type(tabular.from_data(numpy.zeros(1))): lambda d, rows: select(d._data, rows),
    tabular._join._Join: lambda d, rows: _tabular(d, d._datasets, rows),
    tabular._slice._Slice: _tabular_slice,
    **dict.fromkeys(
        [tabular._asmode._Astuple, tabular._asmode._Asdict, tabular._with_converter._WithConverter],
        lambda d, rows: _tabular(d, [d._dataset], rows),
    ),
}
