"""A position in the epochs. Its arrays are never written to, so copies and snapshots share them."""

from __future__ import annotations

from typing import NamedTuple

import numpy

from chainer_ext.loading import EpochKey, EpochPlan
from chainer_ext.protocols import Indices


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

    def copy(self) -> Batches:
        return Batches(self.order.copy(), self.cuts)

    def split(self) -> list[Indices]:
        bounds = zip(self.starts.tolist(), self.cuts.tolist())
        return [self.order[start:stop] for start, stop in bounds]

    def take(self, numbers: Indices) -> Batches:
        sizes = numpy.diff(self.cuts, prepend=0)[numbers]
        cuts = numpy.cumsum(sizes)
        places = numpy.repeat(self.cuts[numbers] - cuts, sizes)
        places += numpy.arange(len(places))
        return Batches(self.order[places], cuts)


class Cursor(NamedTuple):
    """The first three fields and `order` are those of Chainer's ``IteratorState``."""

    current_position: int
    epoch: int
    is_new_epoch: bool
    plan: EpochPlan
    key: EpochKey
    shuffling: bool
    #: Whether ``set_epoch`` has fixed ``key.epoch``, so that the end of an epoch does not raise it.
    is_pinned: bool = False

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
        return self.restarted_key if self.is_pinned else EpochKey(self.key.seed, self.key.epoch + 1)
