"""Other libraries' columns and frames, as rows by position. None of the libraries is imported."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import chainer
import numpy

from chainer_ext.data.columns._lazy_columns import Frame, HDF5Array, LazyArray, LazyColumn, Sparse
from chainer_ext.protocols import Array

_IN_MEMORY = ("__array_interface__", "__array_struct__", "__cuda_array_interface__", "__dlpack__")
_CHAINERS = (chainer.Variable, chainer.dataset.DatasetMixin)


class Null:
    """Stands for a missing cell, so that `describe` can report it."""


NULL = Null()


class _NullsError(ValueError):
    pass


def is_table(value: object) -> bool:
    """Whether this is a column or a frame of pandas, Polars, Arrow, SciPy, h5py or zarr."""
    kind = type(value)
    if issubclass(kind, chainer.dataset.DatasetMixin):
        return False
    marks = ("iloc", "isna", "__arrow_c_stream__", "__arrow_c_array__", "tocsr")
    is_chunked = hasattr(kind, "chunks") and hasattr(kind, "shape")
    return is_chunked or any(hasattr(kind, mark) for mark in marks)


def is_lazy_array(value: object) -> bool:
    """Whether this is an array of some other library, which may be larger than memory."""
    is_indexable = hasattr(type(value), "__getitem__")
    is_array = is_indexable and hasattr(value, "shape") and hasattr(value, "dtype")
    is_in_memory = any(hasattr(type(value), name) for name in _IN_MEMORY)
    return is_array and not is_in_memory and not isinstance(value, _CHAINERS)


def table_rows(name: str, value: Any, keeps_nulls: bool) -> Array | LazyColumn:
    """The rows of what `is_table`, by position."""
    read = _values_or_nulls if keeps_nulls else _values
    if hasattr(type(value), "columns"):
        return _frame(name, value, read)
    if hasattr(value, "tocsr"):
        return Sparse(value)
    if hasattr(value, "isna") or hasattr(value, "null_count"):
        is_struct = hasattr(getattr(value, "dtype", None), "to_schema")  # That of Polars.
        return _frame(name, value.struct.unnest(), read) if is_struct else read(name, value)
    return as_lazy(name, value)


def as_lazy(name: str, value: Any) -> LazyArray:
    if not value.shape:
        raise TypeError(f"{name} must have rows, but has no axis")
    return (HDF5Array if hasattr(value, "read_direct") else LazyArray)(name, value)


def _frame(name: str, frame: Any, read: Callable[[str, Any], Array]) -> Frame:
    if hasattr(frame, "iloc"):
        columns = list(frame.items())
    elif hasattr(frame, "column_names"):  # Arrow keeps the index of a pandas frame as columns.
        index = (frame.schema.pandas_metadata or {}).get("index_columns", ())
        columns = [x for x in zip(frame.column_names, frame.columns) if x[0] not in index]
    else:
        columns = [(label, frame[label]) for label in frame.columns]
    return Frame(name, [(label, read(f"{name}[{label!r}]", x)) for label, x in columns])


def _values_or_nulls(name: str, column: Any) -> Array:
    with suppress(_NullsError):
        return _values(name, column)
    if hasattr(column, "isna"):
        cells = [None if is_null else x for x, is_null in zip(column.tolist(), column.isna())]
    else:
        cells = column.to_pylist() if hasattr(column, "to_pylist") else column.to_list()
    if not any(cell is None for cell in cells):  # They lie deeper, as within lists.
        return _values(name, column)
    values = numpy.empty(len(cells), object)
    for row, cell in enumerate(cells):
        values[row] = NULL if cell is None else cell
    return values


def _values(name: str, column: Any) -> Array:
    if hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):  # pandas, over Arrow.
        column = sys.modules["pyarrow"].array(getattr(column, "array", column))
    if hasattr(column, "isna"):
        return _pandas_values(name, column)
    try:
        if hasattr(column, "type"):
            chunks = getattr(column, "chunks", [column]) or [column.combine_chunks()]
            arrays = [_arrow_values(name, chunk) for chunk in chunks]
            return arrays[0] if len(arrays) == 1 else numpy.concatenate(arrays)
        _check_nulls(name, column.null_count(), numpy.asarray(column[:0]).dtype)
        _check_polars_lists(name, column)
        return numpy.asarray(column)
    except NotImplementedError as error:
        raise ValueError(f"{name} has a type that NumPy cannot hold: {error}") from None


def _check_nulls(name: str, count: int, dtype: numpy.dtype[Any]) -> None:
    """Nulls would turn integers into floats, so `dtype` is that of an empty slice."""
    if count and dtype.kind != "f":
        raise _NullsError(f"{name} has {count} nulls, which only a column of floats can hold")


def _pandas_values(name: str, column: Any) -> Array:
    empty, nulls = getattr(column, "iloc", column)[:0], int(column.isna().sum())
    dtype = getattr(column.dtype, "numpy_dtype", None) or numpy.asarray(empty).dtype
    _check_nulls(name, nulls, dtype)
    if dtype.kind in "biuf":
        return numpy.asarray(column.to_numpy(dtype, **({"na_value": numpy.nan} if nulls else {})))
    return numpy.asarray(column)


def _check_polars_lists(name: str, column: Any) -> None:
    while hasattr(column.dtype, "inner"):
        lengths = column.arr.len() if hasattr(column.dtype, "size") else column.list.len()
        column = column.filter(lengths > 0).explode()
        if column.dtype.is_integer() or column.dtype.is_nested():
            _check_nulls(name, column.null_count(), numpy.dtype(int))
    if column.dtype.is_nested():
        raise ValueError(f"{name} has structs, whose fields NumPy would give one dtype")


def _arrow_values(name: str, array: Any) -> Array:
    array = array.dictionary_decode() if hasattr(array, "dictionary_decode") else array
    _check_nulls(name, array.null_count, array[:0].to_numpy(zero_copy_only=False).dtype)
    if hasattr(array.type, "permutation"):  # Tensors of one shape.
        _arrow_values(name, array.storage)  # For its nulls.
        return numpy.asarray(array.to_numpy_ndarray())
    if hasattr(array.type, "list_size"):
        flat = _arrow_values(name, array.flatten())
        return flat.reshape(len(array), array.type.list_size, *flat.shape[1:])
    for inner in _arrow_children(array):
        # Arrow would turn a null of these types into a float, or into another row's value.
        types = sys.modules["pyarrow"].types
        tests = types.is_integer, types.is_dictionary, types.is_fixed_size_list
        is_changed = any(test(inner.type) for test in tests)
        _check_nulls(name, inner.null_count if is_changed else 0, numpy.dtype(int))
    if _has_nanoseconds_in_record(array.type, False):
        raise ValueError(f"{name} has times in nanoseconds, which a struct turns into integers")
    return numpy.asarray(array.to_numpy(zero_copy_only=False))


def _has_nanoseconds_in_record(kind: Any, is_in_record: bool) -> bool:
    """For an Arrow type. A map is a list of structs."""
    if getattr(kind, "unit", None) == "ns":
        return is_in_record
    is_in_record |= sys.modules["pyarrow"].types.is_struct(kind)
    inner = [kind.field(number).type for number in range(kind.num_fields)]
    return any(_has_nanoseconds_in_record(each, is_in_record) for each in inner)


def _arrow_children(array: Any) -> Iterator[Any]:
    """The arrays within lists, maps and structs, however deep."""
    if hasattr(array, "items"):
        children = [array.keys, array.items]
    else:
        children = array.flatten() if hasattr(array, "flatten") else []
    for child in children if isinstance(children, list) else [children]:
        yield child
        yield from _arrow_children(child)
