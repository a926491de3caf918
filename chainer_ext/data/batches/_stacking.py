"""Stacks examples into columns as they are loaded, for as long as they are exactly alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy

from chainer_ext.data.batches._batch import Columns
from chainer_ext.data.batches._devices import is_plain
from chainer_ext.protocols import Array, Example
from chainer_ext.user_code.inspection import IMMUTABLE, Layout

_ARRAYS = (numpy.ndarray, numpy.memmap)


class _Slot(NamedTuple):
    """One field of the examples."""

    key: Any
    #: An array that the values are copied into, or a list of values that need no copy.
    column: Any
    kind: type
    #: The shape and the dtype of arrays that are copied.
    shape: tuple[int, ...] | None = None
    dtype: numpy.dtype[Any] | None = None


class Stacker:
    """Takes up to `count` examples, and copies each at once, since a dataset may refill a buffer.

    At the first example that is unlike the others it gives up stacking, and keeps them one by one.

    Args:
        empty: Allocates a column.
        keep: Copies an example that cannot be stacked, given with its row number.
    """

    def __init__(
        self,
        count: int,
        empty: Callable[[tuple[int, ...], numpy.dtype[Any]], Array],
        keep: Callable[[Example, int], Example],
    ) -> None:
        self._count = count
        self._empty, self._keep = empty, keep
        self._filled = 0
        self._slots: list[_Slot] = []
        self._kept: list[Example] = []

    def extend(self, examples: Iterator[Example]) -> None:
        for example in examples:
            if not (self._kept or self._slots):
                self._allocate(example)
            if not self._slots:
                self._kept.append(self._keep(example, len(self._kept)))
            elif unlike := self._fill(chain([example], examples)):
                self._unstack(*unlike)

    def _allocate(self, first: Example) -> None:
        self._kind = type(first)
        self._layout = Layout.of(first)
        fields = self._layout.split(first)
        if all(map(_is_stackable, fields)):
            keys = self._layout.keys or range(len(fields))
            self._slots = [self._slot(key, value) for key, value in zip(keys, fields)]

    def _slot(self, key: object, value: Example) -> _Slot:
        kind = type(value)
        if kind not in _ARRAYS:
            return _Slot(key, [None] * self._count, kind)
        column = self._empty((self._count, *value.shape), value.dtype)
        return _Slot(key, column, kind, value.shape, value.dtype)

    def _unstack(self, unlike: Example) -> None:
        rows = self._layout.rows([slot.column[: self._filled] for slot in self._slots])
        self._slots = []
        self._kept = [self._keep(row, number) for number, row in enumerate([*rows, unlike])]

    def _fill(self, examples: Iterator[Example]) -> list[Example]:
        """Stops at the first example that is unlike the others, and returns it in a list."""
        kind, keys = self._kind, self._layout.keys
        slots: list[Any] = list(map(tuple, self._slots))  # A plain tuple is quicker to unpack.
        if kind is tuple and [slot.kind in IMMUTABLE for slot in self._slots] == [False, True]:
            examples = self._fill_labelled(examples) if self._slots[0].shape else examples
        is_bare = self._layout.kind is None
        # This loop is the loader's cost for each example, hence no calls and no helper objects.
        for row, example in enumerate(examples, self._filled):
            fields = (example,) if is_bare else example
            if type(example) is not kind or len(fields) != len(slots):
                return [example]
            if keys and tuple(fields) != keys:
                return [example]
            for key, column, field_kind, shape, dtype in slots:
                x: Any = fields[key]
                if type(x) is not field_kind:
                    return [example]
                if shape and (x.shape != shape or (x.dtype is not dtype and not _has(x, dtype))):
                    return [example]
                column[row] = x
            self._filled = row + 1
        return []

    def _fill_labelled(self, examples: Iterator[Example]) -> Iterator[Example]:
        """The same loop for an array and a label, which gains 10% on the benchmark's augment row.

        Returns the examples that it has left.
        """
        kind: Any
        _, arrays, kind, shape, dtype = self._slots[0]
        _, labels, label_kind, *_ = self._slots[1]
        for row, example in enumerate(examples, self._filled):
            if type(example) is tuple and len(example) == 2:
                x, label = example
                is_alike = type(x) is kind and x.dtype is dtype and x.shape == shape
                if is_alike and type(label) is label_kind:
                    arrays[row] = x
                    labels[row] = label
                    continue
            self._filled = row
            return chain([example], examples)
        self._filled = row + 1
        return examples

    def result(self) -> Columns | list[Example]:
        if not self._slots:
            return self._kept
        columns = []
        for slot in self._slots:
            column = slot.column if self._filled == self._count else slot.column[: self._filled]
            is_numpys_number = issubclass(slot.kind, numpy.generic)
            columns.append(numpy.array(column, slot.kind) if is_numpys_number else column)
        return Columns(self._layout, columns)


def _is_stackable(value: Example) -> bool:
    if type(value) in _ARRAYS:
        return bool(value.ndim) and is_plain(value.dtype)
    return type(value) in IMMUTABLE


def _has(array: Array, plain: Any) -> bool:
    return bool(array.dtype == plain) and is_plain(array.dtype)
