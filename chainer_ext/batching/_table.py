"""Sees through Chainer's dataset classes to the arrays below, to read a batch column by column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
from chainer import datasets
from chainer.dataset import tabular
from chainer.dataset.tabular.from_data import _Array
from numpy.typing import NDArray

from chainer_ext.batching._batch import Batch
from chainer_ext.batching._devices import check_bounds, gather, is_gpu_array
from chainer_ext.batching._structure import Layout, is_plain

_RELABELLED = (
    tabular._asmode._Astuple,
    tabular._asmode._Asdict,
    tabular._with_converter._WithConverter,
)


class Column(NamedTuple):
    array: Any
    #: What turns a dataset index into a row of the array, in order: an offset or a lookup table.
    steps: tuple[int | NDArray[Any], ...] = ()

    def rows(self, indices: NDArray[Any]) -> NDArray[Any]:
        for step in self.steps:
            indices = indices + step if isinstance(step, int) else step[indices]
        return indices


class Table:
    """An array-backed dataset: reading it runs no code of the user's."""

    def __init__(self, layout: Layout, columns: list[Column]) -> None:
        self.layout = layout
        self.columns = columns
        self._arrays = [column.array for column in columns]
        self._same_rows = len({tuple(map(id, column.steps)) for column in columns}) == 1

    def gather(self, indices: NDArray[Any]) -> list[Any]:
        if self._same_rows:
            return gather(self._arrays, self.columns[0].rows(indices))
        return [gather([column.array], column.rows(indices))[0] for column in self.columns]

    def batch(self, indices: NDArray[Any]) -> Batch:
        """Rows as the dataset would give them. Nothing large is copied until columns are wanted."""
        fields: list[Sequence[Any]] = []
        parts: list[tuple[Any, Any]] = []
        for column in self.columns:
            array, rows = column.array, column.rows(indices)
            if array.ndim == 1 and isinstance(array, numpy.ndarray):
                values = numpy.asarray(array[rows])  # Scalars are copies, of this moment.
                fields.append(list(values.flat))
                parts.append((values, None))
            else:
                if not isinstance(array, numpy.ndarray):
                    check_bounds(rows, len(array))
                fields.append([array[row] for row in rows.tolist()])
                parts.append((array, rows))

        def columns() -> list[Any]:
            return [array if rows is None else gather([array], rows)[0] for array, rows in parts]

        return Batch.of(self.layout, fields, columns)

    def select(self, *steps: int | NDArray[Any]) -> Table:
        return Table(self.layout, [Column(c.array, steps + c.steps) for c in self.columns])


def as_table(dataset: Any) -> Table | None:
    """Matches exact types only, since a subclass may override how examples are read."""
    kind = type(dataset)
    if kind in (numpy.ndarray, numpy.memmap) or is_gpu_array(dataset):
        return Table(Layout(None), [Column(dataset)]) if is_plain(dataset.dtype) else None
    if kind is datasets.TupleDataset:
        return _beside(Layout(tuple), dataset._datasets, nested=False)
    if kind is datasets.DictDataset:
        layout = Layout(dict, tuple(dataset._datasets))
        return _beside(layout, dataset._datasets.values(), nested=False)
    if kind is datasets.SubDataset:
        table = as_table(dataset._dataset)
        order = () if table is None or dataset._order is None else (_lookup(dataset._order),)
        return table and table.select(int(dataset._start), *order)

    if kind is _Array:
        return as_table(dataset._data)
    if kind is tabular._join._Join:
        return _beside(_tabular_layout(dataset), dataset._datasets, nested=True)
    if kind in _RELABELLED:
        return _beside(_tabular_layout(dataset), [dataset._dataset], nested=True)
    if kind is tabular._slice._Slice and dataset.keys and (table := as_table(dataset._dataset)):
        keys, rows = dataset._key_indices, dataset._indices
        columns = table.columns if keys is None else [table.columns[key] for key in keys]
        if isinstance(rows, slice):
            rows = numpy.arange(*rows.indices(len(dataset._dataset)))
        return Table(_tabular_layout(dataset), columns).select(_lookup(rows))
    return None


def _lookup(rows: Any) -> NDArray[Any]:
    return rows if isinstance(rows, numpy.ndarray) else numpy.array(rows, numpy.intp)


def _tabular_layout(dataset: Any) -> Layout:
    return Layout(dataset.mode, tuple(dataset.keys) if dataset.mode is dict else ())


def _beside(layout: Layout, parts: Any, nested: bool) -> Table | None:
    """The columns of several datasets. Only tabular ones flatten parts that have several."""
    columns = []
    for part in parts:
        table = as_table(part)
        if table is None or not (nested or table.layout.kind is None):
            return None
        columns += table.columns
    return Table(layout, columns)
