"""One batch, as a worker process reads it."""

from __future__ import annotations

import copy
import functools

import numpy

from chainer_ext.data.batches import Stacker
from chainer_ext.data.columns import Selection
from chainer_ext.loading import ColumnSink, Loader, Task, copy_fields
from chainer_ext.loading.executors.processes._codec import ResultPickler
from chainer_ext.protocols import Example


class StackingSink(ColumnSink):
    """Copies every example at once, so a converter never sees the dataset's own memory."""

    is_sent = True

    def __init__(self, loader: Loader, pickler: ResultPickler, task: Task) -> None:
        super().__init__(task)
        self._pickler = pickler
        self._is_sent_as_stacked = loader.stacks or not task.convert

    def _new_stacker(self) -> Stacker:
        empty = self._pickler.empty if self._is_sent_as_stacked else numpy.empty
        keep = functools.partial(_keep, self._task, self._pickler)
        return Stacker(len(self._task.indices), empty, keep)

    def add_selection(self, selection: Selection) -> None:
        self.rows = selection.stack()

    def add_stored(self, examples: list[Example]) -> None:
        self._stack(iter(examples))


def _keep(task: Task, pickler: ResultPickler, example: Example, row: int) -> Example:
    if task.convert:
        return _for_converter(example)
    try:
        return pickler.freeze(example)
    except Exception as error:
        raise TypeError(
            f"the example at index {task.indices[row]}, a {type(example).__name__}, "
            f"cannot be sent from a worker: {error}"
        ) from error


def _for_converter(example: Example) -> Example:
    """A deep copy, so that a converter which writes into it leaves the worker's dataset alone."""
    try:
        return copy.deepcopy(example)
    except (TypeError, copy.Error):  # It holds a handle or a lock, which the converter may drop.
        return copy_fields(example)
