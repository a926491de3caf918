"""The ways to put an epoch in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import chainer
import numpy
from numpy.typing import ArrayLike

from chainer_ext import checks, messages
from chainer_ext.iterators.ordering._cursor import Cursor
from chainer_ext.iterators.ordering._settings import setting_names, stamp
from chainer_ext.loading import EpochPlan
from chainer_ext.protocols import Indices, T
from chainer_ext.user_code import calling, randomness
from chainer_ext.user_code.calling import Scope, background

OrderSampler = Callable[[Indices, int], ArrayLike]


class Ordering:
    """Index order, or a plain shuffle. Subclasses ask a user's sampler."""

    def __init__(self, sampler: Any = None) -> None:
        #: The user's object, whose state a snapshot holds.
        self.sampler = sampler
        self._setting_names = setting_names(sampler)

    def runs_user_code(self, cursor: Cursor) -> bool:
        """Whether `plan` would, so that it must not be called ahead of time."""
        return False

    def check_size(self, dataset_size: int) -> None:
        """Refuses a sampler that is made for another dataset."""
        if hasattr(self.sampler, "check_size"):
            self.sampler.check_size(dataset_size)

    def kind(self) -> str:
        """Differs if a plan that was made by another ordering cannot be continued by this one."""
        return type(self.sampler).__name__

    def is_stale(self, cursor: Cursor) -> bool:
        """Whether the sampler's settings have changed so that the plan must be revised now."""
        if not self._setting_names or cursor.current_position or not self.runs_user_code(cursor):
            return False
        return cursor.plan.stamp != stamp(self.sampler, self._setting_names)

    def revise(self, cursor: Cursor) -> EpochPlan:
        return self.plan(cursor._replace(plan=EpochPlan(cursor.plan.dataset_size)), 0)

    def adopt(self, plan: EpochPlan) -> EpochPlan:
        """Takes over a plan from a snapshot."""
        return self._stamped(plan)

    def _stamped(self, plan: EpochPlan) -> EpochPlan:
        return plan._replace(stamp=stamp(self.sampler, self._setting_names))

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
    """The order that an ``order_sampler`` gives while shuffling is on."""

    #: The sampler's count of assigned weights, when its settings were last found unchanged.
    _assignments = 0

    def is_stale(self, cursor: Cursor) -> bool:
        """A comparison reads all weights, so within an epoch it waits for a reason."""
        plan = cursor.plan
        if not cursor.current_position:
            return super().is_stale(cursor)
        assignments = getattr(self.sampler, "_assignments", 0)
        # The batch that has ended an epoch may have begun this one.
        is_due = cursor.is_new_epoch or assignments != self._assignments
        if not (is_due and cursor.shuffling and plan.sampled and self._setting_names):
            return False
        if plan.stamp != stamp(self.sampler, self._setting_names):
            return True
        self._assignments = assignments
        return False

    def revise(self, cursor: Cursor) -> EpochPlan:
        """Draws the epoch anew, and takes from that what is still to be served."""
        plan, position = super().revise(cursor), cursor.current_position
        if not position:
            return plan
        drawn, served = plan.indices(), cursor.plan.indices(0, position)
        if len(drawn) <= position:  # It is too late for so short an epoch.
            return self._stamped(cursor.plan)
        if getattr(self.sampler, "replacement", False) or len(numpy.unique(drawn)) < len(drawn):
            rest = drawn[position:]
        else:
            rest = drawn[~numpy.isin(drawn, served)][: len(drawn) - position]
        return plan._replace(order=numpy.concatenate([served, rest]))

    def runs_user_code(self, cursor: Cursor) -> bool:
        return cursor.shuffling

    def plan(self, cursor: Cursor, position: int) -> EpochPlan:
        last = cursor.plan
        if not cursor.shuffling:
            return EpochPlan(last.dataset_size)
        self.check_size(last.dataset_size)
        order = _ask(cursor, self.sampler, last.indices().copy(), position)
        # A sampler with settings may have one for the size of an epoch.
        if last.sampled and len(order) != last.size and not self._setting_names:
            raise ValueError(
                f"order_sampler returned {len(order)} indices after {last.size}: "
                "the size of an order must not change"
            )
        return self._stamped(EpochPlan(last.dataset_size, order, True))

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


def ordering_for(sampler: OrderSampler | None) -> Ordering:
    is_plain_shuffle = (
        type(sampler) is chainer.iterators.ShuffleOrderSampler
        and vars(sampler)["_random"] is randomness.NUMPY_GLOBAL
    )
    return Ordering() if sampler is None or is_plain_shuffle else SampledOrder(sampler)


def permute(cursor: Cursor, values: int | Indices) -> Indices:
    checks.whole("the length of a shuffled dataset", cursor.plan.dataset_size, 0, checks.MAX_EPOCH)
    # RandomState, because NumPy may change what a Generator draws.
    generator = numpy.random.RandomState(randomness.bits("order", *cursor.key))
    return numpy.asarray(generator.permutation(values), numpy.intp)


def call_sampler(cursor: Cursor, function: Callable[..., T], *arguments: object) -> T:
    scope = Scope("sampler", cursor.key, cursor.key.epoch, calling.current_rank())
    background.wait()
    return calling.call_user_code(scope, function, *arguments)


def _ask(cursor: Cursor, function: Callable[..., ArrayLike], *arguments: object) -> Indices:
    order = numpy.asarray(call_sampler(cursor, function, *arguments))
    if order.ndim != 1 or (order.size and order.dtype.kind not in "iu"):
        raise TypeError(
            f"order_sampler must return a sequence of integers, not {messages.brief(order)}"
        )
    size = cursor.plan.dataset_size
    for index in (order.min(), order.max()) if order.size else ():
        if not -size <= int(index) < size:
            raise IndexError(f"order_sampler returned index {index} for {size} examples")
    order = order.astype(numpy.intp)
    order[order < 0] += size
    return order
