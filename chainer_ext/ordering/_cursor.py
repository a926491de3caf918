"""A position in the epochs. Its arrays are never written to, so copies and snapshots share them."""

from __future__ import annotations

from typing import NamedTuple

import numpy

from chainer_ext.core import EpochKey, Indices, Span


class EpochPlan(NamedTuple):
    dataset_size: int
    #: None means index order.
    order: Indices | None = None
    #: Whether the order has the length that the sampler gave, which the sampler must then keep.
    sampled: bool = False

    @property
    def size(self) -> int:
        return self.dataset_size if self.order is None else len(self.order)

    def indices(self, start: int = 0, stop: int | None = None) -> Indices:
        if self.order is None:
            return numpy.arange(start, self.size if stop is None else stop, dtype=numpy.intp)
        return self.order[start:stop]

    def with_rest(self, position: int, rest: Indices) -> EpochPlan:
        return self._replace(order=numpy.concatenate([self.indices(0, position), rest]))


class Cursor(NamedTuple):
    """The first three fields and `order` are those of Chainer's ``IteratorState``."""

    current_position: int
    epoch: int
    is_new_epoch: bool
    plan: EpochPlan
    key: EpochKey
    shuffling: bool
    #: Whether ``key.epoch`` is set from outside, by ``set_epoch``, and does not count.
    follows: bool = False

    @property
    def order(self) -> Indices | None:
        return self.plan.order

    @property
    def epoch_detail(self) -> float:
        return self.epoch + self.current_position / (self.plan.size or 1)

    @property
    def restarted_key(self) -> EpochKey:
        return self.key._replace(restarts=self.key.restarts + 1)

    @property
    def next_key(self) -> EpochKey:
        return self.restarted_key if self.follows else EpochKey(self.key.seed, self.key.epoch + 1)

    def span(self, start: int, stop: int) -> Span:
        return Span(self.key, start, self.plan.indices(start, stop))
