"""What comes of a task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from chainer_ext.batching import AnyBatch
from chainer_ext.core import EpochKey


class Failure(NamedTuple):
    """An exception as a value, which a worker process sends with its traceback."""

    error: BaseException


class BadExample(NamedTuple):
    """An example that raised, and that ``on_error`` let pass."""

    key: EpochKey
    position: int
    dataset_index: int
    failure: Failure


class Result(NamedTuple):
    batch: AnyBatch
    bad_examples: Sequence[BadExample] = ()
    #: What to raise in place of serving the batch.
    failure: Failure | None = None

    @classmethod
    def failed(cls, error: BaseException) -> Result:
        return cls([], (), Failure(error))
