"""Moves a cursor: by a batch, by a toggle, or after the dataset's length."""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from chainer_ext import checks
from chainer_ext.iterators.ordering._cursor import Cursor
from chainer_ext.iterators.ordering._orders import Ordering
from chainer_ext.loading import EpochPlan, Span


class Step(NamedTuple):
    """A move over one or more batches. It pauses where an epoch ends, so that hooks can run."""

    cursor: Cursor
    #: This rank's batch, as far as the step has come. A finished step without spans is the end.
    spans: list[Span]
    #: Whether it has paused. `Planner.next_epoch` then goes on with it.
    ends_epoch: bool = False
    #: How many batches are left to pass, and how many are left when it is this rank's turn.
    left: int = 0
    turn: int = 1
    #: How many examples the batch that was begun still lacks.
    missing: int = 0

    @property
    def has_whole_batch(self) -> bool:
        return self.left < self.turn


class Planner(NamedTuple):
    ordering: Ordering
    #: 0 if the ordering cuts the batches.
    batch_size: int
    repeat: bool
    last_batch: str
    #: The plans that a forecast has made, which the real step then takes over.
    foreseen: dict[tuple[object, ...], EpochPlan]
    #: A step takes the next `n_ranks` batches, and this rank serves the `rank`-th.
    rank: int = 0
    n_ranks: int = 1

    def start(self, cursor: Cursor, dataset_size: int) -> Cursor:
        """Position 0 of a newly planned epoch, with the counters and the key of `cursor`."""
        return self._planned(cursor._replace(current_position=0, plan=EpochPlan(dataset_size)), 0)

    def step(self, cursor: Cursor) -> Step:
        start, epoch, _, plan, key, shuffling, is_pinned = cursor
        size, is_running = self.batch_size, self.repeat or not epoch
        is_mid_epoch = start > 0 and start + 2 * size <= plan.size
        if is_running and is_mid_epoch and 0 < size <= checks.MAX_BATCH and self.n_ranks == 1:
            # The commonest step. `_advance` gives the same, but takes 5% of a gathered batch.
            span = Span(key, start, plan.indices(start, start + size), plan)
            return Step(Cursor(start + size, epoch, False, plan, key, shuffling, is_pinned), [span])
        return self._advance(cursor, False, [], self.n_ranks, self.n_ranks - self.rank, 0)

    def skip(self, cursor: Cursor, steps: int) -> Step:
        """Passes over whole steps, in which no batch is this rank's."""
        plan = cursor.plan
        per_epoch = plan.size / self.batch_size if plan.cuts is None else len(plan.cuts)
        per_epoch = per_epoch if self.last_batch == "wrap" else max(per_epoch, 1)
        if self.repeat and steps * self.n_ranks > per_epoch * checks.MAX_EPOCHS_IN_STEP:
            raise ValueError(
                f"skip({steps + 1}) would pass more than {checks.MAX_EPOCHS_IN_STEP:,} epochs"
            )
        return self._advance(cursor, False, [], steps * self.n_ranks, 0, 0)

    def next_epoch(self, step: Step, dataset_size: int, *, is_forecast: bool = False) -> Step:
        """Plans the epoch after the one that `step` has ended, and goes on in it."""
        last = step.cursor
        # A sampler can tell from this position how much of the last batch is left to fill.
        plan, position = last.plan, last.current_position
        if dataset_size != plan.dataset_size:
            plan, position = EpochPlan(dataset_size), 0
        elif self.last_batch != "wrap":
            position = plan.size
        epoch = last.epoch + 1
        cursor = Cursor(0, epoch, True, plan, last.next_key, last.shuffling, last.is_pinned)
        key = self.ordering, cursor.key, cursor.shuffling, dataset_size
        if is_forecast:
            plan = self.foreseen.get(key) or self.ordering.plan(cursor, position)
            self.foreseen[key] = plan
        elif key in self.foreseen:
            plan = self.foreseen.pop(key)
        else:
            self.foreseen.clear()  # The forecast was wrong.
            plan = self.ordering.plan(cursor, position)
        cursor = cursor._replace(plan=plan)
        return self._advance(cursor, True, step.spans, step.left, step.turn, step.missing)

    def _advance(
        self, cursor: Cursor, is_new: bool, spans: list[Span], left: int, turn: int, missing: int
    ) -> Step:
        """Passes `left` batches, or pauses at the epoch's end. See `Step` for the arguments."""
        least = self.batch_size if self.last_batch == "drop" else 1  # The smallest batch.
        while left and (self.repeat or not cursor.epoch):
            start, epoch, _, plan, key, shuffling, is_pinned = cursor
            # The whole batches of other ranks are jumped over, and not walked through.
            others = left - turn if left >= turn else left
            jumped = 0
            if others and not missing:
                jumped, stop = self._jump(plan, start, others, least)
            if jumped:
                left -= jumped
            else:
                size = plan.size
                if not start or self.batch_size > min(size - start, checks.MAX_BATCH):
                    self.check(cursor)
                missing = missing or self.batch_size or _next_cut(plan, start) - start
                stop = min(start + missing, size) if size - start >= least else start
                if stop > start and left == turn:
                    spans.append(Span(key, start, plan.indices(start, stop), plan))
                missing -= stop - start
                goes_on = self.repeat and (self.last_batch == "wrap" or stop == start)
                if not (missing and goes_on):
                    left, missing = left - 1, 0
                if size - stop < least:
                    return Step(cursor, spans, True, left, turn, missing)
            cursor = Cursor(stop, epoch, is_new, plan, key, shuffling, is_pinned)
        return Step(cursor, spans)

    def _jump(self, plan: EpochPlan, start: int, count: int, least: int) -> tuple[int, int]:
        """How many of `count` batches can be passed without ending the epoch, and where to."""
        if plan.cuts is None:
            count = max(min(count, (plan.size - start - least) // self.batch_size), 0)
            return count, start + count * self.batch_size
        first = int(plan.cuts.searchsorted(start, "right"))
        count = max(min(count, len(plan.cuts) - first - 1), 0)
        return count, int(plan.cuts[first + count - 1]) if count else start

    def forecast(self, cursor: Cursor, across_epochs: bool) -> Iterator[list[Span]]:
        """The batches after `cursor`, as far as they can be known without running user code."""
        across_epochs = across_epochs and not self.ordering.runs_user_code(cursor)
        while True:
            step = self.step(cursor)
            while step.ends_epoch and across_epochs:
                step = self.next_epoch(step, cursor.plan.dataset_size, is_forecast=True)
            if step.spans and step.has_whole_batch:
                yield step.spans
            if step.ends_epoch or not step.spans:
                return
            cursor = step.cursor

    def batches_per_epoch(self, plan: EpochPlan) -> float:
        """How many steps an epoch takes on this rank. Steps that span epochs make a fraction."""
        if plan.cuts is not None:
            batches = Fraction(len(plan.cuts))
        else:
            batches = Fraction(plan.size, self.batch_size)
        if self.last_batch == "drop":
            batches = Fraction(math.floor(batches))
        elif self.last_batch == "short" or not self.repeat:
            batches = Fraction(math.ceil(batches))
        if not self.repeat:
            return len(range(self.rank, int(batches), self.n_ranks))
        steps = batches / self.n_ranks
        return int(steps) if steps.denominator == 1 else float(steps)

    def check(self, cursor: Cursor) -> None:
        size = cursor.plan.size
        wraps = self.repeat and self.last_batch == "wrap"
        built = self.batch_size if wraps else min(self.batch_size, size)
        if size and built > min(checks.MAX_BATCH, checks.MAX_EPOCHS_IN_STEP * size / self.n_ranks):
            raise ValueError(
                f"batch_size={self.batch_size} is too large: a batch may hold "
                f"{checks.MAX_BATCH:,} examples, from {checks.MAX_EPOCHS_IN_STEP:,} epochs"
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

    def revise(self, cursor: Cursor, dataset_size: int) -> Cursor:
        """Follows a change of the dataset's length, or of the sampler's settings."""
        plan = cursor.plan
        if dataset_size == plan.dataset_size:
            return cursor._replace(plan=self.ordering.revise(cursor))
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


def _next_cut(plan: EpochPlan, position: int) -> int:
    assert plan.cuts is not None
    return int(plan.cuts[plan.cuts.searchsorted(position, "right")]) if plan.size else 0
