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
    #: The plan that it was cut from. It stays in the trainer's process.
    plan: Any = None
    #: For each example, a row of the indices to try in its place if it fails.
    spares: Indices | None = None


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
        spans = [
            (*key, position, indices.tobytes(), None if spares is None else spares.tobytes())
            for key, position, indices, _, spares in self.spans
        ]
        return marshal.dumps((spans, *self[1:]), 2)

    @classmethod
    def decode(cls, data: bytes) -> Task:
        parts, *rest = marshal.loads(data)
        spans = []
        for *key, position, packed, spares in parts:
            indices = numpy.frombuffer(packed, numpy.intp)
            if spares is not None:
                spares = numpy.frombuffer(spares, numpy.intp).reshape(len(indices), -1)
            spans.append(Span(EpochKey(*key), position, indices, None, spares))
        return cls(spans, *rest)

    def __str__(self) -> str:
        return describe(self.indices)


def describe(indices: Indices) -> str:
    more = f" and {len(indices) - 256} more" if len(indices) > 256 else ""
    return f"indices {indices[:256].tolist()}{more}"


def add_note(error: BaseException, note: str) -> None:
    """As the method of that name, which Python has from 3.11 on."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


class Failure(NamedTuple):
    """The result of a task that raised."""

    error: BaseException


class BadExample(NamedTuple):
    """An example that raised, and that ``on_error`` let pass."""

    key: EpochKey
    position: int
    dataset_index: int
    failure: Failure


class Salvaged(NamedTuple):
    """The result of a task that met bad examples."""

    batch: Any
    bad_examples: list[BadExample]


class ResultWriter(Protocol):
    """Where a worker process builds the result of a task."""

    def empty(self, shape: tuple[int, ...], dtype: numpy.dtype[Any]) -> Array:
        """An array to fill, which will be sent without a copy."""

    def freeze(self, value: Example) -> object:
        """Encodes `value` now, so that later changes to it do not travel."""
