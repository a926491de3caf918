"""Takes a step of the cursor, and has its batch loaded."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import chainer

from chainer_ext.core import EpochKey, Failure, Span, Task
from chainer_ext.datasets import EpochGroup
from chainer_ext.executors import PATIENCE, Executor, Prefetcher
from chainer_ext.ordering import Cursor, Planner
from chainer_ext.sources import Loader


class Pipeline:
    """The part of the iterators' base that loads. Each class supplies `_make_executor`."""

    dataset_timeout: float | None = None
    _planner: Planner
    _loader: Loader
    _epoch_datasets: EpochGroup
    _prefetcher: Prefetcher | None = None
    #: What the executor's workers know of the dataset.
    _version: object = None

    def _make_executor(self) -> Executor:
        raise NotImplementedError

    def _loads_by_epoch(self, cursor: Cursor) -> bool:
        """Whether nothing may be loading while an epoch ends."""
        return self._epoch_datasets.changes_each_epoch

    def _stall_advice(self) -> str:
        return ""

    def _warn_of_stall(self, task: Task) -> None:
        message = (
            f"still waiting for {task} after {self.dataset_timeout} s.{self._stall_advice()} "
            "If the dataset is only slow, raise dataset_timeout."
        )
        category = chainer.iterators.MultiprocessIterator.TimeoutWarning
        # Without a registry of what has been shown, the default filter lets it repeat.
        warnings.warn_explicit(message, category, __file__, 1, __name__)

    def _serve(self, cursor: Cursor) -> tuple[Cursor, Any]:
        """The cursor after the next batch, and that batch or its `Failure`."""
        if self._loads_by_epoch(cursor):
            return self._serve_by_epoch(cursor)
        after, spans = self._planner.step(cursor)
        if not spans:
            return after, Failure(StopIteration())
        task = Task(spans, self._loader.converter is not None)
        return after, self._load(task, _guesses(self._planner, after, task.convert, True))

    def _serve_by_epoch(self, cursor: Cursor) -> tuple[Cursor, Any]:
        """Loads the part of a batch that lies in one epoch before that epoch's hooks run."""
        datasets, convert = self._epoch_datasets, self._loader.converter is not None
        parts: list[Any] = []

        def load(spans: list[Span], complete: bool, guesses: Iterator[Task]) -> None:
            for span in spans[len(parts) :]:
                task = Task([span], convert and complete and len(spans) == 1)
                parts.append(self._load(task, guesses))

        def on_end(spans: list[Span], complete: bool, key: EpochKey) -> int:
            load(spans, complete, iter(()))
            datasets.catch_up(key.epoch)
            return len(self._loader.dataset)

        datasets.catch_up(cursor.key.epoch)
        if self._planner.repeat:  # An evaluation follows its epoch, so it is meant to see that.
            datasets.warn_if_ahead(cursor.key.epoch)
        after, spans = self._planner.step(cursor, on_end)
        load(spans, True, _guesses(self._planner, after, convert, False))
        failures = [part for part in parts if type(part) is Failure]
        if failures or len(parts) < 2:
            return after, (failures or parts or [Failure(StopIteration())])[0]
        batch = [example for part in parts for example in part]
        try:
            return after, self._loader.convert(batch, Task(spans, True)) if convert else batch
        except Exception as error:
            return after, Failure(error)

    def _load(self, task: Task, guesses: Iterator[Task]) -> Any:
        loader, prefetcher = self._loader, self._prefetcher
        version = loader, len(loader.dataset), self._epoch_datasets.revision()
        if prefetcher is None or version != self._version:
            self._close(PATIENCE)
            prefetcher = self._prefetcher = Prefetcher(self._make_executor())
            self._version = version
            self._check_open()  # Another thread may have closed the old executor only.
        return prefetcher.load(task, guesses, self.dataset_timeout, self._warn_of_stall)

    def _drop_guesses(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.drop()

    def _check_open(self) -> None:
        pass

    def _close(self, patience: float = 1.0) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None:
            prefetcher.executor.close(patience)


def _guesses(
    planner: Planner, cursor: Cursor, convert: bool, across_epochs: bool
) -> Iterator[Task]:
    for spans in planner.forecast(cursor, across_epochs):
        yield Task(spans, convert)
