"""One batch, as a worker process reads it."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy

from chainer_ext.batching import Columns, Stacker
from chainer_ext.core import Example, Scope, Task, nests
from chainer_ext.executors.processes._codec import ResultPickler
from chainer_ext.sources import Loader, Selection, Sink


class StackingSink(Sink):
    """Copies every example at once, so a converter never sees the dataset's own memory."""

    def __init__(self, loader: Loader, task: Task, pickler: ResultPickler) -> None:
        def keep(example: Example, row: int) -> Example:
            try:
                return nests.detach(example) if task.convert else pickler.freeze(example)
            except Exception as error:
                raise TypeError(
                    f"the example at index {task.indices[row]}, a {type(example).__name__}, "
                    f"cannot be sent from a worker: {error}"
                ) from error

        # Stack in shared memory only what will be sent as it is.
        empty = pickler.empty if loader.stacks or not task.convert else numpy.empty
        self._new_stacker = functools.partial(Stacker, len(task.indices), empty, keep)
        super().__init__(loader.guard)

    def clear(self) -> None:
        self.rows, self._stacker = [], self._new_stacker()

    def add_selection(self, selection: Selection) -> None:
        self.rows = selection.stack()

    def add_stored(self, examples: list[Example]) -> None:
        self._stacker.extend(iter(examples))

    def add_examples(self, examples: Iterator[Example], scope: Scope) -> None:
        self._stacker.extend(examples)

    def contents(self) -> Columns | list[Example]:
        return self.rows or self._stacker.result()
