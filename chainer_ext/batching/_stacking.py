"""Stacks examples into columns as they are loaded, for as long as they are exactly alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy

from chainer_ext.batching._batch import Columns
from chainer_ext.batching._devices import is_plain
from chainer_ext.core import Array, Example, Layout

_ARRAYS = (numpy.ndarray, numpy.memmap)
_NUMBERS = frozenset(numpy.dtype(code).type for code in "?bhilqBHILQefdgFDG")
_IMMUTABLE = _NUMBERS | {bool, int, float, complex, str, bytes, type(None)}
_NO_PAIR: tuple[Example, Example] = (None, None)


class Stacker:
    """Takes up to `count` examples, and copies each at once, since a dataset may refill a buffer.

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
        self._count, self._empty, self._keep = count, empty, keep
        self._filled = 0
        #: For each field: its key, column, type, shape and dtype. Immutable values go in a list.
        self._slots: list[tuple[Any, ...]] = []
        self._kept: list[Example] = []

    def extend(self, examples: Iterator[Example]) -> None:
        for example in examples:
            if not (self._kept or self._slots):
                self._allocate(example)
            for unlike in self._fill(chain([example], examples)) if self._slots else [example]:
                columns, self._slots = [slot[1][: self._filled] for slot in self._slots], []
                for row in [*self._layout.rows(columns), unlike] if columns else [unlike]:
                    self._kept.append(self._keep(row, len(self._kept)))

    def _allocate(self, first: Example) -> None:
        self._kind, self._layout = type(first), Layout.of(first)
        fields = self._layout.split(first)
        if all(map(_is_stackable, fields)):
            self._slots = [
                (key, self._empty((self._count, *x.shape), x.dtype), type(x), x.shape, x.dtype)
                if type(x) in _ARRAYS
                else (key, [None] * self._count, type(x), None, None)
                for key, x in zip(self._layout.keys or range(len(fields)), fields)
            ]

    def _fill(self, examples: Iterator[Example]) -> list[Example]:
        """Stops at the first example that is unlike the others, and returns it in a list."""
        slots, kind, keys = self._slots, self._kind, self._layout.keys
        if kind is tuple and [slot[3] is None for slot in slots] == [False, True]:
            examples = self._fill_labelled(examples)
        is_bare, width = self._layout.kind is None, len(slots)
        # This loop is the loader's cost for each example, hence no calls and no helper objects.
        for row, example in enumerate(examples, self._filled):
            fields = (example,) if is_bare else example
            if type(example) is not kind or len(fields) != width or (keys and (*fields,) != keys):
                return [example]
            for key, column, type_, shape, dtype in slots:
                x = fields[key]
                if type(x) is not type_ or (
                    shape and (x.shape != shape or (x.dtype is not dtype and not _same(x, dtype)))
                ):
                    return [example]
                column[row] = x
            self._filled = row + 1
        return []

    def _fill_labelled(self, examples: Iterator[Example]) -> Iterator[Example]:
        """The same loop for an array and a label, which gains 10% on light examples.

        Returns the examples that it has left.
        """
        (_, arrays, kind, shape, dtype), (_, labels, label_kind, _, _) = self._slots
        for row, example in enumerate(examples, self._filled):
            x, label = example if type(example) is tuple and len(example) == 2 else _NO_PAIR
            is_alike = type(x) is kind and x.dtype is dtype and x.shape == shape
            if not is_alike or type(label) is not label_kind:
                self._filled = row
                return chain([example], examples)
            arrays[row], labels[row] = x, label
        self._filled = row + 1
        return examples

    def result(self) -> Columns | list[Example]:
        if not self._slots:
            return self._kept
        columns = []
        for _, column, type_, _, _ in self._slots:
            column = column if self._filled == self._count else column[: self._filled]
            columns.append(numpy.array(column, type_) if type_ in _NUMBERS else column)
        return Columns(self._layout, columns)


def _is_stackable(value: Example) -> bool:
    if type(value) in _ARRAYS:
        return bool(value.ndim) and is_plain(value.dtype)
    return type(value) in _IMMUTABLE


def _same(array: Array, plain: numpy.dtype[Any]) -> bool:
    return array.dtype == plain and is_plain(array.dtype)
