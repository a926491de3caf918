"""A position in the epochs. Its arrays are never written to, so copies and snapshots share them."""

from __future__ import annotations

from typing import NamedTuple

import numpy

from chainer_ext.core import EpochKey, Indices, Span


class Batches(NamedTuple):
    """Many batches in two arrays: all their indices, and where each ends."""

    order: Indices
    cuts: Indices

    @classmethod
    def of(cls, batches: list[Indices]) -> Batches:
        order = numpy.concatenate([numpy.empty(0, numpy.intp), *batches])
        return cls(order, numpy.cumsum(list(map(len, batches)), dtype=numpy.intp))

    @property
    def starts(self) -> Indices:
        return self.cuts - numpy.diff(self.cuts, prepend=0)

    def split(self) -> list[Indices]:
        return numpy.split(self.order, self.cuts)[:-1]

    def take(self, numbers: Indices) -> Batches:
        sizes = numpy.diff(self.cuts, prepend=0)[numbers]
        cuts = numpy.cumsum(sizes)
        places = numpy.repeat(self.cuts[numbers] - cuts, sizes)
        places += numpy.arange(len(places))
        return Batches(self.order[places], cuts)


class EpochPlan(NamedTuple):
    dataset_size: int
    #: None means index order.
    order: Indices | None = None
    #: Whether the order has the length that the sampler gave, which the sampler must then keep.
    sampled: bool = False
    #: Where each batch ends, if a batch sampler has said so.
    cuts: Indices | None = None
    #: A fingerprint of the sampler's settings, if it has some that can be assigned.
    stamp: int | None = None

    @property
    def size(self) -> int:
        return self.dataset_size if self.order is None else len(self.order)

    def indices(self, start: int = 0, stop: int | None = None) -> Indices:
        if self.order is None:
            return numpy.arange(start, self.size if stop is None else stop, dtype=numpy.intp)
        return self.order[start:stop]

    def at(self, positions: Indices) -> Indices:
        return positions if self.order is None else self.order[positions]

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
        size, order = self.plan[:2]
        return self.epoch + self.current_position / ((size if order is None else len(order)) or 1)

    @property
    def restarted_key(self) -> EpochKey:
        return self.key._replace(restarts=self.key.restarts + 1)

    @property
    def next_key(self) -> EpochKey:
        return self.restarted_key if self.follows else EpochKey(self.key.seed, self.key.epoch + 1)

    def span(self, start: int, stop: int) -> Span:
        return Span(self.key, start, self.plan.indices(start, stop), self.plan)
