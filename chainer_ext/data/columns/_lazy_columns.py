"""Columns whose rows become an array only when they are asked for."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy

from chainer_ext import checks
from chainer_ext.data.batches import Uploads, check_bounds, gather, is_plain
from chainer_ext.data.columns._hdf5 import reduce_hdf5
from chainer_ext.data.columns._selection import ColumnError, Copies, Selection
from chainer_ext.data.columns._selectors import SELECTORS
from chainer_ext.protocols import Array, Example, Indices
from chainer_ext.user_code.inspection import Layout

_CHUNK_CACHE = 1 << 20  # The bytes of chunks that HDF5 keeps by default.


class LazyColumn:
    def __init__(self, length: int) -> None:
        self._length = length

    def __init_subclass__(cls) -> None:
        SELECTORS[cls] = cls._select

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | slice) -> Example:
        if isinstance(index, slice):
            return self.take(numpy.arange(*index.indices(self._length)))
        return self.take(numpy.array([checks.position(index, self._length)]))[0]

    def take(self, rows: Indices) -> Array:
        raise NotImplementedError

    def _select(self, rows: Indices) -> Selection:
        def read() -> Array | list[Example]:
            check_bounds(rows, self._length)
            try:
                array = self.take(rows % self._length)
            except Exception as error:  # Each library has its own.
                raise ColumnError from error
            return array if is_plain(array.dtype) else list(array)

        return Selection(Layout(None), [Copies(read)])


class Frame(LazyColumn):
    """A row is a vector of the columns' common dtype."""

    def __init__(self, name: str, columns: list[tuple[object, Array]]) -> None:
        if not columns or any(column.ndim != 1 for _, column in columns):
            raise ValueError(f"{name} must have one or more columns, each with one value a row")
        self._columns = [column for _, column in columns]
        dtypes = {column.dtype for column in self._columns}
        self._labels = [label for label, _ in columns]
        super().__init__(len(self._columns[0]))
        kinds = {dtype.kind for dtype in dtypes}
        if kinds & set("SU") and len(kinds) > 1:  # NumPy would turn the numbers into text.
            kinds.add("O")
        if kinds & set("mM") and len(kinds) > 1 and "O" not in kinds:
            raise ValueError(f"the columns of {name} have no common dtype: {dtypes}")
        self._dtype = numpy.dtype(object) if "O" in kinds else numpy.result_type(*dtypes)
        self._name = name

    def refuse_rounding(self) -> None:
        """Raises if a row cannot hold the values of its columns."""
        for label, column in self.labelled_columns():
            if column.dtype.kind in "iu" and self._dtype.kind in "fc":
                large = column[(column > 2**53) | (column < -(2**53))].tolist()
                if any(float(number) != number for number in large):
                    raise ValueError(
                        f"{self._name}[{label!r}] has integers that the frame's common dtype, "
                        f"{self._dtype}, would round: drop that column, or pass a dict of columns"
                    )

    def labelled_columns(self) -> list[tuple[object, Array]]:
        return list(zip(self._labels, self._columns))

    def take(self, rows: Indices) -> Array:
        result = numpy.empty((len(rows), len(self._columns)), self._dtype)
        for target, column in zip(result.T, self._columns):
            # Times in nanoseconds would become plain integers, if they came as an array.
            is_time = self._dtype.hasobject and column.dtype in ("M8[ns]", "m8[ns]")
            target[:] = list(column[rows]) if is_time else column[rows]
        return result


class Sparse(LazyColumn):
    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix.shape[0])
        self._matrix = matrix.tocsr()

    def take(self, rows: Indices) -> Array:
        return numpy.asarray(self._matrix[rows].toarray())


class LazyArray(LazyColumn):
    """Anything with a shape, a dtype and indexing, such as the arrays of zarr, dask or netCDF4."""

    def __init__(self, name: str, array: Any) -> None:
        super().__init__(array.shape[0])
        self._name, self._array = name, array

    def __getitem__(self, index: int | slice) -> Example:
        if isinstance(index, slice):
            return super().__getitem__(index)
        row = checks.position(index, self._length)
        return self._read(slice(row, row + 1))[0]

    def take(self, rows: Indices) -> Array:
        wanted, places = numpy.unique(rows, return_inverse=True)  # HDF5 reads in ascending order.
        first, last = (int(wanted[0]), int(wanted[-1])) if len(wanted) else (0, -1)
        is_run = last - first + 1 == len(wanted)
        return (self._read(slice(first, last + 1)) if is_run else self._scattered(wanted))[places]

    def _scattered(self, rows: Indices) -> Array:
        with suppress(TypeError, IndexError, NotImplementedError):  # It takes only slices.
            return self._read(rows)
        return numpy.concatenate([self._read(slice(row, row + 1)) for row in rows.tolist()])

    def _read(self, rows: slice | Indices) -> Array:
        return numpy.asarray(unmasked(self._name, self._array[rows]))


class HDF5Array(LazyArray):
    def _scattered(self, rows: Indices) -> Array:
        """A selection costs HDF5 its rows times the chunks between them, so it must span few."""
        array, chunks = self._array, self._array.chunks
        is_cached = chunks and math.prod(chunks) * array.dtype.itemsize <= _CHUNK_CACHE
        if not is_cached or array.dtype.hasobject or rows[-1] - rows[0] < 32 * chunks[0]:
            return self._read(rows)
        return numpy.array([array[row] for row in rows.tolist()], array.dtype.base)

    def __deepcopy__(self, memo: object) -> HDF5Array:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return _reopened, (self._name, *reduce_hdf5(self._array))


def _reopened(name: str, reopen: Callable[..., Any], arguments: tuple[object, ...]) -> HDF5Array:
    return HDF5Array(name, reopen(*arguments))


class UnmaskedRows:
    """Serves an array of a library that we do not know, such as netCDF4, one row at a time.

    It may be a user's dataset that only looks like an array, so it is read as a dataset is.
    """

    def __init__(self, name: str, array: Any) -> None:
        self._name, self._array = name, array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> Example:
        row = self._array[index]
        if row is numpy.ma.masked:  # This constant does not show the column's dtype.
            start = checks.position(index, len(self))
            return unmasked(self._name, self._array[start : start + 1])[0]
        return unmasked(self._name, row)


def unmasked(name: str, value: Any) -> Any:
    """A masked array as a plain one, with NaN in each missing cell. Anything else as it is."""
    if not isinstance(value, numpy.ma.MaskedArray):
        return value
    mask = numpy.ma.getmask(value)
    if not (any(mask.tobytes()) if mask.dtype.names else mask.any()):
        return numpy.asarray(value)
    if value.dtype.kind not in "fc":
        raise ValueError(f"{name} has nulls, which only a column of floats can hold")
    return value.filled(numpy.nan)


def take_rows(column: Any, rows: Indices, uploads: Uploads) -> Any:
    return column.take(rows) if isinstance(column, LazyColumn) else gather(column, rows, uploads)
