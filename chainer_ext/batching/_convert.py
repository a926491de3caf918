"""Converters: from a batch to arrays on a device."""

from __future__ import annotations

import functools
from typing import Any

import chainer
import numpy

from chainer_ext.batching._batch import Batch, ConvertedBatch, _form
from chainer_ext.batching._devices import get_device, send
from chainer_ext.batching._ragged import Ragged
from chainer_ext.batching._structure import Layout, is_plain, leaves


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
    columns = batch.take_columns() if isinstance(batch, Batch) else None
    if columns is None:
        layout, columns = Layout(tuple), _columns_of(batch)
    else:
        layout = batch.layout
    stacked = join_columns(layout, columns, padding) if columns else _concat_rows(batch, padding)
    return send(stacked, device)


def _columns_of(rows: Any) -> list[Any] | None:
    """The columns of tuples whose fields are alike but for their first axis. Else None."""
    if type(rows) is not list or set(map(type, rows)) != {tuple} or len(set(map(len, rows))) != 1:
        return None
    columns: list[Any] = []
    for values in zip(*rows):
        first = values[0]
        is_array = type(first) is numpy.ndarray
        if not (is_array or isinstance(first, numpy.number)) or not is_plain(first.dtype):
            return None
        if len(set(map(type, values))) > 1:
            return None
        forms = set(map(_form, values)) if is_array else set()
        if len(forms) < 2:
            columns.append(numpy.array(values, first.dtype))
        elif len({(len(shape), shape[1:], dtype) for shape, dtype in forms}) == 1:
            lengths = numpy.array(list(map(len, values)))
            columns.append(Ragged(numpy.concatenate(values), None, lengths))
        else:
            return None
    return columns


def _concat_rows(rows: Any, padding: Any) -> Any:
    try:
        return chainer.dataset.concat_examples(rows, None, padding)
    except ValueError as error:
        shapes = {tuple(getattr(leaf, "shape", ()) for leaf in leaves(row)) for row in rows}
        if len(shapes) < 2 or padding is not None:
            raise
        first, second = sorted(shapes)[:2]
        raise ValueError(
            f"cannot stack examples of unequal shapes, such as {first} and {second}: pass "
            "padding=. If their shape changes with the epoch, give the iterator "
            'last_batch="short" or "drop", so that no batch spans two'
        ) from error


def join_columns(layout: Layout, columns: list[Any], padding: Any = None) -> Any:
    """What `concat_examples` gives for rows that are stacked already."""
    for i, column in enumerate(columns):
        if type(column) is list:  # Python's numbers or strings.
            columns[i] = _concat_values(column, layout.spread(padding, len(columns))[i])
        elif type(column) is Ragged:
            fill = layout.spread(padding, len(columns))[i]
            columns[i] = _concat_rows(list(column), None) if fill is None else column.padded(fill)
    return layout.join(columns)


def _concat_values(values: list[Any], padding: Any) -> Any:
    if not isinstance(values[0], numpy.ndarray):
        array = numpy.asarray(values)
        if is_plain(array.dtype):
            return array
    return _concat_rows(values, padding)


def stacking_padding(converter: object) -> tuple[Any] | None:
    """The padding, in a tuple, if `converter` is only ``concat_examples`` or a partial of that."""
    keywords = {}
    if type(converter) is functools.partial and not converter.args:
        keywords, converter = converter.keywords, converter.func
    is_ours = converter is concat_examples or converter is chainer.dataset.concat_examples
    return (keywords.get("padding"),) if is_ours and set(keywords) <= {"padding"} else None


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
