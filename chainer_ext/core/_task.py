"""What is asked of an executor. A task is all that loading depends on, so it can be run again."""

from __future__ import annotations

import marshal
from typing import Any, NamedTuple, Protocol

import numpy

from chainer_ext.core._types import Array, Example, Indices


class EpochKey(NamedTuple):
    """With a position in the epoch, this keys all randomness."""

    seed: int
    #: The number of finished epochs, which a reset does not change.
    epoch: int = 0
    #: Tells apart the resets and reshuffles within that epoch.
    restarts: int = 0


class Span(NamedTuple):
    """The part of a batch that lies in one epoch, from `position` on."""

    key: EpochKey
    position: int
    indices: Indices


class Task(NamedTuple):
    spans: list[Span]
    convert: bool
    #: The trainer's settings, if the task runs elsewhere.
    settings: bytes = b""

    @property
    def indices(self) -> Indices:
        if len(self.spans) == 1:
            return self.spans[0].indices
        return numpy.concatenate([span.indices for span in self.spans])

    def encode(self) -> bytes:
        """Equal bytes mean an equal batch. Marshal's version 2 ignores object identity."""
        spans = [(*key, position, indices.tobytes()) for key, position, indices in self.spans]
        return marshal.dumps((spans, *self[1:]), 2)

    @classmethod
    def decode(cls, data: bytes) -> Task:
        parts, *rest = marshal.loads(data)
        spans = [Span(EpochKey(*key), at, numpy.frombuffer(i, numpy.intp)) for *key, at, i in parts]
        return cls(spans, *rest)

    def __str__(self) -> str:
        indices = self.indices
        more = f" and {len(indices) - 256} more" if len(indices) > 256 else ""
        return f"indices {indices[:256].tolist()}{more}"


class Failure(NamedTuple):
    """The result of a task that raised."""

    error: BaseException


class ResultWriter(Protocol):
    """Where a worker process builds the result of a task."""

    def empty(self, shape: tuple[int, ...], dtype: numpy.dtype[Any]) -> Array:
        """An array to fill, which will be sent without a copy."""

    def freeze(self, value: Example) -> object:
        """Encodes `value` now, so that later changes to it do not travel."""
