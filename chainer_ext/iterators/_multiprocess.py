"""The iterator that loads in worker processes."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from typing import Any

import chainer

from chainer_ext.batching import is_gpu_array
from chainer_ext.core import Dataset, checks, objects
from chainer_ext.epochs import is_indexable
from chainer_ext.executors import Executor, ProcessExecutor, WorkerOptions, usable_cpus
from chainer_ext.iterators._arguments import with_shared_keywords
from chainer_ext.iterators._base import ToggleableShuffling
from chainer_ext.ordering import OrderSampler
from chainer_ext.sources import Loader


class ToggleableShufflingMultiprocessIterator(
    ToggleableShuffling,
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

    @with_shared_keywords(ToggleableShuffling.__init__)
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
        start_method: str | None = None,
        worker_init: Callable[[int], object] | None = None,
        **options: Any,
    ) -> None:
        self.shuffle = shuffle
        self.n_processes = checks.whole(
            "n_processes", n_processes or usable_cpus(), 1, checks.MAX_WORKERS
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
        super().__init__(dataset, batch_size, repeat, shuffle, order_sampler, **options)

    def _check_dataset(self, dataset: Dataset) -> None:
        super()._check_dataset(dataset)
        if objects.find(dataset, is_gpu_array, is_indexable):
            raise TypeError(
                "dataset holds CuPy arrays, which worker processes cannot use: "
                "ToggleableShufflingSerialIterator gathers them on the GPU"
            )

    def _make_executor(self, loader: Loader) -> Executor:
        chosen = self._start_method or multiprocessing.get_start_method(allow_none=True)
        method = chosen or multiprocessing.get_all_start_methods()[0]
        options = WorkerOptions(self.n_processes, self._maxtasksperchild, method, self._worker_init)
        return ProcessExecutor(loader, options, self.n_prefetch)

    def reset(self) -> None:
        if self._finalized:
            raise NotImplementedError("a finalized iterator cannot be reset: make a new one")
        super().reset()

    def finalize(self) -> None:
        """Ends the workers, from any thread. Batches and snapshots stay usable."""
        self._finalized = True
        super().finalize()
