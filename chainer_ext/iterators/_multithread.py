"""The iterator that loads in threads."""

from __future__ import annotations

from typing import Any

import chainer

from chainer_ext.core import Dataset, Serializer, checks, is_loading
from chainer_ext.executors import Executor, ThreadExecutor, usable_cpus
from chainer_ext.iterators._arguments import with_shared_keywords
from chainer_ext.iterators._base import ToggleableShuffling
from chainer_ext.ordering import OrderSampler
from chainer_ext.sources import Loader


class ToggleableShufflingMultithreadIterator(
    ToggleableShuffling,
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

    @with_shared_keywords(ToggleableShuffling.__init__)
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
        **options: Any,
    ) -> None:
        n_threads = usable_cpus() if n_threads is None else n_threads
        self.n_threads = checks.whole("n_threads", n_threads, 1, checks.MAX_WORKERS)
        self.n_prefetch = checks.whole("n_prefetch", n_prefetch, 0, checks.MAX_PREFETCH)
        self.dataset_timeout = checks.timeout("dataset_timeout", dataset_timeout)
        super().__init__(dataset, batch_size, repeat, shuffle, order_sampler, **options)

    def _make_executor(self, loader: Loader) -> Executor:
        return ThreadExecutor(loader, self.n_threads, self.n_prefetch)

    def serialize(self, serializer: Serializer) -> None:
        with self._cursor_lock:
            super().serialize(serializer)
            if not is_loading(serializer):
                serializer("_order", self._state.plan.indices())  # Chainer's class reads this name.
