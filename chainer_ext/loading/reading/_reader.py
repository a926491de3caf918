"""The passive reader, for `pack` and the tools."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy

from chainer_ext import checks
from chainer_ext.loading import BadExample, EpochKey, HeldObjects, Loader, LoadOptions, Span, Task
from chainer_ext.loading.executors import Executor, ProcessExecutor, WorkerOptions, objection
from chainer_ext.protocols import Converter, Dataset, Example, Indices
from chainer_ext.systems import system
from chainer_ext.user_code.calling import background

_SAMPLE = 16  # Packs store what so many examples have shown.


class Reading(NamedTuple):
    """One batch. `batch` lacks the examples that are in `bad_examples`."""

    indices: Indices
    batch: Any
    bad_examples: Sequence[BadExample]


class Reader:
    """Reads examples in order, here or in workers, and disturbs nothing. Use it in a ``with``.

    Examples are read as in the first epoch of rank 0. No epoch ends, and every generator is put
    back. Each pass gives the same values.

    Args:
        indices: Which examples to read. None stands for all.
        workers: None reads in this process.
        tolerates_errors: Whether an example that raises is left out.
        copy: Copies each example as it is read.

    Attributes:
        batch_size: It may be assigned during a pass. The draws depend on it.
    """

    def __init__(
        self,
        dataset: Dataset,
        indices: Indices | None,
        batch_size: int,
        *,
        seed: int = 0,
        workers: WorkerOptions | None = None,
        converter: Converter | None = None,
        tolerates_errors: bool = False,
        copy: Callable[[Example], Example] | None = None,
        timeout: float | None = 30.0,
        prefetch: int = 1,
    ) -> None:
        self.batch_size = batch_size
        self._indices = indices
        self._count = len(dataset if indices is None else indices)
        self._key = EpochKey(seed)
        self._timeout = timeout
        loader = Loader(dataset, LoadOptions(converter, 0, tolerates_errors, copy))
        self._executor = Executor(loader)
        if workers is not None:
            self._executor = ProcessExecutor(loader, workers, prefetch)

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executor.close(1.0)

    def __iter__(self) -> Iterator[Reading]:
        start = 0
        while start < self._count:
            tasks = self._tasks(start, self.batch_size)
            task = next(tasks)
            background.wait()  # Loader threads would take some of the seeded draws.
            batch, bad_examples, failure = self._executor.load(task, tasks, self._timeout)
            if failure:
                raise failure.error
            start += len(task.indices)
            yield Reading(task.indices, batch, bad_examples)

    def _tasks(self, first: int, size: int) -> Iterator[Task]:
        converts = self._executor.loader.options.converter is not None
        for start in range(first, self._count, size):
            positions = numpy.arange(start, min(start + size, self._count), dtype=numpy.intp)
            indices = positions if self._indices is None else self._indices[positions]
            yield Task([Span(self._key, start, indices)], converts)


def spread(length: int, count: int) -> Indices:
    """Up to `count` evenly spaced indices."""
    places = numpy.linspace(0, length - 1, count if length else 0)
    return numpy.unique(places.astype(numpy.intp))


def sample(dataset: Dataset, converter: Converter) -> list[Any]:
    """What `converter` makes of each of a few examples, or None for one that raises."""
    indices = spread(len(dataset), _SAMPLE)
    found = []
    with Reader(dataset, indices, 1, converter=converter, tolerates_errors=True) as reader:
        with suppress(Exception):  # Reading it all will meet the error too, and report it.
            for _, batch, bad in reader:
                found.append(None if bad else batch.arrays[0])
    return found


def workers_for(dataset: object, n_processes: int | None) -> WorkerOptions | None:
    """What a user's `n_processes` means. None gives workers only if they can read the dataset."""
    if n_processes is None:
        count = system.usable_cpus()
    else:
        count = checks.whole("n_processes", n_processes, 0, checks.MAX_WORKERS)
    if not count:
        return None
    error = objection(dataset, HeldObjects(dataset=dataset), n_processes or 2)
    if error is not None and n_processes is not None:
        raise error
    return None if error else WorkerOptions(count)
