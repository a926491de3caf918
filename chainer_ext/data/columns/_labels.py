"""Numbers a column of labels, a chunk at a time, so that millions take little memory."""

from __future__ import annotations

from collections.abc import Iterator

import numpy

from chainer_ext import messages
from chainer_ext.protocols import Indices

_CHUNK = 1 << 19


class Labels:
    """A label for each row.

    Attributes:
        names: The distinct labels, in order. The number of a label is its place here.
    """

    def __init__(self, name: str, values: object) -> None:
        self._array = array = numpy.asarray(values)
        if array.ndim != 1 or not len(array):
            raise ValueError(f"{name} must be a sequence of labels, not {messages.brief(values)}")
        self._chunks = [slice(start, start + _CHUNK) for start in range(0, len(array), _CHUNK)]
        self._table = None
        if array.dtype.kind in "iu" and 0 <= array.min() <= array.max() < len(array):
            present = numpy.zeros(int(array.max()) + 1, bool)  # Small integers need no sort.
            for chunk in self._chunks:
                present[array[chunk]] = True
            self.names = numpy.flatnonzero(present)
            self._table = present.cumsum(dtype=numpy.intp) - 1
            return
        try:
            found = [numpy.unique(array[chunk]) for chunk in self._chunks]
            self.names = numpy.unique(numpy.concatenate(found))
            if any(label is None or label != label for label in self.names[[0, -1]]):
                raise TypeError("None and NaN are no labels")
        except TypeError as error:
            raise ValueError(f"{name} must be labels of one kind: {error}") from None

    def __len__(self) -> int:
        return len(self._array)

    def chunks(self) -> Iterator[tuple[slice, Indices]]:
        for chunk in self._chunks:
            labels, table = self._array[chunk], self._table
            yield chunk, self.names.searchsorted(labels) if table is None else table[labels]

    def numbers(self) -> Indices:
        """In the smallest dtype that holds them."""
        numbers = numpy.empty(len(self), numpy.min_scalar_type(len(self.names)))
        for chunk, found in self.chunks():
            numbers[chunk] = found
        return numbers
