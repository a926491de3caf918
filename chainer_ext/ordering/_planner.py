"""Moves a cursor: by a batch, by a toggle, or after the dataset's length."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from chainer_ext.core import EpochKey, Span, checks
from chainer_ext.ordering._cursor import Cursor, EpochPlan
from chainer_ext.ordering._orders import Ordering

#: Called before an epoch is planned, with the batch so far, whether that is complete, and the new
#: epoch's key. Returns the dataset's size.
EpochEnd = Callable[[list[Span], bool, EpochKey], int]


class _Unforeseeable(Exception):
    """Ends a forecast at an epoch's end. Its argument is the last batch, if that is complete."""


def _stop(spans: list[Span], complete: bool, key: EpochKey) -> int:
    raise _Unforeseeable(spans if complete else [])


class Planner(NamedTuple):
    ordering: Ordering
    batch_size: int
    repeat: bool
    last_batch: str

    def start(self, cursor: Cursor, dataset_size: int) -> Cursor:
        """Position 0 of a newly planned epoch, with the counters and the key of `cursor`."""
        return self._planned(cursor._replace(current_position=0, plan=EpochPlan(dataset_size)), 0)

    def step(self, cursor: Cursor, on_end: EpochEnd | None = None) -> tuple[Cursor, list[Span]]:
        """The cursor after the next batch, and that batch. No spans means the end."""
        start, epoch, _, plan, key, shuffling, follows = cursor
        if epoch and not self.repeat:
            return cursor, []
        missing = self.batch_size
        least = missing if self.last_batch == "drop" else 1  # The fewest that make a batch.
        if (stop := start + missing) + least <= plan.size and missing <= checks.MAX_BATCH:
            after = Cursor(stop, epoch, False, plan, key, shuffling, follows)
            return after, [Span(key, start, plan.indices(start, stop))]

        spans = []
        while True:
            self.check(cursor)
            start, size = cursor.current_position, cursor.plan.size
            stop = min(start + missing, size) if size - start >= least else start
            if stop > start:
                spans.append(cursor.span(start, stop))
                missing -= stop - start
            if size - stop >= least:
                return cursor._replace(current_position=stop), spans
            wraps = self.last_batch == "wrap"
            complete = not (missing and self.repeat and (wraps or not spans))
            plan, key = cursor.plan, cursor.next_key
            if on_end and (new_size := on_end(spans, complete, key)) != plan.dataset_size:
                plan, start, size = EpochPlan(new_size), 0, 0
            cursor = Cursor(0, cursor.epoch + 1, True, plan, key, shuffling, follows)
            # A sampler can tell from this position how much of the last batch is left to fill.
            cursor = self._planned(cursor, start if wraps else size)
            if complete:
                return cursor, spans

    def forecast(self, cursor: Cursor, across_epochs: bool) -> Iterator[list[Span]]:
        """The batches after `cursor`, as far as they can be known without running user code."""
        on_end = None if across_epochs and not self.ordering.runs_user_code(cursor) else _stop
        try:
            while (step := self.step(cursor, on_end))[1]:
                cursor, spans = step
                yield spans
        except _Unforeseeable as end:
            yield from filter(None, end.args)

    def check(self, cursor: Cursor) -> None:
        size = cursor.plan.size
        wraps = self.repeat and self.last_batch == "wrap"
        built = self.batch_size if wraps else min(self.batch_size, size)
        if size and built > min(checks.MAX_BATCH, checks.MAX_EPOCHS_IN_BATCH * size):
            raise ValueError(
                f"batch_size={self.batch_size} is too large: a batch may hold "
                f"{checks.MAX_BATCH:,} examples, from {checks.MAX_EPOCHS_IN_BATCH:,} epochs"
            )
        if self.repeat and size == 0:
            raise ValueError("an iterator that repeats needs examples, but the epoch's size is 0")
        if self.repeat and self.last_batch == "drop" and size < self.batch_size:
            raise ValueError(
                f'last_batch="drop" leaves no batch: batch_size={self.batch_size} is more than '
                f"the {size} examples of an epoch"
            )

    def toggle(self, cursor: Cursor, shuffling: bool) -> Cursor:
        key = cursor.restarted_key if shuffling else cursor.key
        cursor = cursor._replace(key=key, shuffling=shuffling)
        if cursor.current_position == 0:
            return self._planned(cursor, 0)
        return cursor._replace(plan=self.ordering.replan(cursor))

    def resize(self, cursor: Cursor, dataset_size: int) -> Cursor:
        """Follows a dataset whose length has changed."""
        plan = cursor.plan
        if cursor.current_position == 0:
            return self.start(cursor, dataset_size)
        # A shuffled epoch goes on with its order, so new examples join in the next one.
        if dataset_size > (cursor.current_position if plan.order is None else plan.dataset_size):
            return cursor._replace(plan=plan._replace(dataset_size=dataset_size, sampled=False))
        raise ValueError(
            f"the dataset shrank from {plan.dataset_size} to {dataset_size} examples in the middle "
            "of an epoch: change it between epochs, or call reset() on the iterator"
        )

    def _planned(self, cursor: Cursor, position: int) -> Cursor:
        return cursor._replace(plan=self.ordering.plan(cursor, position))
