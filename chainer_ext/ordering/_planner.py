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


_new = tuple.__new__  # A named tuple's own constructor takes three times as long.


class _Unforeseeable(Exception):
    """Ends a forecast at an epoch's end. Its argument is the last batch, if that is complete."""


def _stop(spans: list[Span], complete: bool, key: EpochKey) -> int:
    raise _Unforeseeable(spans if complete else [])


def _next_cut(plan: EpochPlan, position: int) -> int:
    assert plan.cuts is not None
    return int(plan.cuts[plan.cuts.searchsorted(position, "right")]) if plan.size else 0


class Planner(NamedTuple):
    ordering: Ordering
    #: 0 if the ordering cuts the batches.
    batch_size: int
    repeat: bool
    last_batch: str
    #: A step takes the next `n_ranks` batches, and this rank serves the `rank`-th.
    rank: int = 0
    n_ranks: int = 1

    def start(self, cursor: Cursor, dataset_size: int) -> Cursor:
        """Position 0 of a newly planned epoch, with the counters and the key of `cursor`."""
        return self._planned(cursor._replace(current_position=0, plan=EpochPlan(dataset_size)), 0)

    def step(self, cursor: Cursor, on_end: EpochEnd | None = None) -> tuple[Cursor, list[Span]]:
        """The cursor after the next step, and this rank's batch. No spans means the end."""
        if self.n_ranks == 1 or (cursor.epoch and not self.repeat):
            return self._batch(cursor, on_end)
        after = self.skip(cursor, self.rank, on_end)
        after, spans = self._batch(after, on_end)
        after = self.skip(after, self.n_ranks - self.rank - 1, on_end, spans)
        return after._replace(is_new_epoch=after.epoch > cursor.epoch), spans

    def skip(
        self, cursor: Cursor, count: int, on_end: EpochEnd | None, taken: list[Span] | None = None
    ) -> Cursor:
        """Passes over `count` batches. `on_end` is told of the batch already `taken`, if any."""
        pass_on = on_end and (lambda _, __, key: on_end(taken or [], bool(taken), key))
        while count and (self.repeat or not cursor.epoch):
            start, plan = cursor.current_position, cursor.plan
            if plan.cuts is None:
                inside = min(count, (plan.size - start - self._least) // self.batch_size)
                stop = start + inside * self.batch_size
            else:
                first = int(plan.cuts.searchsorted(start, "right"))
                inside = min(count, len(plan.cuts) - first - 1)
                stop = int(plan.cuts[first + inside - 1]) if inside > 0 else start
            if inside > 0:  # So many do not end the epoch.
                cursor = Cursor(stop, cursor.epoch, False, *cursor[3:])
            else:
                cursor = self._batch(cursor, pass_on)[0]
            count -= max(inside, 1)
        return cursor

    @property
    def _least(self) -> int:
        """The fewest examples that make a batch."""
        return self.batch_size if self.last_batch == "drop" else 1

    def _batch(self, cursor: Cursor, on_end: EpochEnd | None) -> tuple[Cursor, list[Span]]:
        start, epoch, _, plan, key, shuffling, follows = cursor
        if epoch and not self.repeat:
            return cursor, []
        missing, order = self.batch_size or _next_cut(plan, start) - start, plan.order
        # The usual step, at the least cost: so far from the epoch's end that no rule applies.
        if (
            order is not None
            and start + 2 * missing <= len(order)
            and 0 < missing <= checks.MAX_BATCH
        ):
            after = _new(Cursor, (start + missing, epoch, False, plan, key, shuffling, follows))
            return after, [_new(Span, (key, start, order[start : start + missing], plan, None))]

        least = self._least
        spans = []
        while True:
            self.check(cursor)
            start, size = cursor.current_position, cursor.plan.size
            stop = min(start + missing, size) if size - start >= least else start
            if stop > start:
                spans.append(cursor.span(start, stop))
                missing -= stop - start
            if size - stop >= least:
                return Cursor(stop, cursor.epoch, cursor.epoch > epoch, *cursor[3:]), spans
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

    def is_stale(self, cursor: Cursor) -> bool:
        """Whether the sampler has changed before anything of its epoch was served."""
        stamp = cursor.plan.stamp
        return not cursor.current_position and stamp not in (None, self.ordering.stamp())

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
