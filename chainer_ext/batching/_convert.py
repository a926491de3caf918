"""Converters: from a batch to arrays on a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import numpy

from chainer_ext.batching._batch import Batch, Columns, ConvertedBatch, _form
from chainer_ext.batching._devices import get_device, is_plain, send
from chainer_ext.batching._ragged import Column, Ragged
from chainer_ext.core import Example, Layout, nests


def concat_examples(batch: Any, device: Any = None, padding: Any = None) -> Any:
    """Stacks a batch into arrays, with the results of ``chainer.dataset.concat_examples``.

    An untouched batch from one of our iterators is not restacked row by row. If workers stacked
    it, the arrays returned for the CPU share their memory with the batch's rows.

    Args:
        batch: A list of examples, or a batch from an iterator that has a ``converter``.
        device: Where to send the arrays; None leaves them where they are.
        padding: What fills the gaps between examples of unequal shape: one value, or a tuple or
            dict of values. A batch that is converted already is left as it is.
    """
    if isinstance(batch, ConvertedBatch):
        return batch.arrays if device is None else send(batch.arrays, get_device(device))
    device = get_device(device)
    return send(concat_rows(batch, padding), device)


def concat_rows(rows: list[Example], padding: Example) -> Example:
    stacked = rows.take_columns() if isinstance(rows, Batch) else None
    if stacked is None and isinstance(rows, list) and rows:
        layout = Layout.of(rows[0])
        found = [_stack(values) for values in layout.columns(rows) or ()]
        if found and not any(column is None for column in found):
            stacked = Columns(layout, found)  # type: ignore[arg-type]
    return _concat_rows(rows, padding) if stacked is None else join_columns(stacked, padding)


def _stack(values: Sequence[Example]) -> Column | None:
    """None unless these are numbers of one type, or arrays that are alike but for their length."""
    first = values[0]
    if len(set(map(type, values))) > 1:
        return None
    if type(first) in (bool, int, float):
        return list(values)
    is_array = type(first) is numpy.ndarray
    if not (is_array or isinstance(first, numpy.number)) or not is_plain(first.dtype):
        return None
    forms = set(map(_form, values)) if is_array else set()
    if len(forms) < 2:
        return numpy.array(values, first.dtype)
    if len({(len(shape), shape[1:], dtype) for shape, dtype in forms}) > 1:
        return None
    return Ragged(numpy.concatenate(values), None, numpy.array(list(map(len, values))))


def _concat_rows(rows: Any, padding: Any) -> Any:
    try:
        return chainer.dataset.concat_examples(rows, None, padding)
    except ValueError as error:
        shapes = {tuple(getattr(leaf, "shape", ()) for leaf in nests.leaves(row)) for row in rows}
        if len(shapes) < 2 or padding is not None:
            raise
        first, second = sorted(shapes)[:2]
        raise ValueError(
            f"cannot stack examples of unequal shapes, such as {first} and {second}: pass "
            "padding=. If their shape changes with the epoch, give the iterator "
            'last_batch="short" or "drop", so that no batch spans two'
        ) from error


def join_columns(stacked: Columns, padding: Example) -> Example:
    """What `concat_examples` gives for rows that are stacked already."""
    layout, columns = stacked
    for i, column in enumerate(columns):
        if isinstance(column, (list, Ragged)):
            is_by_field = layout.kind and isinstance(padding, layout.kind)
            fill = padding[layout.keys[i] if layout.keys else i] if is_by_field else padding
            is_padded = isinstance(column, Ragged) and fill is not None
            columns[i] = column.padded(fill) if is_padded else _concat_values(list(column), fill)  # type: ignore[union-attr]
    return layout.join(columns)


def _concat_values(values: list[Any], padding: Any) -> Any:
    if not isinstance(values[0], numpy.ndarray):
        array = numpy.asarray(values)
        if is_plain(array.dtype):
            return array
    return _concat_rows(values, padding)


def unwrap_batch(batch: Any, device: Any = None) -> Any:
    """The converter for datasets whose items are whole batches, iterated with ``batch_size=1``.

    Returns the one item, with its arrays, however nested, on `device`.
    """
    device = get_device(device)
    if isinstance(batch, ConvertedBatch):
        return send(batch.arrays, device)
    if len(batch) != 1:
        raise ValueError(
            f"unwrap_batch needs a batch of one item, not {len(batch)}: "
            "give the iterator batch_size=1"
        )
    return send(batch[0], device)
