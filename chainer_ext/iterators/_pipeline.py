"""Takes a step of the cursor, and has its batch loaded."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import chainer
import numpy

from chainer_ext.core import BadExample, EpochKey, Failure, Salvaged, Span, Task
from chainer_ext.datasets import EpochGroup
from chainer_ext.executors import PATIENCE, Executor, Prefetcher
from chainer_ext.iterators._error_log import ErrorLog, give_up, served_indices
from chainer_ext.ordering import Cursor, Planner, most_spares, with_spares
from chainer_ext.sources import Loader

_SPARES = 4  # Sent with each example at first. A task that needs more is run again.


class Loaded(NamedTuple):
    #: A batch or a `Failure`.
    batch: Any
    spans: list[Span]
    bad: list[BadExample]


class Pipeline:
    """The part of the iterators' base that loads. Each class supplies `_make_executor`."""

    dataset_timeout: float | None = None
    _planner: Planner
    _loader: Loader
    _epoch_datasets: EpochGroup
    _errors: ErrorLog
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

    def _check_open(self) -> None:
        pass

    def _serve(self, cursor: Cursor) -> tuple[Cursor, Loaded]:
        """The cursor after the next step, and its batch."""
        if self._loads_by_epoch(cursor):
            return self._serve_by_epoch(cursor)
        after, spans = self._planner.step(cursor)
        if not spans:
            return after, Loaded(Failure(StopIteration()), [], [])
        task = tuple.__new__(Task, (spans, self._loader.converter is not None, b""))
        guesses = _guesses(self._planner, after, task.convert, True)
        return after, self._load(task, guesses)

    def _serve_by_epoch(self, cursor: Cursor) -> tuple[Cursor, Loaded]:
        """Loads the part of a batch that lies in one epoch before that epoch's hooks run."""
        convert = self._loader.converter is not None
        parts: list[Loaded] = []

        def load(spans: list[Span], complete: bool, guesses: Iterator[Task]) -> None:
            for span in spans[len(parts) :]:
                task = Task([span], convert and complete and len(spans) == 1)
                parts.append(self._load(task, guesses))

        def on_end(spans: list[Span], complete: bool, key: EpochKey) -> int:
            load(spans, complete, iter(()))
            return self._end_epoch(spans, complete, key)

        self._epoch_datasets.catch_up(cursor.key.epoch)
        if self._planner.repeat:  # An evaluation follows its epoch, so it is meant to see that.
            self._epoch_datasets.warn_if_ahead(cursor.key.epoch)
        after, spans = self._planner.step(cursor, on_end)
        load(spans, True, _guesses(self._planner, after, convert, False))
        if len(parts) < 2:
            return after, parts[0] if parts else Loaded(Failure(StopIteration()), [], [])
        batch: object = next((part.batch for part in parts if type(part.batch) is Failure), None)
        try:
            rows = [] if batch else [example for part in parts for example in part.batch]
            batch = batch or self._loader.finish(rows, Task(spans, convert), [])
        except Exception as error:
            batch = Failure(error)
        spans = [span for part in parts for span in part.spans]
        return after, Loaded(batch, spans, [bad for part in parts for bad in part.bad])

    def _end_epoch(self, spans: list[Span], complete: bool, key: EpochKey) -> int:
        self._epoch_datasets.catch_up(key.epoch)
        return len(self._loader.dataset)

    def _serve_after(self, cursor: Cursor, loaded: Loaded) -> tuple[Cursor, Loaded]:
        """Records the bad examples of a step, and goes on while its batch is empty."""
        first, failed = cursor, set[int]()
        while loaded.bad:
            failure = self._errors.excess(loaded.bad)
            self._errors = self._errors.record(loaded.bad)
            if failure is None and not loaded.batch:
                failed.update(bad.dataset_index for bad in loaded.bad)
                # Under last_batch="drop" some are never tried, so an epoch of failures will do.
                if cursor.epoch > first.epoch + 1 or _covers(failed, loaded.spans[-1]):
                    failure = give_up(loaded.bad[-1], "all examples of the epoch")
            if failure or loaded.batch:
                loaded = loaded._replace(batch=failure or loaded.batch)
                break
            cursor, loaded = self._serve(cursor)
        is_new_epoch = first.is_new_epoch or cursor.epoch > first.epoch
        return cursor._replace(is_new_epoch=is_new_epoch), loaded

    def _load(self, task: Task, guesses: Iterator[Task]) -> Loaded:
        if self._errors.on_error != "replace":
            return self._run(task, guesses)
        count, guesses = _SPARES, (_with_spares(guess, _SPARES) for guess in guesses)
        while True:
            loaded = self._run(_with_spares(task, count), guesses)
            is_whole = not loaded.bad or len(served_indices(*loaded[1:])) == len(task.indices)
            if is_whole or self._errors.excess(loaded.bad):
                return loaded
            if count >= max(map(most_spares, task.spans)):
                return loaded._replace(batch=give_up(loaded.bad[-1], "all examples of the epoch"))
            count, guesses = count * 4, iter(())

    def _run(self, task: Task, guesses: Iterator[Task]) -> Loaded:
        loader, prefetcher = self._loader, self._prefetcher
        datasets = self._epoch_datasets
        version = loader, len(loader.dataset), datasets.members and datasets.revision()
        if prefetcher is None or version != self._version:
            self._close(PATIENCE)
            prefetcher = self._prefetcher = Prefetcher(self._make_executor())
            self._version = version
            self._check_open()  # Another thread may have closed the old executor only.
        result = prefetcher.load(task, guesses, self.dataset_timeout, self._warn_of_stall)
        if type(result) is Salvaged:
            return Loaded(result.batch, task.spans, result.bad_examples)
        return tuple.__new__(Loaded, (result, task.spans, []))  # Quicker than the constructor.

    def _warn_of_stall(self, task: Task) -> None:
        message = (
            f"still waiting for {task} after {self.dataset_timeout} s.{self._stall_advice()} "
            "If the dataset is only slow, raise dataset_timeout."
        )
        category = chainer.iterators.MultiprocessIterator.TimeoutWarning
        # Without a registry of what has been shown, the default filter lets it repeat.
        warnings.warn_explicit(message, category, __file__, 1, __name__)

    def _drop_guesses(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.drop()

    def _close(self, patience: float = 1.0) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None:
            prefetcher.executor.close(patience)


def _guesses(
    planner: Planner, cursor: Cursor, convert: bool, across_epochs: bool
) -> Iterator[Task]:
    for spans in planner.forecast(cursor, across_epochs):
        yield Task(spans, convert)


def _with_spares(task: Task, count: int) -> Task:
    return Task([with_spares(span, count) for span in task.spans], task.convert)


def _covers(indices: set[int], span: Span) -> bool:
    plan = span.plan
    return plan.indices(0, 1)[0] in indices and bool(numpy.isin(plan.indices(), [*indices]).all())
