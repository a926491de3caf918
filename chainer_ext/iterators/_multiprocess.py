"""The iterator that loads in worker processes."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable

import chainer

from chainer_ext import checks
from chainer_ext.iterators._arguments import LastBatch, OnError, OnResize, Shard, StartMethod
from chainer_ext.iterators._base import BaseIterator
from chainer_ext.iterators.ordering import BatchSampler, OrderSampler
from chainer_ext.loading import HeldObjects, Loader
from chainer_ext.loading.executors import Executor, ProcessExecutor, WorkerOptions, objection
from chainer_ext.protocols import Converter, Dataset
from chainer_ext.systems import system


class MultiprocessIterator(
    BaseIterator,
    chainer.iterators.MultiprocessIterator,  # type: ignore[misc]
):
    """Serves the batches of `SerialIterator`, loaded by worker processes.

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

    _reads_copies = _seeds_held = True

    @checks.known_keywords
    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | None = None,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_processes: int | None = None,
        n_prefetch: int = 1,
        shared_mem: int | None = None,
        order_sampler: OrderSampler | None = None,
        dataset_timeout: float | None = 30.0,
        maxtasksperchild: int | None = None,
        *,
        start_method: StartMethod | None = None,
        worker_init: Callable[[int], object] | None = None,
        seed: int | None = None,
        last_batch: LastBatch = "wrap",
        converter: Converter | None = None,
        batch_sampler: BatchSampler | None = None,
        shard: Shard | None = None,
        on_error: OnError = "raise",
        max_errors: int = 100,
        on_resize: OnResize = "raise",
    ) -> None:
        self.shuffle = shuffle
        self.n_processes = checks.whole(
            "n_processes", n_processes or system.usable_cpus(), 1, checks.MAX_WORKERS
        )
        self.n_prefetch = max(checks.whole("n_prefetch", n_prefetch, 0, checks.MAX_PREFETCH), 1)
        self.shared_mem = shared_mem
        self.dataset_timeout = checks.timeout("dataset_timeout", dataset_timeout)
        if maxtasksperchild is not None:
            maxtasksperchild = checks.whole("maxtasksperchild", maxtasksperchild)
        self._maxtasksperchild = maxtasksperchild
        if start_method is not None:
            checks.one_of("start_method", start_method, multiprocessing.get_all_start_methods())
        self._start_method = start_method
        self._worker_init = checks.callable_or_none("worker_init", worker_init)
        super().__init__(
            dataset,
            batch_size,
            repeat,
            shuffle,
            order_sampler,
            seed=seed,
            last_batch=last_batch,
            converter=converter,
            batch_sampler=batch_sampler,
            shard=shard,
            on_error=on_error,
            max_errors=max_errors,
            on_resize=on_resize,
        )

    def _check_dataset(self, rows: Dataset, held_objects: HeldObjects) -> None:
        if error := objection(rows, held_objects, self.n_processes):
            raise error

    def _make_executor(self, loader: Loader) -> Executor:
        options = WorkerOptions(
            self.n_processes, self._maxtasksperchild, self._start_method, self._worker_init
        )
        return ProcessExecutor(loader, options, self.n_prefetch)

    def reset(self) -> None:
        if self._finalized:
            raise NotImplementedError("a finalized iterator cannot be reset: make a new one")
        super().reset()

    def finalize(self) -> None:
        """Ends the workers, from any thread. Batches and snapshots stay usable."""
        self._finalized = True
        super().finalize()
