"""Converters: from a batch to arrays on a device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import chainer
import numpy

from chainer_ext.data.batches._batch import Batch, Columns, ConvertedBatch
from chainer_ext.data.batches._devices import get_device, is_gpu_array, is_plain, send
from chainer_ext.data.batches._ragged import Column, Ragged
from chainer_ext.protocols import Example, Indices
from chainer_ext.user_code.inspection import Layout, copy_array, nests, stack_copies


def concat_examples(batch: Any, device: Any = None, padding: Any = None) -> Any:
    """Stacks a batch into arrays, with the results of ``chainer.dataset.concat_examples``.

    An untouched batch from one of our iterators is not restacked row by row. The arrays for
    the CPU may then share their memory with the batch's rows, where Chainer's returns a copy.
    Unlike Chainer's, it also pads lists of numbers, and takes any mapping for a dict.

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


def concat_for_chainer(batch: object, device: Any, padding: Example) -> Example:
    """What Chainer's ``concat_examples`` asks first, once it is repaired. The result is new memory.

    Returns ``NotImplemented`` for a batch that is not from one of our iterators.
    """
    if isinstance(batch, ConvertedBatch):
        sent = send(batch.arrays, device)
        own = set(map(id, nests.leaves(batch.arrays)))
        return nests.map_leaves(lambda x: copy_array(x) if id(x) in own else x, sent)
    if not isinstance(batch, Batch):
        return NotImplemented
    # An upload makes new memory by itself.
    is_uploaded = isinstance(device, chainer.backend.GpuDevice)
    rows = batch.take_columns(copies=is_gpu_array if is_uploaded else _is_array) or batch.copy()
    return send(concat_rows(rows, padding), device)


def _is_array(column: object) -> bool:
    return hasattr(column, "dtype")


def concat_rows(
    rows: Columns | list[Example], padding: Example, indices: Indices | None = None
) -> Example:
    """`indices` are those of the rows in their dataset, for the error to name."""
    stacked = rows.take_columns() if isinstance(rows, Batch) else None
    if isinstance(rows, Columns):
        stacked = rows
    elif stacked is None and isinstance(rows, list) and rows:
        if isinstance(rows[0], Mapping) and not isinstance(rows[0], dict):
            rows = list(map(dict, rows))
        layout = Layout.of(rows[0])
        if fields := layout.columns(rows):
            stacked = Columns(layout, list(map(list, fields)))
    try:
        if stacked is None:
            return chainer.dataset.concat_examples(rows, None, padding)
        return join_columns(stacked, padding)
    except ValueError as error:
        _name_the_odd_one(error, rows.rows() if isinstance(rows, Columns) else rows, indices)
        raise


def _stack(values: Sequence[Example]) -> Column:
    """Stacks NumPy's numbers of one type, and arrays that are alike but for their length."""
    first = values[0]
    is_array = type(first) is numpy.ndarray
    is_numpys = (is_array or isinstance(first, numpy.number)) and is_plain(first.dtype)
    if not is_numpys or len(set(map(type, values))) > 1:
        return list(values)
    if is_array and len(set(map(attrgetter("dtype"), values))) > 1:
        return list(values)
    if not is_array:
        return numpy.array(values, first.dtype)
    if len(set(map(attrgetter("shape"), values))) == 1:
        return stack_copies(values)
    try:
        return Ragged(numpy.concatenate(values), None, numpy.array(list(map(len, values))))
    except ValueError:  # They differ in more than their length.
        return list(values)


def join_columns(stacked: Columns, padding: Example) -> Example:
    layout, arrays = stacked.layout, []
    is_padded_by_field = layout.kind is not None and isinstance(padding, layout.kind)
    for number, column in enumerate(stacked.columns):
        if isinstance(column, list):
            column = _stack(column)
        if isinstance(column, (list, Ragged)):
            key = layout.keys[number] if layout.keys else number
            fill = padding[key] if is_padded_by_field else padding
            if isinstance(column, Ragged) and fill is not None:
                column = column.padded(fill)
            else:
                column = _concat_values(list(column), fill, layout)
        arrays.append(column)
    return layout.join(arrays)


def _concat_values(values: list[Example], padding: Example, layout: Layout) -> Example:
    """What Chainer makes of one field, except that lists of numbers are padded too."""
    is_number = isinstance(values[0], (int, float, numpy.number))
    if is_number and is_plain((array := numpy.asarray(values)).dtype):
        return array
    if padding is not None and all(map(nests.is_number_list, values)):
        lengths = numpy.array(list(map(len, values)))
        if lengths.min() < lengths.max():
            flat = numpy.array(list(chain.from_iterable(values)))
            return Ragged(flat, None, lengths).padded(padding)
    if layout.kind is None:
        return chainer.dataset.concat_examples(values, None, padding)
    return chainer.dataset.concat_examples(list(zip(values)), None, (padding,))[0]


def _name_the_odd_one(error: ValueError, rows: list[Example], indices: Indices | None) -> None:
    """Raises a better error than NumPy's, if the rows' shapes are the cause."""

    def shape(leaf: Example) -> tuple[int, ...]:
        return (len(leaf),) if isinstance(leaf, list) else getattr(leaf, "shape", ())

    shapes = [tuple(map(shape, nests.leaves(row, nests.is_number_list))) for row in rows]
    ranking = [each for each, _ in Counter(shapes).most_common()]
    if len(ranking) > 1:
        # Padding cannot mend another number of axes, so such an example is the one to name.
        axes = [[len(x) for x in each] for each in ranking]
        odd = next((x for x, own in zip(ranking, axes) if own != axes[0]), ranking[-1])
        row = shapes.index(odd)
        name = f"example {row} of the batch"
        if indices is not None:
            name = f"the example at index {indices[row]}"
        raise ValueError(
            f"cannot stack a batch in which most shapes are {ranking[0]}, but {name} has {odd}. "
            "For unequal sizes, pass padding=. If the shape changes with the epoch, give the "
            'iterator last_batch="short" or "drop", so that no batch spans two'
        ) from error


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
