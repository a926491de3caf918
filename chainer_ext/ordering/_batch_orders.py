"""Epochs that a ``batch_sampler`` cuts into batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Union

import numpy
from numpy.typing import ArrayLike

from chainer_ext.core import Array, EpochPlan, Indices, checks
from chainer_ext.ordering._cursor import Batches, Cursor
from chainer_ext.ordering._lengths import LengthBatchSampler
from chainer_ext.ordering._orders import Ordering, call_sampler, permute

BatchSampler = Union[Sequence[ArrayLike], Callable[[int, bool], Iterable[ArrayLike]]]


class BatchOrdering(Ordering):
    def _batches(self, cursor: Cursor) -> Batches:
        raise NotImplementedError

    def plan(self, cursor: Cursor, position: int) -> EpochPlan:
        (order, cuts), size = self._batches(cursor), cursor.plan.dataset_size
        for index in (order.min(), order.max()) if len(order) else ():
            if not 0 <= index < size:
                raise ValueError(f"batch_sampler has index {index} for {size} examples")
        return EpochPlan(size, order, False, cuts)

    def replan(self, cursor: Cursor) -> EpochPlan:
        """The batches that have not been served stay whole."""
        plan, position = cursor.plan, cursor.current_position
        assert plan.cuts is not None
        served = plan.cuts[plan.cuts <= position]
        rest = Batches(plan.indices(position), plan.cuts[len(served) :] - position)
        if cursor.shuffling:
            rest = rest.take(permute(cursor, len(rest.cuts)))
        else:
            rest = rest.take(numpy.argsort(self._ranks(cursor, rest), kind="stable"))
        cuts = numpy.concatenate([served, rest.cuts + position])
        return plan.with_rest(position, rest.order)._replace(cuts=cuts)

    def _ranks(self, cursor: Cursor, batches: Batches) -> Array:
        """Where each batch stands in an unshuffled epoch, or else where its last example does."""
        unshuffled = self._batches(cursor)
        ends = defaultdict(list)
        for batch, end in zip(unshuffled.split(), unshuffled.cuts):
            ends[batch.tobytes()].append(end - 1)
        places = numpy.full(cursor.plan.dataset_size, len(unshuffled.order))
        places[unshuffled.order] = numpy.arange(len(unshuffled.order))
        return numpy.array(
            [(ends[batch.tobytes()] or [places[batch].max()]).pop() for batch in batches.split()]
        )


class FixedBatches(BatchOrdering):
    def __init__(self, batches: Sequence[ArrayLike]) -> None:
        self._fixed = _checked(batches)

    def describe(self) -> str:
        return f"{len(self._fixed.cuts)} batches of {len(self._fixed.order)} examples"

    def _batches(self, cursor: Cursor) -> Batches:
        fixed = self._fixed
        return fixed.take(permute(cursor, len(fixed.cuts))) if cursor.shuffling else fixed


class SampledBatches(BatchOrdering):
    sampler: Callable[[int, bool], Iterable[ArrayLike]]

    def __init__(self, sampler: Callable[[int, bool], Iterable[ArrayLike]]) -> None:
        self.sampler = sampler

    def runs_user_code(self, cursor: Cursor) -> bool:
        return True

    def _batches(self, cursor: Cursor) -> Batches:
        arguments = cursor.key.epoch, cursor.shuffling  # A generator runs as it is consumed.
        return call_sampler(cursor, lambda: _checked(self.sampler(*arguments)))


class LengthBatches(SampledBatches):
    """Spares `LengthBatchSampler` an object for each of millions of batches."""

    sampler: LengthBatchSampler

    def plan(self, cursor: Cursor, position: int) -> EpochPlan:
        limits = self.sampler.max_tokens, self.sampler.max_examples
        return super().plan(cursor, position)._replace(stamp=limits)

    def _batches(self, cursor: Cursor) -> Batches:
        self.check_size(cursor.plan.dataset_size)
        return call_sampler(cursor, self.sampler._batches, cursor.shuffling)

    def _ranks(self, cursor: Cursor, batches: Batches) -> Array:
        return self.sampler._ranks(batches)

    def is_stale(self, cursor: Cursor) -> bool:
        return cursor.plan.stamp != (self.sampler.max_tokens, self.sampler.max_examples)

    def revise(self, cursor: Cursor) -> EpochPlan:
        """Splits the coming batches that are beyond a limit which has been lowered."""
        plan, position, sampler = cursor.plan, cursor.current_position, self.sampler
        assert plan.cuts is not None
        served = plan.cuts[plan.cuts <= position]
        rest = Batches(plan.indices(position), plan.cuts[len(served) :] - position)
        cuts = numpy.concatenate([served, sampler._cuts_within_limits(rest) + position])
        return plan._replace(cuts=cuts, stamp=(sampler.max_tokens, sampler.max_examples))


def batch_ordering_for(sampler: BatchSampler) -> BatchOrdering:
    if callable(sampler):
        is_ours = type(sampler).__call__ is LengthBatchSampler.__call__
        return (LengthBatches if is_ours else SampledBatches)(sampler)
    if not isinstance(sampler, (Sequence, numpy.ndarray)):
        raise TypeError(
            "batch_sampler must be a list of batches, or a callable (epoch, shuffle) -> batches, "
            f"not {checks.brief(sampler)}"
        )
    return FixedBatches(sampler)


def _checked(batches: Iterable[ArrayLike]) -> Batches:
    if not isinstance(batches, Iterable):
        raise TypeError(f"batch_sampler must give batches, not {checks.brief(batches)}")
    arrays: list[Indices] = []
    for batch in batches:
        array = numpy.asarray(batch)
        if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
            raise ValueError(
                f"each batch of batch_sampler must be a list of one or more integers, but batch "
                f"{len(arrays)} is {checks.brief(batch)}"
            )
        arrays.append(array.astype(numpy.intp))
    return Batches.of(arrays)
