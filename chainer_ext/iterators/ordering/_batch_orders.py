"""Epochs that a ``batch_sampler`` cuts into batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Union

import numpy
from numpy.typing import ArrayLike

from chainer_ext import messages
from chainer_ext.iterators.ordering._cursor import Batches, Cursor
from chainer_ext.iterators.ordering._lengths import LengthBatchSampler
from chainer_ext.iterators.ordering._orders import Ordering, call_sampler, permute
from chainer_ext.iterators.ordering._settings import stamp
from chainer_ext.loading import EpochPlan
from chainer_ext.protocols import Array, Indices

BatchSampler = Union[Sequence[ArrayLike], Callable[[int, bool], Iterable[ArrayLike]]]


class BatchOrdering(Ordering):
    def _batches(self, cursor: Cursor) -> Batches:
        raise NotImplementedError

    def plan(self, cursor: Cursor, position: int) -> EpochPlan:
        size = cursor.plan.dataset_size
        self.check_size(size)
        order, cuts = self._batches(cursor)
        for index in (order.min(), order.max()) if len(order) else ():
            if not 0 <= index < size:
                raise ValueError(f"batch_sampler has index {index} for {size} examples")
        return self._stamped(EpochPlan(size, order, False, cuts))

    def replan(self, cursor: Cursor) -> EpochPlan:
        """The batches that have not been served stay whole."""
        rest = _unserved(cursor)
        if cursor.shuffling:
            rest = rest.take(permute(cursor, len(rest.cuts)))
        else:
            rest = rest.take(numpy.argsort(self._ranks(cursor, rest), kind="stable"))
        return _with_unserved(cursor, rest)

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
        super().__init__()
        self._fixed = _checked(batches)

    def kind(self) -> str:
        return f"{len(self._fixed.cuts)} batches of {len(self._fixed.order)} examples"

    def _batches(self, cursor: Cursor) -> Batches:
        fixed = self._fixed
        return fixed.take(permute(cursor, len(fixed.cuts))) if cursor.shuffling else fixed


class SampledBatches(BatchOrdering):
    """The batches that a callable ``batch_sampler`` gives."""

    def runs_user_code(self, cursor: Cursor) -> bool:
        return True

    def _batches(self, cursor: Cursor) -> Batches:
        arguments = cursor.key.epoch, cursor.shuffling  # A generator runs as it is consumed.
        return call_sampler(cursor, lambda: _checked(self.sampler(*arguments)))

    def is_stale(self, cursor: Cursor) -> bool:
        if not hasattr(self.sampler, "revise"):
            return super().is_stale(cursor)
        return cursor.plan.stamp != stamp(self.sampler, self._setting_names)

    def revise(self, cursor: Cursor) -> EpochPlan:
        if not hasattr(self.sampler, "revise"):
            return super().revise(cursor)
        rest = _unserved(cursor)
        revised = call_sampler(cursor, lambda: _checked(self.sampler.revise(rest.copy().split())))
        if not numpy.array_equal(numpy.sort(revised.order), numpy.sort(rest.order)):
            raise ValueError("batch_sampler.revise() must return the indices that it is given")
        return self._stamped(_with_unserved(cursor, revised))

    def adopt(self, plan: EpochPlan) -> EpochPlan:
        """The script may have other settings than the saved run, so the plan is revised."""
        return plan._replace(stamp=None) if hasattr(self.sampler, "revise") else self._stamped(plan)


class LengthBatches(SampledBatches):
    """Plans without an object for each batch, of which there may be millions."""

    sampler: LengthBatchSampler

    def _batches(self, cursor: Cursor) -> Batches:
        return call_sampler(cursor, self.sampler._batches, cursor.shuffling)

    def _ranks(self, cursor: Cursor, batches: Batches) -> Array:
        return self.sampler._ranks(batches)


def _unserved(cursor: Cursor) -> Batches:
    plan, position = cursor.plan, cursor.current_position
    assert plan.cuts is not None
    return Batches(plan.indices(position), plan.cuts[plan.cuts > position] - position)


def _with_unserved(cursor: Cursor, rest: Batches) -> EpochPlan:
    plan, position = cursor.plan, cursor.current_position
    assert plan.cuts is not None
    cuts = numpy.concatenate([plan.cuts[plan.cuts <= position], rest.cuts + position])
    return plan.with_rest(position, rest.order)._replace(cuts=cuts)


def batch_ordering_for(sampler: BatchSampler) -> BatchOrdering:
    if callable(sampler):
        is_ours = type(sampler).__call__ is LengthBatchSampler.__call__
        return (LengthBatches if is_ours else SampledBatches)(sampler)
    if not isinstance(sampler, (Sequence, numpy.ndarray)):
        raise TypeError(
            "batch_sampler must be a list of batches, or a callable (epoch, shuffle) -> batches, "
            f"not {messages.brief(sampler)}"
        )
    return FixedBatches(sampler)


def _checked(batches: Iterable[ArrayLike]) -> Batches:
    if not isinstance(batches, Iterable):
        raise TypeError(f"batch_sampler must give batches, not {messages.brief(batches)}")
    arrays: list[Indices] = []
    for batch in batches:
        array = numpy.asarray(batch)
        if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
            raise ValueError(
                f"each batch of batch_sampler must be a list of one or more integers, but batch "
                f"{len(arrays)} is {messages.brief(batch)}"
            )
        arrays.append(array.astype(numpy.intp))
    return Batches.of(arrays)
