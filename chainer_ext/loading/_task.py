"""What is asked of an executor. A task is all that loading depends on, so it can be run again."""

from __future__ import annotations

from typing import NamedTuple

import numpy

from chainer_ext import messages
from chainer_ext.protocols import Indices

#: The spans of a task as numbers and bytes, and whether to convert.
EncodedTask = tuple[list[tuple[int, int, int, int, bytes, bytes]], bool]


class EpochKey(NamedTuple):
    """With a position in the epoch, this keys all randomness."""

    seed: int
    #: The number of finished epochs, which a reset does not change.
    epoch: int = 0
    #: Tells apart the resets and reshuffles within that epoch.
    restarts: int = 0


class EpochPlan(NamedTuple):
    """The order of one epoch."""

    dataset_size: int
    #: None means index order.
    order: Indices | None = None
    #: Whether the order has the length that the sampler gave, which the sampler must then keep.
    sampled: bool = False
    #: Where each batch ends, if a batch sampler has said so.
    cuts: Indices | None = None
    #: The sampler's settings when the plan was made, if it has some that can be assigned.
    stamp: object = None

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


class Span(NamedTuple):
    """The part of a batch that lies in one epoch, from `position` on."""

    key: EpochKey
    position: int
    indices: Indices
    #: The plan that it was cut from. It stays in the trainer's process.
    plan: EpochPlan | None = None
    #: For each example, a row of the indices to try in its place if it fails.
    substitutes: Indices | None = None


class Task(NamedTuple):
    spans: list[Span]
    convert: bool

    @property
    def indices(self) -> Indices:
        if len(self.spans) == 1:
            return self.spans[0].indices
        return numpy.concatenate([span.indices for span in self.spans])

    def encode(self) -> EncodedTask:
        """A form that is quick to compare and to pickle. Equal forms mean an equal batch."""
        spans = [
            (
                *key,
                position,
                indices.tobytes(),
                b"" if substitutes is None else substitutes.tobytes(),
            )
            for key, position, indices, _, substitutes in self.spans
        ]
        return spans, self.convert

    @classmethod
    def decode(cls, encoded: EncodedTask) -> Task:
        spans = []
        for seed, epoch, restarts, position, index_bytes, substitute_bytes in encoded[0]:
            indices, substitutes = numpy.frombuffer(index_bytes, numpy.intp), None
            if substitute_bytes:
                substitutes = numpy.frombuffer(substitute_bytes, numpy.intp).reshape(
                    len(indices), -1
                )
            spans.append(
                Span(EpochKey(seed, epoch, restarts), position, indices, None, substitutes)
            )
        return cls(spans, encoded[1])

    def __str__(self) -> str:
        return messages.list_indices(self.indices)
