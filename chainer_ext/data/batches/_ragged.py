"""A column of arrays whose first axis varies."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Union

import numpy

from chainer_ext.protocols import Array, Example, Indices

_LONG = 1024  # Bytes of a row from which a copy of each is quicker than one gather of all.


class Ragged:
    """Row i is ``values[starts[i] : starts[i] + lengths[i]]``.

    Args:
        starts: None if the rows lie end to end in memory of their own.
    """

    __slots__ = ("_is_compact", "lengths", "starts", "values")

    def __init__(self, values: Array, starts: Indices | None, lengths: Indices) -> None:
        self._is_compact = starts is None
        self.values, self.lengths = values, lengths
        self.starts = lengths.cumsum() - lengths if starts is None else starts

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Array]:
        values, stops = self.values, (self.starts + self.lengths).tolist()
        return iter([values[start:stop] for start, stop in zip(self.starts.tolist(), stops)])

    def __reduce__(self) -> tuple[object, ...]:
        return Ragged, (self.compact().values, None, self.lengths)

    @classmethod
    def join(cls, parts: list[Ragged], places: Indices) -> Ragged:
        """The rows of all `parts`, of which the i-th goes to row ``places[i]``."""
        rows = places.argsort()
        lengths = numpy.concatenate([part.lengths for part in parts])
        first = parts[0].values
        if width := _short_width(first, lengths):
            pieces = [part._windows(width) for part in parts]
            values = numpy.concatenate(pieces, dtype=first.dtype)
            values = values.reshape(len(values) * width, *first.shape[1:])
            starts = rows * width
        else:
            values = numpy.concatenate([row for part in parts for row in part], dtype=first.dtype)
            starts = (lengths.cumsum() - lengths)[rows]
        return cls(values, starts, lengths[rows])

    def cut(self, rows: slice) -> Ragged:
        """Some of the rows, in the same memory."""
        return Ragged(self.values, self.starts[rows], self.lengths[rows])

    @property
    def has_short_rows(self) -> bool:
        return bool(_short_width(self.values, self.lengths))

    def _windows(self, width: int) -> Array:
        """For each row a copy of `width` values from its start on, whatever follows the row."""
        values = self.values
        last_start = len(values) - width
        if not len(values):
            return numpy.zeros((len(self), width, *values.shape[1:]), values.dtype)
        if last_start < 0 or not values.flags.c_contiguous:
            return values.take(self.starts[:, None] + numpy.arange(width), 0, None, "clip")
        # Item i of this view is the bytes of values[i : i + width], so NumPy copies a row in one
        # piece. The benchmark's tokens row rests on that.
        step = values.nbytes // len(values)
        items: Array = numpy.ndarray(last_start + 1, f"V{width * step}", values, 0, (step,))
        result = items[numpy.minimum(self.starts, last_start)].view(values.dtype)
        result = result.reshape(len(self), width, *values.shape[1:])
        for row in (self.starts > last_start).nonzero()[0].tolist():
            rest = values[self.starts[row] :]
            result[row, : len(rest)] = rest
        return result

    def compact(self) -> Ragged:
        if self._is_compact:
            return self
        result = Ragged(self.values, None, self.lengths)
        if (sources := result._sources(self.starts)) is None:
            result.values = numpy.concatenate(list(self), dtype=self.values.dtype)
        else:
            result.values = self.values.take(sources, 0)
        return result

    def _sources(self, starts: Indices) -> Indices | None:
        """Where each value comes from, if the rows come from `starts`. None for long rows."""
        total = int(self.starts[-1] + self.lengths[-1])
        if total * self.values.strides[0] > _LONG * len(self):
            return None
        sources = (starts - self.starts).repeat(self.lengths)
        sources += numpy.arange(total)
        return sources

    def padded(self, padding: object) -> Array:
        values = self.values
        fill = numpy.asarray(padding).astype(values.dtype)  # -1 is 255 in uint8, as in Chainer.
        if width := _short_width(values, self.lengths):
            result = self._windows(width)
            result[_gaps(width).take(self.lengths, 0)] = fill
            return result
        result = numpy.empty((len(self), int(self.lengths.max()), *values.shape[1:]), values.dtype)
        for target, row in zip(result, self):
            target[: len(row)] = row
            target[len(row) :] = fill
        return result


def _short_width(values: Array, lengths: Indices) -> int:
    """The length of the longest row, or 0 if the rows are best copied one by one."""
    longest = int(lengths[lengths.argmax()])  # Quicker than `max`.
    # Bytes count as four, which bounds the tables of `_gaps`.
    is_short = values.size and longest * max(values.nbytes // len(values), 4) <= _LONG
    return longest if is_short else 0


@functools.lru_cache(maxsize=128)
def _gaps(width: int) -> Array:
    """Row n is False n times, and then True. Looking rows up is quicker than comparing."""
    return ~numpy.tri(width + 1, width, -1, bool)


#: One field of all the examples of a batch. A list holds values that NumPy does not stack.
Column = Union[Array, Ragged, list[Example]]
