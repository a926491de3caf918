"""The iterator that loads in threads."""

from __future__ import annotations

import chainer

from chainer_ext import checks
from chainer_ext.iterators._arguments import LastBatch, OnError, OnResize, Shard
from chainer_ext.iterators._base import BaseIterator
from chainer_ext.iterators.ordering import BatchSampler, OrderSampler
from chainer_ext.loading import Loader
from chainer_ext.loading.executors import Executor, ThreadExecutor
from chainer_ext.protocols import Converter, Dataset, Serializer
from chainer_ext.serializing import is_loading
from chainer_ext.systems import system


class MultithreadIterator(
    BaseIterator,
    chainer.iterators.MultithreadIterator,  # type: ignore[misc]
):
    """Serves the batches of `SerialIterator`, loaded by threads side by side and ahead of time.

    It suits datasets that wait on storage or release the GIL. Threads share the global generators,
    so only `current_rng` draws repeatably in them. The other arguments are those of
    `SerialIterator`.

    Args:
        n_threads: How many examples are loaded at once. None means one for each usable CPU.
        n_prefetch: The least number of batches to load ahead.
        dataset_timeout: Seconds of waiting after which ``TimeoutWarning`` is issued, or None.
    """

    TimeoutWarning = chainer.iterators.MultiprocessIterator.TimeoutWarning

    @checks.known_keywords
    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | None = None,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_threads: int | None = 1,
        order_sampler: OrderSampler | None = None,
        *,
        n_prefetch: int = 1,
        dataset_timeout: float | None = 30.0,
        seed: int | None = None,
        last_batch: LastBatch = "wrap",
        converter: Converter | None = None,
        batch_sampler: BatchSampler | None = None,
        shard: Shard | None = None,
        on_error: OnError = "raise",
        max_errors: int = 100,
        on_resize: OnResize = "raise",
    ) -> None:
        n_threads = system.usable_cpus() if n_threads is None else n_threads
        self.n_threads = checks.whole("n_threads", n_threads, 1, checks.MAX_WORKERS)
        self.n_prefetch = checks.whole("n_prefetch", n_prefetch, 0, checks.MAX_PREFETCH)
        self.dataset_timeout = checks.timeout("dataset_timeout", dataset_timeout)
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

    def _make_executor(self, loader: Loader) -> Executor:
        return ThreadExecutor(loader, self.n_threads, self.n_prefetch)

    def serialize(self, serializer: Serializer) -> None:
        with self._cursor_lock:
            super().serialize(serializer)
            if not is_loading(serializer):
                serializer("_order", self._state.plan.indices())  # Chainer's class reads this name.
