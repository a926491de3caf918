"""Takes a step of the cursor, and has an executor load its batch.

::

    cursor ── planner.step ──▶ spans ──▶ Task ── executor.load ──▶ Result
                 │                                    ▲
                 └── planner.forecast ──▶ guesses ────┘

A batch may end one epoch and begin the next, and then has a span in each. There are two ways over
that end. Mostly nothing happens there, so `_step` plans on and loads all spans as one task. If user
code must run there, an epoch hook or a sampler beside threads, `_step_by_epoch` loads the old
epoch's span, lets that code run, and loads the rest.

The guesses of worker processes run ahead into the next epoch. Threads share the dataset, which the
script may edit between epochs, so their guesses stop at the end.

`serve` repeats this while ``on_error="skip"`` leaves a batch empty. Nothing here moves the
iterator: it gets the new cursor with the batch, so a call that Ctrl-C ends has changed nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy

from chainer_ext.data.epochs import EpochGroup
from chainer_ext.iterators._error_log import ErrorLog, give_up, served_indices
from chainer_ext.iterators.ordering import Cursor, Planner, Step, most_substitutes, with_substitutes
from chainer_ext.loading import Result, Span, Task
from chainer_ext.loading.executors import Executor

_SUBSTITUTES = 4  # Sent with each example at first. A task that needs more is run again.


class Served(NamedTuple):
    cursor: Cursor
    spans: list[Span]
    result: Result


class Pipeline:
    """What an iterator has while it is running. A copy or a pickle of it starts without one."""

    def __init__(
        self,
        executor: Executor,
        datasets: EpochGroup,
        errors: ErrorLog,
        take_digest: Callable[[], int | None] | None,
    ) -> None:
        """`take_digest` is for an executor whose workers have a copy of the dataset."""
        self.executor = executor
        self._loader = executor.loader
        self._datasets = datasets
        self._errors = errors
        self._convert = self._loader.options.converter is not None
        #: The dataset's length and revision, as the executor's workers know them.
        self._version: object = None
        self._take_digest = take_digest
        self._digest: int | None = None
        self.timeout: float | None = None

    def is_outdated(self) -> bool:
        """Whether the dataset may have been edited since the workers got their copy."""
        if self._take_digest is None or self._version is None:
            return False
        return self._digest is None or self._take_digest() != self._digest

    def serve(self, planner: Planner, cursor: Cursor) -> Served:
        """The next batch that is not empty, or a failure. It records the bad examples."""
        served = first = self._step(planner, cursor)
        if not first.result.bad_examples:
            return first
        failed: set[int] = set()
        while bad := served.result.bad_examples:
            failure = self._errors.excess(bad) or served.result.failure
            self._errors.record(bad)
            if failure is None and not served.result.batch:
                failed.update(each.dataset_index for each in bad)
                # Give up once every example has failed. Under last_batch="drop" some are never
                # tried, so also give up once a whole epoch has passed without a good one.
                if served.cursor.epoch > first.cursor.epoch + 1 or _covers(failed, served.spans):
                    failure = give_up(bad[-1], "all examples of the epoch")
            if failure or served.result.batch:
                served = served._replace(result=served.result._replace(failure=failure))
                break
            served = self._step(planner, served.cursor)
        is_new_epoch = served.cursor.epoch > cursor.epoch
        return served._replace(cursor=served.cursor._replace(is_new_epoch=is_new_epoch))

    def _step(self, planner: Planner, cursor: Cursor) -> Served:
        datasets = self._datasets
        # Samplers and hooks borrow the global generators, so threads must be idle meanwhile.
        if datasets.changes_each_epoch or (
            self.executor.shares_generators
            and (datasets.prepares or planner.ordering.runs_user_code(cursor))
        ):
            return self._step_by_epoch(planner, cursor)
        step = planner.step(cursor)
        while step.ends_epoch:
            step = self._next_epoch(planner, step)
        if not step.spans:
            return Served(step.cursor, [], Result.failed(StopIteration()))
        guesses = self._guesses(planner, step, across_epochs=not self.executor.shares_generators)
        return Served(step.cursor, step.spans, self._load(Task(step.spans, self._convert), guesses))

    def _step_by_epoch(self, planner: Planner, cursor: Cursor) -> Served:
        """Loads the part of a batch that lies in one epoch before that epoch's hooks run."""
        self._datasets.catch_up(cursor.key.epoch)
        # An evaluation comes after its epoch, and is meant to see the new state.
        if planner.repeat:
            self._datasets.warn_if_ahead(cursor.key.epoch)
        step, parts = planner.step(cursor), list[Result]()
        while True:
            if len(step.spans) > len(parts):
                is_whole = step.has_whole_batch and len(step.spans) == 1
                task = Task(step.spans[-1:], self._convert and is_whole)
                parts.append(self._load(task, self._guesses(planner, step, across_epochs=False)))
                step.spans[-1:] = task.spans
            if not step.ends_epoch:
                return Served(step.cursor, step.spans, self._join(parts, step.spans))
            self._datasets.catch_up(step.cursor.next_key.epoch)
            step = self._next_epoch(planner, step)

    def _guesses(self, planner: Planner, step: Step, across_epochs: bool) -> Iterator[Task]:
        """The tasks that are expected to follow `step`."""
        if across_epochs or not (step.ends_epoch or step.cursor.is_new_epoch):
            for spans in planner.forecast(step.cursor, across_epochs):
                yield Task(spans, self._convert)

    def _next_epoch(self, planner: Planner, step: Step) -> Step:
        length = self._datasets.length(self._loader.dataset, step.cursor.next_key.epoch)
        return planner.next_epoch(step, length)

    def _join(self, parts: list[Result], spans: list[Span]) -> Result:
        if len(parts) < 2:
            return parts[0] if parts else Result.failed(StopIteration())
        bad = [example for part in parts for example in part.bad_examples]
        for part in parts:
            if part.failure:
                return Result([], bad, part.failure)
        rows = [example for part in parts for example in part.batch]
        return self._loader.finish(Task(spans, self._convert), rows, bad)

    def _load(self, task: Task, guesses: Iterator[Task]) -> Result:
        """Under ``on_error="replace"``, the spans of `task` get the substitutes that were tried."""
        datasets, executor = self._datasets, self.executor
        version = len(self._loader.dataset), datasets.members and datasets.revision()
        if version != self._version:
            executor.refresh()
            if self._version is not None:
                self._loader.held_objects.look_again()
                self._loader.take_keys()
            self._digest = self._take_digest() if self._take_digest else None
            self._version = version
        if executor.shares_generators:  # Threads cannot seed for ``prepare_epoch``, so we call it.
            try:
                datasets.prepare(task.spans[0].key.epoch, self._loader.options.rank)
            except Exception as error:
                return Result.failed(error)
        if self._errors.on_error != "replace":
            return executor.load(task, guesses, self.timeout)
        count, guesses = _SUBSTITUTES, (_with_substitutes(guess, _SUBSTITUTES) for guess in guesses)
        while True:
            task.spans[:] = _with_substitutes(task, count).spans
            result = executor.load(task, guesses, self.timeout)
            bad = result.bad_examples
            is_whole = not bad or len(served_indices(task.spans, bad)) == len(task.indices)
            if is_whole or self._errors.excess(bad):
                return result
            if count >= max(map(most_substitutes, task.spans)):
                return result._replace(failure=give_up(bad[-1], "all examples of the epoch"))
            count, guesses = count * 4, iter(())


def _with_substitutes(task: Task, count: int) -> Task:
    return Task([with_substitutes(span, count) for span in task.spans], task.convert)


def _covers(indices: set[int], spans: list[Span]) -> bool:
    """Whether `indices` has every example of the last span's epoch."""
    plan = spans[-1].plan
    assert plan is not None
    return plan.indices(0, 1)[0] in indices and bool(numpy.isin(plan.indices(), [*indices]).all())
