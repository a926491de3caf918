"""Where a source puts what it reads, and the result that is made of that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy

from chainer_ext.data.batches import AnyBatch, Columns, Stacker
from chainer_ext.data.columns._selection import Selection
from chainer_ext.loading._task import EpochKey, Span, Task
from chainer_ext.protocols import Example
from chainer_ext.user_code.calling import Scope
from chainer_ext.user_code.inspection import copy_example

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
    """Copies each example that user code computes, as it is read: into columns, if it fits them.

    Threads and workers bring subclasses.

    Args:
        copy: Copies an example that fits no columns. By default, `copy_example`.
        shares_read_only: Whether read-only arrays are passed on as they are.
    """

    #: Whether the batch is to be pickled, which turns columns into rows where it arrives.
    is_sent = False

    def __init__(
        self, task: Task, copy: Callable[[Example], Example] | None, shares_read_only: bool
    ) -> None:
        self._task = task
        self._copy = copy or copy_example
        self._shares_read_only = shares_read_only
        self.clear()

    def clear(self) -> None:
        self.bad_examples: list[BadExample] = []
        self.rows: Columns | list[Example] = []
        self._stacker: Stacker | None = None

    def _new_stacker(self) -> Stacker:
        copy = self._copy
        count = len(self._task.indices)
        return Stacker(count, numpy.empty, lambda example, _: copy(example), self._shares_read_only)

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
        self._stack(examples)

    def _stack(self, examples: Iterator[Example]) -> None:
        self._stacker = self._stacker or self._new_stacker()
        self._stacker.extend(examples)

    def contents(self) -> Columns | list[Example]:
        return self.rows if self._stacker is None else self._stacker.result()


class FreshSink(Sink):
    """Takes examples that are new memory already."""

    def __init__(self, task: Task) -> None:
        super().__init__(task, None, shares_read_only=True)

    def add_examples(self, examples: Iterator[Example], scope: Scope) -> None:
        self.rows = [*self.rows, *examples]
