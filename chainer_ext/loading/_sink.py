"""Where a source puts what it reads, and the result that is made of that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy

from chainer_ext.data.batches import AnyBatch, Batch, Columns, Stacker
from chainer_ext.data.columns import Selection
from chainer_ext.loading._refills import Witnesses
from chainer_ext.loading._task import EpochKey, Span, Task
from chainer_ext.protocols import Example
from chainer_ext.user_code.calling import Scope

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
    """Collects the examples of one batch. Threads and workers bring subclasses.

    Args:
        copy: Copies each example that user code computes. None passes it on, as Chainer does.
        witnesses: They are shown the examples that are passed on.
    """

    #: Whether the batch is to be pickled, which turns columns into rows where it arrives.
    is_sent = False

    def __init__(
        self,
        task: Task,
        copy: Callable[[Example], Example] | None = None,
        witnesses: Witnesses | None = None,
    ) -> None:
        self._task = task
        self._copy = copy
        self.witnesses = witnesses
        self.clear()

    def clear(self) -> None:
        self.bad_examples: list[BadExample] = []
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
        rows = self.rows = Batch(self.rows)
        if self.witnesses is not None and self.witnesses.wants_more:
            for example in examples:
                rows.append(example)
                self.witnesses.add(example)
                if not self.witnesses.wants_more:
                    break
        rows.extend(examples if self._copy is None else map(self._copy, examples))

    def contents(self) -> Columns | list[Example]:
        return self.rows


class ColumnSink(Sink):
    """Copies each example into the batch's columns as it is read, or by `copy` if it fits none."""

    def clear(self) -> None:
        super().clear()
        self._stacker: Stacker | None = None

    def _new_stacker(self) -> Stacker:
        copy = self._copy
        assert copy is not None
        return Stacker(len(self._task.indices), numpy.empty, lambda example, _: copy(example))

    def add_examples(self, examples: Iterator[Example], scope: Scope) -> None:
        self._stack(examples)

    def _stack(self, examples: Iterator[Example]) -> None:
        self._stacker = self._stacker or self._new_stacker()
        self._stacker.extend(examples)

    def contents(self) -> Columns | list[Example]:
        return self.rows if self._stacker is None else self._stacker.result()
