"""Other libraries' columns and frames, as rows by position. None of the libraries is imported."""

from __future__ import annotations

import os
from typing import Any

import numpy

from chainer_ext.batching import check_bounds, gather, is_plain
from chainer_ext.core import Array, Example, Indices, Layout, checks
from chainer_ext.sources._columns import SELECTORS
from chainer_ext.sources._selection import Copies, Selection


class LazyColumn:
    """Rows that become an array only when they are asked for."""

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
            array = self.take(rows % self._length)
            return array if is_plain(array.dtype) else list(array)

        return Selection(Layout(None), [Copies(read)])


class _Frame(LazyColumn):
    def __init__(self, name: str, columns: list[Array]) -> None:
        if not columns or any(column.ndim != 1 for column in columns):
            raise ValueError(f"{name} must have one or more columns, each with one value a row")
        super().__init__(len(columns[0]))
        self._columns, dtypes = columns, {column.dtype for column in columns}
        try:
            self._dtype = numpy.result_type(*dtypes)
        except TypeError:
            raise ValueError(f"the columns of {name} have no common dtype: {dtypes}") from None

    def take(self, rows: Indices) -> Array:
        result = numpy.empty((len(rows), len(self._columns)), self._dtype)
        for target, column in zip(result.T, self._columns):
            target[:] = column[rows]
        return result


class _Sparse(LazyColumn):
    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix.shape[0])
        self._matrix = matrix.tocsr()

    def take(self, rows: Indices) -> Array:
        return numpy.asarray(self._matrix[rows].toarray())


class _OnDisk(LazyColumn):
    def __init__(self, array: Any) -> None:
        super().__init__(array.shape[0])
        self._array = array

    def take(self, rows: Indices) -> Array:
        wanted, places = numpy.unique(rows, return_inverse=True)  # HDF5 reads in ascending order.
        first, last = (int(wanted[0]), int(wanted[-1])) if len(wanted) else (0, -1)
        chosen = slice(first, last + 1) if last - first + 1 == len(wanted) else wanted
        return numpy.asarray(self._array[chosen])[places]

    def __reduce__(self) -> tuple[object, ...]:
        file = getattr(self._array, "file", None)
        if not hasattr(file, "filename"):
            return _OnDisk, (self._array,)
        file.flush()  # type: ignore[union-attr]
        return _reopen, (type(file), os.path.abspath(file.filename), self._array.name)  # type: ignore[union-attr]


def _reopen(open_file: Any, path: str, name: str) -> _OnDisk:
    """An HDF5 dataset cannot be pickled. The trainer may hold the file's lock."""
    return _OnDisk(open_file(path, "r", locking=False)[name])


def is_table(value: object) -> bool:
    """Whether this is a column or a frame of pandas, Polars, Arrow, SciPy, h5py or zarr."""
    kind = type(value)
    marks = ("iloc", "isna", "__arrow_c_stream__", "__arrow_c_array__", "tocsr")
    is_chunked = hasattr(kind, "chunks") and hasattr(kind, "shape")
    return is_chunked or any(hasattr(kind, mark) for mark in marks)


def as_column(name: str, value: Any) -> Any:
    """An array or a `LazyColumn` for what `is_table`. Anything else is returned as it is."""
    if not is_table(value):
        return value
    if hasattr(value, "tocsr"):
        return _Sparse(value)
    if hasattr(type(value), "columns"):
        labels = list(getattr(value, "column_names", value.columns))
        parts = [
            value.iloc[:, i] if hasattr(value, "iloc") else value[label]
            for i, label in enumerate(labels)
        ]
        return _Frame(name, [_values(f"{name}[{k!r}]", part) for k, part in zip(labels, parts)])
    if hasattr(value, "isna") or hasattr(value, "null_count"):
        return _values(name, value)
    if not value.shape:
        raise TypeError(f"{name} must have rows, but has no axis")
    return _OnDisk(value)


def _values(name: str, column: Any) -> Array:
    if hasattr(column, "isna"):
        nulls, empty = int(column.isna().sum()), getattr(column, "iloc", column)[:0]
    else:
        nulls, empty = column.null_count, column[:0]
    # Nulls would turn integers into floats, so the dtype is read from an empty slice.
    dtype = (
        getattr(getattr(column, "dtype", None), "numpy_dtype", None) or numpy.asarray(empty).dtype
    )
    if (nulls := nulls() if callable(nulls) else nulls) and dtype.kind != "f":
        raise ValueError(f"{name} has {nulls} nulls, which only a column of floats can hold")
    if hasattr(column, "isna") and dtype.kind in "biuf":
        return numpy.asarray(column.to_numpy(dtype, **({"na_value": numpy.nan} if nulls else {})))
    array = numpy.asarray(column)
    is_matrix = hasattr(getattr(column, "type", None), "list_size")  # Arrow's lists of one size.
    return numpy.stack(list(array)) if is_matrix and len(array) else array


def take_rows(column: Any, rows: Indices) -> Any:
    return column.take(rows) if isinstance(column, LazyColumn) else gather(column, rows)
