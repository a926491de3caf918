"""A batch as a task for workers: how it is asked for, loaded there, and rebuilt here."""

from __future__ import annotations

import marshal
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy

from chainer_ext.batching._batch import ConvertedBatch
from chainer_ext.batching._convert import join_columns
from chainer_ext.batching._stacking import stack, to_batch
from chainer_ext.batching._structure import detach
from chainer_ext.iterators._cursor import Lap, Segment
from chainer_ext.iterators._fetch import Fetcher, describe, join
from chainer_ext.workers._codec import Outbox


def encode_task(segments: list[Segment], convert: bool) -> bytes:
    """Equal bytes mean an equal batch, which is how prefetched work is recognised."""
    parts = [
        (lap.seed, lap.passes, lap.attempt, position, indices.tobytes())
        for lap, position, indices in segments
    ]
    return marshal.dumps((parts, convert), 2)  # Version 2 does not depend on object identity.


def _decode_task(task: bytes) -> tuple[list[Segment], bool]:
    parts, convert = marshal.loads(task)
    segments = [
        Segment(Lap(seed, 0, False, passes, attempt), position, numpy.frombuffer(data, numpy.intp))
        for seed, passes, attempt, position, data in parts
    ]
    return segments, convert


def describe_task(task: bytes) -> str:
    return describe(join(_decode_task(task)[0]))


def rebuild(result: Any) -> Any:
    return result if isinstance(result, ConvertedBatch) else to_batch(result)


class LoadJob:
    def __init__(self, fetcher: Fetcher, worker_init: Callable[[int], Any] | None) -> None:
        self._fetcher = fetcher
        self._worker_init = worker_init

    def start(self, worker_id: int) -> None:
        if self._worker_init is not None:
            self._worker_init(worker_id)

    def run(self, task: bytes, outbox: Outbox) -> Any:
        segments, convert = _decode_task(task)
        fetcher, indices = self._fetcher, join(segments)
        if fetcher.table is not None:
            if convert:
                return fetcher.load(segments, convert)
            return fetcher.table.layout, fetcher.table.gather(indices)

        def freeze(example: Any, row: int) -> Any:
            try:
                return outbox.freeze(example)
            except Exception as error:
                raise TypeError(
                    f"the example at index {indices[row]}, a {type(example).__name__}, "
                    f"cannot be sent from a worker: {error}"
                ) from error

        with closing(fetcher.examples(segments)) as examples:
            if not convert:
                return stack(examples, len(indices), outbox.empty, freeze)
            # Stack in shared memory only what the converter will return as it is.
            empty = outbox.empty if fetcher.only_stacks else numpy.empty
            stacked = stack(examples, len(indices), empty, lambda example, _: detach(example))
        if fetcher.only_stacks and isinstance(stacked, tuple):
            return ConvertedBatch(join_columns(*stacked), len(indices))
        return fetcher.convert(to_batch(stacked), segments)
