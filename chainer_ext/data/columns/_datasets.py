"""Turns a user's data into a dataset, which gives rows by position. All public names use it."""

from __future__ import annotations

import copy
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy
from chainer import datasets

from chainer_ext import messages
from chainer_ext.data.columns._lazy_columns import Frame, UnmaskedRows, unmasked
from chainer_ext.data.columns._tables import NULL, as_lazy, is_lazy_array, is_table, table_rows

#: Chainer's wrappers, and the attribute in which each keeps what it wraps.
_WRAPPERS = {
    datasets.TupleDataset: "_datasets",
    datasets.DictDataset: "_datasets",
    datasets.ConcatenatedDataset: "_datasets",
    datasets.SubDataset: "_dataset",
    datasets.TransformDataset: "_dataset",
}
_MOST_FRAME_FIELDS = 32
_MOST_TUPLE_COLUMNS = 8


def as_dataset(
    name: str, data: Any, *, splits_tuple: bool = True, is_described: bool = False
) -> Any:
    """`data` itself if it gives its rows rightly, or else a view of it that does.

    Args:
        name: What the user calls it, for messages.
        splits_tuple: Whether a tuple holds columns. To Chainer's iterators it holds examples.
        is_described: Whether it is for `describe`. The row of a narrow frame is then a dict, and
            not a vector, and a null is `NULL` where it would be refused.
    """
    _refuse_path(name, data)
    if is_table(data):  # First, as one of SciPy's formats is a dict.
        return _table(name, data, is_described)
    if isinstance(data, Mapping) and all(isinstance(key, str) for key in data):
        return _dict_dataset(_columns(name, data, is_described))
    if isinstance(data, tuple) and splits_tuple:
        return datasets.TupleDataset(*_columns(name, data, is_described).values())
    if is_lazy_array(data) and not hasattr(data, "__getitems__"):
        return UnmaskedRows(name, data) if hasattr(data, "__len__") else as_lazy(name, data)
    return _rewrapped(name, unmasked(name, data), is_described)


def as_column(name: str, data: Any, is_described: bool = False) -> Any:
    """Like `as_dataset`, for one field of the examples."""
    if type(data) is list:
        return _as_floats(name, data, is_described)
    return as_dataset(name, data, splits_tuple=False, is_described=is_described)


def is_indexed(dataset: object) -> bool:
    torch = sys.modules.get("torch.utils.data")  # Its streams inherit a `__getitem__` that raises.
    is_stream = torch is not None and isinstance(dataset, torch.IterableDataset)
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not is_stream


def refuse_columns_in_tuple(data: object) -> None:
    """Chainer's iterators would serve ``(x, y)`` as two examples, where a user may mean columns."""
    if type(data) is not tuple or not 0 < len(data) <= _MOST_TUPLE_COLUMNS:
        return
    shapes = [(len(x),) if type(x) is list else tuple(getattr(x, "shape", ())) for x in data]
    lengths = {shape[0] if shape else 0 for shape in shapes}
    has_array = any(type(x) is not list for x in data)
    if has_array and len(lengths) == 1 and (length := lengths.pop()) > len(data):
        raise ValueError(
            f"dataset is a tuple of {len(data)} arrays of {length:,} rows, which is unclear. "
            "If they are columns, pass TupleDataset(*dataset). If each is an example, pass "
            "list(dataset)"
        )


def _refuse_path(name: str, data: object) -> None:
    if isinstance(data, (str, bytes)) and len(data) < 999:
        text = os.fsdecode(data)
        if not (os.path.exists(text) or re.fullmatch(r"\S*[/\\]\S*|.+\.[A-Za-z]\w{0,9}", text)):
            return
    elif not isinstance(data, os.PathLike):
        return
    advice = "read the file first"
    if os.path.isdir(data):
        advice = (
            "list its files, and give a function that reads one, as in "
            "pack(sorted(Path(folder).glob('*')), read=...). PackedDataset(folder) opens a pack"
        )
    raise TypeError(f"{name} must be a dataset, but is the path {data!r}: {advice}")


def _table(name: str, table: Any, is_described: bool) -> Any:
    rows = table_rows(name, table, keeps_nulls=is_described)
    if isinstance(rows, Frame):
        columns = rows.labelled_columns()
        if is_described and len(dict(columns)) == len(columns) <= _MOST_FRAME_FIELDS:
            return _dict_dataset(dict(columns))
        rows.refuse_rounding()
    return rows


def _dict_dataset(columns: dict[Any, Any]) -> Any:
    """Its constructor takes keywords, which cannot be numbers or ``self``."""
    dataset = datasets.DictDataset(first=next(iter(columns.values())))
    dataset._datasets = columns
    return dataset


def _columns(name: str, data: Any, is_described: bool) -> dict[Any, Any]:
    given = dict(data.items() if isinstance(data, Mapping) else enumerate(data))
    columns = {key: as_column(f"{name}[{key!r}]", x, is_described) for key, x in given.items()}
    are_columns = all(
        hasattr(column, "__len__") and not isinstance(column, (str, bytes))
        for column in columns.values()
    )
    if not (columns and are_columns):
        raise TypeError(
            f"{name} must be a dataset, or a tuple or dict of columns, not {messages.brief(data)}. "
            "Examples go in a list"
        )
    lengths = {key: len(column) for key, column in columns.items()}
    if len(set(lengths.values())) != 1:
        shown = messages.brief(lengths if isinstance(data, Mapping) else list(lengths.values()))
        raise ValueError(f"the columns of {name} must be equally long, but have {shown} rows")
    return columns


def _as_floats(name: str, values: list[Any], keeps_nulls: bool) -> list[Any]:
    """JSON has one kind of number, so whole numbers among floats are floats, and a null is NaN."""
    kinds = set(map(type, values))
    if int in kinds and kinds == {int, type(None)}:
        if keeps_nulls:
            return [NULL if value is None else value for value in values]
        raise ValueError(f"{name} has nulls, which only a column of floats can hold")
    if not {float} < kinds <= {float, int, type(None)}:
        return values
    for value in values:
        if type(value) is int and float(value) != value:
            raise ValueError(
                f"{name} has floats and the integer {value}, which a float would round"
            )
    return [numpy.nan if value is None else float(value) for value in values]


def _rewrapped(name: str, dataset: Any, is_described: bool) -> Any:
    """A copy of one of Chainer's wrappers, if anything within it must be converted."""
    wrapper = next((kind for kind in _WRAPPERS if isinstance(dataset, kind)), None)
    held = None if wrapper is None else vars(dataset).get(_WRAPPERS[wrapper])
    if wrapper is None or held is None:
        return dataset
    is_single = _WRAPPERS[wrapper] == "_dataset"
    if is_single:
        parts = {0: held}
    elif isinstance(held, dict):
        parts = dict(held)
    else:
        parts = dict(enumerate(held))
    if type(dataset) is not wrapper:  # A subclass may use its parts in a way of its own.
        _refuse_labels(name, dataset, parts.values())
        return dataset
    rows = {}
    for key, part in parts.items():
        is_sequence = isinstance(part, (str, bytes, Mapping)) and not is_table(part)
        own_name = name if is_single else f"{name}[{key!r}]"
        options = {"splits_tuple": False, "is_described": is_described and not is_single}
        rows[key] = part if is_sequence else as_dataset(own_name, part, **options)
    if all(rows[key] is parts[key] for key in parts):
        return dataset
    duplicate = copy.copy(dataset)
    if is_single:
        replaced = rows[0]
    elif isinstance(held, dict):
        replaced = rows
    else:
        replaced = tuple(rows.values())
    setattr(duplicate, _WRAPPERS[wrapper], replaced)
    return duplicate


def _refuse_labels(name: str, dataset: object, parts: Any) -> None:
    for part in parts:
        is_series = hasattr(type(part), "iloc") and not hasattr(type(part), "columns")
        if is_series and not numpy.array_equal(part.index, numpy.arange(len(part))):
            raise ValueError(
                f"{name} is a {type(dataset).__name__} over a Series, which it would read by label "
                "and not by position: give it series.to_numpy()"
            )
