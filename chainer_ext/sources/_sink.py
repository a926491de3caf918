"""Where a source puts what it reads, and the result that is made of that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy

from chainer_ext.batching import AnyBatch, Columns
from chainer_ext.core import EpochKey, Example, Scope, Span
from chainer_ext.sources._refills import RefillGuard
from chainer_ext.sources._selection import Selection

#: Examples to read: the offset of each in its span, and its index.
Claims = Iterator[tuple[int, numpy.intp]]


class Failure(NamedTuple):
    """An exception as a value, which a worker process sends with its traceback."""

    error: BaseException


class BadExample(NamedTuple):
    """An example that raised, and that ``on_error`` let pass."""

    key: EpochKey
    position: int
    dataset_index: int
    failure: Failure


class Result(NamedTuple):
    batch: AnyBatch
    bad_examples: Sequence[BadExample] = ()
    #: What to raise in place of serving the batch.
    failure: Failure | None = None

    @classmethod
    def failed(cls, error: BaseException) -> Result:
        return cls([], (), Failure(error))


class Sink:
    """Keeps the dataset's own objects in a list. Threads and workers bring subclasses."""

    def __init__(self, guard: RefillGuard) -> None:
        self._guard = guard
        self.bad_examples: list[BadExample] = []
        self.clear()

    def clear(self) -> None:
        self.rows: Columns | list[Example] = []

    def claim(self, span: Span) -> Claims | None:
        """The examples that the caller is to read. The indices are NumPy's, as in Chainer."""
        return enumerate(span.indices.flat)

    def cancel(self) -> None:
        """Leaves nothing for other threads to claim."""

    def add_columns(self, columns: Columns) -> None:
        self.rows = columns

    def add_selection(self, selection: Selection) -> None:
        self.rows = selection.rows()

    def add_stored(self, examples: list[Example]) -> None:
        """Takes a whole batch of examples that lay ready, so none was refilled."""
        self.rows = examples

    def add_examples(self, examples: Iterator[Example], scope: Scope) -> None:
        """Takes those of one span. Drawing them runs user code, so this is called in `scope`."""
        assert isinstance(self.rows, list)
        self.rows += self._guard.collect(examples, scope)

    def contents(self) -> Columns | list[Example]:
        return self.rows
