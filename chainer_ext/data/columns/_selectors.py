"""Sees through Chainer's dataset classes to the arrays below, to read a batch column by column.

Only exact types match, since a subclass may override how examples are read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import chainer
import numpy
from chainer import datasets

from chainer_ext.data.batches import is_plain
from chainer_ext.data.columns._selection import ColumnSelection, Joined, Selection, Views
from chainer_ext.protocols import Array, Dataset, Indices
from chainer_ext.user_code.inspection import Layout

_BARE, _TUPLE = Layout(None), Layout(tuple)


def select(dataset: Dataset, rows: Indices) -> Selection | None:
    """The columns of these rows, or None if they must be read one by one."""
    selector = SELECTORS.get(type(dataset))
    return None if selector is None else selector(dataset, rows)


def plain_arrays(dataset: Any) -> tuple[Array, ...]:
    """The columns of a ``TupleDataset``, if ``take`` reads each at its best. Else empty."""
    parts = dataset._datasets if type(dataset) is datasets.TupleDataset else ()
    are_plain = all(
        type(x) is numpy.ndarray and is_plain(x.dtype) and x.flags.c_contiguous and x.flags.aligned
        for x in parts
    )
    return parts if are_plain and type(parts) is tuple else ()


def _array(array: Array, rows: Indices) -> Selection | None:
    return Selection(_BARE, [Views(array, rows)]) if is_plain(array.dtype) else None


def _beside(layout: Layout, parts: Iterable[Dataset], rows: Indices) -> Selection | None:
    columns: list[ColumnSelection] = []
    for part in parts:
        if type(part) is numpy.ndarray and is_plain(part.dtype):  # The usual case, without detours.
            columns.append(Views(part, rows))
            continue
        found = select(part, rows)
        if found is None or found.layout.kind is not None:
            return None
        columns += found.columns
    return Selection(layout, columns)


def _subset(subset: Any, rows: Indices) -> Selection | None:
    if "get_example" in vars(subset):
        return None
    if rows.view(numpy.uintp).max() >= subset._size:  # Unsigned, so below 0 counts as beyond.
        return None
    found = _look_up(subset._order, rows + int(subset._start))
    return None if found is None else select(subset._dataset, found)


def _concatenated(whole: Any, rows: Indices) -> Selection | None:
    parts = whole._datasets
    if "get_example" in vars(whole) or not all(type(part) in SELECTORS for part in parts):
        return None
    order = rows.argsort()
    rows = rows[order]
    bounds = [0, *accumulate(map(len, parts))]
    cuts = rows.searchsorted(bounds).tolist()
    found = []
    for part, bound, start, stop in zip(parts, bounds, cuts, cuts[1:]):
        if start < stop:
            if (selection := select(part, rows[start:stop] - bound)) is None:
                return None
            found.append(selection)
    if cuts[-1] - cuts[0] < len(rows) or len({(s.layout, len(s.columns)) for s in found}) != 1:
        return None
    columns = zip(*[selection.columns for selection in found])
    return Selection(found[0].layout, [Joined(parts, order) for parts in columns])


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
    datasets.ConcatenatedDataset: _concatenated,
}
if int(chainer.__version__[0]) >= 7:
    from chainer.dataset import tabular

    SELECTORS[type(tabular.from_data(numpy.zeros(1)))] = lambda d, rows: select(d._data, rows)
    SELECTORS[tabular._join._Join] = lambda d, rows: _tabular(d, d._datasets, rows)
    SELECTORS[tabular._slice._Slice] = _tabular_slice
    for _kind in (
        tabular._asmode._Astuple,
        tabular._asmode._Asdict,
        tabular._with_converter._WithConverter,
    ):
        SELECTORS[_kind] = lambda d, rows: _tabular(d, [d._dataset], rows)
