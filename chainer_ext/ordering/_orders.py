"""The ways to put an epoch in order."""

from __future__ import annotations

from collections.abc import Callable

import chainer
import numpy
from numpy.typing import ArrayLike

from chainer_ext.core import EpochPlan, Indices, Scope, T, background, checks, gate, seeding
from chainer_ext.ordering._cursor import Cursor
from chainer_ext.ordering._samplers import SizedSampler
from chainer_ext.ordering._weighted import WeightedOrderSampler

OrderSampler = Callable[[Indices, int], ArrayLike]


class Ordering:
    """Index order, or a plain shuffle. Subclasses ask a user's sampler."""

    #: The user's object, whose state a snapshot holds.
    sampler: object = None

    def runs_user_code(self, cursor: Cursor) -> bool:
        """Whether `plan` would, so that it must not be called ahead of time."""
        return False

    def check_size(self, dataset_size: int) -> None:
        """Refuses a sampler that is made for another dataset."""
        if isinstance(self.sampler, SizedSampler):
            self.sampler._check_size(dataset_size)

    def describe(self) -> str:
        """Differs if a plan that was made by another ordering cannot be continued by this one."""
        return type(self.sampler).__name__

    def is_stale(self, cursor: Cursor) -> bool:
        """Whether the sampler's settings have changed so that the plan must be revised now."""
        return False

    def revise(self, cursor: Cursor) -> EpochPlan:
        return self.plan(cursor._replace(plan=EpochPlan(cursor.plan.dataset_size)), 0)

    def adopt(self, plan: EpochPlan, cursor: Cursor) -> EpochPlan:
        """Stamps a plan that comes from a snapshot."""
        return plan

    def plan(self, cursor: Cursor, position: int) -> EpochPlan:
        """The epoch of ``cursor.key``. The one before was ``cursor.plan``, left at `position`."""
        size = cursor.plan.dataset_size
        return EpochPlan(size, permute(cursor, size), True) if cursor.shuffling else EpochPlan(size)

    def replan(self, cursor: Cursor) -> EpochPlan:
        """Shuffles or sorts, as the toggle stands, what this epoch has not served."""
        rest = cursor.plan.indices(cursor.current_position)
        rest = self._shuffle(cursor, rest) if cursor.shuffling else numpy.sort(rest)
        return cursor.plan.with_rest(cursor.current_position, rest)

    def _shuffle(self, cursor: Cursor, rest: Indices) -> Indices:
        return permute(cursor, rest)


class SampledOrder(Ordering):
    sampler: OrderSampler

    def __init__(self, sampler: OrderSampler) -> None:
        self.sampler = sampler

    def runs_user_code(self, cursor: Cursor) -> bool:
        return cursor.shuffling

    def plan(self, cursor: Cursor, position: int) -> EpochPlan:
        last = cursor.plan
        if not cursor.shuffling:
            return EpochPlan(last.dataset_size)
        self.check_size(last.dataset_size)
        order = _ask(cursor, self.sampler, last.indices().copy(), position)
        if last.sampled and len(order) != last.size:
            raise ValueError(
                f"order_sampler returned {len(order)} indices after {last.size}: "
                "the size of an order must not change"
            )
        return EpochPlan(last.dataset_size, order, True)

    def _shuffle(self, cursor: Cursor, rest: Indices) -> Indices:
        if reorder := getattr(self.sampler, "reorder", None):
            shuffled = _ask(cursor, reorder, rest.copy())
        else:
            drawn = _ask(
                cursor, self.sampler, cursor.plan.indices().copy(), cursor.current_position
            )
            shuffled = drawn[numpy.isin(drawn, rest)]
        if numpy.array_equal(numpy.sort(shuffled), numpy.sort(rest)):
            return shuffled
        if reorder:
            raise ValueError("order_sampler.reorder() must return the indices that it is given")
        return permute(cursor, rest)  # A sampler that repeats or omits examples starts next epoch.


class WeightedOrder(SampledOrder):
    """New weights act on the first epoch of which nothing has been served."""

    sampler: WeightedOrderSampler

    def plan(self, cursor: Cursor, position: int) -> EpochPlan:
        # Unlike a user's sampler, this one may change the size of an epoch.
        cursor = cursor._replace(plan=cursor.plan._replace(sampled=False))
        return self.adopt(super().plan(cursor, position), cursor)

    def is_stale(self, cursor: Cursor) -> bool:
        stamp = cursor.plan.stamp
        return not cursor.current_position and stamp not in (None, self.sampler._stamp())

    def adopt(self, plan: EpochPlan, cursor: Cursor) -> EpochPlan:
        return plan._replace(stamp=self.sampler._stamp() if cursor.shuffling else None)


def ordering_for(sampler: OrderSampler | None) -> Ordering:
    if isinstance(sampler, WeightedOrderSampler):
        return WeightedOrder(sampler)
    is_plain_shuffle = (
        type(sampler) is chainer.iterators.ShuffleOrderSampler
        and vars(sampler)["_random"] is seeding.NUMPY_GLOBAL
    )
    return Ordering() if sampler is None or is_plain_shuffle else SampledOrder(sampler)


def permute(cursor: Cursor, values: int | Indices) -> Indices:
    checks.whole("the length of a shuffled dataset", cursor.plan.dataset_size, 0, checks.MAX_EPOCH)
    # RandomState, because NumPy may change what a Generator draws.
    generator = numpy.random.RandomState(seeding.bits("order", *cursor.key))
    return numpy.asarray(generator.permutation(values), numpy.intp)


def call_sampler(cursor: Cursor, function: Callable[..., T], *arguments: object) -> T:
    scope = Scope("sampler", cursor.key, cursor.key.epoch, gate.current_rank())
    background.wait()
    return gate.call_user_code(scope, function, *arguments)


def _ask(cursor: Cursor, function: Callable[..., ArrayLike], *arguments: object) -> Indices:
    order = numpy.asarray(call_sampler(cursor, function, *arguments))
    if order.ndim != 1 or (order.size and order.dtype.kind not in "iu"):
        raise TypeError(
            f"order_sampler must return a sequence of integers, not {checks.brief(order)}"
        )
    size = cursor.plan.dataset_size
    for index in (order.min(), order.max()) if order.size else ():
        if not -size <= int(index) < size:
            raise IndexError(f"order_sampler returned index {index} for {size} examples")
    order = order.astype(numpy.intp)
    order[order < 0] += size
    return order
