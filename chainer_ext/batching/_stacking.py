"""Stacks examples into columns as they are loaded, for as long as they are exactly alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy
from numpy.typing import NDArray

from chainer_ext.batching._batch import Batch
from chainer_ext.batching._structure import Layout, is_plain

_ARRAYS = (numpy.ndarray, numpy.memmap)
_NUMBERS = frozenset(numpy.dtype(code).type for code in "?bhilqBHILQefdgFDG")
_IMMUTABLE = _NUMBERS | {bool, int, float, complex, str, bytes, type(None)}


def stack(
    examples: Iterator[Any],
    count: int,
    empty: Callable[[tuple[int, ...], numpy.dtype[Any]], NDArray[Any]],
    keep: Callable[[Any, int], Any],
) -> tuple[Layout, list[Any]] | list[Any]:
    """Returns the layout and columns of `count` examples, or else a list of the examples.

    Each example is copied before the next is drawn, since a dataset may refill one buffer.

    Args:
        empty: Allocates a column.
        keep: Copies an example that cannot be stacked, given with its row number.
    """
    first = next(examples)
    kind = type(first)
    layout = Layout(kind if kind in (tuple, dict) else None, tuple(first) if kind is dict else ())
    fields: Any = first if kind is tuple else tuple(first.values()) if kind is dict else (first,)
    examples = chain([first], examples)
    if not fields or not all(map(_is_stackable, fields)):
        return [keep(example, row) for row, example in enumerate(examples)]

    # For each field: its key, column, type, shape and dtype. Immutable values need only a list.
    slots: list[tuple[Any, Any, Any, Any, Any]] = [
        (key, empty((count, *x.shape), x.dtype), type(x), x.shape, x.dtype)
        if type(x) in _ARRAYS
        else (key, [None] * count, type(x), None, None)
        for key, x in zip(layout.keys or range(len(fields)), fields)
    ]
    is_bare, width, keys = layout.kind is None, len(slots), layout.keys
    # This loop is the loader's cost for each example, hence no calls and no helper objects.
    for row, example in enumerate(examples):
        fields = (example,) if is_bare else example
        if type(example) is not kind or len(fields) != width or (keys and tuple(fields) != keys):
            break
        for key, column, type_, shape, dtype in slots:
            x = fields[key]
            if type(x) is not type_ or (
                shape and (x.shape != shape or (x.dtype is not dtype and not _same(x.dtype, dtype)))
            ):
                break
            column[row] = x
        else:
            continue
        break
    else:
        return layout, [
            numpy.array(column, type_) if type_ in _NUMBERS else column
            for _, column, type_, _, _ in slots
        ]

    stacked = layout.rows([slot[1][:row] for slot in slots])
    return [keep(x, row) for row, x in enumerate(chain(stacked, [example], examples))]


def _is_stackable(value: Any) -> bool:
    if type(value) in _ARRAYS:
        return bool(value.ndim) and is_plain(value.dtype)
    return type(value) in _IMMUTABLE


def _same(dtype: numpy.dtype[Any], plain: numpy.dtype[Any]) -> bool:
    return dtype == plain and is_plain(dtype)


def to_batch(stacked: tuple[Layout, list[Any]] | list[Any]) -> list[Any]:
    """The batch for a result of `stack`."""
    if isinstance(stacked, list):
        return stacked
    layout, columns = stacked
    return Batch.of(layout, [list(column) for column in columns], lambda: columns)
