"""The columns under a bootstrap view, and their split into training and validation rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
from chainer import datasets
from numpy.typing import ArrayLike

from chainer_ext import messages
from chainer_ext.data.batches import Uploads, get_device, is_gpu_array, send
from chainer_ext.data.bootstrap._units import Units
from chainer_ext.data.columns import (
    LazyColumn,
    as_column,
    as_lazy,
    is_lazy_array,
    is_table,
    take_rows,
)
from chainer_ext.protocols import Example, Indices
from chainer_ext.user_code import randomness
from chainer_ext.user_code.inspection import nests


class Table:
    """Features, and labels if there are any. Each is a column or a nest of columns."""

    def __init__(self, features: Any, labels: Any, device: Any) -> None:
        data = _as_columns("features", features)
        if labels is not None:
            data = data, _as_columns("labels", labels)
        lengths = nests.map_leaves(len, data)
        if len(set(nests.leaves(lengths))) != 1:
            shown = map(messages.brief, (lengths, None) if labels is None else lengths)
            raise ValueError(
                "all columns must have the same number of rows, but features have {} and labels "
                "have {}. A list of arrays counts as a list of columns".format(*shown)
            )
        self.length: int = next(nests.leaves(lengths))
        device = get_device(device)
        if device is not None and device.xp is not numpy:  # Moving a column means reading it.
            data = nests.map_leaves(lambda x: x[:] if isinstance(x, LazyColumn) else x, data)
        self.data = send(data, device)

    def __getitem__(self, rows: Indices) -> Example:
        uploads: Uploads = {}
        return nests.map_leaves(lambda column: take_rows(column, rows, uploads), self.data)

    def beside(self, name: str, values: ArrayLike) -> Any:
        """Checks that there is a value for each row."""
        column = as_lazy(name, values) if is_lazy_array(values) and not is_table(values) else values
        column = as_column(name, column)
        column = column[:] if isinstance(column, LazyColumn) else column
        array = numpy.asarray(column.get() if is_gpu_array(column) else column)
        if array.shape != (self.length,):
            raise ValueError(f"{name} must have {self.length} entries, not shape {array.shape}")
        return array


class HeldOut(NamedTuple):
    units: Indices
    #: In ascending order.
    rows: Indices
    #: How many units each stratum has left to train on.
    left: Indices


class Split:
    """Holds out the `given` rows, or else `size` random ones, which the seed fixes."""

    def __init__(self, units: Units, size: int, given: Indices | None) -> None:
        self.units, self._size, self._given = units, size, given
        self.seed = 0
        self._found: dict[int, HeldOut] = {}

    @property
    def held_out(self) -> HeldOut:
        if self.seed not in self._found:
            units, chosen = self.units, numpy.empty(0, numpy.intp)
            if self._given is not None:
                chosen = units.holding(self._given)
            elif self._size:
                chosen = units.hold_out(self._size, randomness.bits("validation", self.seed))
            left = units.tally() - units.tally(chosen)
            self._found = {self.seed: HeldOut(chosen, numpy.sort(units.rows(chosen)), left)}
        return self._found[self.seed]

    @property
    def n_training_rows(self) -> int:
        return self.units.length - len(self.held_out.rows)


def checked_rows(name: str, rows: ArrayLike, length: int) -> Indices:
    """Row numbers, or a mask, as distinct numbers in ascending order."""
    array = numpy.asarray(rows)
    if array.dtype == bool and array.shape == (length,):
        return numpy.flatnonzero(array)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be row numbers or a mask, not {messages.brief(rows)}")
    outside = array[(array < -length) | (array >= length)]
    if len(outside):
        raise ValueError(f"{name} has row {outside[0]}, but there are {length} rows")
    found = numpy.unique(array.astype(numpy.intp) % length)
    if len(found) < len(array):
        raise ValueError(f"{name} has a row more than once")
    return found


def _as_columns(name: str, value: Any) -> Any:
    """Keeps dicts, and lists or tuples of columns, as they are. Other sequences are one column."""
    if is_table(value):  # First, as one of SciPy's formats is a dict.
        return as_column(name, value)
    if is_lazy_array(value):
        return as_lazy(name, value)
    if type(value) in (datasets.TupleDataset, datasets.DictDataset):
        held = value._datasets
        keys = held if isinstance(held, dict) else range(len(held))
        columns = {key: _as_one_column(f"{name}[{key!r}]", held[key]) for key in keys}
        return columns if isinstance(held, dict) else tuple(columns.values())
    if type(value) is datasets.SubDataset:  # As `split_dataset` gives.
        rows = numpy.arange(value._start, value._finish)
        rows = rows if value._order is None else numpy.asarray(value._order)[rows]
        whole = _as_columns(name, value._dataset)
        return nests.map_leaves(lambda column: take_rows(column, rows, {}), whole)
    if isinstance(value, (Mapping, list, tuple)) and not value:
        raise ValueError(f"{name} must not be empty, but is {value!r}")
    if isinstance(value, Mapping):
        return {key: _as_columns(f"{name}[{key!r}]", item) for key, item in value.items()}
    if isinstance(value, (list, tuple)) and _holds_columns(value[0]):
        items = [_as_columns(f"{name}[{i}]", item) for i, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    return _as_one_column(name, value)


def _as_one_column(name: str, value: Any) -> Any:
    if is_lazy_array(value) and not is_table(value):
        return as_lazy(name, value)
    value = as_column(name, value)
    if isinstance(value, LazyColumn):
        return value
    try:
        array = value if is_gpu_array(value) else numpy.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is no array: {error}") from None
    if array.ndim == 0:
        raise TypeError(
            f"{name} must be an array, or a list, tuple or dict of some, not "
            f"{messages.brief(value)}"
        )
    return array


def _holds_columns(value: Any) -> bool:
    parts = [value] if is_table(value) else nests.leaves(value)
    return any(is_table(part) or getattr(part, "shape", ()) for part in parts)
