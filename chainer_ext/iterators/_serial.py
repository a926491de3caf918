"""The iterator that loads in the trainer's process."""

from __future__ import annotations

import chainer

from chainer_ext.core import Converter, Dataset
from chainer_ext.executors import Executor, InlineExecutor
from chainer_ext.iterators._base import ToggleableShuffling
from chainer_ext.ordering import OrderSampler


class ToggleableShufflingSerialIterator(ToggleableShuffling, chainer.iterators.SerialIterator):  # type: ignore[misc]
    """Chainer's ``SerialIterator``, seeded, exactly resumable, with shuffling that can be toggled.

    Args:
        dataset: Datasetthing with ``__len__`` and ``__getitem__``.
        batch_size: The examples in a batch. It may be assigned later.
        repeat: If false, stops after one epoch.
        shuffle: If false, serves in index order until `start_shuffle`.
        order_sampler: Draws each epoch's order while shuffling.
        seed: Fixes the order and the randomness of all code that the iterator calls.
            None draws one from ``numpy.random``.
        last_batch: At an epoch's end, ``"wrap"`` fills the batch from the next epoch,
            ``"short"`` serves what is left, and ``"drop"`` leaves it out.
        converter: Runs on each batch where it is loaded. The batch then holds the result in
            ``.arrays``, and has no rows.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        order_sampler: OrderSampler | None = None,
        *,
        seed: int | None = None,
        last_batch: str = "wrap",
        converter: Converter | None = None,
    ) -> None:
        self._set_up(
            dataset, batch_size, repeat, shuffle, order_sampler, seed, last_batch, converter
        )

    def _make_executor(self) -> Executor:
        return InlineExecutor(self._loader)
