"""The iterator that loads in worker processes.

It finds each batch's indices exactly as the serial iterator does. Prefetching is only a guess at
which batches will be asked for: a toggle, a reset or a new batch size makes the guess wrong, and
the pool then drops it. So nothing has to remember to invalidate anything.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import chainer

from chainer_ext import _checks
from chainer_ext.batching._devices import is_gpu_array
from chainer_ext.datasets._group import parts_of
from chainer_ext.iterators import _cursor, _job
from chainer_ext.iterators._base import ToggleableShuffling
from chainer_ext.iterators._cursor import Sampler, Segment, State
from chainer_ext.workers._codec import Failure
from chainer_ext.workers._crew import Settings
from chainer_ext.workers._pool import Pool


class ToggleableShufflingMultiprocessIterator(
    ToggleableShuffling,
    chainer.iterators.MultiprocessIterator,  # type: ignore[misc]
):
    """Serves the batches of `ToggleableShufflingSerialIterator`, loaded by worker processes.

    The other arguments are those of that class.

    Args:
        n_processes: The most workers to run. By default, the CPUs that this process may use.
        n_prefetch: The least number of batches to load ahead.
        shared_mem: Accepted for Chainer's sake. Shared memory is sized by what is loaded.
        dataset_timeout: Seconds of waiting after which ``TimeoutWarning`` is issued, or None.
        maxtasksperchild: How many batches a worker loads before it is replaced.
        start_method: ``"fork"``, ``"forkserver"`` or ``"spawn"``. By default, multiprocessing's.
        worker_init: Called in each new worker with its number, from 0 to ``n_processes - 1``.
    """

    _pool: Pool | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_processes: int | None = None,
        n_prefetch: int = 1,
        shared_mem: int | None = None,
        order_sampler: Sampler = None,
        dataset_timeout: float | None = 30.0,
        maxtasksperchild: int | None = None,
        *,
        seed: int | None = None,
        last_batch: str = "wrap",
        converter: Callable[..., Any] | None = None,
        start_method: str | None = None,
        worker_init: Callable[[int], Any] | None = None,
    ) -> None:
        self.shuffle = shuffle
        self.n_processes = _checks.whole("n_processes", n_processes or _usable_cpus())
        self.n_prefetch = max(_checks.whole("n_prefetch", n_prefetch, minimum=0), 1)
        self.shared_mem = shared_mem
        if dataset_timeout not in (None, 0, math.inf):
            dataset_timeout = _checks.above("dataset_timeout", dataset_timeout)
        self.dataset_timeout = dataset_timeout
        if maxtasksperchild is not None:
            maxtasksperchild = _checks.whole("maxtasksperchild", maxtasksperchild)
        self._maxtasksperchild = maxtasksperchild
        if start_method is not None:
            _checks.one_of("start_method", start_method, multiprocessing.get_all_start_methods())
        self._start_method = start_method
        self._worker_init = _checks.callable_or_none("worker_init", worker_init)
        self._finalized = False
        #: What the pool's workers hold a copy of.
        self._copied: Any = None
        #: The state after the last batch that was submitted.
        self._horizon: State | None = None
        self._set_up(
            dataset, batch_size, repeat, shuffle, order_sampler, seed, last_batch, converter
        )

    def _check_dataset(self, dataset: Any) -> None:
        if any(map(is_gpu_array, parts_of(dataset))):
            raise TypeError(
                "dataset holds CuPy arrays, which worker processes cannot use: "
                "ToggleableShufflingSerialIterator gathers them on the GPU"
            )

    def __next__(self) -> Any:
        self._check_not_finalized()
        return super().__next__()

    def _check_not_finalized(self) -> None:
        if self._finalized:
            raise RuntimeError(
                "next() was called on a finalized iterator; a Trainer finalizes its iterators "
                "when it ends. Make a new one, or go on from here with copy.copy(iterator)"
            )

    def _load(self, segments: list[Segment], convert: bool, after: State | None) -> Any:
        pool = self._fresh_pool()
        task = _job.encode_task(segments, convert)
        if pool.expect(task) == 1:
            # Nothing is queued behind this batch. A dataset that changes has yet to end its epoch.
            waits = after is None or (
                after.is_new_epoch and self._epoch_datasets.changes_each_epoch
            )
            self._horizon = None if waits else after
        for _ in range(pool.room):
            guess = self._guess()
            if not guess:
                break
            pool.submit(_job.encode_task(guess, convert))
        result = pool.take(self.dataset_timeout, lambda: self._warn_of_stall(task, pool))
        return result if type(result) is Failure else _job.rebuild(result)

    def _guess(self) -> list[Segment]:
        """The batch after the last one submitted, if it can be known without side effects."""
        state = self._horizon
        if state is None:
            return []
        options = self._batch_size, self.repeat, self._last_batch
        has_sampler = self._sampler is not None and state.lap.shuffling
        if not (has_sampler or self._epoch_datasets.changes_each_epoch):
            self._horizon, segments = _cursor.step(state, *options, None)
            return segments

        # A user's sampler and on_epoch_end run only when the trainer gets to the epoch's end.
        lap = state.lap._replace(shuffling=False)  # So that the step draws no order.
        after, segments = _cursor.step(state._replace(lap=lap), *options, None)
        self._horizon = None if after.is_new_epoch else after._replace(lap=state.lap)
        return segments if all(segment.lap is lap for segment in segments) else []

    def _fresh_pool(self) -> Pool:
        """The pool, made anew if the dataset has changed in a way that we can see."""
        current = self._fetcher, self._state.lap.dataset_size, self._epoch_datasets.revision()
        pool = self._pool
        if pool is None or current != self._copied:
            if pool is not None:
                pool.close()
            method = (
                self._start_method
                or multiprocessing.get_start_method(allow_none=True)
                or multiprocessing.get_all_start_methods()[0]
            )
            job = _job.LoadJob(self._fetcher, self._worker_init)
            settings = Settings(
                job, self.n_processes, self._maxtasksperchild, method, _job.describe_task
            )
            new = Pool(settings, self.n_prefetch)
            new.warned_of_memory = pool is not None and pool.warned_of_memory
            pool = self._pool = new
            self._copied = current
            self._check_not_finalized()  # By another thread, which closed the old pool only.
        return pool

    def _warn_of_stall(self, task: bytes, pool: Pool) -> None:
        message = f"still waiting for {_job.describe_task(task)} after {self.dataset_timeout} s."
        if pool.settings.start_method == "fork":
            message += (
                " A lock that was held when the workers were forked (OpenCV, BLAS, logging) blocks"
                ' them for ever: start_method="forkserver" or "spawn" avoids that.'
            )
        message += " If the dataset is only slow, raise dataset_timeout."
        warnings.warn(message, self.TimeoutWarning, stacklevel=1)

    def reset(self) -> None:
        if self._finalized:
            raise NotImplementedError("a finalized iterator cannot be reset: make a new one")
        super().reset()

    def finalize(self) -> None:
        """Ends the workers, from any thread. Batches and snapshots stay usable."""
        self._finalized = True
        if self._pool is not None:
            self._pool.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None, "_copied": None, "_horizon": None, "_finalized": False}


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
