"""A column of arrays whose first axis varies."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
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
        whole = cls(parts[0].values, None, numpy.concatenate([part.lengths for part in parts]))
        if (sources := whole._sources(numpy.concatenate([part.starts for part in parts]))) is None:
            pieces = [row for part in parts for row in part]
        else:
            first_rows = list(accumulate(map(len, parts[:-1]), initial=0))
            cuts = [*whole.starts[first_rows].tolist(), None]
            pieces = [x.values.take(sources[a:b], 0) for x, a, b in zip(parts, cuts, cuts[1:])]
        values = numpy.concatenate(pieces, dtype=whole.values.dtype)
        rows = places.argsort()
        return cls(values, whole.starts[rows], whole.lengths[rows])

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
        values, longest = self.values, int(self.lengths.max())
        fill = numpy.asarray(padding).astype(values.dtype)  # -1 is 255 in uint8, as in Chainer.
        if not longest or longest * values.strides[0] > _LONG:
            result = numpy.empty((len(self), longest, *values.shape[1:]), values.dtype)
            for target, row in zip(result, self):
                target[: len(row)], target[len(row) :] = row, fill
            return result
        steps = numpy.arange(longest)
        if values.flags.c_contiguous and self.starts.max() + longest <= len(values):
            # A view whose i-th row is values[i : i + longest], so each row is copied in one piece.
            shape = len(values) - longest + 1, longest, *values.shape[1:]
            strides = values.strides[0], *values.strides
            result = numpy.ndarray(shape, values.dtype, values, 0, strides)[self.starts]
        else:
            result = values.take(self.starts[:, None] + steps, 0, None, "clip")
        result[steps >= self.lengths[:, None]] = fill
        return result


#: One field of all the examples of a batch. A list holds values that NumPy does not stack.
Column = Union[Array, Ragged, list[Example]]
